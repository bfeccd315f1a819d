"""What `watch` needs to know about autograd, checkpointing and Dynamo beyond their public API."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
Node = Any  # the stubs of torch.autograd.graph.Node lack what is used here

_autograd: Any = torch._C._autograd
_eval_frame: Any = torch._C._dynamo.eval_frame

next_node_number: Callable[[], int] = _autograd._get_sequence_nr  # counted for each thread
LEAF_NODE_NUMBER = 2**64 - 1  # of every AccumulateGrad
running_backward: Callable[[], int] = torch._C._current_graph_task_id
NO_BACKWARD = -1
# Without this, reading a saved tensor would unpack it, and so set off recomputation.
CAN_SEE_SAVED_TENSORS = hasattr(_autograd.SavedTensor, "data")


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _skipped(function: Function, callees: object) -> Function:
    strategy = _eval_frame._FrameExecStrategy(_eval_frame._FrameAction.SKIP, callees)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, without its cost for each call or its import of Dynamo."""
    return _skipped(function, _eval_frame._FrameAction.SKIP)


def only_callees_compiled(function: Function) -> Function:
    return _skipped(function, _eval_frame._FrameAction.DEFAULT)


@only_callees_compiled
def under_dynamo() -> bool:
    """Whether the caller is a Python part of a compiled region, such as a graph break."""
    # get_eval_frame_callback would be simpler, but it crashes torch 2.7.
    callback = _eval_frame.set_eval_frame(None)
    _eval_frame.set_eval_frame(callback)
    return callback is not None


def _checkpoint_of(hook: Any) -> Any:
    if not getattr(hook, "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    held = (cell.cell_contents for cell in hook.__closure__)
    return next((value for value in held if hasattr(value, "recompute_fn")), None)


_top_hooks = getattr(_autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def open_checkpoint() -> Any:
    """The frame of the innermost non-reentrant checkpoint whose forward is running, or None."""
    hooks = _top_hooks(True)
    return hooks and _checkpoint_of(hooks[0])


@cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_slots(node: Node) -> Iterator[Any]:
    for name in _saved_attributes(node.__class__):
        try:
            slots = getattr(node, name)
        except RuntimeError:  # an earlier backward has freed them
            continue
        yield from slots if isinstance(slots, tuple) else [slots]


def _tensors_in(slots: Iterable[Any]) -> Iterator[torch.Tensor]:
    for slot in slots:
        if not isinstance(slot, _autograd.SavedTensor):
            continue
        if isinstance(slot.data, torch.Tensor):
            yield slot.data
        elif frame := _checkpoint_of(slot.unpack_hook):
            yield from saved_by_checkpoint(frame)


def saved_by(node: Node) -> Iterator[torch.Tensor]:
    return _tensors_in(_saved_slots(node))


def saved_by_checkpoint(frame: Any) -> Iterator[torch.Tensor]:
    """The inputs of a non-reentrant checkpoint, which older torch keeps in a node of their own."""
    if hasattr(frame, "saved_args"):
        return _tensors_in(frame.saved_args)
    return saved_by(frame.input_saver.grad_fn)
