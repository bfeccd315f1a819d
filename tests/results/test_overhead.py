import random

import pytest

from layerprof.report.verdict import verdicts
from layerprof.results.row import Row, Samples, Status
from layerprof.results.speedup import record_overhead
from layerprof.stats import paired_difference


def timed(variant, times, rounds_id="a"):
    samples = Samples(rounds_id=rounds_id, step_ms=times, forward_ms=times)
    return Row(layer="x", variant=variant, status=Status.OK, samples=samples)


@pytest.mark.parametrize("rounds", [3, 5, 8, 40])
def test_the_interval_holds_the_true_difference_whatever_the_drift(rounds):
    noise, held = random.Random(0), 0
    for _ in range(400):
        bare = [noise.uniform(100, 900) for _ in range(rounds)]
        found = paired_difference([time + noise.gauss(-2, 1) for time in bare], bare)
        assert found.high - found.low < 20
        held += found.low <= -2 <= found.high
    assert held >= 0.92 * 400


@pytest.mark.parametrize(
    ("extra_us", "sentence"),
    [
        ([20, 21, 22, 23, 24, 25, 26], "23.0 µs a step (95% interval 20.0 to 26.0)."),
        ([-3, -2, -1, 1, 2, 3, 4], "(95% interval -3.00 to 4.00), which cannot be told from none."),
        ([20], "20.0 µs a step, from a single round."),
    ],
)
def test_the_overhead_is_said_in_microseconds(extra_us, sentence):
    bare = timed("bare", [1.0 + n for n in range(len(extra_us))])
    row = timed("wrapped", [1.0 + n + extra / 1000 for n, extra in enumerate(extra_us)])
    record_overhead(row, bare)
    (said,) = verdicts([bare, row])
    assert said.startswith("Overhead of wrapped over bare: ") and said.endswith(sentence)


def test_rows_from_different_rounds_give_no_overhead():
    row = timed("wrapped", [2.0, 2.0])
    record_overhead(row, timed("bare", [1.0, 1.0], rounds_id="b"))
    assert row.overhead_us is None
