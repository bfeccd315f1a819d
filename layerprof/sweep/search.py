"""Chooses the lengths that `fit` tries, from the memory curve of those tried so far.

The curve says where tensors would fill the cap. An allocator gives up somewhat earlier, by an
amount that no curve shows. So each length is the median of a belief about the limit, which is
centred by the curve and cut to the range that the runs so far have left open.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from layerprof.report.limits import STEP, bracket
from layerprof.results.row import Status
from layerprof.spec.messages import Trial
from layerprof.stats import growth_exponent

MOST_RUNS = 8
LONGEST = 1_000_000
_STEEPEST = 3.0  # triangle attention's logits


class Waste(NamedTuple):
    """The share of the cap that is lost to fragments when a step fails: a guess, and its spread."""

    usual: float
    spread: float


GPU_WASTE, NO_WASTE = Waste(0.08, 0.05), Waste(0.0, 0.002)


def _belief(known: Sequence[Trial], waste: Waste) -> tuple[float, float]:
    """The centre and the scale of the limit's logarithm."""

    def growing(trial: Trial, total: float) -> float:
        return max(total - trial.fixed, 1.0)

    def distance(trial: Trial) -> float:
        full = growing(trial, trial.room * (1 - waste.usual))
        return math.log(full / growing(trial, trial.peak or 0))

    near = sorted(known, key=lambda trial: abs(distance(trial)))
    # Two lengths close together would show the steps of the curve rather than its slope.
    apart = [trial for trial in near if abs(math.log(trial.seq / near[0].seq)) > 0.05]
    pair, reach = [near[0], *apart[:1]], distance(near[0])
    seen = growth_exponent([t.seq for t in pair], [growing(t, t.peak or 0) for t in pair])
    # A run that fits gives a point on the curve, and one that fails does not; so err short.
    exponent = (_STEEPEST if reach > 0 else 2.0) if seen is None else max(seen, 0.25)
    share = near[0].room / growing(near[0], near[0].room)
    scale = math.hypot(waste.spread * min(share, 10), 0.1 * reach) / exponent
    return math.log(near[0].seq) + reach / exponent, scale


def _median(centre: float, scale: float, low: float, high: float) -> float:
    """Of a Cauchy belief, whose long tails make the steps grow when the curve has misled."""
    ends = (math.atan((math.log(end) - centre) / scale) for end in (low, high))
    return math.exp(centre + scale * math.tan(sum(ends) / 2))


def next_length(trials: Sequence[Trial], waste: Waste) -> int | None:
    fits, fails = bracket(trials)
    low, high = fits.seq if fits else 0, fails.seq if fails else LONGEST + STEP
    known, left = [trial for trial in trials if trial.peak], MOST_RUNS - len(trials)
    if high - low <= STEP or not left:
        return None
    if not known:  # less memory is the cure for running out of it, and is worth one try otherwise
        if fails and (fails.status == Status.UNAVAILABLE or _failed_twice(trials)):
            return None
        guess = high / 4
    elif fails and fails.status != Status.OOM:  # the curve knows nothing of this limit
        guess = (low + high) / 2
    else:
        guess = _median(*_belief(known, waste), low + STEP / 2, high - STEP / 2)
    length = round(guess / STEP) * STEP
    sure = STEP * 2 ** (left - 1)  # the widest range that halving would still close afterwards
    if high - low <= 2 * sure:
        length = min(max(length, high - sure), low + sure)
    return min(max(length, low + STEP), high - STEP)


def _failed_twice(trials: Sequence[Trial]) -> bool:
    return sum(trial.status != Status.OOM for trial in trials) > 1


def search(run: Callable[[int], Trial], start: int, waste: Waste) -> list[Trial]:
    trials = [run(max(STEP, start - start % STEP))]
    while length := next_length(trials, waste):
        trials.append(run(length))
    return trials
