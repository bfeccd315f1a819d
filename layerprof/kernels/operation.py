"""Turns a forward and a backward function into an operation that PyTorch can differentiate.

Under torch.compile it is a torch.library operation. Eagerly it is an autograd function, since
going through the dispatcher costs the host more than a short step's kernels do.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from itertools import accumulate, pairwise
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerprof.kernels.launching import recording
from layerprof.kernels.plans import Plan


class Call(NamedTuple):
    """What an operation is told, besides the tensors that have gradients."""

    mask: Tensor | None
    draws: Tensor | None  # for dropout: a uniform random number for each line
    dtype: torch.dtype  # to compute in
    eps: float
    stream: torch.dtype  # of the first input, which is not kept for backward
    residual: bool = False  # whether the output is the input plus the update
    rate: float = 0.0  # of dropout
    transposed: bool = False  # the ending node, or incoming edges
    keeps: bool = True  # whether backward may follow

    def new_output(self, x: Tensor, weight: Tensor) -> Tensor:
        """As in Boltz, dropout raises the stream to the weights' precision."""
        update = self.dtype if self.draws is None else weight.dtype
        dtype = torch.promote_types(x.dtype, update) if self.residual else update
        return x.new_empty(x.shape, dtype=dtype)

    def if_residual(self, tensor: Tensor) -> Tensor | None:
        return tensor if self.residual else None

    def new_input_gradient(self, d_out: Tensor) -> Tensor:
        return torch.empty_like(d_out, dtype=self.stream)

    def new_norm_records(self, x: Tensor, count: int, dtype: torch.dtype) -> tuple[Any, Any]:
        """For what a LayerNorm keeps: its values, and the factor that each row was scaled by."""
        if not self.keeps:
            return None, None
        values = x.new_empty((count, x.shape[-1]), dtype=dtype)
        return values, x.new_empty(count, dtype=torch.float32)


_CALL_SCHEMA = (
    "Tensor? mask, Tensor? draws, ScalarType dtype, float eps, ScalarType stream, bool residual, "
    "float rate, bool transposed, bool keeps"
)
# (inputs and weights, call) -> the output, then what backward needs
Forward = Callable[[Sequence[Tensor], Call], Sequence[Tensor]]
# (all but the first of those, call, what was kept, the output's gradient) -> the first input's
# gradient, then the others' in stacks
Backward = Callable[[Sequence[Tensor], Call, Sequence[Tensor], Tensor], Sequence[Tensor]]


class Operation:
    def __init__(self, name: str, forward: Forward, backward: Backward, stacks: Sequence[int]):
        """Each stack from `backward` has the gradients of that many tensors, end to end."""
        self._forward, self._backward = forward, backward
        self._stacks = [slice(*ends) for ends in pairwise(accumulate(stacks, initial=0))]

        def define(name: str, arguments: str, run: Any, fake: Any) -> Any:
            schema = f"({arguments}, {_CALL_SCHEMA}) -> Tensor[]"
            defined = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
            defined.register_fake(fake)
            return defined

        self.library_op = define(
            f"layerprof::{name}", "Tensor[] tensors", self.run_forward, self._forward_shapes
        )
        self._backward_op = define(
            f"layerprof::{name}_backward",
            "Tensor[] tensors, Tensor[] kept, Tensor d_out",
            self.run_backward,
            self._backward_shapes,
        )
        self.library_op.register_autograd(self._differentiate, setup_context=_keep_for_library)

    def __call__(self, tensors: list[Tensor], call: Call) -> Tensor:
        keeps = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if torch.compiler.is_compiling() or type(tensors[0]) is not Tensor:
            return self.library_op(tensors, *call[:-1], keeps)[0]
        if keeps:
            return _Eager.apply(self, call, *tensors)
        return self.run_forward(tensors, *call[:-1], False)[0]

    def run_forward(self, tensors: Sequence[Tensor], *told: Any) -> list[Tensor]:
        return self._run(list(tensors), 0, told)

    def run_backward(
        self, tensors: Sequence[Tensor], kept: Sequence[Tensor], d_out: Tensor, *told: Any
    ) -> list[Tensor]:
        return self._run([d_out, *tensors, *kept], len(kept), told)

    def _run(self, tensors: list[Tensor], kept: int, told: Sequence[Any]) -> list[Tensor]:
        """A backward pass if any are `kept`, with the output's gradient in the input's place."""
        mask, draws, *settings = told
        tensors += [tensor for tensor in (mask, draws) if tensor is not None]
        tensors = [tensor.contiguous() for tensor in tensors]
        addresses = [tensor.data_ptr() for tensor in tensors]
        if reduce(or_, addresses) % 16:
            tensors = [t.clone() if t.data_ptr() % 16 else t for t in tensors]
            addresses = [tensor.data_ptr() for tensor in tensors]
        specs = tuple([(tensor.shape, tensor.dtype, tensor.get_device()) for tensor in tensors])
        in_order = torch.are_deterministic_algorithms_enabled()  # the core plans by it
        with torch.cuda.device_of(tensors[0]):
            plan = plan_for(
                self, specs, kept, mask is not None, draws is not None, in_order, *settings
            )
            return plan.run(tensors, addresses)

    def new_plan(
        self, specs: Any, kept: int, has_mask: bool, has_draws: bool, _: bool, *settings: Any
    ) -> Plan:
        index, *others = {device for _, _, device in specs}
        if others:
            raise RuntimeError("a module's weights, inputs and mask must be on one device")
        inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype, _ in specs]
        tensors = inputs.copy()
        draws, mask = (tensors.pop() if has else None for has in (has_draws, has_mask))
        call = Call(mask, draws, *settings)
        function = (
            partial(self._backward, tensors[1:-kept], call, tensors[-kept:], tensors[0])
            if kept
            else partial(self._results, tensors, call)
        )
        return Plan(function, inputs, torch.device("cpu" if index < 0 else f"cuda:{index}"))

    def _results(self, tensors: Sequence[Tensor], call: Call) -> list[Tensor]:
        return list(self._forward(tensors, call)[: None if call.keeps else 1])

    def unstack(self, found: Sequence[Tensor], tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        yield found[0]
        for stack, part in zip(found[1:], self._stacks, strict=True):
            group = tensors[part]
            pieces = stack.split_with_sizes([t.numel() for t in group]) if group[1:] else [stack]
            for piece, tensor in zip(pieces, group, strict=True):
                yield piece if tensor.ndim == 1 else piece.view_as(tensor)

    def _forward_shapes(self, tensors: Sequence[Tensor], *told: Any) -> list[Tensor]:
        with recording():
            return self._results(tensors, Call(*told))

    def _backward_shapes(
        self, tensors: Sequence[Tensor], _: Any, d_out: Tensor, *told: Any
    ) -> list[Tensor]:
        groups = (tensors[part] for part in self._stacks)
        stacks = [group[0].new_empty(sum(t.numel() for t in group)) for group in groups]
        return [Call(*told).new_input_gradient(d_out.contiguous()), *stacks]

    def _differentiate(self, ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
        tensors, kept, told = _recall(ctx)
        stacks = self._backward_op(tensors, kept, gradients[0], *told)
        return list(self.unstack(stacks, tensors)), *[None] * len(told)


# A block needs 14 for each length that it trains on.
plan_for = lru_cache(8192)(Operation.new_plan)


def _keep(ctx: Any, tensors: Sequence[Tensor], kept: Sequence[Tensor], told: Sequence[Any]) -> None:
    ctx.save_for_backward(*told[:2], *tensors[1:], *kept)
    ctx.settings, ctx.count = told[2:], len(tensors) - 1


def _recall(ctx: Any) -> tuple[list[Tensor], list[Tensor], tuple[Any, ...]]:
    mask, draws, *saved = ctx.saved_tensors
    return saved[: ctx.count], saved[ctx.count :], (mask, draws, *ctx.settings)


def _keep_for_library(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    _keep(ctx, inputs[0], output[1:], inputs[1:])


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, call: Call, *tensors: Tensor) -> Tensor:
        out, *kept = operation.run_forward(tensors, *call)
        ctx.operation = operation
        _keep(ctx, tensors, kept, call)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # `once_differentiable` would let some pass, as zeros
            raise RuntimeError(
                "the fused kernels have no second derivative; for create_graph=True, call "
                'layerprof.accelerate(model, "torch") first'
            )
        tensors, kept, told = _recall(ctx)
        stacks = ctx.operation.run_backward(tensors, kept, d_out, *told)
        return None, None, *ctx.operation.unstack(stacks, tensors)
