"""What is measured (a Case) and how carefully (Settings)."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Annotated

import msgspec

from layerprof.spec.values import Value

MODES = ("train", "infer")
PRECISIONS = ("bf16-mixed", "fp16-mixed", "bf16", "fp16", "tf32", "fp32")
MASKS = ("full", "padded", "holes", "empty")
SOURCES = ("boltz", "builtin")
# Limits hold when a file is read, so that a damaged number cannot overflow a ratio or an axis.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Case(msgspec.Struct, kw_only=True):
    """One layer on one input. The variants of a case are compared with each other."""

    layer: str
    source: str = "user"
    mode: str = MODES[0]
    precision: str = PRECISIONS[0]
    seq: Count | None = None
    batch: int = 1
    mask: str = MASKS[0]
    options: dict[str, Value] = {}

    @property
    def series(self) -> tuple[Hashable, ...]:
        """Equal for cases that differ in length alone."""
        layer, options = self.layer.removeprefix("./"), tuple(sorted(self.options.items()))
        return layer, self.source, self.mode, self.precision, self.batch, self.mask, options

    @property
    def case_key(self) -> tuple[Hashable, ...]:
        return *self.series, self.seq


@dataclass(frozen=True)
class Effort:
    """When sampling stops."""

    floor: int  # rounds that are always taken
    precision: float  # relative half-width of the median's interval that is good enough
    seconds: float  # cap on sampling, for each variant
    cpu_seconds: float  # what all the lengths of one series may take on a CPU
    most_rounds: int = 500


EFFORTS = {
    "quick": Effort(floor=3, precision=0.05, seconds=0.05, cpu_seconds=60),
    "normal": Effort(floor=5, precision=0.02, seconds=0.2, cpu_seconds=240),
    "careful": Effort(floor=20, precision=0.005, seconds=5, cpu_seconds=7200),
}


@dataclass(frozen=True)
class Settings:
    effort: str = "normal"
    check: bool = True
    cold: bool = False
    seed: int = 0
    label: str | None = None
    breakdown: bool = False
    trace: str | None = None
