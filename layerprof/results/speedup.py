"""How one row's step time compares with another's."""

import math

from layerprof.results.row import Row
from layerprof.stats import Interval, paired_difference, paired_ratio, unpaired_ratio


def speedup(row: Row, over: Row) -> Interval | None:
    """How many times as fast `row` is, from paired rounds where the two shared them."""
    if row.samples is None or over.samples is None:
        return None
    ours, theirs = row.samples, over.samples
    paired = (ours.rounds_id, len(ours.step_ms)) == (theirs.rounds_id, len(theirs.step_ms))
    return (paired_ratio if paired else unpaired_ratio)(theirs.step_ms, ours.step_ms)


def record_speedup(row: Row, baseline: Row) -> None:
    if (ratio := speedup(row, baseline)) is None:
        return
    row.speedup = ratio.value
    if row is not baseline and math.isfinite(ratio.high):
        row.speedup_low, row.speedup_high, row.tie = ratio.low, ratio.high, ratio.is_tie


def record_overhead(row: Row, bare: Row) -> None:
    if not row.samples or not bare.samples or row.samples.rounds_id != bare.samples.rounds_id:
        return
    extra_ms = paired_difference(row.samples.step_ms, bare.samples.step_ms)
    row.overhead_over, row.overhead_us = bare.variant, 1000 * extra_ms.value
    if math.isfinite(extra_ms.high):
        row.overhead_low_us, row.overhead_high_us = 1000 * extra_ms.low, 1000 * extra_ms.high


def record_payback(compiled: Row, eager: Row) -> None:
    """After how many steps the time spent compiling has been won back, if ever."""
    if compiled.step_ms is None or eager.step_ms is None or compiled.first_call_s is None:
        return
    compiled.eager_step_ms = eager.step_ms
    ratio = speedup(compiled, eager)
    gain_ms = eager.step_ms - compiled.step_ms
    if ratio and not ratio.is_tie and gain_ms > 0:
        cost_ms = 1000 * compiled.first_call_s - compiled.step_ms
        compiled.compile_payback_steps = max(1, math.ceil(cost_ms / gain_ms))
