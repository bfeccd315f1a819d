"""Which sub-modules count as the sub-layers of a module, and hooks on them."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import jit, nn

from layerprof.measuring.holdings import Holdings
from layerprof.measuring.workload import Function

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class SubLayer(NamedTuple):
    path: str
    name: str  # shared by its repeats in a stack
    module: nn.Module


def is_never_called(module: nn.Module) -> bool:
    """A list or a dict that only holds its items."""
    return isinstance(module, _CONTAINERS) and type(module).forward is nn.Module.forward


def _children(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if is_never_called(child):
            yield from _children(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def is_made_of_sub_layers(module: nn.Module) -> bool:
    """Whether most of its children have parts of their own, as in a block."""
    has_parts = [bool(child._modules) for child in module.children()]
    return sum(has_parts) > 2 * has_parts.count(False)


def is_inner_block(module: nn.Module) -> bool:
    """Such as OpenFold3's `pair_stack`, which holds all the triangle operations of its block."""
    return len(module._modules) > 2 and is_made_of_sub_layers(module)


def _opened(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for path, child in _children(module, prefix):
        yield from _opened(child, f"{path}.") if is_inner_block(child) else [(path, child)]


def _inside_blocks(module: nn.Module, prefix: str = "") -> Iterator[SubLayer]:
    children = list(_children(module, prefix))
    alike = len({type(child) for _, child in children}) == 1
    if alike and all(any(True for _ in child.children()) for _, child in children):
        for path, block in children:  # a wrapper, or a stack of blocks
            yield from _inside_blocks(block, f"{path}.")
    else:
        for path, child in _opened(module, prefix):
            yield SubLayer(path, re.sub(r"\.\d+\b", ".*", path.removeprefix(prefix)), child)


def sub_layers(function: Function, named: Collection[str] = ()) -> list[SubLayer]:
    """Those that are `named`, or else the children of the function's module or of its blocks."""
    roots = Holdings(function).roots
    # Hooks inside a compiled module would be refused or ignored, or make it compile again.
    modules = [module for _, root in roots for module in root.modules()]
    if any(hasattr(m, "_orig_mod") or isinstance(m, jit.ScriptModule) for m in modules):
        return []
    if named:
        paths = (pair for _, root in roots for pair in root.named_modules())
        found = (SubLayer(path, path.rpartition(".")[2], module) for path, module in paths)
        return [layer for layer in found if layer.name in named]
    if len(roots) == 1:
        return list(_inside_blocks(roots[0][1]))
    return [SubLayer(name, name, root) for name, root in roots]


@contextmanager
def hooked(
    layers: Collection[SubLayer],
    after: Callable[[SubLayer, Any, Any], None],  # with its inputs and its output
    before: Callable[[SubLayer], None] = lambda _: None,
) -> Iterator[None]:
    def enter(layer: SubLayer, *_: Any) -> None:
        before(layer)

    def leave(layer: SubLayer, _module: nn.Module, inputs: Any, output: Any) -> None:
        after(layer, inputs, output)

    with ExitStack() as hooks:
        for layer in layers:
            module = layer.module
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, layer)))
            # Always, because checkpointing ends a recomputation early by raising.
            hooks.enter_context(
                module.register_forward_hook(partial(leave, layer), always_call=True)
            )
        yield
