"""The outcome of one search for the longest input that fits."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerprof.results.row import Environment, Status
from layerprof.spec.case import Case
from layerprof.spec.messages import Trial

STEP = 8  # tokens between the two lengths of an answer
_RAN = (Status.OK, Status.FALLBACK, Status.UNCHECKED)


def bracket(trials: Sequence[Trial]) -> tuple[Trial | None, Trial | None]:
    """The longest that ran, and the shortest that did not."""
    ordered = sorted(trials, key=lambda trial: trial.seq)
    return (
        next((trial for trial in reversed(ordered) if trial.status in _RAN), None),
        next((trial for trial in ordered if trial.status not in _RAN), None),
    )


@dataclass(frozen=True)
class Limit:
    case: Case  # of any length
    variant: str
    cap: int
    environment: Environment
    trials: list[Trial]

    @property
    def longest(self) -> int | None:
        fits, _ = bracket(self.trials)
        return fits.seq if fits else None

    @property
    def decisive(self) -> Trial:
        """The run whose status is the answer's: running out of memory is what was looked for."""
        fits, fails = bracket(self.trials)
        return (
            fails if fails and (not fits or fails.status != Status.OOM) else fits or self.trials[0]
        )
