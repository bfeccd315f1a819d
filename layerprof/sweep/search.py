"""Chooses the lengths that `fit` tries, from the memory curve of those tried so far.

The curve says where tensors would fill the cap. An allocator gives up somewhat earlier, by an
amount that no curve shows. So each length is the median of a belief about the limit, which is
centred by the curve and cut to the range that the runs so far have left open. Where tensors grow
alike their fragments do too, so what the allocator reserved in a run also points to a length.
"""

import math
from bisect import bisect
from collections.abc import Callable, Sequence

from layerprof.results.limit import STEP, bracket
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


def _belief(trials: Sequence[Trial], waste: Waste) -> Callable[[float], float]:
    """Rises with the chance that the limit is below a length.

    It is a Cauchy distribution for each share of waste, since long tails make the steps grow
    when the curve has misled, and a narrow one for each length that the allocator points to.
    """
    known = [trial for trial in trials if trial.peak]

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

    def filled_by(size: int | None, at: Trial) -> tuple[float, float]:
        gap = math.log(growing(nearest, at.room) / growing(nearest, size))
        return math.log(at.seq) + gap / exponent, (1e-4 + 0.003 * abs(gap)) / exponent

    # A hint is one guess among the rest: an allocator that runs short makes do with less than it
    # took unpressed, and a step that was refused might have gone on to ask for more.
    guesses = [(centre, scale) for centre in centres]
    if unpressed := max((t for t in known if t.reserved), key=lambda t: t.seq, default=None):
        guesses.append(filled_by(nearest.peak, nearest))  # many single layers lose next to nothing
        if (hint := filled_by(unpressed.reserved, unpressed))[0] > min(centres):
            guesses.append(hint)
    _, fails = bracket(trials)
    if fails and fails.reserved:
        hint = filled_by(fails.reserved, fails)
        if hint[0] < max(centres) + scale:
            guesses.append(hint)
    return lambda seq: sum(math.atan((math.log(seq) - centre) / width) for centre, width in guesses)


def _median(below: Callable[[float], float], low: int, high: int) -> int:
    half = (below(max(low, 1)) + below(high)) / 2
    return low + bisect(range(low + 1, high), half, key=below)


def next_length(trials: Sequence[Trial], waste: Waste) -> int | None:
    fits, fails = bracket(trials)
    low, high = fits.seq if fits else 0, fails.seq if fails else LONGEST + STEP
    left = MOST_RUNS - len(trials)
    if high - low <= STEP or not left:
        return None
    if not any(trial.peak for trial in trials):
        # Less memory is the cure for running out of it, and is worth one try otherwise.
        if fails and (fails.status == Status.UNAVAILABLE or _failed_twice(trials)):
            return None
        guess = high / 4
    elif fails and fails.status != Status.OOM:  # the curve knows nothing of this limit
        guess = (low + high) / 2
    else:
        guess = _median(_belief(trials, waste), low, high)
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
