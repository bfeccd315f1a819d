"""Chooses the lengths that `fit` tries, from the memory curve of those tried so far.

The curve says where tensors would fill the cap. An allocator gives up somewhat earlier, by an
amount that no curve shows. So each length is the median of a belief about the limit, which is
centred by the curve and cut to the range that the runs so far have left open.
"""

import math
from bisect import bisect
from collections.abc import Callable, Sequence

from layerprof.report.limits import STEP, bracket
from layerprof.results.row import Status
from layerprof.spec.messages import Trial
from layerprof.stats import growth_exponent

MOST_RUNS = 8
LONGEST = 1_000_000
_STEEPEST = 3.0  # triangle attention's logits


# The shares of the cap that may be lost to fragments when a step fails. On an H100, Pairformer's
# variants lost from 1 to 17%.
Waste = Sequence[float]
GPU_WASTE: Waste = (0.0, 0.02, 0.05, 0.08, 0.11, 0.14, 0.18)
NO_WASTE: Waste = (0.0,)


def _belief(known: Sequence[Trial], waste: Waste) -> Callable[[float], float]:
    """Rises with the chance that the limit is below a length.

    It is a Cauchy distribution for each share of waste, since long tails make the steps grow
    when the curve has misled.
    """

    def growing(trial: Trial, total: float | None) -> float:
        return max((total or 0) - trial.fixed, 1.0)

    def reach(trial: Trial, lost: float = 0.0) -> float:
        return math.log(growing(trial, trial.room * (1 - lost)) / growing(trial, trial.peak))

    nearest, *others = sorted(known, key=lambda trial: abs(reach(trial)))
    # Two lengths close together would show the steps of the curve rather than its slope.
    pair = [nearest, *[t for t in others if abs(math.log(t.seq / nearest.seq)) > 0.05][:1]]
    seen = growth_exponent([t.seq for t in pair], [growing(t, t.peak) for t in pair])
    # A run that fits gives a point on the curve, and one that fails does not; so err short.
    exponent = (_STEEPEST if reach(nearest) > 0 else 2.0) if seen is None else max(seen, 0.25)
    centres = [math.log(nearest.seq) + reach(nearest, lost) / exponent for lost in waste]
    scale = (0.005 + 0.01 * abs(reach(nearest))) / exponent
    return lambda seq: sum(math.atan((math.log(seq) - centre) / scale) for centre in centres)


def _median(below: Callable[[float], float], low: int, high: int) -> int:
    half = (below(max(low, 1)) + below(high)) / 2
    return low + bisect(range(low + 1, high), half, key=below)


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
        guess = _median(_belief(known, waste), low, high)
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
