"""Runs one variant at one length under a cap on memory, for `layerprof fit`."""

import gc
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from layerprof.backends.swapping import line_up
from layerprof.measuring.bench import set_up_bench
from layerprof.measuring.device import Device, DeviceFault
from layerprof.measuring.entry import Entry
from layerprof.measuring.environment import read_conditions
from layerprof.measuring.holdings import Holdings
from layerprof.measuring.session import failure
from layerprof.measuring.trace import trace_step
from layerprof.measuring.workload import Workload
from layerprof.results.row import Row, Status
from layerprof.spec.case import Case, Settings
from layerprof.spec.errors import UsageError
from layerprof.spec.messages import Attempt, Trial

_MOST_CONTEXT = 2**30  # assumed where other processes' memory cannot be told from ours


class Host(Protocol):
    device: Device
    no_gpu: str | None

    def build(self, case: Case, seed: int = 0) -> Workload: ...
    def announce(self, variant: str | None, phase: str) -> None: ...


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _cap_allocator(device: Device, cap: int) -> tuple[int, int]:
    """Returns the size of the CUDA context, and the room that it leaves for tensors."""
    gc.collect()
    device.release_cache()
    free, total = torch.cuda.mem_get_info(device.torch)
    context = total - free - device.reserved()
    if (state := read_conditions(device)) and state.other_processes:
        context = min(context, _MOST_CONTEXT)
    room = max(0, min(cap - context, free + device.reserved()))
    torch.cuda.set_per_process_memory_fraction(room / total, device.torch)
    torch.cuda.reset_peak_memory_stats(device.torch)
    return context, room


def _two_steps(attempt: Attempt, host: Host) -> Trial:
    """The second step meets the fragments that the first one left, as every later step would."""
    case, variant, device = attempt.case, attempt.variant, host.device
    on_gpu = device.type == "cuda"
    workspaces = torch.cuda.memory_allocated(device.torch) if on_gpu else 0
    workload = host.build(case, attempt.seed)
    host.announce(None, "loading libraries")
    contender = line_up(workload, [variant], host.no_gpu)[0]
    entry = Entry(contender, Row.of(case, variant.name, Status.OK, Settings()))
    host.announce(variant.name, "running")
    with set_up_bench(workload, [contender], case, device, attempt.seed) as bench:
        workload.inputs, workload.kwargs = (), {}  # the bench has them, in the case's precision
        weights = _bytes_of(Holdings(entry.function).trainable().values())
        entry.start(bench)
        host.announce(variant.name, "running again")
        trace = trace_step(entry.live_step, device)
        entry.record_trace(trace)
        if on_gpu:
            peak = torch.cuda.max_memory_allocated(device.torch)
        else:  # the host's allocator keeps no count
            alive = (item for item in gc.get_objects() if type(item) in (Tensor, nn.Parameter))
            peak = _bytes_of(alive) + trace.peak_bytes
    fixed = workspaces + weights * (1 + bench.train)
    return Trial(case.seq or 0, entry.row.status, entry.row.detail, peak, fixed)


def try_length(attempt: Attempt, host: Host) -> Trial:
    device = host.device
    context, room = (
        _cap_allocator(device, attempt.cap) if device.type == "cuda" else (0, attempt.cap)
    )
    try:
        trial = _two_steps(attempt, host)
    except (DeviceFault, UsageError):
        raise
    except Exception as error:
        device.check_health()
        trial = Trial(attempt.case.seq or 0, *failure(error))
    if trial.peak and trial.peak > room:  # nothing stops a step on a CPU
        trial = replace(trial, status=Status.OOM, detail="it does not fit in memory")
    return replace(trial, context=context, room=room)
