"""One step under the profiler: the kernels that it launched and the memory that it took."""

import gc
import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._C._profiler import RecordScope
from torch.autograd import DeviceType
from torch.autograd.profiler import profile, record_function

from layerprof.measuring.device import Device
from layerprof.measuring.step import GraphedStep, Step
from layerprof.measuring.sublayers import SubLayer, hooked
from layerprof.spec.collector import collection_paused

_MARK = "layerprof.mark"
_LABEL = "layer:"
_MEMORY = "[memory]"


class Kernel(NamedTuple):
    name: str
    start_ns: int
    end_ns: int
    launched_ns: int | None = None  # on the host


@dataclass
class Trace:
    profiler: Any
    events: list[Any]  # raw Kineto events, which take half the time of parsed ones
    kernels: list[Kernel]
    calls: list[tuple[int, int, str]]  # the start, end and name of each call of a sub-layer
    marks: list[int]  # the start of the step, and the end of each pass
    peak_bytes: int
    forward_peak_bytes: int
    kept_bytes: int

    @property
    def forward_end_ns(self) -> int:
        return self.marks[1]


def busy_ms(kernels: Iterable[Kernel]) -> float:
    """Time during which at least one of the kernels ran, so that overlaps count once."""
    total = reached = 0
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
        total += max(0, kernel.end_ns - max(kernel.start_ns, reached))
        reached = max(reached, kernel.end_ns)
    return total / 1e6


def span_of(event: Any) -> tuple[int, int]:
    start = event.start_ns()
    return start, start + event.duration_ns()


def _mark() -> None:
    with record_function(_MARK):
        pass


@contextmanager
def _session(device: Device, operators: bool = False) -> Iterator[Any]:
    use_device = "cuda" if device.type == "cuda" else None
    # PyTorch's operators are most of a trace's cost, and `profile` has no switch for them.
    scopes = set() if operators else {RecordScope.USER_SCOPE}
    enable = partial(torch.autograd._enable_profiler, scopes=scopes)  # type: ignore[call-arg]
    with (
        patch.dict(os.environ, {"KINETO_LOG_LEVEL": "6", **os.environ}),  # or it logs each start
        patch.object(torch.autograd.profiler, "_enable_profiler", enable),
        profile(use_device=use_device, use_kineto=True, profile_memory=True) as profiler,
    ):
        yield profiler


@contextmanager
def _labelled(layers: Collection[SubLayer]) -> Iterator[None]:
    """Each call of a sub-layer appears in the profiler's trace under its name."""
    entered: list[Any] = []
    with hooked(
        layers,
        before=lambda layer: entered.append(record_function(_LABEL + layer.name).__enter__()),
        after=lambda *_: entered.pop().__exit__(None, None, None),
    ):
        yield


def trace_step(
    step: Step | GraphedStep,
    device: Device,
    layers: Collection[SubLayer] = (),
    operators: bool = False,
) -> Trace:
    device.synchronize()
    # A collection would free older tensors, and the peak would come out that much too low.
    with collection_paused(), _session(device, operators) as profiler, _labelled(layers):
        step.run(_mark)
    events = profiler.kineto_results.events()
    own_memory = DeviceType.CUDA if device.type == "cuda" else DeviceType.CPU
    marks, changes, on_device, calls, launches = [], [], [], [], {}
    for event in events:
        name, kind = event.name(), event.device_type()
        if name == _MEMORY:
            if kind == own_memory:
                changes.append((event.start_ns(), event.nbytes()))
        elif kind == DeviceType.CUDA:
            if not event.is_user_annotation():
                on_device.append((name, *span_of(event), event.correlation_id()))
        elif name == _MARK:
            marks.append(event.start_ns())
        elif name.startswith(_LABEL):
            calls.append((*span_of(event), name.removeprefix(_LABEL)))
        elif name.startswith("cu") and "::" not in name:  # a call of CUDA's runtime or driver
            launches[event.correlation_id()] = event.start_ns()
    kernels = [Kernel(name, start, end, launches.get(call)) for name, start, end, call in on_device]
    marks.sort()
    changes.sort(key=lambda change: change[0])
    # Allocation events give an exact peak and leave the allocator's own peak counter alone.
    levels = list(accumulate((size for at, size in changes if at >= marks[0]), initial=0))
    forward = levels[: 1 + sum(marks[0] <= at <= marks[1] for at, _ in changes)]
    memory = max(levels), max(forward), forward[-1]
    return Trace(profiler, events, kernels, sorted(calls), marks, *memory)


def detach_profiler(device: Device) -> None:
    """Unloads CUPTI, which otherwise stays attached and slows every later launch by a quarter."""
    if device.type != "cuda" or "TEARDOWN_CUPTI" in os.environ:
        return
    # A session of its own, because the session that unloads CUPTI loses its kernels.
    with patch.dict(os.environ, TEARDOWN_CUPTI="1"), _session(device):
        pass
    # Kineto unloads from a thread, during some later CUDA call. Let that happen now.
    for _ in range(10):
        time.sleep(0.002)
        device.synchronize()


def profiler_in_use() -> bool:
    """Whether the caller has a profiler recording, or warming up, which ours would empty."""
    if torch.autograd.profiler._is_profiler_enabled or torch.autograd._profiler_enabled():
        return True
    return any(
        type(item) is torch.profiler.profile
        and item.current_action == torch.profiler.ProfilerAction.WARMUP
        for item in gc.get_objects()
    )
