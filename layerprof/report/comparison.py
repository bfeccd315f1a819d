"""The differences between two runs as tables with sentences, as CSV and as JSON."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from layerprof.report.cells import at_lengths, case_title, grouped, listing, number, relative_error
from layerprof.report.differences import (
    HOST_NOISE,
    Change,
    Difference,
    Trend,
    measured_in_common,
    within,
)
from layerprof.report.formats import as_markdown, as_text, csv_text
from layerprof.report.runs import facts
from layerprof.report.tables import Table
from layerprof.results.row import Row
from layerprof.spec.case import Case

_WORDS = {
    "time": {Trend.UP: "slower", Trend.DOWN: "faster"},
    "memory": {Trend.UP: "more", Trend.DOWN: "less"},
    "error": {Trend.UP: "worse", Trend.DOWN: "better"},
}
_FIGURES = {
    "step_ms": "step ms",
    "gpu_ms": "GPU ms",
    "launches": "launches",
    "peak_mib": "peak MiB",
    "error": "error",
}
_TEXT_COLUMNS = frozenset({"variant", "judged by", "status", *_WORDS})


def _word(aspect: str, change: Change | None) -> str:
    return _WORDS[aspect].get(change.trend, change.trend.value) if change else ""


def _percent(change: Change) -> str:
    return f"{change.ratio.value - 1:+.1%}" if math.isfinite(change.ratio.value) else ""


def _amounts(change: Change) -> tuple[str, str]:
    if change.figure == "launches":
        return f"{change.old:,}", f"{change.new:,}"
    write = relative_error if change.figure == "error" else number
    return write(change.old), write(change.new)


def _status(found: Difference) -> str:
    if not found.old or not found.new:
        return "vanished" if found.old else f"new, {found.row.status}"
    before, after = found.old.status, found.new.status
    return after if before == after else f"{before} -> {after}"


def _cells(found: Difference) -> dict[str, str]:
    time, memory = found.time, found.memory
    old, new = _amounts(time) if time else ("", "")
    moved = f" {_percent(memory)}" if memory and memory.trend is not Trend.SAME else ""
    return {
        "N": str(found.row.seq or ""),
        "variant": found.row.variant,
        "judged by": _FIGURES[time.figure] if time else "",
        "old": old,
        "new": new,
        "change": _percent(time) if time else "",
        "time": _word("time", time),
        "memory": _word("memory", memory) + moved,
        "error": _word("error", found.error),
        "status": _status(found),
    }


def _reasons(found: Difference) -> Iterator[str]:
    if not found.new:
        yield "missing from the new run"
    elif found.old and found.status_worsened:
        detail = f" ({found.new.detail.rstrip('.')})" if found.new.detail else ""
        yield f"was {found.old.status}, is now {found.new.status}{detail}"
    for change in (found.time, found.memory, found.error):
        if change and change.trend is Trend.UP:
            old, new = _amounts(change)
            yield f"{_FIGURES[change.figure]} rose from {old} to {new}"
            if change.figure == "step_ms" and found.old and found.old.gpu_ms and found.row.gpu_ms:
                yield f"GPU ms went from {number(found.old.gpu_ms)} to {number(found.row.gpu_ms)}"


def _host_moved(found: Difference) -> bool:
    """Whether a step that was judged by its GPU work changed by more than hosts differ."""
    if not (found.old and found.old.step_ms and found.row.step_ms and found.time):
        return False
    ratio = found.row.step_ms / found.old.step_ms
    explained = found.time.trend is (Trend.UP if ratio > 1 else Trend.DOWN)
    return found.time.figure != "step_ms" and not explained and not within(ratio, HOST_NOISE)


def _disturbed(row: Row | None) -> bool:
    return bool(
        row and row.conditions and (row.conditions.throttled or row.conditions.other_processes)
    )


def _named(found: Sequence[Difference]) -> str:
    return listing(d.row.variant for d in found) + at_lengths([d.row for d in found])


def _sentences(series: Sequence[Difference]) -> Iterator[str]:
    regressions = [found for found in series if found.is_regression]
    by_cause = grouped(regressions, lambda d: (d.row.variant, "; ".join(_reasons(d))))
    for (_, reasons), alike in by_cause.items():
        yield f"Regression in {_named(alike)}: {reasons}."
    slower = [d for d in regressions if d.time and d.time.trend is Trend.UP]
    if disturbed := [found for found in slower if _disturbed(found.new)]:
        yield (
            f"The card was throttled or shared during the new run of {_named(disturbed)}, which "
            "could explain it."
        )
    for found in filter(_host_moved, series):
        assert found.old
        yield (
            f"The step time of {_named([found])} went from {number(found.old.step_ms)} to "
            f"{number(found.row.step_ms)} ms, which its GPU work does not explain: the host, or "
            "the Python around the kernels, differs."
        )


def _case_tables(found: Sequence[Difference]) -> Iterator[Table]:
    for series in grouped(found, lambda d: d.row.series).values():
        series.sort(key=lambda d: d.row.seq or 0)
        records, sentences = [_cells(d) for d in series], list(_sentences(series))
        yield Table.of(case_title(series[0].row), records, sentences, _TEXT_COLUMNS)


def _runs(found: Sequence[Difference]) -> tuple[list[Row], list[Row]]:
    return [d.old for d in found if d.old], [d.new for d in found if d.new]


def _environment_changes(found: Sequence[Difference]) -> list[Table]:
    """One table of what differs, or none."""
    old, new = _runs(found)
    before, after = facts(old), facts(new)
    cells = [
        [name, *(listing(side.get(name, ["not set"])) for side in (before, after))]
        for name in before | after
        if before.get(name, {}).keys() != after.get(name, {}).keys()
    ]
    header = ["name", "old", "new"]
    table = Table("What differs in the environments", header, cells, [], frozenset(header))
    return [table] if cells and old and new else []


def _share_a_case(found: Sequence[Difference]) -> bool:
    return any(d.old and d.new for d in found)


def _why_disjoint(found: Sequence[Difference]) -> str:
    old, new = _runs(found)
    if not old or not new:
        return f": the {'new' if old else 'old'} one holds no results"
    apart = [
        axis
        for axis in (*Case.__struct_fields__, "variant")
        if {str(getattr(row, axis)) for row in old}.isdisjoint(str(getattr(r, axis)) for r in new)
    ]
    return f": they differ in {listing(apart)}" if apart else ""


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _summary(found: Sequence[Difference], least_effect: float) -> str:
    """The answer. It holds no text of the user's, so it reads the same in every format."""
    if not _share_a_case(found):
        return f"The runs have no case in common{_why_disjoint(found)}."
    if not measured_in_common(found):
        return "The new run measured none of the cases that the runs have in common."
    regressions = sum(d.is_regression for d in found)
    times = Counter(_word("time", d.time) for d in found if d.time)
    answer = _count(regressions, "regression") if regressions else "No regression"
    answer += f" in {_count(len(found), 'case')}, at a least effect of {100 * least_effect:g}%."
    if times:
        answer += f" Time: {', '.join(f'{n:,} {word}' for word, n in times.most_common())}."
    if times[Trend.UNCLEAR]:
        answer += "\nFor more samples, and fewer 'cannot tell', measure with --effort careful."
    return answer


def _aspect_fields(aspect: str, change: Change | None) -> dict[str, object]:
    ratio = [x if math.isfinite(x) else None for x in change.ratio] if change else [None] * 3
    fields: dict[str, object] = {
        aspect: _word(aspect, change) or None,
        f"{aspect}_old": change and change.old,
        f"{aspect}_new": change and change.new,
        f"{aspect}_ratio": ratio[0],
    }
    if aspect == "time":
        fields |= {
            "time_ratio_low": ratio[1],
            "time_ratio_high": ratio[2],
            "time_judged_by": change and change.figure,
        }
    return fields


def _record(found: Difference) -> dict[str, object]:
    """One line of CSV, or one object of JSON."""
    fields = {axis: getattr(found.row, axis) for axis in (*Case.__struct_fields__, "variant")}
    fields["regression"] = found.is_regression
    fields["status_old"] = found.old and found.old.status
    fields["status_new"] = found.new and found.new.status
    for aspect in _WORDS:
        fields |= _aspect_fields(aspect, getattr(found, aspect))
    return fields


def printed(found: Sequence[Difference], least_effect: float, format: str) -> tuple[str, str]:
    """The output, and what is said beside it where the output is for a program to read."""
    draw = as_markdown if format == "markdown" else as_text
    ending = [draw(_environment_changes(found)), _summary(found, least_effect)]
    if format in ("table", "markdown"):
        cases = draw(_case_tables(found)) if _share_a_case(found) else ""
        return "\n\n".join(filter(None, [cases, *ending])), ""
    records = [_record(difference) for difference in found]
    if format == "json":
        output = msgspec.json.encode(records).decode()
    else:
        output = csv_text([*records[:1], *(record.values() for record in records)])
    return output, "\n\n".join(filter(None, ending))
