"""`layerprof.measure`: the command line's measuring path, in the caller's own process."""

import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from layerprof.backends.swapping import line_up, operations_in, proofs_in
from layerprof.measuring.device import Device, device_for
from layerprof.measuring.holdings import Holdings
from layerprof.measuring.nested import tensors_in
from layerprof.measuring.session import Session
from layerprof.measuring.trace import profiler_in_use
from layerprof.measuring.workload import Function, Traits, Workload
from layerprof.report.results import Results
from layerprof.spec.case import MODES, PRECISIONS, Case
from layerprof.spec.errors import Unavailable, UsageError, choose
from layerprof.spec.settings import read_settings
from layerprof.spec.variants import PLAIN, parse_variants
from layerprof.training.accelerate import is_switched, unswitched
from layerprof.training.padding import real_tokens

_ACCELERATED = "accelerated"


def measure(
    target: Function | Mapping[str, Function] | Workload,
    /,
    *inputs: Any,
    mode: str = MODES[0],
    precision: str = PRECISIONS[0],
    variant: str | Sequence[str] | None = None,
    compile: bool = False,
    cuda_graph: bool = False,
    effort: str | None = None,
    breakdown: bool = False,
    trace: Any = None,
    cold: bool = False,
    no_check: bool = False,
    seed: int | None = None,
    label: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Results:
    """Measures a module or callable on `inputs`, or a dict of them side by side.

    The named arguments are the command line's flags. Other keywords go to the target, and so does
    `kwargs`, for names that clash with those. It runs where its weights and inputs are.

    Weights, gradients, buffers, random state, training flags and backend settings are left as they
    were. If a lone target raises, so does this; side by side, the error becomes its row's status.
    """
    flags = {"effort": effort, "breakdown": breakdown, "trace": trace, "cold": cold}
    flags |= {"no_check": no_check, "seed": seed, "label": label}
    settings = read_settings({name: value for name, value in flags.items() if value is not None})
    workload = _workload(target, inputs, {**(kwargs or {}), **keywords})
    own, given = list(workload.variants), workload.baseline
    if swappable := isinstance(given, nn.Module) and bool(operations_in(given)):
        if workload.output_mask is None:
            workload = replace(workload, output_mask=real_tokens(given, workload))
        if own == [PLAIN] and is_switched(given):
            workload, own = _beside_its_plain_form(given, workload), [_ACCELERATED]
    names = [variant] if isinstance(variant, str) else variant or own
    variants = parse_variants(
        names, workload.variants, swappable, compile=compile, graph=cuda_graph
    )
    case = Case(
        layer=getattr(given, "__name__", type(given).__name__),
        mode=choose("mode", mode, MODES),
        precision=choose("precision", precision, PRECISIONS),
    )
    device = _device_of(workload)
    no_gpu = None if device.type == "cuda" else "needs an NVIDIA GPU, and the inputs are on the CPU"
    with _random_state_kept(device):
        session = Session(
            workload,
            line_up(workload, variants, no_gpu),
            variants[0].name,
            case,
            settings,
            device,
            borrowed=True,
            may_profile=not profiler_in_use(),
            raises=len(variants) == 1,
        )
        return Results(session.run())


def _workload(target: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Workload:
    if isinstance(target, Workload):
        if inputs or keywords:
            raise UsageError("a Workload holds its own inputs; pass no others")
        return target
    named = target if isinstance(target, Mapping) else {PLAIN: target}
    # The wrapper would wait for other ranks, and for gradients of weights that are set aside.
    unwrapped = {
        name: function.module if isinstance(function, DistributedDataParallel) else function
        for name, function in named.items()
    }
    return Workload(unwrapped, inputs, keywords)


def _beside_its_plain_form(model: nn.Module, workload: Workload) -> Workload:
    """Or `torch` would name other kernels, and they would be their own yardstick."""
    try:
        variants = {PLAIN: unswitched(model), _ACCELERATED: model}
    except Unavailable as error:
        raise UsageError(f"cannot check a switched model: {error}") from error
    return replace(
        workload, variants=variants, traits={_ACCELERATED: Traits(proofs=proofs_in(model))}
    )


def _device_of(workload: Workload) -> Device:
    weights = Holdings(*workload.variants.values()).trainable().values()
    devices = {
        tensor.device for tensor in [*tensors_in([workload.inputs, workload.kwargs]), *weights]
    }
    others = {device for device in devices if device.type != "cpu"}
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        listed = ", ".join(sorted(map(str, others)))
        raise UsageError(f"measure needs its tensors on the CPU or on one GPU, not on {listed}")
    return device_for(others.pop() if others else "cpu")


@contextmanager
def _random_state_kept(device: Device) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([device.torch] * (device.type == "cuda")))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield
