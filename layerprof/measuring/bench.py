"""Puts a workload on the device in a case's mode and precision, and takes it off again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from layerprof.measuring.arguments import Arguments, Outputs
from layerprof.measuring.contender import Contender
from layerprof.measuring.device import Device
from layerprof.measuring.holdings import Holdings
from layerprof.measuring.precision import PRECISIONS
from layerprof.measuring.step import Bench
from layerprof.measuring.workload import Workload
from layerprof.spec.case import Case
from layerprof.spec.errors import Unavailable


def holdings_of(workload: Workload, contenders: Sequence[Contender]) -> Holdings:
    references = [workload.reference_for(contender.variant.base) for contender in contenders]
    return Holdings(*(contender.function for contender in contenders), *references)


@contextmanager
def set_up_bench(
    workload: Workload,
    contenders: Sequence[Contender],
    case: Case,
    device: Device,
    seed: int,
    borrowed: bool = False,
) -> Iterator[Bench]:
    """The weights of a `borrowed` workload are copied, so that no step can change them."""
    precision, train = PRECISIONS[case.precision], case.mode == "train"
    if precision.tf32 and device.type != "cuda":
        raise Unavailable("tf32 needs an NVIDIA GPU")

    def place(tensor: Tensor) -> Tensor:
        return precision.cast(tensor.to(device.torch))

    running = [c.variant.base for c in contenders if c.function is not None]
    inputs = workload.inputs_for(running) if workload.inputs_for else workload.inputs
    holdings = holdings_of(workload, contenders)
    with (
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device.torch if device.type == "cuda" else -1),
        precision.matmul_settings(),
        holdings.converted((lambda tensor: place(tensor).clone()) if borrowed else place),
        holdings.training(train),
    ):
        yield Bench(
            Arguments(inputs, workload.kwargs, place, train),
            Outputs(workload.output_mask, precision.compute, seed),
            precision,
            train,
            device,
            workload.edits_inputs,
            place,
        )
