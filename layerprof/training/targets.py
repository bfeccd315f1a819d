"""Which modules of a model are watched, and the names under which they are reported."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from layerprof.measuring.sublayers import is_inner_block, is_made_of_sub_layers, is_never_called
from layerprof.spec.errors import unknown
from layerprof.training.totals import MODEL


@dataclass(eq=False)
class Target:
    module: nn.Module
    name: str
    folded: str  # the name that it shares with its twins in repeated blocks
    ancestors: tuple["Target", ...]
    shown: bool = True  # the ancestors of a chosen module are watched, but not reported
    is_leaf: bool = True
    compiled: bool = False


def is_compiled_function(function: object) -> bool:
    # torch.compiler.disable leaves the first mark too.
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(
        function, "_torchdynamo_disable"
    )


def is_compiled(module: nn.Module) -> bool:
    return (
        is_compiled_function(module.forward)
        or is_compiled_function(module._compiled_call_impl)
        or isinstance(module, torch.jit.ScriptModule)
    )


def _labels(module: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    """Each child with its name and its folded name: `*`, or `Block*` among other classes."""
    children = dict(module.named_children())
    kinds = {
        name: type(child._modules.get("_orig_mod", child)).__name__
        for name, child in children.items()
        if name.isdecimal()
    }
    counts = Counter(kinds.values())
    for name, child in children.items():
        if name in kinds and len(counts) == 1:
            yield child, name, "*"
        elif name in kinds and counts[kinds[name]] > 1 and child._modules:
            yield child, name, f"{kinds[name]}*"
        else:
            yield child, name, name


def _children(
    module: nn.Module, name: str = "", folded: str = ""
) -> Iterator[tuple[nn.Module, str, str]]:
    """The children that can be called, looking through lists and dicts of modules."""
    for child, label, folded_label in _labels(module):
        names = f"{name}.{label}".lstrip("."), f"{folded}.{folded_label}".lstrip(".")
        if is_never_called(child):
            yield from _children(child, *names)
        else:
            yield child, *names


def _every_target(model: nn.Module) -> list[Target]:
    """Parents before children. A shared module appears once, under its first name."""
    found: dict[int, Target] = {}

    def visit(module: nn.Module, name: str, folded: str, ancestors: tuple[Target, ...]) -> None:
        if id(module) in found:
            return
        target = Target(module, name or MODEL, folded or MODEL, ancestors)
        target.compiled = is_compiled(module)
        found[id(module)] = target
        if not target.compiled:
            for child in _children(module, name, folded):
                visit(*child, (*ancestors, target))

    visit(model, "", "", ())
    return list(found.values())


def _is_glue(target: Target) -> bool:
    """In a block that is made of sub-layers, a loose norm goes with the residuals and dropout."""
    module, block = target.module, target.ancestors[-1]
    if isinstance(module, nn.LayerNorm) and block.folded.endswith("*"):
        return is_made_of_sub_layers(block.module)
    return type(module) is nn.Identity


def _down_to_sub_layers(targets: Sequence[Target]) -> list[Target]:
    """The children of the model, of each repeated block, and of what holds or is part of one."""
    opened = {targets[0]}
    for target in targets:
        if target.folded.endswith("*") and target.module._modules:
            opened.update([target, *target.ancestors])
        elif is_inner_block(target.module) and "*" in target.folded:
            opened.add(target)
    model, *inner = (target for target in targets if opened.issuperset(target.ancestors))
    return [model, *(target for target in inner if not _is_glue(target))]


def _matching(targets: Sequence[Target], pattern: str) -> list[Target]:
    matches = [
        target
        for target in targets
        if target.folded == pattern or fnmatchcase(f".{target.name}", f"*.{pattern}")
    ]
    if not matches:
        raise unknown("module", pattern, {t.name.rpartition(".")[2]: t for t in targets[:200]})
    return matches


def choose_targets(model: nn.Module, depth: int | None, include: Sequence[str]) -> list[Target]:
    targets = _every_target(model)
    if depth is not None:
        targets = [target for target in targets if len(target.ancestors) <= depth]
    elif not include:
        targets = _down_to_sub_layers(targets)
    if include:
        shown = {target for pattern in include for target in _matching(targets, pattern)}
        needed = shown.union(*(target.ancestors for target in shown))
        targets = [target for target in targets if target in needed]
        for target in targets:
            target.shown = target in shown
    for target in targets:
        if target.ancestors:
            target.ancestors[-1].is_leaf = False
    return targets
