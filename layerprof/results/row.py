"""One variant of one case, as measured. Units are in the names; what was not measured is None."""

from collections.abc import Hashable, Iterable
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from layerprof.spec.case import Case, Count, Settings
from layerprof.spec.messages import Job

FORMAT = 1
# A step that keeps the GPU busy for less than this share of its time is waiting for the host.
HOST_BOUND_BELOW = 0.8
MIB, GIB = 2**20, 2**30
LENIENT_ABOVE = 0.05  # plain PyTorch's own error
OUTSIDE = "(outside)"  # the part of a breakdown for residuals, dropout and other glue
REFERENCE_FAILED = "the fp32 reference failed"  # how such a row's detail begins
# Statistics and charts take the logarithm of these.
StepTime = Annotated[float, Meta(gt=1e-9, lt=1e12)]
Amount = Annotated[float, Meta(gt=-1e100, lt=1e100)]


class Status(StrEnum):
    OK = "ok"
    FALLBACK = "fallback"
    UNCHECKED = "unchecked"
    OOM = "oom"
    UNAVAILABLE = "unavailable"
    INACCURATE = "inaccurate"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"


FAILURES = frozenset({Status.INACCURATE, Status.ERROR, Status.CRASHED, Status.TIMEOUT})


class Environment(Struct, kw_only=True):
    device: str  # the card's or the processor's name
    device_type: str  # cuda or cpu
    memory_mib: float | None = None
    capability: str | None = None
    driver: str | None = None
    cpu: str | None = None
    threads: int | None = None
    platform: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)


class Conditions(Struct, kw_only=True):
    """The state of the card while a case was sampled."""

    sm_mhz: int  # the lowest reading
    max_sm_mhz: int
    memory_mhz: int
    throttled: list[str] = field(default_factory=list)
    other_processes: int = 0


class Samples(Struct, kw_only=True):
    """Raw times, one a round. Rows with the same `rounds_id` were sampled in the same rounds."""

    rounds_id: str
    step_ms: Annotated[list[StepTime], Meta(min_length=1)]
    forward_ms: list[float]
    backward_ms: list[float] = field(default_factory=list)


class KernelTime(Struct):
    name: str
    ms: float
    launches: int


class Part(Struct, kw_only=True):
    """One sub-layer in a breakdown. Times are GPU time on a GPU, and wall time on a CPU."""

    name: str
    calls: int = 0
    forward_ms: float = 0.0
    backward_ms: float | None = None  # recomputation included
    recompute_ms: float | None = None
    share: float = 0.0
    saved_mib: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    floor_ms: float | None = None
    kernels: list[KernelTime] = field(default_factory=list)

    @property
    def total_ms(self) -> float:
        return self.forward_ms + (self.backward_ms or 0.0)


class Row(Case, kw_only=True):
    variant: str
    status: Status
    detail: str | None = None

    step_ms: StepTime | None = None
    step_p20_ms: StepTime | None = None
    step_p80_ms: StepTime | None = None
    forward_ms: float | None = None
    forward_p20_ms: float | None = None
    forward_p80_ms: float | None = None
    backward_ms: float | None = None
    backward_p20_ms: float | None = None
    backward_p80_ms: float | None = None
    rounds: int | None = None
    stopped_by: str | None = None
    gpu_ms: Amount | None = None
    launches: Count | None = None
    first_call_s: float | None = None

    peak_mib: Amount | None = None
    forward_peak_mib: float | None = None
    saved_mib: float | None = None
    reserved_mib: float | None = None

    error: float | None = None  # the largest relative error of any output or gradient
    plain_error: float | None = None  # the same for plain PyTorch at this precision
    output_error: float | None = None
    gradient_error: float | None = None
    error_ratio: float | None = None  # the largest multiple of plain PyTorch's, tensor by tensor
    worst_tensor: str | None = None
    nonfinite: int | None = None

    baseline: str | None = None
    speedup: Amount | None = None
    speedup_low: Amount | None = None
    speedup_high: float | None = None
    tie: bool | None = None

    overhead_over: str | None = None  # the variant that does the same work without a wrapper
    overhead_us: float | None = None  # how much longer the step is than that one's
    overhead_low_us: float | None = None
    overhead_high_us: float | None = None

    graph_breaks: int | None = None
    compile_cached: bool | None = None
    eager_step_ms: float | None = None  # the same variant, not compiled
    compile_payback_steps: int | None = None

    computes: str | None = None  # its function, where the variants of a layer differ in that
    flops: float | None = None  # of the whole step, the same for all variants of one function
    bytes: float | None = None

    label: str | None = None
    effort: str | None = None
    cold: bool = False
    seed: int | None = None
    command: str | None = None
    measured_at: str | None = None

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    kernels: dict[str, list[str]] = field(default_factory=dict)  # what proves each backend ran
    breakdown: list[Part] = field(default_factory=list)
    samples: Samples | None = None
    conditions: Conditions | None = None
    environment: Environment | None = None
    format: int = FORMAT

    @classmethod
    def of(cls, case: Case, variant: str, status: Status, how: Settings, **fields: Any) -> "Row":
        fields |= {name: getattr(case, name) for name in Case.__struct_fields__}
        fields |= {name: getattr(how, name) for name in ("label", "effort", "cold", "seed")}
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return cls(variant=variant, status=status, measured_at=now, **fields)

    @property
    def key(self) -> tuple[Hashable, ...]:
        """Equal for the same measurement in two runs."""
        return *self.case_key, self.variant

    @property
    def check_is_lenient(self) -> bool:
        return (self.plain_error or 0) > LENIENT_ABOVE

    @property
    def host_bound(self) -> bool:
        if self.gpu_ms is None or self.step_ms is None:
            return False
        return self.gpu_ms < HOST_BOUND_BELOW * self.step_ms


def unmeasured(job: Job, status: Status, detail: str) -> list[Row]:
    return [Row.of(job.case, name, status, job.settings, detail=detail) for name in job.reported]


def exit_code(rows: Iterable[Row], strict: bool = False) -> int:
    rows = list(rows)
    statuses = {row.status for row in rows}
    nothing_measured = all(row.step_ms is None for row in rows)
    return int(bool(statuses & FAILURES) or nothing_measured or (strict and statuses != {"ok"}))
