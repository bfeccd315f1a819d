"""What changed between two runs, case by case, and whether it is a regression."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from layerprof.results.row import FAILURES, Row, Status
from layerprof.stats import Interval, unpaired_ratio

LEAST_EFFECT = 0.05
# GPU time is one number a row. It repeats within 1%, so a ratio of two does within this.
GPU_TIME_NOISE = 1.015
# A step that keeps the GPU less busy than this waits for the host part of the time, and hosts
# differ by up to this factor.
FIRMLY_GPU_BOUND = 0.95
HOST_NOISE = 1.4
# Correct kernels differ in error by less than this factor, and errors below the floor are rounding.
MUCH_WORSE = 2.0
ERROR_FLOOR = 1e-6

_BADNESS = {
    Status.OK: 0,
    Status.UNCHECKED: 1,
    Status.FALLBACK: 2,
    Status.OOM: 3,
    Status.UNAVAILABLE: 3,
} | dict.fromkeys(FAILURES, 4)


class Trend(StrEnum):
    UP = "up"
    DOWN = "down"
    SAME = "same"
    UNCLEAR = "cannot tell"


class Change(NamedTuple):
    """One figure in both runs. Less is better for every figure."""

    figure: str  # the name of a field of Row
    old: float
    new: float
    ratio: Interval
    trend: Trend


@dataclass(slots=True)
class Difference:
    """One variant of one case. A Change is None where either run lacks the figure."""

    row: Row  # the new one, unless it vanished
    old: Row | None
    new: Row | None
    time: Change | None = None
    memory: Change | None = None
    error: Change | None = None

    @property
    def status_worsened(self) -> bool:
        return bool(self.old and self.new and _BADNESS[self.new.status] > _BADNESS[self.old.status])

    @property
    def is_regression(self) -> bool:
        if self.new is None or self.status_worsened:
            return True
        return any(c and c.trend is Trend.UP for c in (self.time, self.memory, self.error))


def within(ratio: float, factor: float) -> bool:
    return 1 / factor < ratio < factor


def trend(ratio: Interval, least_effect: float) -> Trend:
    """A verdict needs the whole interval on one side of the least effect."""
    above, below = 1 + least_effect, 1 / (1 + least_effect)
    if ratio.low > above:
        return Trend.UP
    if ratio.high < below:
        return Trend.DOWN
    return Trend.SAME if below <= ratio.low and ratio.high <= above else Trend.UNCLEAR


def _single(
    figure: str, old: Row, new: Row, least_effect: float, noise: float = 1.0, floor: float = 0.0
) -> Change | None:
    """The change in a figure that a row holds once, and that repeats within a factor of `noise`."""
    before, after = getattr(old, figure), getattr(new, figure)
    if before is None or after is None:
        return None
    top, bottom = max(after, floor), max(before, floor)
    value = 1.0 if top == bottom else top / bottom if bottom else math.inf
    ratio = Interval(value, value / noise, value * noise)
    return Change(figure, before, after, ratio, trend(ratio, least_effect))


def _step(old: Row, new: Row, least_effect: float) -> Change | None:
    if not old.step_ms or not new.step_ms:
        return None
    if not old.samples or not new.samples or old.host_bound:
        ratio = Interval(new.step_ms / old.step_ms, 0.0, math.inf)
    elif old.samples == new.samples:  # the very same measurement
        ratio = Interval(1.0, 1.0, 1.0)
    else:
        ratio = unpaired_ratio(new.samples.step_ms, old.samples.step_ms)
    return Change("step_ms", old.step_ms, new.step_ms, ratio, trend(ratio, least_effect))


def _time(old: Row, new: Row, least_effect: float) -> Change | None:
    step = _step(old, new, least_effect)
    gpu = _single("gpu_ms", old, new, least_effect, GPU_TIME_NOISE)
    if step is None or gpu is None:
        return step
    # The worse news decides; the GPU time is what is shown when the two agree.
    order = [Trend.UP, Trend.UNCLEAR, Trend.DOWN, Trend.SAME]
    both = filter(None, (gpu, _single("launches", old, new, least_effect)))
    work = min(both, key=lambda change: order.index(change.trend))
    median, partly_waiting = step.ratio.value, gpu.old < FIRMLY_GPU_BOUND * step.old
    if old.host_bound:
        # A clock that moves further than hosts differ has a say too.
        if median >= HOST_NOISE and work.trend is Trend.DOWN:
            return work._replace(trend=Trend.UNCLEAR)
        return gpu if median <= 1 / HOST_NOISE and gpu.trend is Trend.DOWN else work
    if step.trend is Trend.UNCLEAR:
        # One hiccup among five samples hides any change, and so does a wait for the host.
        medians_agree = gpu.trend is trend(Interval(median, median, median), least_effect)
        return gpu if medians_agree or (partly_waiting and gpu.trend is not Trend.SAME) else step
    host_explains = partly_waiting and work.trend is Trend.SAME and within(median, HOST_NOISE)
    if host_explains and step.trend is not Trend.SAME:
        return step._replace(trend=Trend.UNCLEAR)
    return step


def _error(old: Row, new: Row, least_effect: float) -> Change | None:
    change = _single("error", old, new, least_effect, floor=ERROR_FLOOR)
    if change and change.trend is not Trend.SAME and within(change.ratio.value, MUCH_WORSE):
        return change._replace(trend=Trend.UNCLEAR)
    return change


def _difference(old: Row, new: Row | None, least_effect: float) -> Difference:
    if new is None:
        return Difference(old, old, None)
    time, error = _time(old, new, least_effect), _error(old, new, least_effect)
    return Difference(new, old, new, time, _single("peak_mib", old, new, least_effect), error)


def differences(
    old: Iterable[Row], new: Iterable[Row], least_effect: float = LEAST_EFFECT
) -> list[Difference]:
    """Every case of either run. Where a run holds a case twice, the later row counts."""
    before, after = {row.key: row for row in old}, {row.key: row for row in new}
    known = [_difference(row, after.pop(key, None), least_effect) for key, row in before.items()]
    return known + [Difference(row, None, row) for row in after.values()]


def measured_in_common(found: Sequence[Difference]) -> bool:
    """Whether the new run has timed any case that the old one has."""
    return any(d.old and d.new and d.new.step_ms for d in found)


def passes(found: Sequence[Difference]) -> bool:
    return measured_in_common(found) and not any(d.is_regression for d in found)
