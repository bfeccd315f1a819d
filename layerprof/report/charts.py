"""Rows as a figure: time, memory and speed-up against length, one strip for each series."""

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from layerprof.report import panels
from layerprof.report.cells import at_lengths, case_title, grouped, listing
from layerprof.report.curves import Curve, by_chart, curves, is_sound, shared_run
from layerprof.report.panels import INK, MUTED, RED, plain
from layerprof.report.runs import latest
from layerprof.results.row import Row, Status
from layerprof.spec.errors import UsageError

MOST_CURVES = 16
# Inches.
WIDTH, MARGIN, TITLE, PANEL, BELOW_PANEL, LINE = 11.5, 0.15, 0.78, 2.55, 0.52, 0.19

_RAISED = str.maketrans("0123456789.-", "⁰¹²³⁴⁵⁶⁷⁸⁹·⁻")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a label such as $x$ stays text
    "text.usetex": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 9,
    "text.color": INK,
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": MUTED,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "grid.color": "#e4e7eb",
    "hatch.linewidth": 0.7,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "svg.fonttype": "none",
    "svg.hashsalt": "layerprof",  # the same rows give the same file
}


class Chart(Figure):
    """A matplotlib figure that shows in a notebook without pyplot."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        # Ticks are made, and so styled, only when they are drawn.
        with matplotlib.rc_context(_STYLE):
            super().savefig(*args, **kwargs)

    def to_bytes(self, format: str) -> bytes:
        file = io.BytesIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        self.savefig(file, format=format, metadata=unsigned)
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.to_bytes("png")


def most_charts(rows: Sequence[Row]) -> int:
    """A chart takes as long as the tables of a thousand rows, so a large report has few."""
    return 24 if len(rows) <= 1000 else 2


class _Strip:
    """The chart of one series, laid out downwards in inches; a layout engine is far slower."""

    def __init__(self, rows: Sequence[Row]) -> None:
        every = curves(rows)
        self.curves, self.hidden = every[:MOST_CURVES], len(every[MOST_CURVES:])
        self.rows = [row for curve in self.curves for row in curve.rows]
        self.title = " · ".join(filter(None, [case_title(rows[0]), *shared_run(rows)]))
        self.as_lines = sum(length > 0 for length in panels.lengths(self.curves)) > 1
        self.labels = [self._label(curve) for curve in self.curves]
        fitting = max(1, 150 // (10 + max(map(len, self.labels))))
        self.columns = math.ceil(len(self.labels) / math.ceil(len(self.labels) / fitting))
        self.notes = [
            (line, colour)
            for text, colour in self._notes()
            for line in textwrap.wrap(plain(text, 500), 175)
        ]
        self.parts = panels.broken_down(self.curves)
        self.legend_top = TITLE + PANEL + BELOW_PANEL
        self.notes_top = self.legend_top + LINE * math.ceil(len(self.labels) / self.columns) + 0.1
        self.parts_top = self.notes_top + LINE * len(self.notes) + 0.4
        self.parts_height = max(1.3, 0.28 * len(self.parts))
        self.height = self.parts_top + (self.parts_height + BELOW_PANEL if self.parts else -0.3)

    @staticmethod
    def _label(curve: Curve) -> str:
        growth = curve.growth(lambda power: f"{power:.1f}".translate(_RAISED))
        return ": ".join(filter(None, [plain(curve.name, 60), growth]))

    @property
    def baseline(self) -> str | None:
        """Of the first run with a speed-up. One axis cannot rank those over different baselines."""
        rows = (row for curve in sorted(self.curves, key=lambda c: c.run) for row in curve.rows)
        compared = (row for row in rows if row.speedup and row.variant != row.baseline)
        return next((row.baseline for row in compared), None)

    def _compared(self) -> list[Curve]:
        baseline = self.baseline
        return [c for c in self.curves if all(row.baseline in (baseline, None) for row in c.rows)]

    def _notes(self) -> Iterator[tuple[str, str]]:
        sound = [row for row in self.rows if is_sound(row)]
        key = [f"{'Bands' if self.as_lines else 'Time whiskers'}: 20th to 80th percentile."]
        if any(row.speedup_low for row in sound):
            key.append("Speed-up whiskers: 95% interval.")
        if self.as_lines and any(row.host_bound for row in sound):
            key.append("Dotted: GPU time, which the fit uses where a step waits for the host.")
        if doubts := listing(row.status for row in sound if row.status != Status.OK):
            key.append(f"{'Hollow or starred' if self.as_lines else 'Starred'}: {doubts}.")
        if self.baseline and len(self._compared()) < len(self.curves):
            key.append("Speed-ups over other baselines are not drawn.")
        if self.hidden:
            key.append(f"{self.hidden:,} more variants or runs are not drawn.")
        yield " ".join(key), MUTED
        failures = [
            f"{curve.name}{at_lengths(rows)}: {status}"
            for curve in self.curves
            for status, rows in grouped(curve.rows, lambda row: row.status).items()
            if not is_sound(rows[0])
        ]
        if failures:
            yield f"✕ {'; '.join(failures)}.", RED

    def _axes(self, canvas: SubFigure, left: float, top: float, wide: float, high: float) -> Axes:
        bottom = 1 - (top + high) / self.height
        return canvas.add_axes((left / WIDTH, bottom, wide / WIDTH, high / self.height))

    def _point(self, down: float) -> tuple[float, float]:
        return MARGIN / WIDTH, 1 - down / self.height

    def _draw_panels(self, canvas: SubFigure) -> None:
        titles = {"step_ms": "Step time, ms", "peak_mib": "Peak memory, MiB"}
        if self.baseline:
            titles["speedup"] = f"Speed-up over {plain(self.baseline, 30)}"
        shares = [1, 1, 1.35 if self.as_lines else 1][: len(titles)]
        left, gap = 0.0, 0.68
        for (figure, title), share in zip(titles.items(), shares, strict=True):
            room = (WIDTH - MARGIN) * share / sum(shares)
            axes = self._axes(canvas, left + gap, TITLE, room - gap, PANEL)
            left += room
            axes.set_title(title)
            if figure == "speedup":
                axes.axhline(1, color=MUTED, linewidth=0.7, zorder=0.9)
            draw = panels.against_length if self.as_lines and figure != "speedup" else panels.bars
            draw(axes, self._compared() if figure == "speedup" else self.curves, figure)

    def draw(self, canvas: SubFigure) -> None:
        canvas.text(*self._point(0.14), plain(self.title, 115), size=11.5, weight="bold", va="top")
        self._draw_panels(canvas)
        handles = [
            Line2D([], [], **panels.line_style(c))
            if self.as_lines
            else Patch(**panels.bar_style(c))
            for c in self.curves
        ]
        spacing = {"borderpad": 0, "borderaxespad": 0, "handlelength": 2.8}
        corner = self._point(self.legend_top)
        canvas.legend(
            handles,
            self.labels,
            loc="upper left",
            bbox_to_anchor=corner,
            ncols=self.columns,
            **spacing,
        )
        for index, (line, colour) in enumerate(self.notes):
            place = self._point(self.notes_top + index * LINE)
            canvas.text(*place, line, color=colour, size=8, va="top")
        if self.parts:
            axes = self._axes(canvas, 2.1, self.parts_top, 5.3, self.parts_height)
            axes.set_title(f"Where the time goes{at_lengths([*self.parts.values()])}")
            panels.breakdown(axes, self.parts)


def chart(rows: Sequence[Row]) -> Chart:
    """Runs of the same series are overlaid."""
    if not rows:
        raise UsageError("there are no results to plot")
    series, most = by_chart(latest(rows)), most_charts(rows)
    strips = [_Strip(own) for own in series[:most]]
    heights = [strip.height for strip in strips]
    with matplotlib.rc_context(_STYLE):
        figure = Chart(figsize=(WIDTH, sum(heights)), dpi=150, facecolor="white")
        grid = figure.add_gridspec(len(strips), height_ratios=heights)
        for index, strip in enumerate(strips):
            strip.draw(figure.add_subfigure(grid[index], facecolor="none"))
        if len(series) > most:
            note = f"The first {most} of {len(series):,} series."
            figure.text(1 - MARGIN / WIDTH, 0.03 / sum(heights), note, ha="right", va="bottom")
    return figure
