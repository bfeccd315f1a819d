"""Interleaved rounds of timing, and the rule that ends them."""

import random
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from layerprof.spec.case import Effort
from layerprof.stats import median_interval, paired_ratio

Key = TypeVar("Key", bound=Hashable)
Spans = Sequence[float]  # the phases of one step, in ms
_CAPS_FOR_CLOSE_CALL = 4


def _is_worth_settling(series: Sequence[Sequence[float]], seconds: float, effort: Effort) -> bool:
    """A few rounds call equals different, and real gaps ties, mostly by a narrow margin."""
    baseline, *others = series
    has_time = seconds < effort.seconds * (len(series) + _CAPS_FOR_CLOSE_CALL)
    return has_time and any(paired_ratio(baseline, other).is_close_call for other in others)


def reason_to_stop(series: Iterable[Sequence[float]], seconds: float, effort: Effort) -> str | None:
    """`series` holds each variant's step times so far, which took `seconds` to sample.

    The first variant is the baseline.
    """
    series = list(series)
    if not series:
        return "nothing left"
    rounds = len(series[0])
    if rounds >= effort.floor and not _is_worth_settling(series, seconds, effort):
        intervals = map(median_interval, series)
        if all(high - low <= 2 * effort.precision * middle for middle, low, high in intervals):
            return "precision"
        if seconds >= effort.seconds * len(series):
            return "time"
    return "rounds" if rounds >= effort.most_rounds else None


def sample_rounds(
    timers: Mapping[Key, Callable[[], Spans | None]],
    effort: Effort,
    seed: int,
    after_round: Callable[[int], bool] = lambda _: True,
    clock: Callable[[], float] = time.perf_counter,
) -> tuple[dict[Key, list[Spans]], str]:
    """Runs every timer once a round, in shuffled order. One that returns None has failed.

    `after_round` gets the number of rounds run, and returns false where the first was a warm-up.
    """
    samples: dict[Key, list[Spans]] = {key: [] for key in timers}
    shuffler, start, rounds_run = random.Random(seed), clock(), 0
    while True:
        for key in shuffler.sample(list(samples), len(samples)):
            if (spans := timers[key]()) is None:
                del samples[key]
            else:
                samples[key].append(spans)
        rounds_run += 1
        if not after_round(rounds_run):
            samples, start = {key: [] for key in samples}, clock()
            continue
        steps = ([sum(spans) for spans in taken] for taken in samples.values())
        if reason := reason_to_stop(steps, clock() - start, effort):
            return samples, reason
