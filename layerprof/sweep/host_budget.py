"""On a CPU, keeps each series within a few minutes and within the host's memory."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from layerprof.results.row import GIB, Row, Status, unmeasured
from layerprof.spec.case import EFFORTS, Settings
from layerprof.spec.catalogue import LAYERS
from layerprof.spec.host import available_bytes
from layerprof.spec.messages import Job
from layerprof.stats import growth_exponent

_FEWEST_STEPS = 3  # a first call, one sample, and the pass that measures memory
_SHORTEST_PROBE = 24
_FURTHEST_GUESS = 4  # times the longest length seen
_MEMORY_MARGIN = 1.15


class Point(NamedTuple):
    seq: int
    seconds: float  # of one step of every variant
    mib: float


def extrapolate(
    lengths: Sequence[int], values: Sequence[float], seq: int, most: float, at_least: bool
) -> float:
    """From the two longest lengths. Growth steepens with length, so the estimate allows for more
    of it than was seen, and the lower bound for less."""
    seen = growth_exponent(lengths[-2:], values[-2:])
    if seen is None:
        exponent = 0.0 if at_least else most
    else:
        exponent = min(most, max(seen, 0) + (-0.4 if at_least else 0.4))
    return values[-1] * (seq / lengths[-1]) ** exponent


class HostBudget:
    def __init__(
        self,
        measure: Callable[[Job], list[Row]],
        clock: Callable[[], float] = time.monotonic,
        free_bytes: Callable[[], int] = available_bytes,
    ) -> None:
        self._measure, self._clock, self._free_bytes = measure, clock, free_bytes
        self._points: dict[Hashable, list[Point]] = defaultdict(list)
        self._spent: dict[Hashable, float] = defaultdict(float)
        self._unavailable: dict[Hashable, str | None] = {}

    def measure(self, job: Job) -> list[Row]:
        for probe in self._probes(job):
            if self._objection(job, at_least=True) or self._objection(probe):
                break
            if not any(row.step_ms for row in self._run(probe)):
                break
        if objection := self._objection(job):
            rows = unmeasured(job, *objection)
            for row in rows:  # what cannot run here at any length keeps its own reason
                if reason := self._unavailable.get((row.series, row.variant)):
                    row.status, row.detail = Status.UNAVAILABLE, reason
            return rows
        return self._run(replace(job, seconds=self._seconds_left(job)))

    def _seconds_left(self, job: Job) -> float:
        return EFFORTS[job.settings.effort].cpu_seconds - self._spent[job.case.series]

    def _probes(self, job: Job) -> list[Job]:
        """Halved lengths back to one that is known. A user's workload runs only where asked."""
        points, seq = self._points[job.case.series], job.case.seq or 0
        known = points[-1].seq if points else 0
        lengths: list[int] = []
        while job.case.layer in LAYERS and seq > 2 * known and seq // 2 >= _SHORTEST_PROBE:
            seq //= 2
            lengths.insert(0, seq)
        eager = tuple(dict.fromkeys(variant.uncompiled for variant in job.variants))
        return [
            Job(
                msgspec.structs.replace(job.case, seq=n),
                eager,
                "",
                Settings(check=False),
                seconds=0,
            )
            for n in lengths
        ]

    def _run(self, job: Job) -> list[Row]:
        began = self._clock()
        rows = self._measure(job)
        compiling = sum(row.first_call_s or 0 for row in rows if row.graph_breaks is not None)
        self._spent[job.case.series] += self._clock() - began - compiling
        for row in rows:
            if row.status == Status.UNAVAILABLE:
                self._unavailable[row.series, row.variant] = row.detail
        if measured := [row for row in rows if row.step_ms]:
            seconds = sum(row.step_ms or 0 for row in measured) / 1000
            mib = max(row.peak_mib or 0 for row in measured)
            self._points[job.case.series].append(Point(job.case.seq or 0, seconds, mib))
        return rows

    def _objection(self, job: Job, at_least: bool = False) -> tuple[Status, str] | None:
        points, seq = self._points[job.case.series], job.case.seq or 0
        if not points:
            return None
        lengths, seconds, mib = zip(*points, strict=True)
        is_far = seq > _FURTHEST_GUESS * lengths[-1]
        if is_far and job.case.layer not in LAYERS:
            return None
        needed, free = (
            extrapolate(lengths, mib, seq, 3, at_least) / 1024,
            self._free_bytes() / GIB,
        )
        if needed * _MEMORY_MARGIN > free:
            need = "far more" if is_far else f"about {needed:,.0f} GiB"
            return Status.OOM, f"skipped, since {free:,.0f} GiB are free and it would need {need}"
        step = extrapolate(lengths, seconds, seq, 3.3, at_least)
        if _FEWEST_STEPS * step > max(self._seconds_left(job), 1):
            cure = "use a GPU" + ", or --effort careful" * (job.settings.effort != "careful")
            taken = "too long" if is_far else f"about {step:,.0f} s"
            return (
                Status.UNAVAILABLE,
                f"skipped, since a step would take {taken} on this CPU; {cure}",
            )
        return None
