"""Runs a Sweep on this machine: one worker a device, each taking the next job."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import replace

from layerprof.results.row import Row
from layerprof.spec.case import Case
from layerprof.spec.catalogue import find_layer
from layerprof.spec.messages import Job
from layerprof.sweep.host_budget import HostBudget
from layerprof.sweep.ledger import Ledger
from layerprof.sweep.planning import jobs_for, plan_jobs
from layerprof.sweep.progress import Progress
from layerprof.sweep.request import Sweep
from layerprof.sweep.station import Station, Stopped


def open_station(sweep: Sweep, device: str | None) -> Station:
    sources = sweep.sources or [s for name in sweep.layers for s in find_layer(name).sources]
    return Station(device, sweep.timeout, wants_boltz="boltz" in sources)


def plan_on(station: Station, sweep: Sweep) -> list[Job]:
    ready = station.ready
    return plan_jobs(sweep, not ready.no_gpu, not ready.no_boltz, station.describe)


def job_runner(station: Station, ledger: Ledger) -> Callable[[Job], None]:
    """A function that measures what a job still lacks, and records it."""
    measure = HostBudget(station.measure).measure if station.ready.no_gpu else station.measure

    def attempt(job: Job) -> list[Row]:
        if job.companions and ledger.failed_before(job):
            # One step without the baseline shows whether timing it again would serve anything.
            alone = tuple(v for v in job.variants if v not in job.companions)
            rows = station.measure(replace(job, variants=alone, companions=frozenset(), seconds=0))
            if not any(row.step_ms for row in rows):
                return rows
        return measure(job)

    def run(job: Job) -> None:
        rest, rows = ledger.what_remains(job)
        rows += attempt(rest) if rest else []
        order = [variant.name for variant in job.variants]
        for row in rows:
            row.environment, row.baseline = station.ready.environment, job.baseline
        ledger.record(sorted(rows, key=lambda row: order.index(row.variant)))

    return run


def _work(station: Station, queue: deque[Job], ledger: Ledger, progress: Progress) -> None:
    run = job_runner(station, ledger)
    with suppress(Stopped):
        while job := _next(queue):
            station.on_activity = progress.watcher(job.case)
            run(job)
            progress.finished(job.case)


def _next(queue: deque[Job]) -> Job | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


def _share(
    jobs: Sequence[Job], stations: Sequence[Station], ledger: Ledger, progress: Progress
) -> None:
    queue = deque(job for job in jobs if ledger.lacking(job))
    progress.expect(len(queue))
    with ThreadPoolExecutor(len(stations)) as threads:
        try:
            working = [threads.submit(_work, s, queue, ledger, progress) for s in stations]
            for finished in as_completed(working):
                finished.result()
        finally:
            queue.clear()
            for station in stations:
                station.stop()


def run_here(sweep: Sweep, ledger: Ledger, cases: Sequence[Case] = ()) -> None:
    """Measures the sweep, or only `cases` of it."""
    with ExitStack() as stack:
        devices: Sequence[str | None] = sweep.devices or [None]
        stations = [stack.enter_context(open_station(sweep, device)) for device in devices]
        progress = stack.enter_context(Progress())
        ledger.refuse_to_mix([station.ready.environment for station in stations], sweep.out)
        first = stations[0]
        jobs = jobs_for(sweep, cases, first.describe) if cases else plan_on(first, sweep)
        if sweep.existing == "resume":
            ledger.record([])  # cuts off a half-written line, even if nothing is missing
        _share(jobs, stations, ledger, progress)
