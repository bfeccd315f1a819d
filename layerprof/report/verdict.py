"""The answer in words, for the rows of one series."""

import shlex
from collections.abc import Iterator, Sequence

from layerprof.report.attribution import explain_speedups
from layerprof.report.cells import at_lengths, grouped, is_close, listing, number, relative_error
from layerprof.results.row import Row, Status
from layerprof.results.speedup import speedup
from layerprof.spec.case import Case
from layerprof.spec.catalogue import find_layer
from layerprof.spec.variants import PLAIN


def _step_ms(row: Row) -> float:
    return row.step_ms or 0.0


def _gain(best: Row) -> str:
    if best.speedup is None or best.variant == best.baseline or best.tie:
        return ""
    return f", {best.speedup:.2f}x the speed of {best.baseline}"


def _fastest(rows: Sequence[Row]) -> Iterator[str]:
    timed = sorted((row for row in rows if row.step_ms is not None), key=_step_ms)
    # A variant whose values were never checked is named only where none is known to be right.
    right = [row for row in timed if row.status == Status.OK] or [
        row for row in timed if row.status == Status.UNCHECKED
    ]
    if not right:
        return
    best = right[0]
    rivals = {row.variant: row for row in right[1:] if (r := speedup(best, row)) and r.is_tie}
    ties = [name for name, row in rivals.items() if is_close(_step_ms(row) / _step_ms(best))]
    time = f"{number(best.step_ms)} ms"
    if len(timed) == 1:
        answer = f"{best.variant} takes {time}"
    elif ties:
        answer = f"{listing([best.variant, *ties])} tie for fastest ({time}{_gain(best)})"
    else:
        answer = f"{best.variant} is fastest ({time}{_gain(best)})"
    if best.status == Status.UNCHECKED:
        answer += ", values unchecked"
    if unclear := [name for name in rivals if name not in ties]:
        answer += f", but the samples are too few or scattered to rule out {listing(unclear)}"
        answer += " (try --effort careful)" * (best.effort != "careful")
    ahead = [
        f"{row.variant} ({row.status})"
        for row in timed[: timed.index(best)]
        if (r := speedup(row, best)) and not r.is_tie
    ]
    if ahead:
        answer += f"; not counted: {listing(ahead)}"
    yield f"{answer}." if best.seq is None else f"N={best.seq}: {answer}."


def _kernels_ran(rows: Sequence[Row]) -> Iterator[str]:
    def is_proved(row: Row) -> bool:
        return row.status in (Status.OK, Status.UNCHECKED) and any(row.kernels.values())

    timed = grouped((row for row in rows if row.step_ms), lambda row: row.variant)
    if proved := [variant for variant, own in timed.items() if all(map(is_proved, own))]:
        yield f"The kernels of {listing(proved)} really ran: the profiler saw them launched."


def _values_right(rows: Sequence[Row]) -> Iterator[str]:
    # Plain PyTorch's error is the yardstick, so its own rows show nothing.
    tested = (row for row in rows if row.variant != PLAIN and row.error != row.plain_error)
    right = [row for row in tested if row.status == Status.OK]
    judged = [row for row in right if row.error is not None and row.plain_error is not None]
    worst = max(judged, key=lambda row: row.error or 0.0, default=None)
    if worst and not any(row.check_is_lenient for row in judged):
        checked = "Outputs and gradients" if worst.mode == "train" else "Outputs"
        others = any(row.step_ms and row.status != Status.OK for row in rows)
        yield (
            f"{checked} are right{' in the rows marked ok' * others}: the largest error against "
            f"fp32 is {relative_error(worst.error)}, where plain PyTorch's is "
            f"{relative_error(worst.plain_error)}."
        )


def _too_long(rows: Sequence[Row]) -> Iterator[str]:
    on_gpu = (row for row in rows if row.environment and row.environment.device_type == "cuda")
    if not (short := [row for row in on_gpu if row.status == Status.OOM and row.seq]):
        return
    case, layer = short[0], find_layer(short[0].layer)
    usual = Case(layer=case.layer, precision=layer.precision, batch=layer.batch)
    words = ["layerprof", "fit", case.layer, "--variant", *dict.fromkeys(r.variant for r in short)]
    for axis in ("source", "mode", "precision", "batch", "mask"):
        if (value := getattr(case, axis)) != getattr(usual, axis):
            words += [f"--{axis}", str(value)]
    words += ["--set"] * bool(case.options) + [f"{k}={v}" for k, v in case.options.items()]
    yield f"For the longest length that fits, run: {shlex.join(words)}"


def _baselines(rows: Sequence[Row]) -> Iterator[str]:
    over = grouped((row for row in rows if row.speedup), lambda row: row.baseline)
    if len(over) > 1:
        said = (f"{listing(row.variant for row in own)} over {name}" for name, own in over.items())
        yield f"The speed-ups have different baselines: {'; '.join(said)}."


def _host_bound(rows: Sequence[Row]) -> Iterator[str]:
    usable = [row for row in rows if row.status != Status.INACCURATE]
    graphed = {(row.seq, row.variant.removesuffix("+graph")) for row in usable if _graphed(row)}
    # A row without memory ran outside PyTorch, where +graph is no cure.
    eager = [row for row in usable if row.peak_mib is not None and not _graphed(row)]
    waiting = [row for row in eager if row.host_bound]
    if not waiting:
        return
    shortest = [row for row in waiting if row.seq == waiting[0].seq]
    example = min(shortest, key=lambda row: row.gpu_ms or 0.0)
    several = any(row.variant != example.variant for row in waiting)
    who = f" ({listing(row.variant for row in waiting)})" * several
    if (example.seq, example.variant) in graphed:
        cure = f"{example.variant}+graph removes that wait"
    else:
        cure = (
            f"A CUDA graph (--variant {example.variant}+graph) would bring the step close to the "
            "GPU time; a larger batch would use the wait"
        )
    yield (
        f"Bound by the host{at_lengths(waiting)}{who}: {example.variant}{at_lengths([example])} "
        f"keeps the GPU busy for {number(example.gpu_ms)} of its {number(example.step_ms)} ms, and "
        f"spends the rest waiting for Python to launch kernels ({example.launches} a step). {cure}."
    )


def _graphed(row: Row) -> bool:
    return row.variant.endswith("+graph")


def _compile_payback(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if row.eager_step_ms is None or row.step_ms is None or row.status == Status.INACCURATE:
            continue
        ran = " ran compiled" * (row.status != Status.FALLBACK)
        cache = " from a warm cache, which a first run lacks" * bool(row.compile_cached)
        if steps := row.compile_payback_steps:
            outcome = f"pays after {steps:,} steps"
        elif (gain := row.eager_step_ms / row.step_ms) < 1 or is_close(gain):
            outcome = "does not pay"
        else:
            outcome = "may pay, but the samples are too few or scattered to tell"
        yield (
            f"{row.variant}{at_lengths([row])}{ran} (graph breaks: {row.graph_breaks or 'none'}). "
            f"Compiling took {number(row.first_call_s)} s{cache}, and {outcome}: "
            f"{number(row.step_ms)} ms against {number(row.eager_step_ms)} uncompiled."
        )


def _different_functions(rows: Sequence[Row]) -> Iterator[str]:
    functions = grouped((row for row in rows if row.step_ms), lambda row: row.computes)
    if len(functions) > 1:
        yield (
            f"These variants compute different functions ({listing(filter(None, functions))}), so "
            "the ranking compares their costs: one cannot stand in for another."
        )


def _overheads(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if row.overhead_us is None or row.status == Status.INACCURATE:
            continue
        low, high = row.overhead_low_us, row.overhead_high_us
        finding = f"{number(row.overhead_us)} µs a step"
        if low is None or high is None:
            finding += ", from a single round"
        else:
            finding += f" (95% interval {number(low)} to {number(high)})"
            finding += ", which cannot be told from none" * (low <= 0 <= high)
        yield f"Overhead of {row.variant} over {row.overhead_over}{at_lengths([row])}: {finding}."


def _remarks(rows: Sequence[Row]) -> Iterator[str]:
    """Each distinct problem or note once, with the rows that it concerns."""
    said = [(f"{row.status}: {row.detail}", row) for row in rows if row.detail]
    said += [(f"note: {note}", row) for row in rows for note in row.notes]
    for remark, pairs in grouped(said, lambda pair: pair[0]).items():
        concerned = [row for _, row in pairs]
        everywhere = {row.seq for row in concerned} == {row.seq for row in rows}
        where = "" if everywhere else at_lengths(concerned)
        yield f"{listing(row.variant for row in concerned)}{where}, {remark.removesuffix('.')}."


def _conditions(rows: Sequence[Row]) -> Iterator[str]:
    states = [(row, row.conditions) for row in rows if row.conditions]
    if throttled := [(row, state) for row, state in states if state.throttled]:
        reasons = listing(reason for _, state in throttled for reason in state.throttled)
        lowest = min((state for _, state in throttled), key=lambda state: state.sm_mhz)
        yield (
            f"The card throttled{at_lengths([row for row, _ in throttled])} ({reasons}), down to "
            f"{lowest.sm_mhz} of {lowest.max_sm_mhz} MHz."
        )
    if shared := [row for row, state in states if state.other_processes]:
        yield (
            f"Another process was using the card{at_lengths(shared)}, which can slow any row; "
            "run again when it is free."
        )


def verdicts(rows: Sequence[Row]) -> list[str]:
    """`rows` are one series, in order of length."""
    lengths = grouped(rows, lambda row: row.seq).values()
    return [
        *_different_functions(rows),
        *(sentence for length in lengths for sentence in _fastest(length)),
        *_baselines(rows),
        *_kernels_ran(rows),
        *_values_right(rows),
        *explain_speedups(rows),
        *_overheads(rows),
        *_host_bound(rows),
        *_compile_payback(rows),
        *_remarks(rows),
        *_too_long(rows),
        *_conditions(rows),
    ]
