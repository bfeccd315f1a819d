"""`layerprof fit`: a search for each variant of each series, in one worker."""

import re
from collections.abc import Iterator
from functools import partial

import msgspec

from layerprof.report.cells import grouped
from layerprof.results.limit import Limit
from layerprof.results.ready import Ready
from layerprof.results.row import GIB, MIB
from layerprof.spec.case import Case
from layerprof.spec.errors import UsageError
from layerprof.spec.messages import Attempt, Trial
from layerprof.spec.variants import Variant
from layerprof.sweep.process import WorkerLost
from layerprof.sweep.progress import Progress
from layerprof.sweep.request import Sweep
from layerprof.sweep.running import open_station, plan_on
from layerprof.sweep.search import GPU_WASTE, NO_WASTE, search

# A card that is sold as 80 GB holds 79.2 GiB, and `--memory 80GiB` means that card.
_NOMINAL_EXCESS = 1.03


def parse_memory(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?([kmgt])(ib|b|i|)", text.strip().lower())
    if not found or not float(found[1]):
        raise UsageError(f"--memory takes a size with its unit, such as 24GiB, not {text!r}")
    base = 1000 if found[3] == "b" else 1024
    return max(1, round(float(found[1]) * base ** (1 + "kmgt".index(found[2]))))


def choose_cap(asked: int | None, ready: Ready, chose_cpu: bool) -> int:
    if ready.no_gpu and not (chose_cpu and asked):
        raise UsageError(
            f"fit {ready.no_gpu}; to count tensors in the host's memory, which says little about "
            "a card, pass --device cpu and --memory"
        )
    total = round((ready.environment.memory_mib or 0) * MIB)
    if asked and asked > _NOMINAL_EXCESS * total:
        raise UsageError(
            f"--memory is {asked / GIB:,.1f} GiB, and {ready.environment.device} has "
            f"{total / GIB:,.1f} GiB; fit makes real runs, so it needs a device that large"
        )
    return min(asked or total, total)


def find_limits(sweep: Sweep, memory: int | None) -> Iterator[Limit]:
    device = next(iter(sweep.devices), None)
    with open_station(sweep, device) as station, Progress() as progress:
        ready = station.ready
        cap = choose_cap(memory, ready, chose_cpu=device == "cpu")

        def run(case: Case, variant: Variant, length: int) -> Trial:
            case = msgspec.structs.replace(case, seq=length)
            station.on_activity = progress.watcher(case)
            try:
                return station.ask(Attempt(case, variant, cap, sweep.settings.seed))
            except WorkerLost as lost:
                return Trial(length, lost.status, str(lost))

        # The longer the first run, the less the curve must be extrapolated.
        series = grouped(plan_on(station, sweep), lambda job: job.case.series).values()
        jobs = [lengths[-2:][0] for lengths in series]
        progress.expect(sum(len(job.variants) for job in jobs))
        for job in jobs:
            for variant in job.variants:
                waste = NO_WASTE if ready.no_gpu else GPU_WASTE
                trials = search(partial(run, job.case, variant), job.case.seq or 0, waste)
                limit = Limit(job.case, variant.name, cap, ready.environment, trials)
                progress.finished(msgspec.structs.replace(job.case, seq=limit.longest))
                yield limit
