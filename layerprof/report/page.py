"""A whole report as one HTML page that needs no other file, or as Markdown."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from layerprof import __version__
from layerprof.report.cells import by_series, case_title, device_name, listing
from layerprof.report.curves import by_chart, curves, is_sound
from layerprof.report.formats import as_html, as_markdown, printable
from layerprof.report.runs import commands, environment_tables
from layerprof.report.tables import Table, breakdown_table, series_table, tables
from layerprof.results.row import Row, Status


@dataclass
class _Section:
    """One chart, with the answers and tables of each run in it. Markup is already escaped."""

    title: str
    answers: list[tuple[str, list[str]]]
    growth: list[str]
    chart_markup: str
    tables_markup: str
    breakdowns_markup: str


def _inline_chart(rows: Sequence[Row]) -> str:
    from layerprof.report.charts import chart

    svg = chart(rows).to_bytes("svg").decode()
    return svg[svg.index("<svg") :]


def _breakdown(row: Row) -> Table:
    table = breakdown_table(row)
    return replace(table, title=f"{row.label} · {table.title}") if row.label else table


def _section(rows: Sequence[Row], charted: bool) -> _Section:
    runs = by_series(rows)
    drawn = [series_table(run) for run in runs]
    growths = ((c.name, c.growth(lambda p: f"^{p:.1f}")) for c in (curves(rows) if charted else ()))
    return _Section(
        title=case_title(rows[0]),
        answers=[
            (run[0].label or device_name(run[0]), table.sentences)
            for run, table in zip(runs, drawn, strict=True)
        ],
        growth=[f"{name}: {growth}" for name, growth in growths if growth],
        chart_markup=_inline_chart(rows) if charted else "",
        tables_markup=as_html(replace(table, sentences=[]) for table in drawn),
        breakdowns_markup=as_html(_breakdown(row) for run in runs for row in run if row.breakdown),
    )


def as_page(rows: Sequence[Row]) -> str:
    import jinja2

    from layerprof.report.charts import most_charts

    most = most_charts(rows)
    days = sorted({row.measured_at[:10] for row in rows if row.measured_at})
    failed = {row.status for row in rows if not is_sound(row)}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("layerprof.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        layers=listing((row.layer for row in rows), 4),
        devices=listing(map(device_name, rows), 4),
        days=" to ".join(dict.fromkeys(days[:1] + days[-1:])),
        statuses=[
            (
                status,
                count,
                "failed" if status in failed else "ok" if status == Status.OK else "doubt",
            )
            for status, count in Counter(row.status for row in rows).most_common()
        ],
        sections=[_section(own, index < most) for index, own in enumerate(by_chart(rows))],
        most_charts=most,
        environment_markup=as_html(environment_tables(rows)),
        commands=commands(rows),
        version=__version__,
    )


def as_markdown_page(rows: Sequence[Row]) -> str:
    blocks = [as_markdown([*tables(rows), *environment_tables(rows)])]
    # An indented block, unlike a fenced one, cannot be closed by what it holds.
    if code := "\n".join(f"    {printable(command)}" for command in commands(rows)):
        blocks += ["**To measure again**", code]
    return "\n\n".join(blocks)
