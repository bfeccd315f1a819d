"""A watched loop as tables, ending with where the time goes."""

from collections.abc import Iterator, Sequence

from layerprof.report.cells import listing, number
from layerprof.report.tables import Table
from layerprof.results.row import OUTSIDE
from layerprof.stats import TIE_BAND
from layerprof.training.totals import MODEL, ModuleRow, RankReport, Totals

_MOST_TABLES = 4
_MOST_ROWS = 40
_TEXT_COLUMNS = frozenset({"module", "N", "device"})


def _cells(row: ModuleRow) -> dict[str, str]:
    return {
        "module": f"{row.module} [compiled]" if row.compiled else row.module,
        "calls": f"{round(row.calls, 1):g}" if row.calls else "",
        "fwd ms": number(row.forward_ms or None),
        "bwd ms": number(row.backward_ms or None),
        "redone": number(row.recompute_ms or None),
        "self ms": number(row.self_ms),
        "share": f"{row.share:.0%}",
        "kept MiB": number(row.saved_mib or None),
    }


def _place(row: ModuleRow) -> str:
    if row.module == OUTSIDE:
        name = "work outside the model"
    elif row.leaf:
        name = "the model" if row.module == MODEL else row.module
    else:
        name = f"the rest of {'the model' if row.module == MODEL else row.module}"
    return f"{name} ({row.self_ms / row.step_ms:.0%})"


def _sentences(rows: Sequence[ModuleRow], totals: Totals) -> Iterator[str]:
    if totals.is_first:
        yield "This is the only sample of its length, so it may include warm-up."
    if totals.recompute_ms:
        yield f"Recomputation takes {totals.recompute_ms / totals.step_ms:.0%} of the step."
    keeper = max(rows, key=lambda row: row.leaf * (row.saved_mib or 0))
    if keeper.leaf and keeper.saved_mib:
        yield f"{keeper.module} keeps the most for backward: {number(keeper.saved_mib)} MiB."
    first, *others = sorted(rows, key=lambda row: -row.self_ms)[:3]
    then = f", then {listing(map(_place, others))}" if others else ""
    yield f"The most time goes to {_place(first)}{then}."


def _length_table(report: RankReport, totals: Totals, fold: bool, names_rank: bool) -> Table:
    rows = list(report.rows(totals, fold))
    title = [
        f"rank {report.rank}" if names_rank else None,
        f"N={totals.length}" if totals.length else None,
        f"{number(totals.step_ms / totals.samples)} ms a step",
        f"mean of {totals.samples} samples" if totals.samples > 1 else "1 sample",
        report.device,
    ]
    heading = " · ".join(filter(None, title))
    if not rows:
        return Table(heading, [], [], ["None of the chosen modules was called."])
    sentences = list(_sentences(rows, totals))
    if fold and len(rows) > _MOST_ROWS:
        largest = set(sorted(rows, key=lambda row: -row.total_ms)[:_MOST_ROWS])
        sentences.insert(0, f"{len(rows) - _MOST_ROWS} smaller rows are in to_dataframe().")
        rows = [row for row in rows if row in largest]
    return Table.of(heading, [_cells(row) for row in rows], sentences, _TEXT_COLUMNS)


def _model_ms(report: RankReport) -> float:
    """Ranks wait for each other, so their whole steps take equally long and tell nothing."""
    busy = sum(totals.step_ms - totals.outside_ms for totals in report.totals)
    return busy / sum(totals.samples for totals in report.totals)


def slowest(reports: Sequence[RankReport]) -> RankReport | None:
    return max((report for report in reports if report.totals), key=_model_ms, default=None)


def _ranks_table(reports: Sequence[RankReport]) -> Table:
    records = [
        {
            "rank": str(report.rank),
            "N": listing((totals.length for totals in report.totals if totals.length), most=4),
            "in the model, ms": number(_model_ms(report)),
            "device": report.device,
        }
        for report in reports
    ]
    fastest, *_, last = sorted(reports, key=_model_ms)
    ratio = _model_ms(last) / _model_ms(fastest)
    gap = "within 1% of" if ratio < 1 + TIE_BAND else f"{ratio:.2f}x as long as"
    sentence = (
        f"Rank {last.rank} is the slowest: {number(_model_ms(last))} ms a step in the model, "
        f"{gap} rank {fastest.rank}."
    )
    return Table.of("Ranks", records, [sentence], _TEXT_COLUMNS)


def watch_tables(reports: Sequence[RankReport], fold: bool = True) -> list[Table]:
    """The ranks, then the most sampled lengths of the slowest. Empty if nothing was sampled."""
    if (report := slowest(reports)) is None:
        return []
    most_sampled = sorted(report.totals, key=lambda totals: -totals.samples)[:_MOST_TABLES]
    drawn = [
        _length_table(report, totals, fold, names_rank=len(reports) > 1 or report.rank > 0)
        for totals in sorted(most_sampled, key=lambda totals: totals.length or 0)
    ]
    notes = [note for each in reports for note in each.notes]
    if hidden := len(report.totals) - len(drawn):
        notes.append(f"to_dataframe() holds {hidden} more of the {len(report.totals)} lengths.")
    drawn[-1].sentences[:0] = dict.fromkeys(notes)
    sampled = [each for each in reports if each.totals]
    return [_ranks_table(sampled), *drawn] if len(sampled) > 1 else drawn
