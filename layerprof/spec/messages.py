"""What the parent and its worker say to each other."""

from dataclasses import dataclass
from pathlib import Path

from layerprof.spec.case import Case, Settings
from layerprof.spec.variants import Variant


@dataclass(frozen=True)
class Open:
    """The first request. Its answer is a Ready."""

    device: str | None
    wants_boltz: bool = False
    user_backends: bytes = b""  # pickled, since they may have been defined in a notebook
    plugins: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Describe:
    """Asks for the variants of a user's workload. Its answer is a Description."""

    case: Case


@dataclass(frozen=True)
class Description:
    variants: tuple[str, ...]
    swappable: bool  # whether it holds operations that backends can run


@dataclass(frozen=True)
class Job:
    """Asks for the rows of one case."""

    case: Case
    variants: tuple[Variant, ...]
    baseline: str
    settings: Settings
    companions: frozenset[Variant] = frozenset()  # among the variants: timed, but given no row
    seconds: float | None = None

    @property
    def reported(self) -> list[str]:
        return [variant.name for variant in self.variants if variant not in self.companions]


@dataclass(frozen=True)
class Attempt:
    """Asks whether one variant runs within `cap` bytes. Its answer is a Trial."""

    case: Case
    variant: Variant
    cap: int
    seed: int


@dataclass(frozen=True)
class Trial:
    seq: int
    status: str  # as in a row
    detail: str | None = None
    # In bytes. The first two are known only where the steps were completed.
    peak: int | None = None  # of all tensors: weights, inputs and gradients too
    fixed: int = 0  # the part of that which does not grow with the length
    context: int = 0  # what CUDA takes beside the tensors
    room: int = 0  # what was left for them
    # With fragments: the most that a GPU's allocator held, if it never ran short, or else what it
    # would have held with the request that it refused.
    reserved: int | None = None


@dataclass(frozen=True)
class LoadBackends:
    """Asks why each library that has a backend does not load, by the name of its variant."""


@dataclass(frozen=True)
class Exercise:
    """Asks for one step, neither timed nor profiled. Its answer is why it failed, or None."""

    case: Case
    variant: Variant


@dataclass(frozen=True)
class Activity:
    """Sent before each piece of work. `variant` is None where the work serves them all."""

    variant: str | None
    phase: str
    log_position: int


@dataclass(frozen=True)
class Refusal:
    """The request was bad usage."""

    message: str


@dataclass(frozen=True)
class Fault:
    """The worker's last words."""

    message: str
