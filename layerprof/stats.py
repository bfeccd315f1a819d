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


def median_interval(samples: Sequence[float]) -> Interval:
    """The median of positive samples."""
    count, middle = len(samples), median(samples)
    if count == 1:
        return Interval(middle, 0.0, math.inf)
    if count in _STUDENT:
        logs = [math.log(sample) for sample in samples]
        reach = _STUDENT[count] * stdev(logs) / math.sqrt(count)
        low, high = math.exp(fmean(logs) - reach), math.exp(fmean(logs) + reach)
        return Interval(middle, min(low, middle), max(high, middle))
    ordered, outside = sorted(samples), _ranks_outside(count)
    return Interval(middle, ordered[outside], ordered[-1 - outside])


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
