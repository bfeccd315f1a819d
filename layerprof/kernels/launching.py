"""Launches kernels, at little cost to the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels.tiles import blocks, tiles_for

_SHAPES_ONLY = ContextVar("shapes only", default=False)
_MOST_REMEMBERED = 20_000
# Finding the compiled form of a kernel takes Triton longer than launching it.
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


@contextmanager
def shapes_only() -> Iterator[None]:
    """Nothing is launched, for when the compiler only wants to know the shapes of outputs."""
    before = _SHAPES_ONLY.set(True)
    try:
        yield
    finally:
        _SHAPES_ONLY.reset(before)


def _as_addresses(arguments: tuple[Any, ...], key: list[Any]) -> list[Any]:
    """Also adds to `key` all that Triton could specialize on."""
    values: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            values.append(address := argument.data_ptr())
            key += argument.dtype, address % 16, argument.get_device()
        elif type(argument) is tuple and argument and isinstance(argument[0], Tensor):
            values.append(tuple(_as_addresses(argument, key)))
            key.append(len(argument))
        else:
            values.append(argument)
            key.append(argument)
    return values


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """On the current stream of the current device, which must hold the tensors."""
    if _SHAPES_ONLY.get():
        return
    key = [kernel.fn, *options.values()]
    values = _as_addresses(arguments, key)
    if known := _compiled.get(frozen := tuple(key)):
        compiled, named = known
        stream = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
        compiled[(*grid, 1, 1)](*values, *named, stream=stream)
    elif (compiled := kernel.run(*arguments, grid=grid, warmup=False, **options)) is not None:
        if len(_compiled) >= _MOST_REMEMBERED:
            _compiled.clear()
        _compiled[frozen] = compiled, [options[name] for name in kernel.arg_names[len(arguments) :]]


def over_positions(
    kernel: Any, x: Tensor, count: int, *arguments: Any, columns: int = 0, least: int = 0
) -> None:
    """Each program takes a tile of the positions of x, and steps through `columns`."""
    tiles = tiles_for(kernel.__name__, x.device, int(x.shape[-1]), int(columns), int(least))
    launch(kernel, (blocks(count, tiles["POSITIONS"]),), *arguments, **tiles)
