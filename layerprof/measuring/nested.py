"""Tensors inside tuples, lists, dicts and dataclasses."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map


def map_tensors(convert: Callable[[Tensor], Tensor], nested: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in fields(leaf):
                object.__setattr__(leaf, field.name, tree_map(visit, getattr(leaf, field.name)))
        return leaf

    return tree_map(visit, nested)


def tensors_in(nested: Any) -> list[Tensor]:
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, Mapping):
        nested = list(nested.values())
    elif is_dataclass(nested) and not isinstance(nested, type):
        nested = [getattr(nested, field.name) for field in fields(nested)]
    if isinstance(nested, tuple | list):
        return [tensor for item in nested for tensor in tensors_in(item)]
    return []
