"""Runs a Sweep on this machine: one worker a device, each taking the next job."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress

from layerprof.results.files import ResultsFile
from layerprof.results.row import Row
from layerprof.spec.catalogue import find_layer
from layerprof.spec.messages import Job
from layerprof.sweep.host_budget import HostBudget
from layerprof.sweep.ledger import Ledger
from layerprof.sweep.planning import plan_jobs
from layerprof.sweep.progress import Progress
from layerprof.sweep.request import Sweep
from layerprof.sweep.station import Station, Stopped


@contextmanager
def open_ledger(sweep: Sweep) -> Iterator[Ledger]:
    with ExitStack() as stack:
        file = stack.enter_context(ResultsFile(sweep.out, sweep.existing)) if sweep.out else None
        yield Ledger(file, sweep.command)


def open_station(sweep: Sweep, device: str | None) -> Station:
    sources = sweep.sources or [s for name in sweep.layers for s in find_layer(name).sources]
    return Station(device, sweep.timeout, wants_boltz="boltz" in sources)


def plan_on(station: Station, sweep: Sweep) -> list[Job]:
    ready = station.ready
    return plan_jobs(sweep, not ready.no_gpu, not ready.no_boltz, station.describe)


def job_runner(station: Station, ledger: Ledger) -> Callable[[Job], None]:
    """A function that measures what a job still lacks, and records it."""
    measure = HostBudget(station.measure).measure if station.ready.no_gpu else station.measure

    def run(job: Job) -> None:
        rest, rows = ledger.what_remains(job)
        rows += measure(rest) if rest else []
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
    queue = deque(job for job in jobs if not ledger.is_done(job))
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


def run_here(sweep: Sweep, ledger: Ledger) -> None:
    with ExitStack() as stack:
        devices: Sequence[str | None] = sweep.devices or [None]
        stations = [stack.enter_context(open_station(sweep, device)) for device in devices]
        progress = stack.enter_context(Progress())
        ledger.refuse_to_mix([station.ready.environment for station in stations])
        _share(plan_on(stations[0], sweep), stations, ledger, progress)


def execute(sweep: Sweep, if_cut_short: Callable[[list[Row]], None]) -> list[Row]:
    """Every row, resumed ones too. Whatever ends the run early, the finished ones are handed on."""
    with open_ledger(sweep) as ledger:
        resumed = len(ledger.rows)
        try:
            run_here(sweep, ledger)
        except BaseException:
            if len(ledger.rows) > resumed:
                if_cut_short(ledger.rows)
            raise
        return ledger.rows
