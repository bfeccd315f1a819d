"""What breakdowns say: which sub-layer to work on, and why a speed-up is the size that it is."""

from collections.abc import Iterator, Sequence

from layerprof.report.cells import at_lengths, listing, number
from layerprof.results.row import OUTSIDE, Row, Status

_LEAST_GAIN = 1.1  # a breakdown is one step, so a smaller one may be chance


def what_to_attack(row: Row) -> str:
    parts = row.breakdown
    total = sum(part.total_ms for part in parts)
    excess = {part.name: part.total_ms - part.floor_ms for part in parts if part.floor_ms}
    largest = max(parts, key=lambda part: excess.get(part.name, 0.0) if excess else part.total_ms)
    gain = excess.get(largest.name, largest.total_ms)
    opening = f"Attack {largest.name} first: it takes {largest.share:.0%} of the time"
    if gain <= 0 or gain >= total:
        return f"{largest.name} takes {largest.share:.0%} of the time."
    limit = "At this device's floor it" if excess else "Removing it altogether"
    wait = " on the GPU; the clock will follow only once the host keeps up" * row.host_bound
    return (
        f"{opening}. {limit} would save {number(gain)} ms, and make the whole at most "
        f"{total / (total - gain):.2f}x as fast{wait}."
    )


def _times(row: Row) -> dict[str, float]:
    return {part.name: part.total_ms for part in row.breakdown if part.total_ms > 0}


def _explain(row: Row, baseline: Row) -> Iterator[str]:
    ours, theirs = _times(row), _times(baseline)
    gains = {name: theirs[name] / ours[name] for name in ours if name in theirs and name != OUTSIDE}
    faster = {name: gain for name, gain in gains.items() if gain >= _LEAST_GAIN}
    if len(gains) < 2 or not faster:  # a compiled step is one unit
        return
    total = sum(theirs.values())
    span = dict.fromkeys(f"{pick(faster.values()):.1f}" for pick in (min, max))
    which = "every sub-layer" if faster == gains else listing(faster)
    said = (
        f"{row.variant}{at_lengths([row])} makes {which} {' to '.join(span)}x as fast. That was "
        f"{sum(theirs[name] for name in faster) / total:.0%} of {baseline.variant}'s GPU time, "
        f"and the whole is {total / sum(ours.values()):.2f}x as fast on the GPU"
    )
    if row.host_bound and row.speedup:
        said += f"; by the clock it is {row.speedup:.2f}x, since the step waits for the host"
    yield f"{said}."


def explain_speedups(rows: Sequence[Row]) -> Iterator[str]:
    """Only from GPU time: on a CPU, one step is too noisy to rank sub-layers."""
    usable = [row for row in rows if row.breakdown and row.gpu_ms]
    baselines = {row.seq: row for row in usable if row.variant == row.baseline}
    for row in usable:
        if row.status != Status.INACCURATE and baselines.get(row.seq, row) is not row:
            yield from _explain(row, baselines[row.seq])
