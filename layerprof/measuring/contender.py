"""A variant made ready to run, with the evidence that will show whether it really ran."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from layerprof.measuring.workload import Function
from layerprof.spec.case import PRECISIONS
from layerprof.spec.variants import Variant


@dataclass(frozen=True)
class Proof:
    """Kernels that a backend launches, and plain PyTorch does not."""

    subject: str
    pattern: str
    if_absent: str  # the likely cause
    required: bool = True
    precisions: tuple[str, ...] = PRECISIONS  # those in which it is expected
    # The library's errors for what it does not support: a pattern, and what it means.
    refusals: Mapping[str, str] = field(default_factory=dict)

    def found_in(self, kernel_names: Iterable[str]) -> list[str]:
        return sorted({name for name in kernel_names if re.search(self.pattern, name)})


@dataclass
class Contender:
    variant: Variant
    function: Function | None  # None where it is unavailable
    unavailable: str | None = None
    proofs: tuple[Proof, ...] = ()
    # A companion is timed for the sake of a comparison, and gets no row of its own.
    companion: bool = False

    def refusal(self, error: str) -> str | None:
        """What a library's exception means, where it is known to mean "not supported"."""
        for proof in self.proofs:
            for pattern, meaning in proof.refusals.items():
                if re.search(pattern, error):
                    return f"{proof.subject} {meaning}"
        return None
