"""Saved runs: which of their rows count, what each run is called, and where it was measured."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from layerprof.report.cells import device_name, listing, number, run_of
from layerprof.report.tables import Table
from layerprof.results.files import read_rows
from layerprof.results.row import Row
from layerprof.spec.errors import UsageError


def latest(rows: Iterable[Row]) -> list[Row]:
    """Where one run holds a measurement twice, the later row counts."""
    return list({(run_of(row), row.key): row for row in rows}.values())


def read_runs(paths: Sequence[Path]) -> list[Row]:
    """The rows of all the files. Where labels do not tell the files apart, their names do."""
    runs = {path: latest(read_rows(path)) for path in paths}
    if empty := [path for path, rows in runs.items() if not rows]:
        raise UsageError(f"{empty[0]} holds no results")
    if len(runs) > 1:
        stems = Counter(path.stem for path in runs)
        labels = Counter(label for rows in runs.values() for label in {row.label for row in rows})
        for path, rows in runs.items():
            name = path.stem if stems[path.stem] == 1 else str(path)
            for row in rows:
                if not row.label:
                    row.label = name
                elif labels[row.label] > 1:
                    row.label = f"{row.label} ({name})"
    return [row for rows in runs.values() for row in rows]


def _row_facts(row: Row) -> dict[str, object]:
    facts: dict[str, object] = {}
    if place := row.environment:
        facts = {
            "device": place.device,
            "memory MiB": number(place.memory_mib),
            "compute capability": place.capability,
            "driver": place.driver,
            "processor": place.cpu,
            "threads": place.threads,
            "platform": place.platform,
            **place.versions,
            **place.variables,
        }
    return facts | {"effort": row.effort, "seed": row.seed, "cache": "cold" if row.cold else None}


def facts(rows: Iterable[Row]) -> dict[str, dict[str, list[str]]]:
    """What could explain a difference between runs: name -> value -> the runs that had it."""
    distinct = {
        msgspec.json.encode((row.label, row.environment, row.effort, row.seed, row.cold)): row
        for row in rows
    }
    found: dict[str, dict[str, list[str]]] = {}
    for row in distinct.values():
        for name, value in _row_facts(row).items():
            if value not in (None, ""):
                run = row.label or device_name(row)
                found.setdefault(name, {}).setdefault(str(value), []).append(run)
    return found


def environment_tables(rows: Sequence[Row]) -> list[Table]:
    """One line for each fact. A value that only some runs had is followed by their names."""
    everyone = {row.label or device_name(row) for row in rows}
    cells = []
    for name, values in facts(rows).items():
        said = (
            value if set(runs) == everyone else f"{value} ({listing(runs)})"
            for value, runs in values.items()
        )
        cells.append([name, listing(said)])
    header = ["name", "value"]
    return [Table("Environment", header, cells, text_columns=frozenset(header))] if cells else []


def commands(rows: Iterable[Row]) -> list[str]:
    """The commands that measure these rows again."""
    return list(dict.fromkeys(row.command for row in rows if row.command))
