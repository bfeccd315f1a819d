"""A variant made ready to run, with the evidence that will show whether it really ran."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from layerprof.measuring.sublayers import SubLayer
from layerprof.measuring.trace import Kernel, Trace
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
    layers: tuple[SubLayer, ...] = ()  # each of which must launch one, under a name of its own

    def found_in(self, trace: Trace) -> list[Kernel]:
        matches = {
            name for name in {k.name for k in trace.kernels} if re.search(self.pattern, name)
        }
        return [kernel for kernel in trace.kernels if kernel.name in matches]

    def bypassed_by(self, trace: Trace) -> list[str]:
        """The layers that were called and launched none, where the trace can tell."""
        launches = [kernel.launched_ns for kernel in self.found_in(trace) if kernel.launched_ns]
        names = {layer.name for layer in self.layers}
        calls = (call for call in trace.calls if call[2] in names and launches)
        idle = [name for start, end, name in calls if not any(start <= t <= end for t in launches)]
        return list(dict.fromkeys(idle))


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
