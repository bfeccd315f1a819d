"""One variant on its way through a session: its step, and the row that is being filled in."""

import time
from collections.abc import Sequence
from statistics import median

from layerprof.measuring.compiling import Compiled
from layerprof.measuring.contender import Contender
from layerprof.measuring.device import Device
from layerprof.measuring.sampling import Spans
from layerprof.measuring.step import Bench, Foreign, GraphedStep, Step
from layerprof.measuring.trace import Trace, busy_ms, trace_step
from layerprof.measuring.workload import Function
from layerprof.results.row import MIB, Row, Samples, Status
from layerprof.spec.errors import Unavailable
from layerprof.stats import percentile

# Among rows that were measured, the later status is the one that users most need to see.
_GRAVITY = [Status.OK, Status.UNCHECKED, Status.FALLBACK, Status.INACCURATE]


class Entry:
    def __init__(self, contender: Contender, row: Row) -> None:
        self.contender, self.variant, self.row = contender, contender.variant, row
        self.step: Step | GraphedStep | None = None  # None until it has run, and once it has failed
        self.waits_for_room = self.needs_lead_in = False

    @property
    def function(self) -> Function:
        if self.contender.function is None:
            raise Unavailable(self.contender.unavailable)
        return self.contender.function

    @property
    def is_foreign(self) -> bool:
        return isinstance(self.contender.function, Foreign)

    @property
    def live_step(self) -> Step | GraphedStep:
        assert self.step is not None
        return self.step

    def flag(self, status: Status, detail: str) -> None:
        """Marks a row that is still measured. The lesser of two findings becomes a note."""
        row = self.row
        if _GRAVITY.index(status) > _GRAVITY.index(row.status):
            row.notes += filter(None, [row.detail])
            row.status, row.detail = status, detail
        elif status == row.status:
            row.detail = f"{row.detail}; {detail}"
        else:
            row.notes.append(detail)

    def build_step(self, bench: Bench, account: bool = False) -> Step | GraphedStep:
        """Runs the variant for the first time: compiles it, and captures it, as it asks."""
        compiled = Compiled(self.function) if self.variant.compile else None
        step = Step.of(self.function, bench, compiled)
        step.run()
        bench.outputs.settle(bench.device.release_cache)
        if compiled and account:
            self._record_compilation(compiled)
        return GraphedStep(step) if self.variant.graph else step

    def start(self, bench: Bench) -> None:
        began = time.perf_counter()
        self.step = self.build_step(bench, account=True)
        bench.device.synchronize()
        self.row.first_call_s = time.perf_counter() - began

    def _record_compilation(self, compiled: Compiled) -> None:
        row = self.row
        # Dynamo's own count repeats a break for every frame around it.
        row.graph_breaks = max(compiled.graphs_run - 1, int(bool(compiled.breaks)))
        row.compile_cached = compiled.from_cache
        row.warnings += [f"graph break: {' '.join(why.split())[:300]}" for why in compiled.breaks]
        if not compiled.graphs_run:
            self.flag(Status.FALLBACK, "torch.compile compiled nothing, so the step ran eagerly")

    def record_times(self, samples: Sequence[Spans], rounds_id: str, stopped_by: str) -> None:
        row = self.row
        row.rounds, row.stopped_by = len(samples), stopped_by
        undivided = self.is_foreign and row.mode == "train"
        row.samples = Samples(
            rounds_id=rounds_id,
            step_ms=[round(sum(spans), 6) for spans in samples],
            forward_ms=[round(spans[0], 6) for spans in samples if not undivided],
            backward_ms=[round(spans[1], 6) for spans in samples if len(spans) > 1],
        )
        for phase in ("step", "forward", "backward"):
            if times := getattr(row.samples, f"{phase}_ms"):
                setattr(row, f"{phase}_ms", median(times))
                setattr(row, f"{phase}_p20_ms", percentile(times, 20))
                setattr(row, f"{phase}_p80_ms", percentile(times, 80))

    def record_memory(self, peak: int, forward_peak: int, kept: int) -> None:
        row = self.row
        row.peak_mib, row.forward_peak_mib = peak / MIB, forward_peak / MIB
        row.saved_mib = kept / MIB if row.mode == "train" else None
        if row.reserved_mib is not None:
            # A step can live partly in the gaps of segments that were reserved before it.
            row.reserved_mib = max(row.reserved_mib, row.peak_mib)

    def profile(self, device: Device) -> None:
        proved = [] if self.variant.compile else [p.layers for p in self.contender.proofs]
        trace = trace_step(self.live_step, device, set().union(*proved))
        if self.is_foreign:
            self.row.notes.append("run outside PyTorch, so memory and parts are not measured")
        elif not self.variant.graph:
            self.record_memory(trace.peak_bytes, trace.forward_peak_bytes, trace.kept_bytes)
        if trace.kernels:
            self.row.gpu_ms, self.row.launches = busy_ms(trace.kernels), len(trace.kernels)
        self.record_proofs(trace)

    def record_proofs(self, trace: Trace | None) -> None:
        if not trace or not trace.kernels:
            if self.contender.proofs:
                self.flag(Status.UNCHECKED, "no kernel could be traced, so what ran is not proved")
            return
        for proof in self.contender.proofs:
            if self.row.precision not in proof.precisions:
                continue
            found, bypassed = proof.found_in(trace), proof.bypassed_by(trace)
            self.row.kernels[proof.subject] = sorted({kernel.name for kernel in found})
            if found and not bypassed:
                continue
            where = f" in {bypassed[0]}" if bypassed else ""
            finding = f"{proof.subject} did not run{where} ({proof.if_absent})"
            if proof.required:
                self.flag(Status.FALLBACK, finding)
            else:
                self.row.warnings.append(finding)
