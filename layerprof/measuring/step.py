"""One step of a variant: forward and, in training, backward. Eager, or replayed from graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerprof.measuring.arguments import Arguments, Copies, Outputs
from layerprof.measuring.device import Device, DeviceFault, is_out_of_memory
from layerprof.measuring.holdings import Holdings
from layerprof.measuring.nested import tensors_in
from layerprof.measuring.precision import Precision
from layerprof.measuring.workload import Function
from layerprof.spec.errors import UsageError, describe

# Called before the forward pass, after it, and after the backward pass.
Mark = Callable[[], object]


class Outcome(NamedTuple):
    outputs: list[Tensor]
    gradients: dict[Tensor, Tensor | None]  # by leaf


@dataclass(frozen=True)
class Bench:
    """What the steps of all the variants of a case have in common."""

    arguments: Arguments
    outputs: Outputs
    precision: Precision
    train: bool
    device: Device
    may_edit_inputs: bool
    place: Callable[[Tensor], Tensor]  # onto the device, in the precision


class Foreign(ABC):
    """A variant that another framework runs, compiles and finds memory for."""

    @abstractmethod
    def __call__(self, bench: Bench) -> Callable[[Mark], Outcome]:
        """Takes the inputs over, and returns a step that marks its start and its end.

        It converts nothing between the marks, and has finished its work by the second.
        """


def _leaves_behind(outputs: Iterable[Tensor]) -> list[Tensor]:
    pending = [output.grad_fn for output in outputs]
    nodes: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return [node.variable for node in nodes if node.name().endswith("AccumulateGrad")]


class Step:
    """Starts each run with no gradients, and leaves every `.grad` as it found it."""

    def __init__(self, function: Function, weights: Iterable[Tensor], bench: Bench) -> None:
        self.function, self.bench = function, bench
        self._leaves = [*weights, *bench.arguments.trainable().values()]
        self._has_run = False
        self._order: list[int] = []
        self.copies_inputs = bench.may_edit_inputs
        self._foreign = function(bench) if isinstance(function, Foreign) else None

    @staticmethod
    def of(function: Function, bench: Bench, compiled: Function | None = None) -> "Step":
        """Trains the weights that `function` holds, also where its compiled form is what runs."""
        weights = Holdings(function).trainable().values()
        return Step(function if compiled is None else compiled, weights, bench)

    def run(self, mark: Mark = lambda: None) -> Outcome:
        if self._foreign:
            return self._foreign(mark)
        bench, first = self.bench, not self._has_run
        call = bench.arguments.args, bench.arguments.kwargs
        found: dict[Tensor, Tensor | None] = {}
        try:
            with torch.set_grad_enabled(bench.train):
                copies = Copies(call) if self.copies_inputs else None
                self._set_gradients_aside(self._leaves, found)
                mark()
                outputs = self._forward(*(copies.nested if copies else call))
                mark()
                if bench.train:
                    if first:
                        self._set_gradients_aside(_leaves_behind(outputs), found)
                        self._leaves = list(found)
                    self._backward(outputs)
                    mark()
            if first and copies:
                self.copies_inputs = copies.were_edited()
            self._has_run = True
            gradients = {leaf: leaf.grad for leaf in found}
            return Outcome([output.detach() for output in outputs], gradients)
        finally:
            for leaf, gradient in found.items():
                leaf.grad = gradient

    @staticmethod
    def _set_gradients_aside(leaves: Iterable[Tensor], found: dict[Tensor, Tensor | None]) -> None:
        for leaf in leaves:
            if leaf not in found:
                found[leaf], leaf.grad = leaf.grad, None

    def _forward(self, args: Any, kwargs: Any) -> list[Tensor]:
        with self.bench.precision.autocast(self.bench.device.type):
            outputs = self.function(*args, **kwargs)
        # Leaving autocast drops the cast weights only if no other autocast encloses it.
        torch.clear_autocast_cache()
        tensors = tensors_in(outputs)
        if len(tensors) != len(self._order):
            self._order = self.bench.outputs.order_of(outputs)
        return [tensors[place] for place in self._order]

    def _backward(self, outputs: list[Tensor]) -> None:
        tracked = {n: output for n, output in enumerate(outputs) if output.requires_grad}
        if not tracked:
            raise UsageError("no output has a gradient, so it has no backward pass; use mode infer")
        gradients = [self.bench.outputs.gradient(n, output) for n, output in tracked.items()]
        torch.autograd.backward(list(tracked.values()), gradients)


def _on_copies(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = Copies((args, kwargs)).nested
    return function(*args, **kwargs)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # One for all captures, because cuBLAS keeps a workspace for every stream that it meets.
    return torch.cuda.Stream(device)


class GraphedStep:
    """A step captured as one CUDA graph for each pass, sharing a memory pool."""

    def __init__(self, step: Step) -> None:
        self.eager = step  # also keeps alive the tensors that the graphs read
        self._graphs = [torch.cuda.CUDAGraph() for _ in range(1 + step.bench.train)]
        device = step.bench.device
        stream = _capture_stream(device.torch)
        device.synchronize()
        with torch.cuda.stream(stream):
            step.run()
            step.run()
        device.synchronize()
        if step.copies_inputs:  # the copy must be part of every replay
            step.copies_inputs, step.function = False, partial(_on_copies, step.function)
        device.release_cache()
        self.pool_bytes: list[int] = []  # after each pass
        self.kept_bytes: list[int] = []
        try:
            self._outcome = self._capture(stream)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # A failed capture leaves the allocator and the random generator in capture mode.
            cause = describe(error.__context__ or error)
            raise DeviceFault(f"it cannot be captured in a CUDA graph: {cause}") from error

    def _capture(self, stream: torch.cuda.Stream) -> Outcome:
        device, pool = self.eager.bench.device, torch.cuda.graph_pool_handle()
        reserved, allocated = device.reserved(), torch.cuda.memory_allocated(device.torch)
        waiting = list(self._graphs)
        with ExitStack() as capture:

            def next_graph() -> None:
                capture.close()
                if len(waiting) < len(self._graphs):
                    self.pool_bytes.append(device.reserved() - reserved)
                    self.kept_bytes.append(torch.cuda.memory_allocated(device.torch) - allocated)
                if waiting:
                    capture.enter_context(torch.cuda.graph(waiting.pop(0), pool, stream))

            return self.eager.run(next_graph)

    def run(self, mark: Mark = lambda: None) -> Outcome:
        mark()
        for graph in self._graphs:
            graph.replay()
            mark()
        return self._outcome
