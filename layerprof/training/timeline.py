"""A step cut into stretches, each with one owner. Marking a cut never waits for the device."""

import time
from bisect import bisect_left
from collections import defaultdict
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from layerprof.training.targets import Target


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    RECOMPUTE = 2
    BOOKKEEPING = 3  # our own, which is left out of every figure


Path = tuple[Target, ...]  # the calls that are open, outermost first
Owner = tuple[Path, Phase]
NOBODY: Owner = ((), Phase.FORWARD)
BOOKKEEPING: Owner = ((), Phase.BOOKKEEPING)


class HostClock:
    is_costly = False  # whether a stamp takes time that a step would notice

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def stamp(self) -> Any:
        return time.perf_counter()

    def has_passed(self, stamp: Any) -> bool:
        return True

    def gaps_ms(self, stamps: list[Any]) -> list[float]:
        return [1e3 * (end - start) for start, end in pairwise(stamps)]

    def early_gaps_ms(self, stamps: list[Any]) -> list[float]:
        """The first gaps, as many as can be read while the device is busy with later work."""
        return []


class EventClock(HostClock):
    """Stamps are CUDA events, which are used again once they have been read."""

    is_costly = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._spare: list[torch.Event] = []
        # What torch.cuda and torch.accelerator call, without their checks: a step makes hundreds.
        self._is_capturing = torch._C._cuda_isCurrentStreamCapturing
        self._current_stream = partial(torch._C._accelerator_getStream, device.index)

    def stamp(self) -> torch.Event | None:
        stream = self._current_stream()
        # A captured event has no time. The default stream, number 0, is never captured.
        if stream.stream_id and self._is_capturing():
            return None
        event = self._spare.pop() if self._spare else torch.Event(self.device, enable_timing=True)
        event.record(stream)
        return event

    def has_passed(self, stamp: torch.Event) -> bool:
        return not self._is_capturing() and stamp.query()

    def _read(self, stamps: list[torch.Event]) -> list[float]:
        """Raises if one has not passed yet, maybe on another stream than the last."""
        gaps = [start.elapsed_time(end) for start, end in pairwise(stamps)]
        self._spare += stamps[:-1]
        return [gap if gap > 0 else 0.0 for gap in gaps]

    def gaps_ms(self, stamps: list[torch.Event]) -> list[float]:
        try:
            return self._read(stamps)
        except RuntimeError:
            for stamp in stamps:
                stamp.synchronize()
            return self._read(stamps)

    def early_gaps_ms(self, stamps: list[torch.Event]) -> list[float]:
        passed = bisect_left(stamps, True, key=lambda stamp: not self.has_passed(stamp))
        try:
            return self._read(stamps[:passed])
        except RuntimeError:
            return []


class Timeline:
    def __init__(self, clock: HostClock) -> None:
        self.clock = clock
        self.owner = NOBODY
        self.untimed: frozenset[Target] = frozenset()  # their own time will be thrown away
        self._is_untimed = False
        self._stamps: list[Any] = []
        self._owners: list[Owner] = []
        self._gaps: list[float] = []  # of the first owners, whose stamps are gone
        self.mark()

    def __len__(self) -> int:
        return len(self._owners)

    def mark(self) -> None:
        if (stamp := self.clock.stamp()) is not None:
            self._stamps.append(stamp)
            self._owners.append(self.owner)

    def hand_to(self, owner: Owner) -> None:
        if owner != self.owner:
            self.owner, path, was_untimed = owner, owner[0], self._is_untimed
            self._is_untimed = bool(path) and path[-1] in self.untimed
            if not (was_untimed and self._is_untimed):
                self.mark()

    def is_readable(self) -> bool:
        return not self._stamps or self.clock.has_passed(self._stamps[-1])

    def read_ahead(self) -> None:
        """Reads what has passed. It costs nothing while the device still has work queued."""
        gaps = self.clock.early_gaps_ms(self._stamps)
        self._gaps += gaps
        del self._stamps[: len(gaps)]

    def read(self) -> dict[Owner, float]:
        """Milliseconds by owner. Waits for the device unless `is_readable`, and works once."""
        spent: dict[Owner, float] = defaultdict(float)
        gaps = self._gaps + self.clock.gaps_ms(self._stamps)
        for owner, gap in zip(self._owners, gaps, strict=False):
            spent[owner] += gap
        spent.pop(BOOKKEEPING, None)
        self._stamps, self._owners, self._gaps = [], [], []
        return spent
