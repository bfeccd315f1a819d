"""The panels of a chart. Each draws curves on one pair of axes."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from layerprof.report.cells import grouped, number, reads_as_tie
from layerprof.report.curves import Curve, is_sound
from layerprof.report.formats import printable
from layerprof.results.row import Row, Status

Item = TypeVar("Item")

INK, MUTED, RED = "#1f2328", "#59636e", "#cf222e"
MOST_TICKS = 7
MOST_MARKERS = 24
MOST_BARS = 40
MOST_PARTS = 12
_LEAST_DRAWN = 1e-9  # on a logarithmic axis
# Grey for the baseline, then colours that colour-blind readers can tell apart.
_COLOURS = ("#4d4d4d", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52ab")
_DASHES = ("-", "--", "-.", (0, (6, 1, 1, 1, 1, 1)))
_MARKERS = "os^Dv"
_ROUND = (1, 2, 5, 10)
_HATCHES = ("", "/////", "....", "xxxx")


def plain(text: str, most: int) -> str:
    """Text that fits on one line."""
    return printable(text if len(text) <= most else f"{text[: most - 1]}…")


def _colour(curve: Curve) -> str:
    return _COLOURS[curve.variant % len(_COLOURS)]


def line_style(curve: Curve) -> dict[str, Any]:
    """A variant has one colour, and a run one dash and marker."""
    marker = _MARKERS[(curve.run + curve.variant // len(_COLOURS)) % len(_MARKERS)]
    return {"color": _colour(curve), "ls": _DASHES[curve.run % len(_DASHES)], "marker": marker}


def bar_style(curve: Curve) -> dict[str, Any]:
    hatch = _HATCHES[(curve.run + curve.variant // len(_COLOURS)) % len(_HATCHES)]
    # A tint, since in SVG transparency would fade the hatching too.
    fill = tuple(0.7 + 0.3 * level if hatch else level for level in to_rgb(_colour(curve)))
    return {"facecolor": fill, "edgecolor": _colour(curve), "hatch": hatch, "linewidth": 0}


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most` items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(i * (len(items) - 1) / (most - 1))] for i in range(most)]


def lengths(curves: Sequence[Curve]) -> list[int]:
    return sorted({row.seq or 0 for curve in curves for row in curve.rows})


def _tick_text(value: float, _: float) -> str:
    return f"{value:,.10g}"


def _log_axes(axes: Axes, measured: Sequence[int]) -> None:
    axes.set(xscale="log", yscale="log", xlabel="tokens, N")
    span = math.log(measured[-1] / measured[0])
    ticks = [measured[-1]]
    for length in reversed(measured):
        if math.log(ticks[-1] / length) > span / (MOST_TICKS + 2):
            ticks.append(length)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set_xlim(measured[0] / math.exp(span / 16), measured[-1] * math.exp(span / 16))
    low, high = axes.get_ylim()
    steps = LogLocator(subs=(1,) if high > 1000 * low else (1, 2, 5), numticks=12)
    axes.yaxis.set_major_locator(steps if high > 5 * low else MaxNLocator(6, steps=_ROUND))
    axes.yaxis.set_major_formatter(_tick_text)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())


def _values(rows: Sequence[Row], figure: str) -> list[float]:
    """A row that failed leaves a gap in its line."""
    values = (getattr(row, figure) if is_sound(row) else None for row in rows)
    return [value if value and value > _LEAST_DRAWN else math.nan for value in values]


def _mark_failures(axes: Axes, curves: Sequence[Curve]) -> float:
    """Crosses on a band at the top, so that none reads as a value. Returns the band's height."""
    failing = [curve for curve in curves if not all(map(is_sound, curve.rows))]
    if not failing:
        return 0.0
    band = min(0.3, 0.03 + 0.045 * len(failing))
    axes.add_artist(Rectangle((0, 1 - band), 1, band, transform=axes.transAxes, fc="#ffebe9"))
    axes.text(1, 1.01, "✕ no result", transform=axes.transAxes, color=RED, size=8, ha="right")
    for place, curve in enumerate(failing, 1):
        xs = _spread([row.seq for row in curve.rows if row.seq and not is_sound(row)], MOST_MARKERS)
        ys = [1 - band * place / (len(failing) + 1)] * len(xs)
        axes.plot(xs, ys, "x", color=_colour(curve), mew=1.6, transform=axes.get_xaxis_transform())
    return band


def against_length(axes: Axes, curves: Sequence[Curve], figure: str) -> None:
    """Lines on logarithmic axes."""
    for curve in curves:
        rows, style = [row for row in curve.rows if (row.seq or 0) > 0], line_style(curve)
        xs, ys, colour = [row.seq or 0 for row in rows], _values(rows, figure), style["color"]
        axes.plot(xs, ys, **style, markevery=1 + len(rows) // MOST_MARKERS)
        if doubtful := [i for i, row in enumerate(rows) if row.status != Status.OK]:
            hollow: dict[str, Any] = style | {"ls": "", "markerfacecolor": "white"}
            axes.plot(xs, ys, **hollow, markevery=_spread(doubtful, MOST_MARKERS))
        if figure == "step_ms":
            band = _values(rows, "step_p20_ms"), _values(rows, "step_p80_ms")
            axes.fill_between(xs, *band, color=colour, alpha=0.18, linewidth=0)
            if any(row.host_bound for row in rows):
                axes.plot(xs, _values(rows, "gpu_ms"), ":", color=colour, linewidth=1.1)
    drawn = [y for y in axes.dataLim.intervaly if math.isfinite(y) and y > 0] or [1.0]
    low, high = min(drawn), max(drawn)
    reach = max(high / low, 1.5)
    low, high = low / reach**0.06, high * reach**0.06
    axes.set_ylim(low, high)
    _log_axes(axes, [length for length in lengths(curves) if length > 0])
    axes.set_yticks([tick for tick in axes.get_yticks() if low <= tick <= high])
    axes.set_ylim(low, low * (high / low) ** (1 / (1 - _mark_failures(axes, curves))))


def _whisker(row: Row, figure: str) -> tuple[float | None, float | None]:
    return {
        "step_ms": (row.step_p20_ms, row.step_p80_ms),
        "speedup": (row.speedup_low, row.speedup_high),
    }.get(figure, (None, None))


def bars(axes: Axes, curves: Sequence[Curve], figure: str) -> None:
    """A group of bars for each length. A row that failed has its status in place of a bar."""
    shown = _spread(lengths(curves), max(2, min(MOST_TICKS, MOST_BARS // len(curves))))
    width, tallest = 0.84 / len(curves), 0.0
    count = len(shown) * len(curves)
    font = {"size": min(7.5, 220 / count), "rotation": 90 * (count > 5)}
    whiskers = []
    for place, curve in enumerate(curves):
        by_length = {row.seq or 0: row for row in curve.rows}
        for group, row in enumerate(map(by_length.get, shown)):
            if row is None:
                continue
            x, value = group - 0.42 + (place + 0.5) * width, getattr(row, figure)
            if not is_sound(row):
                _bar_label(
                    axes, x, 0, row.status, color=RED, weight="bold", **font | {"rotation": 90}
                )
            elif value is not None:
                axes.bar(x, value, 0.92 * width, **bar_style(curve))
                low, high = _whisker(row, figure)
                if low and high:
                    whiskers.append((x, low, high))
                # An interval from few samples can be many times the bar, and may not flatten it.
                top = min(max(value, high or 0), 1.5 * value)
                tallest = max(tallest, top)
                _bar_label(axes, x, top, _bar_text(row, figure), color=INK, **font)
    if whiskers:
        axes.vlines(*zip(*whiskers, strict=True), color=INK, linewidth=0.8)
    axes.set_xticks(range(len(shown)), [str(length or "") for length in shown])
    edge = 0.55 if len(shown) > 1 else 0.8
    axes.set(xlim=(-edge, len(shown) - 1 + edge), ylim=(0, 1.2 * tallest or 1))
    axes.set_xlabel("tokens, N" if any(shown) else "")
    axes.tick_params(axis="x", length=0)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=_ROUND))
    axes.yaxis.set_major_formatter(_tick_text)


def _bar_text(row: Row, figure: str) -> str:
    mark = "" if row.status == Status.OK else "*"
    if figure != "speedup":
        return number(getattr(row, figure)) + mark
    if row.variant == row.baseline:
        return mark
    return ("tie" if reads_as_tie(row) else f"{row.speedup:.2f}" + "?" * bool(row.tie)) + mark


def _bar_label(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    if text:
        style |= {"xytext": (0, 2), "textcoords": "offset points"}
        style["bbox"] = {"facecolor": "white", "linewidth": 0, "pad": 0}
        axes.annotate(text, (x, y), ha="center", va="bottom", **style)


def broken_down(curves: Sequence[Curve]) -> dict[str, Row]:
    """By name, the rows at the length where most have a breakdown; the longest such length."""
    named = [(c.name, row) for c in curves for row in c.rows if row.breakdown and is_sound(row)]
    at_length = grouped(named, lambda pair: pair[1].seq or 0)
    return dict(max(at_length.items(), key=lambda at: (len(at[1]), at[0]))[1]) if named else {}


def breakdown(axes: Axes, rows: dict[str, Row]) -> None:
    """A stacked bar for each row. The smallest sub-layers of a long list share one colour."""
    totals: dict[str, float] = {}
    for part in (part for row in rows.values() for part in row.breakdown):
        totals[part.name] = totals.get(part.name, 0.0) + part.total_ms
    largest = set(sorted(totals, key=totals.__getitem__)[-MOST_PARTS:])
    groups = {name: {name} for name in totals if name in largest}
    if rest := totals.keys() - largest:
        groups[f"{len(rest)} more"] = rest
    palette, ends, stacks = colormaps["tab20"], [0.0] * len(rows), []
    for index, names in enumerate(groups.values()):
        widths = [sum(p.total_ms for p in r.breakdown if p.name in names) for r in rows.values()]
        colour = palette(index)
        stacks.append(axes.barh(range(len(rows)), widths, 0.72, left=ends, color=colour))
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.set_yticks(range(len(rows)), [plain(name, 30) for name in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="ms")
    axes.grid(visible=False, axis="y")
    axes.tick_params(axis="y", length=0)
    labels = [plain(name, 24) for name in groups]
    axes.legend(
        stacks, labels, loc="upper left", bbox_to_anchor=(1.01, 1), ncols=2, borderaxespad=0
    )
