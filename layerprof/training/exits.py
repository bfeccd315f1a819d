"""Finds the nodes at which the gradients of a module's inputs leave it.

Right after such a node, autograd adds its result to what other users of that input have sent, as in
a residual stream. That sum is the caller's work. A search visits every node of the call, so the way
to the few that matter is remembered, and later calls only follow it.
"""

from contextlib import suppress
from typing import NamedTuple

from torch import nn

from layerprof.training.targets import Target
from layerprof.training.torch_internals import Node

_OUTPUTS = -1  # stands for the user of a call's outputs


class Hop(NamedTuple):
    """One edge of the way. Nodes are named by their place among those that the call made."""

    user: int
    edge: int
    place: int
    is_exit: bool
    is_resumption: bool  # it may be the first of the module's nodes to run after an exit


def _search(outputs: list[Node], numbers: range) -> list[Hop]:
    reached_by: dict[int, tuple[int, int]] = {}
    latest_user: dict[int, int] = {}
    # An input's first gradient meets those from outside. Its later ones are the module's to add.
    exit_of: dict[tuple[Node, int], int] = {}
    holds_matrices = set()
    pending = [(_OUTPUTS, [(node, 0) for node in outputs])]
    for user, edges in pending:
        for edge, (node, slot) in enumerate(edges):
            if node is None:
                continue
            if (number := node._sequence_nr()) in numbers:
                place = number - numbers.start
                if place not in reached_by:
                    reached_by[place] = user, edge
                    pending.append((place, node.next_functions))
                rank = len(numbers) if user == _OUTPUTS else user
                latest_user[place] = max(latest_user.get(place, 0), rank)
            elif not isinstance(weight := getattr(node, "variable", None), nn.Parameter):
                exit_of[node, slot] = max(exit_of.get((node, slot), _OUTPUTS), user)
            elif weight.ndim > 1:
                holds_matrices.add(user)
    # A weight's gradient is accumulated in the same stretch, and a matrix's is no small work.
    exits = set(exit_of.values()) - holds_matrices - {_OUTPUTS}
    resumptions = {place for cut in exits for place, by in latest_user.items() if place < cut <= by}
    on_the_way = {_OUTPUTS}
    for place in exits | resumptions:
        while place not in on_the_way:
            on_the_way.add(place)
            place = reached_by[place][0]
    return [
        Hop(user, edge, place, place in exits, place in resumptions)
        for place, (user, edge) in reached_by.items()
        if place in on_the_way
    ]


def _follow(way: list[Hop], outputs: list[Node], start: int) -> tuple[list[Node], list[Node]]:
    """Raises LookupError if this call's graph is another."""
    exits, resumptions = [], []
    nodes: dict[int, Node] = {}
    for user, edge, place, is_exit, is_resumption in way:
        node = outputs[edge] if user == _OUTPUTS else nodes[user].next_functions[edge][0]
        if node is None or node._sequence_nr() != start + place:
            raise LookupError
        nodes[place] = node
        if is_exit:
            exits.append(node)
        if is_resumption:
            resumptions.append(node)
    return exits, resumptions


class Exits:
    def __init__(self) -> None:
        self._ways: dict[Target, tuple[int, list[Hop]]] = {}  # with the count of nodes made

    def forget(self) -> None:
        self._ways.clear()

    def find(
        self, target: Target, outputs: list[Node], numbers: range
    ) -> tuple[list[Node], list[Node]]:
        """The exits of a call that made the nodes of these numbers, and its resumptions."""
        count, way = self._ways.get(target, (0, []))
        if count == len(numbers):
            with suppress(LookupError):
                return _follow(way, outputs, numbers.start)
        way = _search(outputs, numbers)
        self._ways[target] = len(numbers), way
        return _follow(way, outputs, numbers.start)
