import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerprof.report.differences import Trend, differences, passes
from layerprof.results.row import Status
from tests.report.made_up import GPU_BOUND, HOST_BOUND, failed, row, run

seeds = st.integers(0, 10**6)


def judged(old, new, **options):
    (found,) = differences([old], [new], **options)
    return found


@given(seeds, seeds)
def test_a_rerun_raises_no_alarm(first, second):
    assert passes(differences(run(seed=first), run(seed=second)))


def test_a_file_is_the_same_layer_with_a_leading_dot():
    assert passes(differences([row(layer="./w.py:f")], [row(layer="w.py:f")]))


@given(seeds, seeds)
def test_a_tenth_slower_is_found_in_every_case_and_is_faster_the_other_way(first, second):
    old, new = run(seed=first), run(seed=second, step=1.1, gpu=1.1)
    assert {found.time.trend for found in differences(old, new)} == {Trend.UP}
    assert {found.time.trend for found in differences(new, old)} == {Trend.DOWN}
    assert passes(differences(new, old))


@given(st.lists(st.floats(1e-3, 1e5), min_size=1, max_size=15), st.floats(0.001, 1))
def test_any_samples_are_the_same_as_themselves(times, least_effect):
    same = row(times=times, gpu=None)
    assert judged(same, same, least_effect=least_effect).time.trend is Trend.SAME


@given(st.permutations(run(step=1.2) + run(mode="infer")))
def test_the_order_of_rows_does_not_count(new):
    found = differences(run() + run(mode="infer"), new)
    assert {(d.row.mode, d.row.seq, d.row.variant) for d in found if d.is_regression} == {
        ("train", 384, "torch"),
        ("train", 768, "torch"),
        ("train", 768, "cueq"),
    }


@pytest.mark.parametrize(
    ("seq", "change", "figure", "trend"),
    [
        (HOST_BOUND, {"step": 1.4}, "gpu_ms", Trend.SAME),
        (HOST_BOUND, {"gpu": 1.1}, "gpu_ms", Trend.UP),
        (HOST_BOUND, {"gpu": 1.05}, "gpu_ms", Trend.UNCLEAR),
        (HOST_BOUND, {"launches": 470}, "launches", Trend.UP),
        (HOST_BOUND, {"launches": 430}, "gpu_ms", Trend.SAME),
        (HOST_BOUND, {"launches": 200}, "launches", Trend.DOWN),
        (HOST_BOUND, {"launches": 200, "gpu": 1.2}, "gpu_ms", Trend.UP),
        (HOST_BOUND, {"step": 1.4, "gpu": None}, "step_ms", Trend.UNCLEAR),
        (GPU_BOUND, {"step": 1.1}, "step_ms", Trend.UP),
        (GPU_BOUND, {"step": 2.0}, "step_ms", Trend.UP),
        (GPU_BOUND, {"step": 1.03}, "step_ms", Trend.SAME),
        (GPU_BOUND, {"launches": 900}, "step_ms", Trend.SAME),
    ],
)
def test_what_time_is_judged_by(seq, change, figure, trend):
    time = judged(row(seq), row(seq, **change)).time
    assert (time.figure, time.trend) == (figure, trend)


@pytest.mark.parametrize(
    ("change", "trend"),
    [
        ({"step": 1.15}, Trend.SAME),
        ({"step": 1.3}, Trend.UNCLEAR),
        ({"step": 1.5}, Trend.UNCLEAR),
        ({"step": 2.0}, Trend.UP),
        ({"step": 1.3, "gpu": 1.1}, Trend.UP),
        ({"step": 1.3, "launches": 500}, Trend.UP),
    ],
)
def test_a_slower_host_alone_is_no_alarm_for_a_step_that_partly_waits(change, trend):
    old = row(step=1.15)
    assert not old.host_bound
    assert judged(old, row(seed=1, **change)).time.trend is trend


def test_gpu_time_settles_what_one_hiccup_hides():
    hiccup, slower = [29.5, 29.4, 29.6, 29.5, 45.0], [32.4, 32.5, 32.5, 32.6, 32.5]
    assert judged(row(times=hiccup), row(times=slower, gpu=1.1)).time.trend is Trend.UP
    assert judged(row(times=hiccup), row(times=slower)).time.trend is Trend.UNCLEAR


@pytest.mark.parametrize("times", [[20.0], [8.0, 13.0, 12.0, 20.0, 9.0]])
def test_few_or_scattered_samples_cannot_tell(times):
    found = judged(row(times=[10.0] * 5, gpu=None), row(times=times, gpu=None))
    assert found.time.trend is Trend.UNCLEAR
    assert not found.is_regression


def test_the_least_effect_is_settable():
    assert judged(row(), row(step=1.1), least_effect=0.2).time.trend is Trend.SAME
    assert judged(row(), row(step=1.03), least_effect=0.01).time.trend is Trend.UP


@pytest.mark.parametrize(
    ("aspect", "old", "new", "trend"),
    [
        ("memory", 100.0, 106.0, Trend.UP),
        ("memory", 100.0, 104.0, Trend.SAME),
        ("memory", 100.0, 50.0, Trend.DOWN),
        ("memory", 0.0, 0.0, Trend.SAME),
        ("memory", 0.0, 8.0, Trend.UP),
        ("error", 8e-3, 8.1e-3, Trend.SAME),
        ("error", 8e-3, 1e-2, Trend.UNCLEAR),
        ("error", 8e-3, 2e-2, Trend.UP),
        ("error", 8e-3, 1e-3, Trend.DOWN),
        ("error", 0.0, 3e-7, Trend.SAME),
        ("error", 0.0, 1e-3, Trend.UP),
    ],
)
def test_memory_and_error(aspect, old, new, trend):
    figure = {"memory": "peak_mib", "error": "error"}[aspect]
    found = judged(row(**{figure: old}), row(**{figure: new}))
    assert getattr(found, aspect).trend is trend
    assert found.is_regression == (trend is Trend.UP)


@pytest.mark.parametrize("status", [status for status in Status if status != Status.OK])
def test_leaving_ok_is_a_regression_and_returning_or_staying_is_not(status):
    assert judged(row(), failed(status=status)).is_regression
    assert not judged(failed(status=status), row()).is_regression
    assert not judged(failed(status=status), failed(status=status)).is_regression


def test_an_unchecked_case_that_stops_running_is_a_regression():
    assert judged(row(status=Status.UNCHECKED), failed()).is_regression


def test_a_vanished_case_fails_and_a_new_one_does_not():
    assert not passes(differences(run(), run()[1:]))
    assert passes(differences(run()[1:], run()))


def test_no_case_in_common_fails():
    assert not passes(differences([], run()))
    assert not passes(differences([], []))


def test_the_later_of_two_rows_counts():
    assert passes(differences([row()], [failed(), row()]))
    assert not passes(differences([row()], [row(), failed()]))
