"""Rows as tables of text, each with its sentences. Every output format draws these."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from layerprof.report.attribution import what_to_attack
from layerprof.report.cells import (
    at_lengths,
    by_series,
    kernel_name,
    number,
    relative_error,
    series_title,
    speedup_cell,
)
from layerprof.report.verdict import verdicts
from layerprof.results.row import Part, Row

TEXT_COLUMNS = frozenset({"variant", "status", "sub-layer", "top kernel"})


@dataclass
class Table:
    title: str
    header: list[str]
    cells: list[list[str]]
    sentences: list[str] = field(default_factory=list)
    text_columns: frozenset[str] = TEXT_COLUMNS  # the others hold numbers, and align right

    @classmethod
    def of(
        cls,
        title: str,
        records: Sequence[dict[str, str]],
        sentences: list[str],
        text_columns: frozenset[str] = TEXT_COLUMNS,
    ) -> "Table":
        """Leaves out the columns that are empty throughout."""
        header = [name for name in records[0] if any(record[name] for record in records)]
        cells = [[record[name] for name in header] for record in records]
        return cls(title, header, cells, sentences, text_columns)


def _row_cells(row: Row) -> dict[str, str]:
    return {
        "N": str(row.seq or ""),
        "variant": row.variant,
        "step ms": number(row.step_ms),
        "fwd": number(row.forward_ms) if row.mode == "train" else "",
        "bwd": number(row.backward_ms),
        "GPU ms": number(row.gpu_ms),
        "peak MiB": number(row.peak_mib),
        "error": relative_error(row.error),
        "plain": relative_error(row.plain_error),
        "speed-up": speedup_cell(row),
        "status": row.status,
    }


def _part_cells(part: Part) -> dict[str, str]:
    return {
        "sub-layer": part.name,
        "fwd ms": number(part.forward_ms),
        "bwd ms": number(part.backward_ms),
        "redone": number(part.recompute_ms or None),
        "share": f"{part.share:.0%}",
        "kept MiB": number(part.saved_mib),
        "TFLOP/s": number(part.tflops),
        "GB/s": number(part.gb_per_s),
        "x floor": f"{part.total_ms / part.floor_ms:.1f}" if part.floor_ms else "",
        "top kernel": kernel_name(part.kernels[0].name)[:24] if part.kernels else "",
    }


def breakdown_table(row: Row) -> Table:
    title = f"Where the time of {row.variant} goes{at_lengths([row])}"
    records = [_part_cells(part) for part in row.breakdown]
    return Table.of(title, records, [what_to_attack(row)])


def series_table(rows: Sequence[Row]) -> Table:
    return Table.of(series_title(rows[0]), [_row_cells(row) for row in rows], verdicts(rows))


def tables(rows: Iterable[Row]) -> Iterator[Table]:
    for series in by_series(rows):
        yield series_table(series)
        yield from (breakdown_table(row) for row in series if row.breakdown)
