"""Numbers and names as they are written in every table and sentence."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from layerprof.results.row import Row

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
_WIDEST_TIE = 1.1


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups in order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_series(rows: Iterable[Row]) -> list[list[Row]]:
    """Rows that belong in one table: one run on one device, differing in length and variant."""
    groups = grouped(rows, lambda row: (run_of(row), row.series))
    return [sorted(group, key=lambda row: row.seq or 0) for group in groups.values()]


def device_name(row: Row) -> str:
    return row.environment.device if row.environment else "unknown device"


def run_of(row: Row) -> tuple[str, ...]:
    """What tells one run from another, in words."""
    return row.label or "", device_name(row), "cold cache" if row.cold else ""


def number(value: float | None) -> str:
    """Three significant digits, or a whole number."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"


def relative_error(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1e}".replace("e-0", "e-").replace("e+00", "") if value else "0"


def is_close(ratio: float) -> bool:
    """Scattered samples give even a twofold gap an interval that reaches 1. That is no tie."""
    return 1 / _WIDEST_TIE <= ratio <= _WIDEST_TIE


def reads_as_tie(row: Row) -> bool:
    return bool(row.tie and row.speedup and is_close(row.speedup))


def speedup_cell(row: Row) -> str:
    if row.speedup is None:
        return ""
    if row.variant == row.baseline:
        return "baseline"
    if reads_as_tie(row):
        return "tie"
    if row.speedup_low is None or row.speedup_high is None:
        return f"{row.speedup:.2f}x ±?"
    reach = max(row.speedup - row.speedup_low, row.speedup_high - row.speedup, 0.01)
    if row.tie or reach > 0.2 * row.speedup:  # one number would hide too much
        return f"{row.speedup:.2f}x ({row.speedup_low:.2g}-{row.speedup_high:.2g})"
    return f"{row.speedup:.2f}x ±{reach:.2f}"


def kernel_name(name: str) -> str:
    """Without its return type, namespaces and arguments; a generic kernel goes by its functor."""
    if not name.startswith("void "):
        return name
    words = re.findall(r"([A-Za-z]\w*)[<(]", name.replace("(anonymous namespace)", ""))
    return next((word for word in words if not re.search("elementwise|gpu_kernel", word)), name)


def case_title(row: Row) -> str:
    parts = [
        row.layer if row.source == "user" else f"{row.layer} ({row.source})",
        row.mode,
        row.precision,
        f"batch {row.batch}" if row.batch != 1 else None,
        f"{row.mask} mask" if row.mask != "full" else None,
        " ".join(f"{key}={value}" for key, value in row.options.items()),
    ]
    return " · ".join(part for part in parts if part)


def series_title(row: Row) -> str:
    parts = [row.label, case_title(row), "cold cache" if row.cold else None, device_name(row)]
    return " · ".join(part for part in parts if part)


def listing(names: Iterable[object], most: int = 8) -> str:
    """`a`, `a and b`, `a, b and c`; without repeats."""
    distinct = [str(name) for name in dict.fromkeys(names)]
    if len(distinct) > most:
        distinct[most - 1 :] = [f"{len(distinct) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def at_lengths(rows: Sequence[Row]) -> str:
    """` at N=128 and 256`, or nothing where the rows have no length."""
    lengths = sorted({row.seq for row in rows if row.seq is not None})
    return f" at N={listing(lengths)}" if lengths else ""
