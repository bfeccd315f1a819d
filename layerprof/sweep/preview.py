"""Plans a Sweep without measuring it, and without a worker unless only a worker can tell."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

from layerprof.report.plan import Plan
from layerprof.spec.case import Case
from layerprof.spec.errors import UsageError
from layerprof.spec.messages import Description, Job
from layerprof.sweep.ledger import open_ledger
from layerprof.sweep.planning import plan_jobs
from layerprof.sweep.request import Sweep
from layerprof.sweep.running import open_station
from layerprof.sweep.slurm_queue import offers_gpus
from layerprof.sweep.station import Station


@contextmanager
def _station_on_demand(sweep: Sweep, device: str | None) -> Iterator[Callable[[], Station]]:
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(open_station(sweep, device)))


def _has_boltz() -> bool:
    return find_spec("boltz") is not None


def plan_for_cluster(sweep: Sweep) -> list[Job]:
    """On a login node, which may have no GPU. Each task names the variants again for itself."""
    assert sweep.cluster
    on_gpu = "cpu" not in sweep.devices and bool(sweep.devices or offers_gpus(sweep.cluster))
    with _station_on_demand(sweep, "cpu") as station:

        def describe(case: Case) -> Description | None:
            with suppress(UsageError):  # it may import only where there is a GPU
                return station().describe(case)
            return None

        return plan_jobs(sweep, on_gpu, _has_boltz(), describe)


def _plan_here(sweep: Sweep) -> list[Job]:
    with _station_on_demand(sweep, next(iter(sweep.devices), None)) as station:
        # The device decides nothing but the default lengths.
        known = sweep.devices or sweep.lengths
        on_gpu = "cpu" not in sweep.devices if known else not station().ready.no_gpu
        return plan_jobs(sweep, on_gpu, _has_boltz(), lambda case: station().describe(case))


def preview(sweep: Sweep) -> Plan:
    everything = (plan_for_cluster if sweep.cluster else _plan_here)(replace(sweep, exclusions=()))
    cases = [(job, variant) for job in everything for variant in job.variants]
    excluded, idle = set(), []
    for rule in sweep.exclusions:
        covered = {
            (job.case.case_key, variant.name)
            for job in everything
            if rule.covers_case(job.case)
            for variant in filter(rule.covers_variant, job.variants)
        }
        excluded |= covered
        idle += [rule.place] * (not covered)
    wanted = [(job, v.name) for job, v in cases if (job.case.case_key, v.name) not in excluded]
    left = wanted
    exists = bool(sweep.out and os.path.isfile(sweep.out))  # noqa: PTH113  it never raises
    if exists and sweep.existing == "resume":
        with open_ledger(sweep) as ledger:
            left = [(job, name) for job, name in wanted if name in ledger.lacking(job)]
    return Plan(
        [(job.case, name) for job, name in left],
        excluded=len(excluded),
        done=len(wanted) - len(left),
        idle_rules=idle,
        out=str(sweep.out),
        out_is_taken=exists and sweep.existing == "refuse",
    )
