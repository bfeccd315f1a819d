"""Progress on stderr: a bar on a terminal, and a line for each case in a log."""

import sys
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from layerprof.report.formats import printable
from layerprof.spec.case import Case
from layerprof.spec.messages import Activity


def _name(case: Case) -> str:
    return printable(f"{case.layer} {case.mode}" + f" N={case.seq}" * bool(case.seq))


class Progress:
    def __init__(self) -> None:
        console = Console(stderr=True, force_jupyter=False)
        self._bar = Bar(
            BarColumn(24),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,  # drawing takes a core from the step that is being timed
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("starting the worker", total=None)

    def expect(self, cases: int) -> None:
        self._bar.update(self._task, total=cases)

    def watcher(self, case: Case) -> Callable[[Activity], None]:
        def show(activity: Activity) -> None:
            doing = printable(" ".join(filter(None, [activity.variant, activity.phase])))
            self._bar.update(self._task, description=f"{_name(case)}: {doing}")

        return show

    def finished(self, case: Case) -> None:
        self._bar.advance(self._task)
        if self._bar.disable:
            task = self._bar.tasks[0]
            print(f"[{task.completed}/{task.total}] {_name(case)}", file=sys.stderr)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
