"""Measures the variants of one case side by side. The command line and `measure` both end here."""

import gc
import math
import time
import traceback
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from layerprof.measuring.arguments import Arguments
from layerprof.measuring.bench import holdings_of, set_up_bench
from layerprof.measuring.checking import Checker, seed_device
from layerprof.measuring.contender import Contender
from layerprof.measuring.device import Device, DeviceFault, is_out_of_memory
from layerprof.measuring.entry import Entry
from layerprof.measuring.environment import describe_environment, read_conditions, worst_conditions
from layerprof.measuring.inspection import inspect_parts
from layerprof.measuring.sampling import Spans, sample_rounds
from layerprof.measuring.step import Bench, GraphedStep
from layerprof.measuring.trace import detach_profiler
from layerprof.measuring.workload import Function, Workload
from layerprof.results.row import MIB, Row, Status
from layerprof.results.speedup import record_overhead, record_payback, record_speedup
from layerprof.spec.case import EFFORTS, Case, Settings
from layerprof.spec.collector import collection_paused
from layerprof.spec.errors import Unavailable, describe

_ROUNDS_TO_CHECK = 4  # the reference costs about two, plain PyTorch one, and the variants one
_FEWEST_ROUNDS = 3
# Inside a model the host queues a block while the GPU is still on the one before. An untimed step
# gives a short step that head start; a longer one soon gains it alone.
_LEAD_IN_MS = 120
_NO_TIME = "there was no time to check values on this CPU; --effort careful allows it"


def failure(error: Exception) -> tuple[Status, str]:
    if is_out_of_memory(error):
        return Status.OOM, "it does not fit in memory"
    if isinstance(error, Unavailable):
        return Status.UNAVAILABLE, describe(error)
    return Status.ERROR, describe(error)


@dataclass
class Session:
    workload: Workload
    contenders: Sequence[Contender]
    baseline: str  # a variant's name
    case: Case
    settings: Settings
    device: Device
    # Told the variant and the phase before each piece of work, so that a crash can be blamed.
    announce: Callable[[str | None, str], None] = lambda variant, phase: None
    seconds: float | None = None  # a budget, which costs samples first and then the value check
    borrowed: bool = False  # the workload belongs to a caller, who gets it back unchanged
    may_profile: bool = True
    raises: bool = False  # a variant's exception propagates, and is not turned into a status

    def run(self) -> list[Row]:
        self._environment = describe_environment(self.device)
        self._entries = [Entry(c, self._blank_row(c, Status.OK)) for c in self.contenders]
        self._started, seed = time.perf_counter(), self.settings.seed
        with set_up_bench(
            self.workload, self.contenders, self.case, self.device, seed, self.borrowed
        ) as self._bench:
            seed_device(self.device.torch, seed)
            waiting = self._entries
            while waiting:
                waiting = self._measure_together(waiting)
        self._compare()
        return [entry.row for entry in self._entries if not entry.contender.companion]

    def _blank_row(self, contender: Contender, status: Status, detail: str | None = None) -> Row:
        name, environment = contender.variant.name, self._environment
        return Row.of(
            self.case, name, status, self.settings, detail=detail, environment=environment
        )

    def _measure_together(self, entries: list[Entry]) -> list[Entry]:
        """Returns those that may have run out of memory only because of another's CUDA graph."""
        self._together = entries
        for entry in entries:
            entry.waits_for_room = False
            entry.row = self._blank_row(entry.contender, Status.OK)
            with self._attempt(entry, "first call"):
                entry.start(self._bench)
                self._measure_reserved(entry)
        self._check_later: list[Entry] = []
        self._check_values(self._alive())
        self._sample()
        self._profile()
        measured = [entry for entry in self._check_later if entry.step]
        for entry in entries:
            entry.step = None
        if measured:
            self._check_values(measured, rebuild=True)
        waiting = [entry for entry in entries if entry.waits_for_room]
        if len(waiting) == len(entries):  # each made room for the next, so none can wait its turn
            for entry in waiting:
                self._measure_together([entry])
            return []
        return waiting

    def _alive(self, companions: bool = False) -> list[Entry]:
        return [e for e in self._together if e.step and (companions or not e.contender.companion)]

    def _holds_graphs(self) -> bool:
        return any(entry.variant.graph for entry in self._alive(companions=True))

    @contextmanager
    def _attempt(self, entry: Entry, phase: str) -> Iterator[None]:
        """A failure becomes the entry's status, and its warnings are kept with its row."""
        self.announce(entry.variant.name, phase)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always" if phase == "first call" else "ignore")
                yield
        except Exception as error:
            self._fail(entry, error)
        if caught:
            said = (f"{note.category.__name__}: {note.message}"[:500] for note in caught)
            entry.row.warnings = list(dict.fromkeys([*entry.row.warnings, *said]))

    def _fail(self, entry: Entry, error: Exception) -> None:
        status, detail = failure(error)
        if unsupported := entry.contender.refusal(detail):
            status, detail = Status.UNAVAILABLE, unsupported
        if isinstance(error, DeviceFault) or (self.raises and status == Status.ERROR):
            raise error
        self.device.check_health()
        kept, entry.step = entry.row.warnings, None
        entry.row = self._blank_row(entry.contender, status, detail)
        entry.row.warnings = kept
        if status == Status.ERROR:
            entry.row.warnings.append("".join(traceback.format_exception(error, limit=-4))[-2000:])
        if status == Status.OOM:
            entry.waits_for_room = self._holds_graphs()
            self._release(error)

    def _release(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)
        gc.collect()
        self.device.release_cache()

    def _measure_reserved(self, entry: Entry) -> None:
        step = entry.live_step
        if isinstance(step, GraphedStep):  # its pool is held for as long as the graph lives
            entry.row.reserved_mib = step.pool_bytes[-1] / MIB
            entry.record_memory(step.pool_bytes[-1], step.pool_bytes[0], step.kept_bytes[0])
            entry.needs_lead_in = True
        elif self.device.type == "cuda" and not entry.is_foreign:
            self.device.release_cache()
            before, began = self.device.reserved(), self.device.mark()
            step.run()
            entry.needs_lead_in = self.device.spans_ms([began, self.device.mark()])[0] < _LEAD_IN_MS
            entry.row.reserved_mib = (self.device.reserved() - before) / MIB

    def _rounds_left(self) -> float:
        """How many the budget allows, with one held back for profiling."""
        alive = self._alive(companions=True)
        # Compiled variants' first calls say nothing of their steps, so the others stand for them.
        eager = [e.row.first_call_s or 0.0 for e in alive if not e.variant.compile]
        if self.seconds is None or not eager:
            return math.inf
        spent = time.perf_counter() - self._started
        return (self.seconds - spent) / (fmean(eager) * len(alive)) - 1

    def _check_values(self, checked: list[Entry], rebuild: bool = False) -> None:
        affordable = self._rounds_left() >= _ROUNDS_TO_CHECK + _FEWEST_ROUNDS
        if not (self.settings.check and affordable):
            why = _NO_TIME if self.settings.check else "the value check was switched off"
            for entry in checked:
                entry.flag(Status.UNCHECKED, why)
            return
        holdings, bench = holdings_of(self.workload, self.contenders), self._bench
        if self.workload.check_inputs is not None:
            arguments = Arguments(
                self.workload.check_inputs, self.workload.kwargs, bench.place, bench.train
            )
            bench = replace(bench, arguments=arguments)
        has_dropout = bench.train and bool(holdings.dropout_rates())
        needs_twin = rebuild or has_dropout or bench is not self._bench
        by_reference: dict[int, tuple[Function, list[Entry]]] = {}
        for entry in checked:
            reference = self.workload.reference_for(entry.variant.base)
            by_reference.setdefault(id(reference), (reference, []))[1].append(entry)
        with holdings.without_dropout(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for reference, entries in by_reference.values():
                self.announce(None, "fp32 reference")
                with self._or_unchecked(entries, "the fp32 reference"):
                    self._check(entries, reference, bench, needs_twin)

    def _check(self, entries: list[Entry], reference: Function, bench: Bench, twin: bool) -> None:
        checker = Checker(self.workload, reference, bench, self.settings.seed)
        for entry in entries:
            self.announce(entry.variant.name, "value check")
            final: Any = None
            if entry.variant.compile or entry.variant.graph:
                final = (
                    partial(entry.build_step, bench) if twin else partial(getattr, entry, "step")
                )
            with self._or_unchecked([entry], "the value check"):
                verdict = checker.check(entry.function, final)
                checker.record(verdict, entry.row)
                if verdict.wrong:
                    entry.flag(Status.INACCURATE, verdict.wrong)
                elif gap := verdict.empty or verdict.incomplete:
                    entry.flag(Status.UNCHECKED, gap)
                if verdict.errors.nonfinite and not verdict.wrong:
                    entry.row.notes.append("some masked outputs are not finite")

    @contextmanager
    def _or_unchecked(self, entries: list[Entry], subject: str) -> Iterator[None]:
        try:
            yield
        except DeviceFault:
            raise
        except Exception as error:
            self.device.check_health()
            why = "did not fit" if is_out_of_memory(error) else f"failed: {describe(error)}"
            if is_out_of_memory(error) and self._holds_graphs():
                self._check_later += entries  # once the graphs' pools are free
            else:
                for entry in entries:
                    entry.flag(Status.UNCHECKED, f"{subject} {why}")
            self._release(error)

    def _time(self, entry: Entry) -> Spans | None:
        marks: list[Any] = []
        with self._attempt(entry, "timing"):
            self.device.synchronize()
            if entry.needs_lead_in:
                entry.live_step.run()
            if self.settings.cold:
                self.device.flush_cache()
            entry.live_step.run(lambda: marks.append(self.device.mark()))
            return self.device.spans_ms(marks)
        return None

    def _sample(self) -> None:
        effort = EFFORTS[self.settings.effort]
        budgeted = int(max(1, min(effort.most_rounds, self._rounds_left())))
        short, effort = budgeted < effort.floor, replace(effort, most_rounds=budgeted)
        readings, reserved = [], self.device.reserved()

        def after_round(number: int) -> bool:
            if number <= effort.floor:
                readings.append(read_conditions(self.device))
            # A first round in which the allocator had to grow was still warming up.
            return number > 1 or self.device.reserved() == reserved

        timers = {entry: partial(self._time, entry) for entry in self._alive(companions=True)}
        with collection_paused():  # it would be charged to whichever variant was running
            samples, reason = sample_rounds(timers, effort, self.settings.seed, after_round)
        rounds_id = uuid.uuid4().hex[:12]
        for entry, spans in samples.items():
            entry.record_times(spans, rounds_id, "budget" if short else reason)
            if short:
                entry.row.notes.append(
                    f"to save time on this CPU, the step was timed only {budgeted}x"
                )
            entry.row.conditions = worst_conditions(readings)

    def _profile(self) -> None:
        if not self.may_profile:
            for entry in self._alive():
                entry.row.notes.append(
                    "another profiler is running, which slows the step and leaves GPU time, "
                    "memory and the breakdown unmeasured"
                )
                entry.record_proofs(None)
            return
        if not self._alive():
            return
        for entry in self._alive():
            with self._attempt(entry, "profiling"):
                entry.profile(self.device)
                if (self.settings.breakdown or self.settings.trace) and not entry.is_foreign:
                    inspect_parts(entry, self.workload, self._bench, self.settings)
        self.announce(None, "profiling")
        detach_profiler(self.device)

    def _compare(self) -> None:
        rows = {entry.variant: entry.row for entry in self._entries}
        baseline = next((row for row in rows.values() if row.variant == self.baseline), None)
        for variant, row in rows.items():
            cost = self.workload.cost_of(variant.base).of_step(self.case.mode)
            row.computes = self.workload.traits_of(variant.base).computes
            row.flops, row.bytes = cost.flops or None, cost.bytes or None
            row.baseline = self.baseline
            if baseline:
                record_speedup(row, baseline)
            if variant.compile and variant.uncompiled in rows:
                record_payback(row, rows[variant.uncompiled])
            if (bare := self.workload.bare_form(variant)) in rows:
                record_overhead(row, rows[bare])
