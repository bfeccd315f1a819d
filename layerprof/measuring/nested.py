"""Tensors inside tuples, lists, dicts and dataclasses."""

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map


def map_tensors(convert: Callable[[Tensor], Tensor], nested: Any) -> Any:
    return tree_map(partial(_map_leaf, convert), nested)


def _map_leaf(convert: Callable[[Tensor], Tensor], leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return convert(leaf)
    if isinstance(leaf, MutableMapping):  # of a class that PyTorch does not know
        leaf = copy.copy(leaf)
        for key, item in list(leaf.items()):
            leaf[key] = map_tensors(convert, item)
    elif is_dataclass(leaf) and not isinstance(leaf, type):
        leaf = copy.copy(leaf)
        for field in fields(leaf):
            object.__setattr__(leaf, field.name, map_tensors(convert, getattr(leaf, field.name)))
    return leaf


def _items(nested: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(nested, tuple | list):
        return enumerate(nested)
    if isinstance(nested, Mapping):
        return nested.items()
    if is_dataclass(nested) and not isinstance(nested, type):
        return [(field.name, getattr(nested, field.name)) for field in fields(nested)]
    return ()


def tensors_in(nested: Any) -> list[Tensor]:
    if isinstance(nested, Tensor):
        return [nested]
    return [tensor for _, item in _items(nested) for tensor in tensors_in(item)]


def tensor_paths(nested: Any, path: str = "") -> list[str]:
    """Where each of `tensors_in(nested)` is, such as `0`, `loss` or `1.pair`."""
    if isinstance(nested, Tensor):
        return [path or "0"]
    return [
        found
        for key, item in _items(nested)
        for found in tensor_paths(item, f"{path}.{key}" if path else str(key))
    ]
