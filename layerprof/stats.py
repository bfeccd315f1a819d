"""Medians, intervals and ratios of timing samples. No sample is ever trimmed."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, linear_regression, median, stdev
from typing import NamedTuple

# Two-sided 95% quantiles of Student's t by sample count, for samples too few to use ranks.
_STUDENT = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
TIE_BAND = 0.01


class Interval(NamedTuple):
    """An estimate with its 95% interval. One sample gives an unbounded interval."""

    value: float
    low: float
    high: float

    @property
    def is_tie(self) -> bool:
        """Whether, as a ratio, this could be within 1% of 1."""
        return self.low <= 1 + TIE_BAND and self.high >= 1 / (1 + TIE_BAND)

    @property
    def is_close_call(self) -> bool:
        """Whether, as a ratio, it is a tie at twice this width and none at half of it."""
        return self._widened(2).is_tie and not self._widened(0.5).is_tie

    def _widened(self, times: float) -> "Interval":
        return Interval(*(self.value * (bound / self.value) ** times for bound in self))


def percentile(samples: Sequence[float], percent: float) -> float:
    ordered = sorted(samples)
    position = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


@cache
def _ranks_outside(count: int) -> int:
    """How many samples at each end can lie outside a 95% interval of the median (sign test)."""
    outside, tail = 0, 1 + count
    while 40 * tail <= 2**count:
        outside += 1
        tail += math.comb(count, outside + 1)
    return outside


def _bounds_of_median(samples: Sequence[float]) -> tuple[float, float]:
    count = len(samples)
    if count == 1:
        return -math.inf, math.inf
    if count in _STUDENT:
        reach = _STUDENT[count] * stdev(samples) / math.sqrt(count)
        return fmean(samples) - reach, fmean(samples) + reach
    ordered, outside = sorted(samples), _ranks_outside(count)
    return ordered[outside], ordered[-1 - outside]


def _around(middle: float, low: float, high: float) -> Interval:
    return Interval(middle, min(low, middle), max(high, middle))


def median_interval(samples: Sequence[float]) -> Interval:
    """The median of positive samples."""
    if len(samples) > max(_STUDENT):
        return _around(median(samples), *_bounds_of_median(samples))
    low, high = _bounds_of_median([math.log(sample) for sample in samples])
    return _around(median(samples), math.exp(low), math.exp(high))


def paired_difference(longer: Sequence[float], shorter: Sequence[float]) -> Interval:
    """The median difference between two series sampled in the same rounds."""
    differences = [a - b for a, b in zip(longer, shorter, strict=True)]
    return _around(median(differences), *_bounds_of_median(differences))


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Interval:
    """The ratio of two series sampled in the same rounds, in which slow drift cancels."""
    return median_interval([a / b for a, b in zip(numerators, denominators, strict=True)])


def unpaired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Interval:
    """The ratio of the medians of two series sampled at different times."""
    top, bottom = median_interval(numerators), median_interval(denominators)
    ratio = top.value / bottom.value
    if not top.low or not bottom.low:
        return Interval(ratio, 0.0, math.inf)
    down = math.hypot(math.log(top.value / top.low), math.log(bottom.high / bottom.value))
    up = math.hypot(math.log(top.high / top.value), math.log(bottom.value / bottom.low))
    return Interval(ratio, ratio / math.exp(down), ratio * math.exp(up))


def growth_exponent(lengths: Sequence[float], values: Sequence[float]) -> float | None:
    """The p of the best fit of `value = c * length**p`, or None without two distinct lengths."""
    points = [(math.log(n), math.log(v)) for n, v in zip(lengths, values, strict=True) if v > 0]
    if len({x for x, _ in points}) < 2:
        return None
    return linear_regression(*zip(*points, strict=True)).slope
