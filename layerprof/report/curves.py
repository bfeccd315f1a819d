"""What a chart shows: one curve for each variant of each run, and how fast it grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from layerprof.report.cells import grouped, run_of
from layerprof.results.row import FAILURES, Row
from layerprof.stats import growth_exponent


@dataclass
class Curve:
    name: str
    variant: int  # its place among the chart's variants, and among its runs
    run: int
    rows: list[Row]  # in order of length

    def _growth(self, value: Callable[[Row], float | None]) -> float | None:
        rows = [row for row in self.rows if is_sound(row) and row.seq and row.seq > 0]
        if len(rows) < 3:  # two lengths may lie either side of a step, as where chunking begins
            return None
        return growth_exponent([row.seq or 0 for row in rows], [value(row) or 0 for row in rows])

    def growth(self, power: Callable[[float], str]) -> str:
        """`time N^2.4, memory N^2.0`, with each exponent written by `power`."""
        fits = {
            # The wait for the host is flat in N, and would hide how the work grows.
            "time": self._growth(lambda row: row.gpu_ms if row.host_bound else row.step_ms),
            "memory": self._growth(lambda row: row.peak_mib),
        }
        return ", ".join(f"{name} ∝ N{power(p)}" for name, p in fits.items() if p is not None)


def is_sound(row: Row) -> bool:
    """Whether a row was measured and is not known to be wrong."""
    return row.step_ms is not None and row.status not in FAILURES


def by_chart(rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that belong in one chart: they differ in length, variant and run alone."""
    return list(grouped(rows, lambda row: row.series).values())


def shared_run(rows: Sequence[Row]) -> list[str]:
    """The label, device and cache state of a chart's rows; empty for any in which they differ."""
    return [part[0] if len(set(part)) == 1 else "" for part in zip(*map(run_of, rows), strict=True)]


def curves(rows: Sequence[Row]) -> list[Curve]:
    """`rows` are those of one chart."""
    variants = {name: i for i, name in enumerate(dict.fromkeys(row.variant for row in rows))}
    runs = {run: i for i, run in enumerate(dict.fromkeys(map(run_of, rows)))}
    shared = shared_run(rows)
    found = []
    for (variant, run), own in grouped(rows, lambda row: (row.variant, run_of(row))).items():
        apart = ", ".join(part for part in run if part and part not in shared)
        own.sort(key=lambda row: row.seq or 0)
        name = f"{variant} ({apart})" if apart else variant
        found.append(Curve(name, variants[variant], runs[run], own))
    return sorted(found, key=lambda curve: (curve.variant, curve.run))
