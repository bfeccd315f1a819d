"""One task of a job array: its share of the cases, and what it runs on its node."""

import pickle
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layerprof.report.cells import grouped
from layerprof.results.files import ResultsFile, WriteError
from layerprof.results.row import Row
from layerprof.spec.case import Case
from layerprof.spec.errors import CannotStart, UsageError
from layerprof.spec.messages import Open
from layerprof.spec.variants import set_backend
from layerprof.sweep.ledger import Ledger
from layerprof.sweep.plugins import use_plugins
from layerprof.sweep.request import Sweep
from layerprof.sweep.running import run_here

_MOST_TASKS_UNASKED = 16


def share_out(cases: Sequence[Case], tasks: int | None) -> list[list[Case]]:
    """A series stays in one task, to stop where memory runs out, unless there are more tasks."""
    units = list(grouped(cases, lambda case: case.series).values())
    if tasks and tasks > len(units):
        units = [[case] for case in cases]
    count = min(tasks or _MOST_TASKS_UNASKED, len(units))
    return [[case for unit in units[first::count] for case in unit] for first in range(count)]


@dataclass(frozen=True)
class Task:
    sweep: Sweep
    cases: list[Case]
    earlier: list[Row]
    users_code: Open  # its plugins and registered backends
    part: Path  # a results file of its own, since appends from two nodes can interleave

    def __call__(self) -> str | None:
        """Returns why it could not finish."""
        # submitit ignores SIGTERM, so a cancelled task would go on until Slurm kills it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            use_plugins(self.users_code.plugins)
            if pickled := self.users_code.user_backends:
                for (operation, name), backend in pickle.loads(pickled).items():
                    set_backend(name, operation, backend)
            with ResultsFile(self.part, "resume") as file:  # Slurm reruns a task that it preempts
                run_here(self.sweep, Ledger(file, self.sweep.command, self.earlier), self.cases)
        except (UsageError, CannotStart, WriteError) as error:
            return str(error)
        return None
