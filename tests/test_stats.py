import math
import random

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerprof.stats import (
    growth_exponent,
    median_interval,
    paired_ratio,
    percentile,
    unpaired_ratio,
)

times = st.lists(st.floats(1e-3, 1e4), min_size=1, max_size=60)


@given(times, st.floats(0, 100))
def test_percentiles_agree_with_numpy(samples, percent):
    assert percentile(samples, percent) == pytest.approx(numpy.percentile(samples, percent))


@given(times)
def test_an_interval_holds_its_estimate(samples):
    value, low, high = median_interval(samples)
    assert low <= value <= high


@pytest.mark.parametrize("count", [2, 3, 5, 6, 9, 20, 101])
def test_intervals_cover_the_true_median_95_times_in_100(count):
    rng = random.Random(count)
    trials = [[rng.lognormvariate(0, 0.2) for _ in range(count)] for _ in range(2000)]
    covered = sum(low <= 1 <= high for _, low, high in map(median_interval, trials)) / 2000
    assert 0.935 <= covered <= 0.99


def test_pairing_sees_through_drift_that_hides_a_gain():
    drifting = [10, 14, 9, 20, 12, 17, 11]
    faster = [time / 1.05 for time in drifting]
    assert not paired_ratio(drifting, faster).is_tie
    assert unpaired_ratio(drifting, faster).is_tie


def test_a_sure_difference_under_one_percent_is_a_tie():
    assert paired_ratio([1.005] * 9, [1.0] * 9).is_tie
    assert not paired_ratio([1.02] * 9, [1.0] * 9).is_tie


def test_one_sample_bounds_nothing():
    assert unpaired_ratio([2.0], [1.0, 1.0, 1.0]) == (2.0, 0.0, math.inf)


@given(st.floats(0.5, 4))
def test_growth_exponent_recovers_a_power_law(power):
    lengths = [128, 256, 768]
    assert growth_exponent(lengths, [3 * n**power for n in lengths]) == pytest.approx(power)
