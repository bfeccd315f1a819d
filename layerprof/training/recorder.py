"""One sampled step: follows calls, backward passes and recomputation, and says who ran when."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch

from layerprof.training import torch_internals as internals
from layerprof.training.boundaries import Boundaries, producers_of
from layerprof.training.exits import Exits
from layerprof.training.inputs import is_sequence_first, shapes_and_length, tensors_of
from layerprof.training.kept import KeptMemory
from layerprof.training.tally import Tally
from layerprof.training.targets import Target
from layerprof.training.timeline import BOOKKEEPING, NOBODY, HostClock, Owner, Path, Phase, Timeline
from layerprof.training.torch_internals import NO_BACKWARD, Node, never_compiled

MOST_MARKS = 100_000  # bounds the memory of a step that never ends


class Call(NamedTuple):
    """What to return to when a call ends."""

    owner: Owner
    graph: Boundaries | None


class Plan(NamedTuple):
    """What to record of a step, decided when its input shapes are known."""

    kept: KeptMemory | None = None
    closed: frozenset[Target] = frozenset()  # blocks whose children are not followed
    untimed: frozenset[Target] = frozenset()  # modules whose own time comes from another step


class Recorder:
    def __init__(
        self, clock: HostClock, plan_for: Callable[[Hashable], Plan], exits: Exits
    ) -> None:
        self.length: int | None = None
        self.calls: dict[Path, float] = defaultdict(int)
        self.is_recording = True
        self.overflowed = False
        self.is_in_closed_block = False
        self._plan_for, self._exits = plan_for, exits
        self._innermost: Target | None = None  # while it has called no watched module
        self._kept, self._closed, _ = Plan()
        self._thread = get_ident()
        self._first: Target | None = None
        self._open_calls = 0
        self._backwards: set[int] = set()
        self._graph: Boundaries | None = self._new_graph(())
        self.timeline = Timeline(clock)

    def _new_graph(self, path: Path) -> Boundaries:
        graph = Boundaries(self._backward_reached, self._node_found)
        graph.begin_segment(path)
        return graph

    def enter(self, target: Target, inputs: list[object]) -> Call | None:
        """None for a call that is not part of the step."""
        is_repeat = internals.running_backward() != NO_BACKWARD
        inside = self.timeline.owner[0]
        if inside and inside[-1] in self._closed and (self._open_calls or is_repeat):
            return None
        if not is_repeat and get_ident() != self._thread:
            return None
        if not is_repeat and not self._open_calls and self.is_recording:
            self._begin_forward(target, inputs)
        if not self.is_recording:
            return None
        call = Call(self.timeline.owner, self._graph)
        caller, phase = call.owner
        if is_repeat and phase is not Phase.RECOMPUTE:  # by a checkpoint that was not announced
            while caller and (*caller, target) not in self.calls:
                caller = caller[:-1]
            self._graph = self._new_graph(caller)
        path = (*caller, target)
        if not is_repeat:
            self.calls[path] += 1
        if self._graph:
            if torch.is_grad_enabled():
                self._search(inputs)
                self._announce_open_checkpoint(caller)
            if not self._open_calls:
                self._graph.begin_outermost(caller)
            is_whole = target.is_leaf or target in self._closed
            self._graph.begin_segment(path, searched=not is_whole or bool(self._kept))
        self._open_calls += 1
        self._innermost, self.is_in_closed_block = target, target in self._closed
        self.timeline.hand_to((path, Phase.RECOMPUTE if is_repeat else Phase.FORWARD))
        return call

    @never_compiled
    def leave(self, call: Call, outputs: object) -> None:
        self._open_calls -= 1
        target, self._innermost, self.is_in_closed_block = self._innermost, None, False
        if not self.is_recording:
            return
        self.timeline.hand_to(BOOKKEEPING if self._kept else call.owner)
        if self._graph:
            self._search(outputs, of_leaf=target is not None and target.is_leaf)
            self._graph.begin_segment(call.owner[0])
        self._graph = call.graph
        self.timeline.hand_to(call.owner)

    def _begin_forward(self, target: Target, inputs: list[object]) -> None:
        if len(self.timeline) > MOST_MARKS:
            self.overflowed = True
            self.stop()
        elif self._first in (None, target):
            shapes, length = shapes_and_length(inputs, is_sequence_first(target.module))
            self.length = max(self.length or 0, length or 0) or None
            if self._first is None:
                self._first = target
                plan = self._plan_for((target, shapes, torch.is_grad_enabled()))
                self._kept, self._closed, self.timeline.untimed = plan
        if self.is_recording:
            self.timeline.hand_to(NOBODY)  # a backward that raised has left its owner behind

    def _search(self, values: object, of_leaf: bool = False) -> None:
        if self._graph and torch.is_grad_enabled():
            if self._kept:
                self.timeline.hand_to(BOOKKEEPING)
            nodes = producers_of(tensors_of(values))
            if of_leaf:  # first, so that the end of an outermost call has the last word on a node
                self._graph.hook_exits(nodes, self._exits)
            self._graph.hook_behind(nodes)

    def _node_found(self, node: Node, path: Path) -> None:
        if hasattr(node, "run_function"):  # a reentrant checkpoint, of torch or of FairScale
            node.run_function = partial(self._recompute, node.run_function, path, True)
        if self._kept and internals.running_backward() == NO_BACKWARD:
            self._kept.add(internals.saved_by(node), path)

    def _announce_open_checkpoint(self, caller: Path) -> None:
        frame = internals.open_checkpoint()
        if frame and not isinstance(frame.recompute_fn, partial):
            frame.recompute_fn = partial(self._recompute, frame.recompute_fn, caller, False)
            if self._kept and internals.running_backward() == NO_BACKWARD:
                self._kept.add(internals.saved_by_checkpoint(frame), caller)

    @internals.only_callees_compiled
    def _recompute(
        self, function: Callable[..., Any], path: Path, reentrant: bool, /, *args: Any, **kw: Any
    ) -> Any:
        call, outputs = self._enter_recompute(path, reentrant), None
        try:
            outputs = function(*args, **kw)
            return outputs
        finally:  # a non-reentrant checkpoint stops early by raising
            self.leave(call, outputs)

    @never_compiled
    def _enter_recompute(self, path: Path, reentrant: bool) -> Call:
        call = Call(self.timeline.owner, self._graph)
        self._open_calls += 1
        self._innermost = None
        if self.is_recording:
            # Backward runs through the new graph only if the checkpoint is reentrant.
            self._graph = self._new_graph(path) if reentrant else None
            self.timeline.hand_to((path, Phase.RECOMPUTE))
        return call

    @never_compiled
    def _backward_reached(self, path: Path, *_gradients: object) -> None:
        if not self.is_recording:
            return
        if (backward := internals.running_backward()) not in self._backwards:
            self._backwards.add(backward)
            internals.after_backward(partial(self._backward_ended, self.timeline.owner))
            if self._kept:
                self.timeline.hand_to(BOOKKEEPING)
                self._kept.tally()
        self.timeline.hand_to((path, Phase.BACKWARD))

    @never_compiled
    def _backward_ended(self, owner: Owner) -> None:
        if not self.is_recording:
            return
        if owner == NOBODY:  # the outermost backward, which leaves the host furthest ahead
            self.timeline.hand_to(BOOKKEEPING)
            self.timeline.read_ahead()
        self.timeline.hand_to(owner)

    def stop(self) -> None:
        if self.is_recording:
            self.is_recording = False
            self.timeline.mark()
            self._graph = None
            if self._kept:
                self._kept.tally()

    def read(self) -> Tally:
        saved_bytes = self._kept.most_bytes if self._kept else None
        return Tally(self.length, self.calls, self.timeline.read(), saved_bytes, self._closed)
