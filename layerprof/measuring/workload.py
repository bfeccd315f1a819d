"""What layerprof measures: callables that compute the same thing, and their inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from layerprof.spec.errors import UsageError
from layerprof.spec.variants import Variant

if TYPE_CHECKING:
    from layerprof.measuring.contender import Proof

Function = Callable[..., Any]
OutputMask = Tensor | Sequence[Tensor | None] | Callable[[Tensor], Tensor | None] | None


class Cost(NamedTuple):
    """The FLOPs of a forward pass, and the fewest bytes that it can move through memory."""

    flops: float
    bytes: float

    def of_step(self, mode: str) -> "Cost":
        # Backward has two products for each forward one. It reads the inputs and the output's
        # gradient and writes the inputs', which is one and a half times the forward traffic.
        return Cost(3 * self.flops, 2.5 * self.bytes) if mode == "train" else self


@dataclass(frozen=True)
class Traits:
    """What sets one of a workload's variants apart from the others."""

    computes: str | None = None  # its function in words, where the variants' functions differ
    cost: Cost | None = None  # in place of the workload's
    proofs: "tuple[Proof, ...]" = ()
    load: Callable[[], object] = lambda: None  # raises Unavailable, with the cause and the fix
    needs_gpu: bool = False
    overhead_over: str | None = None  # the variant that does the same work without its wrapper


def _holding(function: Function, modules: list[nn.Module]) -> Function:
    """Modules passed as arguments are found as the function's own, and treated like them."""

    def call(*args: Any, _held: object = modules, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = getattr(function, "__name__", type(function).__name__)
    return call


@dataclass
class Workload:
    """Variants of one computation. The first is the baseline and, run in fp32, the reference.

    Attributes:
        variants: modules or other callables, by name.
        inputs, kwargs: the arguments of each; tensors may be nested.
        reference: another reference, for all variants or by variant name.
        output_mask: true where an output counts; one tensor, one (or None) for each output, or a
            function from an output to its mask. Its dimensions are the output's leading ones.
        flops, bytes: the cost of one forward pass.
        parts: the cost of each sub-module to list in a breakdown, by the last part of its name.
            It covers all the sub-modules of that name.
        check_inputs: smaller inputs on which to check values, where a reference is too slow.
        inputs_for: makes the inputs in place of `inputs`, given the variants that will run, so
            that none takes memory unless it is read.
        edits_inputs: false promises that no variant writes to its inputs, which saves a copy.
        traits: by variant name, for those that have any.
    """

    variants: Mapping[str, Function]
    inputs: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    reference: Function | Mapping[str, Function] | None = None
    output_mask: OutputMask = None
    flops: float | None = None
    bytes: float | None = None
    parts: Mapping[str, Cost] = field(default_factory=dict)
    check_inputs: Sequence[Any] | None = None
    edits_inputs: bool = True
    traits: Mapping[str, Traits] = field(default_factory=dict)
    inputs_for: Callable[[Sequence[str]], Sequence[Any]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.variants, Mapping) or not self.variants:
            raise UsageError("a Workload's variants are a dict of one or more callables, by name")
        for name, function in self.variants.items():
            if not isinstance(name, str) or not callable(function):
                raise UsageError(f"the variant {name!r} needs text for a name, and a callable")
        if not isinstance(self.inputs, tuple | list):
            self.inputs = (self.inputs,)
        arguments = *self.inputs, *self.kwargs.values()
        if modules := [argument for argument in arguments if isinstance(argument, nn.Module)]:
            self.variants = {name: _holding(f, modules) for name, f in self.variants.items()}

    @property
    def baseline(self) -> Function:
        return next(iter(self.variants.values()))

    def traits_of(self, variant: str) -> Traits:
        return self.traits.get(variant, Traits())

    def cost_of(self, variant: str) -> Cost:
        """Zero where it is not known."""
        return self.traits_of(variant).cost or Cost(self.flops or 0, self.bytes or 0)

    def bare_form(self, variant: Variant) -> Variant | None:
        """The variant over which this one's overhead is measured: compiled or graphed alike."""
        base = self.traits_of(variant.base).overhead_over
        return replace(variant, base=base) if base else None

    def reference_for(self, variant: str) -> Function:
        if isinstance(self.reference, Mapping):
            return self.reference.get(variant, self.baseline)
        return self.baseline if self.reference is None else self.reference
