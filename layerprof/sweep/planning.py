"""Expands a Sweep into jobs: one for each case, holding the variants that are compared."""

from collections.abc import Callable, Iterator
from itertools import product

from layerprof.spec.case import Case
from layerprof.spec.catalogue import LAYERS, find_layer
from layerprof.spec.messages import Description, Job
from layerprof.spec.variants import Variant
from layerprof.sweep.request import Sweep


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


def _variants(
    sweep: Sweep, cases: list[Case], describe: Callable[[Case], Description | None]
) -> list[Variant]:
    name = cases[0].layer
    if name in LAYERS:
        return sweep.catalogue_variants(name)
    if found := next(filter(None, map(describe, cases[:3])), None):
        return sweep.variants_of(name, found.variants, found.swappable)
    # The workload could not be built. Its rows will say why, and need some name.
    return sweep.variants_of(name, sweep.variants or ("default",), swappable=False)


def plan_jobs(
    sweep: Sweep, on_gpu: bool, has_boltz: bool, describe: Callable[[Case], Description | None]
) -> list[Job]:
    """`describe` builds a user's workload, to learn the names of its variants."""
    jobs = []
    for name in sweep.layers:
        cases = list(_cases(sweep, name, on_gpu, has_boltz))
        variants = tuple(_variants(sweep, cases, describe))
        jobs += [Job(case, variants, variants[0].name, sweep.settings) for case in cases]
    return jobs
