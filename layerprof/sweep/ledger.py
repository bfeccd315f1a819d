"""The rows of a run so far, on disk as soon as they exist, and what they spare later jobs."""

import threading
from collections.abc import Hashable, Iterable
from dataclasses import replace

from layerprof.results.files import ResultsFile
from layerprof.results.row import Environment, Row, Status
from layerprof.spec.errors import UsageError
from layerprof.spec.messages import Job


def _identity(environment: Environment) -> dict[str, str]:
    # Any Python 3.12 runs the same kernels.
    python = environment.versions.get("python", "").rpartition(".")[0]
    return {"the device": environment.device, **environment.versions, "python": python}


class Ledger:
    """Safe to use from several threads."""

    def __init__(self, file: ResultsFile | None, command: str) -> None:
        self._file, self._command = file, command
        self._lock = threading.Lock()
        self._rows: dict[Hashable, Row] = {}
        self._too_long: dict[Hashable, int] = {}  # the shortest length that did not fit
        self._remember(file.rows if file else [])

    @property
    def rows(self) -> list[Row]:
        with self._lock:
            return list(self._rows.values())

    def _remember(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._rows[row.key] = row
            if row.status == Status.OOM and row.seq:
                line = row.series, row.variant
                self._too_long[line] = min(row.seq, self._too_long.get(line, row.seq))

    def record(self, rows: list[Row]) -> None:
        for row in rows:
            row.command = self._command
        with self._lock:
            self._remember(rows)  # first, so that they are still shown if the disk is full
            if self._file:
                self._file.append(rows)

    def refuse_to_mix(self, environments: Iterable[Environment]) -> None:
        """Rows from another card or other libraries would be compared as if they were alike."""
        earlier = [_identity(row.environment) for row in self.rows if row.environment]
        for now in map(_identity, environments):
            if self._file and earlier and now not in earlier:
                then = earlier[0]
                name = next(key for key in then | now if then.get(key) != now.get(key))
                raise UsageError(
                    f"cannot resume {self._file.path}: {name} was {then.get(name, 'absent')} and "
                    f"is now {now.get(name, 'absent')}; use another --out, or --overwrite"
                )

    def is_done(self, job: Job) -> bool:
        return all((*job.case.case_key, variant.name) in self._rows for variant in job.variants)

    def what_remains(self, job: Job) -> tuple[Job | None, list[Row]]:
        """The part of a job that needs measuring, and the rows that need none."""
        case, missing, settled, baseline = job.case, [], [], []
        with self._lock:
            for variant in job.variants:
                limit = self._too_long.get((case.series, variant.name))
                if row := self._rows.get((*case.case_key, variant.name)):
                    # A speed-up needs the baseline in the same rounds, so it is timed again.
                    baseline += [variant] * (variant.name == job.baseline and bool(row.step_ms))
                elif limit and case.seq and case.seq > limit:
                    detail = f"not tried, since it did not fit at N={limit}"
                    settled.append(
                        Row.of(case, variant.name, Status.OOM, job.settings, detail=detail)
                    )
                else:
                    missing.append(variant)
        rest = replace(job, variants=(*baseline, *missing), companions=frozenset(baseline))
        return rest if missing else None, settled
