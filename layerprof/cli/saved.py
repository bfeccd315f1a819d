"""The commands that read saved runs."""

import os
import sys
from pathlib import Path

from layerprof.results.files import read_rows
from layerprof.spec.collector import collection_paused
from layerprof.spec.errors import UsageError, choose
from layerprof.spec.values import positive_number


def show(output: str, aside: str) -> None:
    print(output)
    if aside:
        print(aside, file=sys.stderr)


def _fraction(percentage: str) -> float:
    text = percentage.strip()
    value = positive_number("--least-effect", text.removesuffix("%"))
    if value < 1 and not text.endswith("%"):
        raise UsageError(f"--least-effect is a percentage; write {100 * value:g}% or {value:g}%")
    return value / 100


@collection_paused()
def compare(old: Path, new: Path, /, *, least_effect: str = "5%", format: str = "table") -> int:
    """Say what changed between two saved runs. Exits 1 on a regression.

    A regression is a case that is slower, larger, less accurate, missing or newly failing.

    Parameters
    ----------
    old
        The results file to compare against.
    new
        The results file to judge.
    least_effect
        The smallest change that counts, as a percentage. Default: 5%.
    format
        table (the default), markdown, csv or json.
    """
    from layerprof.report.comparison import printed
    from layerprof.report.differences import differences, passes
    from layerprof.report.formats import FORMATS

    effect, format = _fraction(least_effect), choose("format", format, FORMATS)
    old_rows, new_rows = read_rows(old), read_rows(new)
    found = differences(old_rows, new_rows, effect)
    show(*printed(found, effect, format))
    return int(not passes(found))


@collection_paused()
def report(runs: list[Path], /, *, out: Path | None = None, format: str | None = None) -> int:
    """Make tables and charts from saved runs. Several runs are overlaid.

    Parameters
    ----------
    runs
        Results files.
    out
        A file to write: .html, .png, .svg, .md or .csv. Without it, the tables are printed.
    format
        How to print: table (the default), markdown, csv or json.
    """
    from layerprof.report.export import export
    from layerprof.report.formats import FORMATS, printable
    from layerprof.report.runs import read_runs

    rows = read_runs(runs)
    render = FORMATS[choose("format", format or "table", FORMATS)]
    if out:
        exists = os.path.exists(out)  # noqa: PTH110  it never raises
        if exists and any(out.samefile(run) for run in runs):
            raise UsageError(f"{out} is one of the runs; give --out another name")
        export(rows, out)
        print(f"Wrote {printable(str(out))}", file=sys.stderr)
    if format or not out:
        print(render(rows))
    return 0
