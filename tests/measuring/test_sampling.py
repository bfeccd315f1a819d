import itertools

from layerprof.measuring.sampling import sample_rounds
from layerprof.spec.case import Effort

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

    def sample(self, **keywords):
        return sample_rounds(self.timers, EFFORT, 0, clock=lambda: self.now, **keywords)


def test_steady_steps_stop_at_the_floor():
    samples, reason = Bench(a=itertools.repeat(2), b=itertools.repeat(3)).sample()
    assert (reason, len(samples["a"]), len(samples["b"])) == ("precision", 5, 5)


def test_a_slow_noisy_step_still_gets_the_floor():
    samples, reason = Bench(a=itertools.cycle([5000, 9000])).sample()
    assert (reason, len(samples["a"])) == ("time", 5)


def test_one_noisy_variant_keeps_all_sampling_until_the_cap():
    samples, reason = Bench(a=itertools.repeat(1), b=itertools.cycle([1, 2])).sample()
    assert (reason, len(samples["a"])) == ("rounds", 50)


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
