"""Runs one variant at one length under a cap on memory, for `layerprof fit`."""

import gc
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from layerprof.backends.swapping import line_up
from layerprof.measuring.bench import set_up_bench
from layerprof.measuring.device import Device, DeviceFault
from layerprof.measuring.entry import Entry
from layerprof.measuring.holdings import Holdings
from layerprof.measuring.session import failure
from layerprof.measuring.trace import trace_step
from layerprof.measuring.workload import Workload
from layerprof.results.row import GIB, MIB, Row, Status
from layerprof.spec.case import Case, Settings
from layerprof.spec.errors import Unavailable, UsageError
from layerprof.spec.messages import Attempt, Trial

# CUDA counts other processes' memory together with our context, which is 0.75 GiB on an H100.
_MOST_CONTEXT = GIB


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
    context = min(total - free - device.reserved(), _MOST_CONTEXT)
    room = max(0, min(cap - context, free + device.reserved()))
    torch.cuda.set_per_process_memory_fraction(room / total, device.torch)
    torch.cuda.reset_peak_memory_stats(device.torch)
    torch.cuda.reset_accumulated_memory_stats(device.torch)
    return context, room


def _reserved_unpressed(device: Device) -> int | None:
    """An allocator that has had to empty its cache shows the cap, and not what a step takes."""
    stats = torch.cuda.memory_stats(device.torch)
    return None if stats["num_alloc_retries"] else stats["reserved_bytes.all.peak"]


def reserved_with_refused(error: Exception, device: Device) -> int | None:
    """The allocator has emptied its cache by now, and only its message has the request's size."""
    found = re.search(r"Tried to allocate ([\d.]+) ([MG])iB", str(error))
    unit = GIB if found and found[2] == "G" else MIB
    return device.reserved() + round(float(found[1]) * unit) if found else None


def _peak_on_gpu(entry: Entry, device: Device) -> int:
    if entry.contender.proofs:  # a kernel that fell back would have another limit
        entry.profile(device)
    else:
        entry.live_step.run()
    device.synchronize()
    return torch.cuda.max_memory_allocated(device.torch)


def _peak_on_cpu(entry: Entry, device: Device) -> int:
    """The host's allocator keeps no count."""
    held = _bytes_of(item for item in gc.get_objects() if type(item) in (Tensor, nn.Parameter))
    return held + trace_step(entry.live_step, device).peak_bytes


def _two_steps(attempt: Attempt, host: Host) -> Trial:
    """The second step meets the fragments that the first one left, as every later step would."""
    case, variant, device = attempt.case, attempt.variant, host.device
    on_gpu = device.type == "cuda"
    workspaces = torch.cuda.memory_allocated(device.torch) if on_gpu else 0
    workload = host.build(case, attempt.seed)
    host.announce(None, "loading libraries")
    contender = line_up(workload, [variant], host.no_gpu)[0]
    entry = Entry(contender, Row.of(case, variant.name, Status.OK, Settings()))
    if entry.is_foreign:
        raise Unavailable("it runs outside PyTorch, whose allocator cannot see its memory")
    host.announce(variant.name, "running")
    with set_up_bench(workload, [contender], case, device, attempt.seed) as bench:
        workload.inputs, workload.kwargs = (), {}  # the bench has them, in the case's precision
        weights = _bytes_of(Holdings(entry.function).trainable().values())
        entry.start(bench)
        host.announce(variant.name, "running again")
        peak = _peak_on_gpu(entry, device) if on_gpu else _peak_on_cpu(entry, device)
    fixed = workspaces + weights * (1 + bench.train)
    reserved = _reserved_unpressed(device) if on_gpu else None
    return Trial(case.seq or 0, entry.row.status, entry.row.detail, peak, fixed, reserved=reserved)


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
        reserved = reserved_with_refused(error, device)
        trial = Trial(attempt.case.seq or 0, *failure(error), reserved=reserved)
    if trial.peak and trial.peak > room:  # nothing stops a step on a CPU
        trial = replace(trial, status=Status.OOM, detail="it does not fit in memory")
    return replace(trial, context=context, room=room)
