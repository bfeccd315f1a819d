"""What `layerprof fit` found, as a table with its answer in words."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import asdict

from layerprof.report.cells import case_title, grouped, listing, number
from layerprof.report.listings import Listing
from layerprof.report.tables import Table
from layerprof.results.limit import STEP, Limit, bracket
from layerprof.results.row import FAILURES, GIB, MIB, Row, Status
from layerprof.spec.case import Settings


def _mib(count: int | None) -> float | None:
    return None if count is None else count / MIB


def _record(limit: Limit) -> dict[str, Any]:
    fits, fails = bracket(limit.trials)
    return {name: value for name, value in asdict(limit.case).items() if name != "seq"} | {
        "variant": limit.variant,
        "status": limit.decisive.status,
        "detail": limit.decisive.detail,
        "longest_ran": limit.longest,
        "shortest_failed": fails.seq if fails else None,
        "runs": len(limit.trials),
        "tensors_mib": _mib(fits.peak if fits else None),
        "context_mib": _mib(limit.decisive.context or None),
        "memory_mib": _mib(limit.cap),
        "device": limit.environment.device,
        "trials": [
            {"seq": t.seq, "status": t.status, "tensors_mib": _mib(t.peak)} for t in limit.trials
        ],
    }


def _size(count: int) -> str:
    return f"{count / GIB:.3g} GiB" if count >= GIB else f"{count / MIB:.4g} MiB"


def _cells(limit: Limit) -> dict[str, str]:
    record = _record(limit)
    return {
        "variant": limit.variant,
        "longest that ran": str(record["longest_ran"] or ""),
        "shortest that did not": str(record["shortest_failed"] or "")
        * (record["status"] != Status.UNAVAILABLE),
        "tensors MiB": number(record["tensors_mib"]),
        "runs": str(record["runs"]),
        "status": record["status"],
    }


def _answer(limits: Sequence[Limit]) -> Iterator[str]:
    sound = [limit for limit in limits if limit.longest]
    if not sound:
        return
    first, longest = limits[0], max(limit.longest or 0 for limit in sound)
    best = [limit.variant for limit in sound if limit.longest == longest]
    answer = f"In {_size(first.cap)}, N={longest} fits with {listing(best)}"
    if first.longest and first.variant not in best:
        answer += f", {longest / first.longest:.2f}x the {first.longest} of {first.variant}"
    yield f"{answer}."


def _remark(limit: Limit) -> Iterator[str]:
    (fits, fails), trial = bracket(limit.trials), limit.decisive
    if trial.status == Status.UNAVAILABLE:
        yield f"unavailable: {trial.detail}"
    elif trial.status == Status.OOM:
        yield f"not even N={trial.seq} fits"
    elif trial.status != Status.OK:
        yield f"{trial.status} at N={trial.seq}: {trial.detail}"
    if fits and not fails:
        yield f"no length failed, up to N={fits.seq}"
    elif fits and fails and fails.seq - fits.seq > STEP:
        yield f"{len(limit.trials)} runs left the limit between N={fits.seq} and {fails.seq}"


def _scope(limits: Sequence[Limit]) -> Iterator[str]:
    first = limits[0]
    told = [trial for limit in limits for trial in limit.trials if trial.room]
    if first.environment.device_type != "cuda":
        yield "This counts tensors on a CPU. A GPU runs other kernels, and its limits differ."
    elif told:
        context = max(trial.context for trial in told)
        yield f"The cap includes {number(context / MIB)} MiB for the CUDA context."
        if (taken := max(first.cap - t.context - t.room for t in told)) > first.cap / 100:
            yield f"Another process held {_size(taken)} of the cap, which lowers these limits."
    yield (
        "This covers these layers with their weights, inputs and gradients, not the whole model: "
        "other modules and the optimiser's state need room too."
    )


def _table(limits: Sequence[Limit]) -> Table:
    first = limits[0]
    row = Row.of(first.case, first.variant, Status.OK, Settings())
    title = f"{case_title(row)} · {_size(first.cap)} of {first.environment.device}"
    said = [(remark, limit.variant) for limit in limits for remark in _remark(limit)]
    remarks = [
        f"{listing(variant for _, variant in pairs)}: {remark.rstrip('.')}."
        for remark, pairs in grouped(said, lambda pair: pair[0]).items()
    ]
    return Table.of(title, [_cells(limit) for limit in limits], [*_answer(limits), *remarks])


def limits_listing(limits: Sequence[Limit]) -> Listing:
    tables = [_table(own) for own in grouped(limits, lambda limit: limit.case.series).values()]
    tables[-1].sentences += _scope(limits)
    return Listing(tables, [_record(limit) for limit in limits], json_only=("trials",))


def exit_code(limits: Sequence[Limit], strict: bool) -> int:
    statuses = {limit.decisive.status for limit in limits}
    none_fits = not any(limit.longest for limit in limits)
    return int(bool(statuses & FAILURES) or none_fits or (strict and statuses != {Status.OK}))
