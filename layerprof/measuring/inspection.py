"""The extra, labelled pass behind --breakdown and --trace."""

from contextlib import nullcontext
from pathlib import Path

from layerprof.measuring.breakdown import Attribution, parts_of, record_rates
from layerprof.measuring.ceilings import ceilings
from layerprof.measuring.entry import Entry
from layerprof.measuring.step import Bench, GraphedStep
from layerprof.measuring.sublayers import sub_layers
from layerprof.measuring.trace import trace_step
from layerprof.measuring.trace_files import file_stem, memory_history, write_trace_files
from layerprof.measuring.workload import Workload
from layerprof.spec.case import Settings

_WHOLE = "whole step"


def inspect_parts(entry: Entry, workload: Workload, bench: Bench, settings: Settings) -> None:
    row, device, step = entry.row, bench.device, entry.live_step
    if isinstance(step, GraphedStep):  # a replay launches the same kernels, but calls no hooks
        step = step.eager
        step.run()
    # The compiler fuses across sub-layers, so its step is one unit.
    layers = [] if entry.variant.compile else sub_layers(entry.function, workload.parts)
    with memory_history(device) if settings.trace else nullcontext():
        trace = trace_step(step, device, layers, operators=True)
        attribution = Attribution(trace, device)
        if settings.trace:
            write_trace_files(Path(settings.trace) / file_stem(row), trace, attribution, device)
    if not settings.breakdown:
        return
    row.breakdown = parts_of(attribution, bench.train)
    costs = dict(workload.parts)
    if len(row.breakdown) == 1:
        row.breakdown[0].name, row.breakdown[0].calls = _WHOLE, 1
        if all(whole := workload.cost_of(entry.variant.base)):
            costs[_WHOLE] = whole
    if costs and row.environment:
        of_step = {name: cost.of_step(row.mode) for name, cost in costs.items()}
        record_rates(row.breakdown, of_step, ceilings(device, bench.precision, row.environment))
