"""The rows of a run so far, on disk as soon as they exist, and what they spare later jobs."""

import os
import shutil
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from layerprof.results.files import ResultsFile, read_rows
from layerprof.results.row import REFERENCE_FAILED, Environment, Row, Status
from layerprof.spec.errors import UsageError
from layerprof.spec.messages import Job
from layerprof.sweep.request import Sweep

# These say nothing lasting about a case: an install, a fix or more time can change them.
_TRANSIENT = frozenset({Status.UNAVAILABLE, Status.ERROR, Status.CRASHED, Status.TIMEOUT})


def _is_tried_again(row: Row) -> bool:
    lost_its_check = row.status == Status.UNCHECKED and REFERENCE_FAILED in (row.detail or "")
    return row.status in _TRANSIENT or lost_its_check


def _identity(environment: Environment) -> dict[str, str]:
    # Any Python 3.12 runs the same kernels.
    python = environment.versions.get("python", "").rpartition(".")[0]
    return {"the device": environment.device, **environment.versions, "python": python}


def _difference(then: Environment, now: Environment) -> str | None:
    """A library that is new makes none, since no earlier row can have used it."""
    later = _identity(now)
    for name, earlier in _identity(then).items():
        if later.get(name) != earlier:
            return f"{name} was {earlier} and is now {later.get(name, 'absent')}"
    return None


class Ledger:
    """Safe to use from several threads. `earlier` are rows that another file holds."""

    def __init__(self, file: ResultsFile | None, command: str, earlier: Iterable[Row] = ()) -> None:
        self._file, self._command = file, command
        self._lock = threading.Lock()
        self._rows: dict[Hashable, Row] = {}
        self._too_long: dict[Hashable, int] = {}  # the shortest length that did not fit
        self._environments: dict[Hashable, Environment] = {}
        self._replaced = False
        self.recorded = 0
        self._remember([*earlier, *(file.rows if file else [])])

    @property
    def rows(self) -> list[Row]:
        with self._lock:
            return list(self._rows.values())

    def _remember(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._rows[row.key] = row
            if row.environment:
                self._environments[tuple(_identity(row.environment).items())] = row.environment
            if row.status == Status.OOM and row.seq:
                line = row.series, row.variant
                self._too_long[line] = min(row.seq, self._too_long.get(line, row.seq))

    def _is_news(self, row: Row) -> bool:
        if (old := self._rows.get(row.key)) is None:
            return True
        if old.step_ms and not row.step_ms:  # a second try that fails takes no measurement away
            return False
        return _is_tried_again(old) and (old.status, old.detail) != (row.status, row.detail)

    def record(self, rows: Iterable[Row]) -> None:
        with self._lock:
            news = list(filter(self._is_news, rows))
            for row in news:
                row.command = self._command
                self._replaced |= row.key in self._rows
            self._remember(news)  # first, so that they are still shown if the disk is full
            self.recorded += len(news)
            if self._file:
                self._file.append(news)

    def drop_replaced_lines(self) -> None:
        """Leaves one line for a case that was tried again. Nothing may be recorded afterwards."""
        if not (self._file and self._replaced):
            return
        path = self._file.path.resolve()
        lines = [line for line in path.read_bytes().splitlines(keepends=True) if line.strip()]
        rows = read_rows(path)
        last = {row.key: row for row in rows}
        kept = [row is last[row.key] or not _is_tried_again(row) for row in rows]
        draft = path.with_name(f".{path.name}.new")
        try:
            with draft.open("wb") as file:
                file.writelines(line for line, keep in zip(lines, kept, strict=True) if keep)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def mismatch(self, now: Environment) -> str | None:
        """Rows from another card or other libraries would be compared as if they were alike."""
        with self._lock:
            found = (_difference(then, now) for then in self._environments.values())
            return next(filter(None, found), None)

    def refuse_to_mix(self, environments: list[Environment], out: Path | None) -> None:
        if len(cards := sorted({environment.device for environment in environments})) > 1:
            raise UsageError(
                f"--device names different cards ({' and '.join(cards)}); give each its own run"
            )
        if difference := self.mismatch(environments[0]):
            raise UsageError(
                f"cannot resume {out}: {difference}; use another --out, or --overwrite"
            )

    def _settled(self, job: Job, variant: str) -> Row | None:
        row = self._rows.get((*job.case.case_key, variant))
        return None if row is None or _is_tried_again(row) else row

    def lacking(self, job: Job) -> list[str]:
        """The job's variants that have no row, or one that is worth another try."""
        return [name for name in job.reported if not self._settled(job, name)]

    def failed_before(self, job: Job) -> bool:
        return all((*job.case.case_key, name) in self._rows for name in job.reported)

    def what_remains(self, job: Job) -> tuple[Job | None, list[Row]]:
        """The part of a job that needs measuring, and the rows that need none."""
        case, missing, skipped, baseline = job.case, [], [], []
        with self._lock:
            for variant in job.variants:
                limit = self._too_long.get((case.series, variant.name))
                if row := self._settled(job, variant.name):
                    # A speed-up needs the baseline in the same rounds, so it is timed again.
                    baseline += [variant] * (variant.name == job.baseline and bool(row.step_ms))
                elif limit and case.seq and case.seq > limit:
                    detail = f"not tried, since it did not fit at N={limit}"
                    skipped.append(
                        Row.of(case, variant.name, Status.OOM, job.settings, detail=detail)
                    )
                else:
                    missing.append(variant)
        rest = replace(job, variants=(*baseline, *missing), companions=frozenset(baseline))
        return rest if missing else None, skipped


@contextmanager
def open_ledger(sweep: Sweep) -> Iterator[Ledger]:
    if sweep.out is None:
        yield Ledger(None, sweep.command)
        return
    with ResultsFile(sweep.out, sweep.existing) as file:
        if file.rows and sweep.settings.cold not in {row.cold for row in file.rows}:
            had = "without" if sweep.settings.cold else "with"
            raise UsageError(f"cannot resume {sweep.out}: its rows were measured {had} --cold")
        ledger = Ledger(file, sweep.command)
        try:
            yield ledger
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(
                f"No row was finished, so {sweep.out} holds the earlier run."
                if file.awaits_overwriting
                else f"Finished rows are in {sweep.out}; --resume measures the rest."
            )
            raise
        finally:
            with suppress(OSError):  # on a full disk both lines stay, and the later one counts
                ledger.drop_replaced_lines()
