"""One device and its worker, which is restarted after a fault so that a fault costs one row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from layerprof.results.ready import Ready
from layerprof.results.row import REFERENCE_FAILED, Row, Status, unmeasured
from layerprof.spec.case import Case
from layerprof.spec.errors import CannotStart
from layerprof.spec.messages import Activity, Describe, Description, Job
from layerprof.sweep.plugins import opening
from layerprof.sweep.process import WorkerLost, WorkerProcess

_MOST_WARNINGS = 20


class Stopped(Exception):
    """The run was stopped from outside, so the worker's death is no finding."""


class Station:
    def __init__(self, device: str | None, timeout: float, wants_boltz: bool) -> None:
        self._opening = opening(device, wants_boltz)
        self._timeout = timeout
        self._worker: WorkerProcess | None = WorkerProcess(timeout)  # imports while we plan
        self._ready: Ready | None = None
        self._is_open = self._stopped = False
        self._printed: list[tuple[str | None, str]] = []
        self.on_activity: Callable[[Activity], None] = lambda _: None

    @property
    def ready(self) -> Ready:
        if self._ready is None:
            self._open()
        assert self._ready is not None
        return self._ready

    def _open(self) -> WorkerProcess:
        if self._worker is None:
            self._worker = WorkerProcess(self._timeout)
        if self._stopped:
            raise Stopped
        if not self._is_open:
            try:
                self._ready = self._worker.ask(self._opening)
            except WorkerLost as lost:
                raise Stopped if self._stopped else CannotStart(f"cannot start: {lost}") from None
            self._is_open = True
        return self._worker

    def ask(self, request: object) -> Any:
        """Raises WorkerLost after a fault; the next request then gets a new worker."""
        worker = self._open()
        worker.printed.clear()
        try:
            return worker.ask(request, self.on_activity)
        except WorkerLost:
            self.close()
            if self._stopped:
                raise Stopped from None
            raise
        finally:
            self._printed = worker.printed

    def describe(self, case: Case) -> Description | None:
        try:
            return self.ask(Describe(case))
        except WorkerLost:
            return None

    def measure(self, job: Job) -> list[Row]:
        """A row for each variant of the job, in order, whatever happens."""
        wanted = job.reported
        rows: dict[str, Row] = {}
        unchecked_because, excuses = None, 1
        while len(rows) < len(wanted):
            try:
                found = self.ask(job)
            except WorkerLost as lost:
                culprits = self._blame(job, lost)
                if lost.activity.phase == "fp32 reference" and job.settings.check:
                    unchecked_because = f"{REFERENCE_FAILED}: {lost}"
                    job = replace(job, settings=replace(job.settings, check=False))
                    continue
                if lost.activity.phase == "waiting" and excuses:  # it died between two jobs
                    excuses -= 1
                    continue
                found = [
                    r for r in unmeasured(job, lost.status, str(lost)) if r.variant in culprits
                ]
                job = replace(
                    job, variants=tuple(v for v in job.variants if v.name not in culprits)
                )
            for row in found:
                self._complete(row, unchecked_because)
                rows[row.variant] = row
        return [rows[name] for name in wanted]

    @staticmethod
    def _blame(job: Job, lost: WorkerLost) -> list[str]:
        running = lost.activity.variant
        names = [variant.name for variant in job.variants]
        if running in names:
            return [running]
        # The eager companion of a compiled variant, or work that serves them all.
        return [v.name for v in job.variants if v.uncompiled.name == running] or names

    def _complete(self, row: Row, unchecked_because: str | None) -> None:
        if unchecked_because and row.status == Status.UNCHECKED:
            row.detail = unchecked_because
        failed = row.step_ms is None and row.status != Status.UNAVAILABLE
        lines = [line for who, line in self._printed if who == row.variant or (failed and not who)]
        row.warnings += list(dict.fromkeys(lines))[-_MOST_WARNINGS:]

    def stop(self) -> None:
        """Ends whatever is running, from any thread."""
        self._stopped = True
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        worker, self._worker, self._is_open = self._worker, None, False
        if worker:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
