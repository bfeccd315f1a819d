"""Expands a Sweep into jobs: one for each case, holding the variants that are compared."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from layerprof.report.cells import grouped
from layerprof.spec.case import Case
from layerprof.spec.catalogue import LAYERS, find_layer
from layerprof.spec.errors import UsageError
from layerprof.spec.messages import Description, Job
from layerprof.spec.variants import Variant
from layerprof.sweep.request import Sweep

# Builds a user's workload, to learn the names of its variants.
Describer = Callable[[Case], Description | None]


def _cases(sweep: Sweep, name: str, on_gpu: bool, has_boltz: bool) -> Iterator[Case]:
    """Lengths vary fastest, and upwards, so that each can learn from the one before."""
    layer = find_layer(name)
    loadable = [source for source in layer.sources if has_boltz or source != "boltz"]
    for source, mode, precision, batch, mask, options, seq in product(
        sweep.sources or (loadable or layer.sources)[:1],
        sweep.modes,
        sweep.precisions or [layer.precision],
        sweep.batches or [layer.batch],
        sweep.masks,
        sweep.option_sets(name),
        sweep.lengths or (layer.gpu_lengths if on_gpu else layer.cpu_lengths),
    ):
        yield Case(
            layer=name,
            source=source,
            mode=mode,
            precision=precision,
            seq=seq,
            batch=batch,
            mask=mask,
            options=options,
        )


def all_cases(sweep: Sweep, on_gpu: bool, has_boltz: bool) -> list[Case]:
    return [case for name in sweep.layers for case in _cases(sweep, name, on_gpu, has_boltz)]


def _variants(sweep: Sweep, cases: list[Case], describe: Describer) -> list[Variant]:
    name = cases[0].layer
    if name in LAYERS:
        return sweep.catalogue_variants(name)
    if found := next(filter(None, map(describe, cases[:3])), None):
        return sweep.variants_of(name, found.variants, found.swappable)
    # The workload could not be built. Its rows will say why, and need some name.
    return sweep.variants_of(name, sweep.variants or ("default",), swappable=False)


def jobs_for(sweep: Sweep, cases: Sequence[Case], describe: Describer) -> list[Job]:
    """The baseline is the first variant throughout, even where it is excluded."""
    jobs = []
    for own in grouped(cases, lambda case: case.layer).values():
        variants = _variants(sweep, own, describe)
        for case in own:
            rules = [rule for rule in sweep.exclusions if rule.covers_case(case)]
            kept = tuple(v for v in variants if not any(rule.covers_variant(v) for rule in rules))
            jobs += [Job(case, kept, variants[0].name, sweep.settings)] * bool(kept)
    return jobs


def plan_jobs(sweep: Sweep, on_gpu: bool, has_boltz: bool, describe: Describer) -> list[Job]:
    if not (jobs := jobs_for(sweep, all_cases(sweep, on_gpu, has_boltz), describe)):
        raise UsageError(f"{sweep.exclusions[0].place}: exclude leaves no case to measure")
    return jobs
