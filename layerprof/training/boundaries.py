"""Finds the autograd nodes at which backward passes from one module to another.

Nodes are numbered as they are made, and one device runs them in descending order. The numbers
therefore cut a graph into segments with one owner each, and a segment can only begin at a node
that a later segment uses. Only those nodes are hooked. No tensor is wrapped and no node is held.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial

import torch

from layerprof.training.exits import Exits
from layerprof.training.timeline import Path
from layerprof.training.torch_internals import (
    LEAF_NODE_NUMBER,
    Node,
    never_compiled,
    next_node_number,
)

_NO_SEGMENT = -1


def _producers(tensor: torch.Tensor) -> tuple[Node, ...]:
    base = tensor._base
    if base is None:
        return (tensor.grad_fn,)
    # An edit in place reroutes a view through its base. Asking such a view for its node would
    # make a new one, and could change the order in which gradients are summed.
    if tensor._version and base.requires_grad:
        return (base.grad_fn,)
    try:
        return base.grad_fn, tensor.grad_fn
    except RuntimeError:  # a view that autograd refuses to use, which the model may only read
        return ()


def producers_of(tensors: Iterable[torch.Tensor]) -> list[Node]:
    return [node for tensor in tensors for node in _producers(tensor) if node]


class Boundaries:
    """The segments of the graph that one thread is building."""

    def __init__(
        self, on_reached: Callable[..., None], on_found: Callable[[Node, Path], None]
    ) -> None:
        self._on_reached = on_reached  # backward has come to a segment
        self._on_found = on_found  # a node is seen for the first time
        self._starts: list[int] = []
        self._segments: list[tuple[Path, bool]] = []
        self._seen: set[int] = set()
        self._hooked: set[int] = set()
        self._outermost: _Outermost | None = None
        self._has_older_nodes = False  # than the first segment

    def begin_segment(self, path: Path, searched: bool = True) -> None:
        """A module without watched children need not be searched: its inputs and outputs tell."""
        if self._outermost and self._outermost.earliest == LEAF_NODE_NUMBER:
            searched = True
        self._starts.append(next_node_number())
        self._segments.append((path, searched))

    def begin_outermost(self, caller: Path) -> None:
        """With no node before it, a call's backward ends with the whole pass."""
        if self._has_older_nodes or next_node_number() > self._starts[0]:
            self._outermost = _Outermost(partial(self._on_reached, caller))

    def hook_exits(self, outputs: list[Node], finder: Exits) -> None:
        """Gives the caller the sums of the gradients that leave the last segment."""
        path, _ = self._segments[-1]
        numbers = range(self._starts[-1], next_node_number())
        exits, resumptions = finder.find(path[-1], outputs, numbers)
        for node in exits:  # the hook runs before autograd passes the node's results on
            node.register_hook(partial(self._on_reached, path[:-1]))
        for node in resumptions:
            node.register_prehook(partial(self._on_reached, path))

    def hook_behind(self, nodes: list[Node]) -> None:
        pending = [(node, _NO_SEGMENT) for node in nodes]
        while pending:
            node, used_by = pending.pop()
            if node is None or (number := node._sequence_nr()) == LEAF_NODE_NUMBER:
                continue
            segment = bisect_right(self._starts, number) - 1
            if segment == _NO_SEGMENT:
                self._has_older_nodes = True
                continue
            path, searched = self._segments[segment]
            if segment != used_by and number not in self._hooked:
                self._hooked.add(number)
                node.register_prehook(partial(self._on_reached, path))
            if number not in self._seen:
                self._seen.add(number)
                self._on_found(node, path)
                if self._outermost:
                    self._outermost.offer(node, number)
                if searched:
                    pending += [(source, segment) for source, _ in node.next_functions]


class _Outermost:
    """Ends an outermost call's backward at its earliest node.

    What runs next may belong to a loss, which no watched call leads to.
    """

    def __init__(self, on_left: Callable[[object], None]) -> None:
        self._on_left = on_left
        self._start = next_node_number()
        self.earliest = LEAF_NODE_NUMBER

    def offer(self, node: Node, number: int) -> None:
        if self._start <= number < self.earliest:
            self.earliest = number
            node.register_hook(partial(self._after_node, number))

    @never_compiled
    def _after_node(self, number: int, *gradients: object) -> None:
        if number == self.earliest:
            self._on_left(gradients)
