import itertools
import random

from layerprof.measuring.sampling import sample_rounds
from layerprof.spec.case import EFFORTS, Effort
from layerprof.stats import paired_ratio

EFFORT = Effort(floor=5, precision=0.02, seconds=1.0, cpu_seconds=0, most_rounds=50)


class Bench:
    """Variants whose steps take made-up times, on a clock that only they advance."""

    def __init__(self, **step_ms):
        self.now, self.order = 0.0, []
        self.timers = {name: self._timer(name, iter(times)) for name, times in step_ms.items()}

    def _timer(self, name, times):
        def timer():
            self.order.append(name)
            if (ms := next(times)) is None:
                return None
            self.now += ms / 1000
            return [ms / 4, 3 * ms / 4]

        return timer

    def sample(self, effort=EFFORT, **keywords):
        return sample_rounds(self.timers, effort, 0, clock=lambda: self.now, **keywords)


def test_steady_steps_stop_at_the_floor():
    samples, reason = Bench(a=itertools.repeat(2), b=itertools.repeat(3)).sample()
    assert (reason, len(samples["a"]), len(samples["b"])) == ("precision", 5, 5)


def test_a_slow_noisy_step_still_gets_the_floor():
    samples, reason = Bench(a=itertools.cycle([5000, 9000])).sample()
    assert (reason, len(samples["a"])) == ("time", 5)


def test_one_noisy_variant_keeps_all_sampling_until_the_cap():
    samples, reason = Bench(a=itertools.repeat(1), b=itertools.cycle([1, 2])).sample()
    assert (reason, len(samples["a"])) == ("rounds", 50)


def test_a_close_call_is_sampled_until_it_is_settled():
    drifting = itertools.chain([10.12, 10.15, 10.2, 10.25, 10.3], itertools.repeat(10))
    samples, reason = Bench(a=itertools.repeat(10), b=drifting).sample()
    assert reason == "precision"
    assert len(samples["a"]) > 5


def test_a_close_call_that_never_settles_ends_after_four_more_caps():
    bench = Bench(a=itertools.repeat(100), b=itertools.cycle([101, 103, 103, 105]))
    samples, _ = bench.sample(Effort(floor=5, precision=0.02, seconds=0.25, cpu_seconds=0))
    assert len(samples["a"]) == 8  # 1.5 s


def share_of_ties(gap, runs=500):
    noise, ties = random.Random(0), 0
    for _ in range(runs):
        a, b = (iter(lambda ms=ms: ms * noise.lognormvariate(0, 0.08), 0) for ms in (45, 45 * gap))
        samples, _ = Bench(a=a, b=b).sample(EFFORTS["normal"])
        ties += paired_ratio(*([sum(spans) for spans in samples[n]] for n in "ab")).is_tie
    return ties / runs


def test_noisy_equals_nearly_always_tie_and_a_real_gap_seldom_does():
    assert share_of_ties(1) >= 0.985
    assert share_of_ties(1.2) <= 0.25


def test_every_round_runs_each_variant_once_in_changing_order():
    bench = Bench(**{name: itertools.cycle([1, 2]) for name in "abc"})
    bench.sample()
    rounds = ["".join(bench.order[n : n + 3]) for n in range(0, len(bench.order), 3)]
    assert all(sorted(order) == ["a", "b", "c"] for order in rounds)
    assert len(set(rounds)) == 6


def test_outliers_are_kept():
    samples, _ = Bench(a=itertools.chain([1, 1, 400], itertools.repeat(1))).sample()
    assert [100, 300] in samples["a"]


def test_a_failing_variant_leaves_and_the_rest_go_on():
    samples, _ = Bench(a=itertools.repeat(1), b=[1, 1, None]).sample()
    assert list(samples) == ["a"]
    assert len(samples["a"]) == 5


def test_a_warm_up_round_is_dropped_for_every_variant():
    bench = Bench(a=itertools.chain([99], itertools.repeat(4)))
    samples, _ = bench.sample(after_round=lambda number: number > 1)
    assert samples["a"] == [[1, 3]] * 5
