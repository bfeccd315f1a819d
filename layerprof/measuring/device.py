"""The clock, caches and allocator of a CPU or a GPU, behind one interface."""

import time
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch

from layerprof.results.row import MIB
from layerprof.spec.errors import describe

_OUT_OF_MEMORY = (
    "out of memory",
    "Out of memory",
    "can't allocate memory",
    "bad_alloc",
    "_ALLOC_FAILED",
)


class DeviceFault(Exception):
    """The process can no longer be trusted to measure anything."""


def is_out_of_memory(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if any(sign in str(error) for sign in _OUT_OF_MEMORY):
            return True
        error = error.__cause__ or error.__context__
    return False


class Device:
    """A CPU."""

    type = "cpu"

    def __init__(self, device: torch.device) -> None:
        self.torch = device

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def mark(self) -> Any:
        """A moment on this device's timeline."""
        return time.perf_counter()

    def spans_ms(self, marks: list[Any]) -> list[float]:
        return [1000 * (end - start) for start, end in pairwise(marks)]

    def reserved(self) -> int:
        """Bytes that the allocator holds, used or not."""
        return 0

    def release_cache(self) -> None:
        """Returns the allocator's unused memory."""

    def check_health(self) -> None:
        try:
            self.synchronize()
        except RuntimeError as error:
            raise DeviceFault(describe(error)) from error

    def _cache_bytes(self) -> int:
        return 128 * MIB

    @cached_property
    def _cache_filler(self) -> torch.Tensor:
        return torch.zeros(2 * self._cache_bytes(), dtype=torch.uint8, device=self.torch)

    def flush_cache(self) -> None:
        self._cache_filler.add_(1)


class Gpu(Device):
    type = "cuda"

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def spans_ms(self, marks: list[Any]) -> list[float]:
        self.synchronize()
        return [start.elapsed_time(end) for start, end in pairwise(marks)]

    def reserved(self) -> int:
        return torch.cuda.memory_reserved(self.torch)

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def _cache_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.torch).L2_cache_size


def device_for(name: str | torch.device) -> Device:
    device = torch.device(name)
    if device.type != "cuda":
        return Device(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    return Gpu(torch.device("cuda", index))
