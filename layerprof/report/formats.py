"""Tables as terminal text, Markdown and HTML; rows as CSV and JSON. Users' text stays text."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter

import msgspec

from layerprof.report.tables import Table, tables
from layerprof.results.row import Row

WIDTH = 100
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)|^[#=+-]")
_NESTED = ("samples", "breakdown", "kernels", "warnings", "conditions", "environment")
# Cells have three digits, so a long report escapes the same few again and again.
_remembered = lru_cache(maxsize=2**14)


@_remembered
def printable(text: str) -> str:
    return _CONTROL.sub(" ", text)


def _aligned(table: Table) -> Iterator[str]:
    lines = [[printable(cell) for cell in line] for line in [table.header, *table.cells]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "
    pads = [str.ljust if name in table.text_columns else str.rjust for name in table.header]
    lines.insert(1, ["─" * width for width in widths])
    for line in lines:
        cells = (pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True))
        yield gap.join(cells).rstrip()


def wrapped(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def as_text(drawn: Iterable[Table]) -> str:
    blocks = []
    for table in drawn:
        blocks.append("\n".join([wrapped(table.title), *_aligned(table)]))
        blocks.append("\n".join(map(wrapped, table.sentences)))
    return "\n\n".join(filter(None, blocks))


def definitions(title: str, entries: Mapping[str, str]) -> str:
    """Terms in one column, and what is said of each in another."""
    width = max(map(len, entries)) + 4
    wrapper = textwrap.TextWrapper(WIDTH - width, break_on_hyphens=False, break_long_words=False)
    lines = [title]
    for term, text in entries.items():
        parts = [line for part in text.splitlines() for line in wrapper.wrap(printable(part))]
        lines.append(f"  {term}".ljust(width) + ("\n" + " " * width).join(parts))
    return "\n".join(lines)


@_remembered
def _markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def as_markdown(drawn: Iterable[Table]) -> str:
    blocks = []
    for table in drawn:
        rule = [":--" if name in table.text_columns else "--:" for name in table.header]
        header, *body = ([*map(_markdown_text, line)] for line in [table.header, *table.cells])
        blocks.append(f"**{_markdown_text(table.title)}**")
        blocks.append("\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *body]))
        blocks.append("\n".join(f"- {_markdown_text(text)}" for text in table.sentences))
    return "\n\n".join(filter(None, blocks))


@_remembered
def _html_cell(cell: str, tag: str, is_text: bool) -> str:
    return f'<{tag} style="text-align:{"left" if is_text else "right"}">{html.escape(cell)}</{tag}>'


def _html_line(table: Table, line: Sequence[str], tag: str) -> str:
    named = zip(table.header, line, strict=True)
    cells = [_html_cell(cell, tag, name in table.text_columns) for name, cell in named]
    status = line[-1] if tag == "td" and table.header[-1] == "status" else "ok"
    mark = "" if status == "ok" else f' data-status="{html.escape(status)}"'
    return f"<tr{mark}>{''.join(cells)}</tr>"


def as_html(drawn: Iterable[Table]) -> str:
    """A fragment, for a notebook or a page."""
    blocks = []
    for table in drawn:
        body = "".join(_html_line(table, line, "td") for line in table.cells)
        sentences = "".join(f"<li>{html.escape(text)}</li>" for text in table.sentences)
        blocks.append(
            f"<p><b>{html.escape(table.title)}</b></p><table><thead>"
            f"{_html_line(table, table.header, 'th')}</thead><tbody>{body}</tbody></table>"
            f"<ul>{sentences}</ul>"
        )
    return "\n".join(blocks)


def csv_cell(value: object) -> object:
    if isinstance(value, dict):
        value = " ".join(f"{key}={item}" for key, item in value.items())
    elif isinstance(value, list):
        value = "; ".join(value)
    # A spreadsheet would run such a cell as a formula.
    if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value


def csv_text(lines: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(csv_cell, line) for line in lines)
    return text.getvalue().removesuffix("\n")


def as_csv(rows: Sequence[Row]) -> str:
    columns = [name for name in Row.__struct_fields__ if name not in _NESTED]
    values = attrgetter(*columns)
    lines = ([*values(row), row.environment and row.environment.device] for row in rows)
    return csv_text([[*columns, "device"], *lines])


FORMATS: dict[str, Callable[[Sequence[Row]], str]] = {
    "table": lambda rows: as_text(tables(rows)),
    "markdown": lambda rows: as_markdown(tables(rows)),
    "csv": as_csv,
    "json": lambda rows: msgspec.json.encode(list(rows)).decode(),
}
