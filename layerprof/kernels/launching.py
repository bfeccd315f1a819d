"""Launches kernels, except while the compiler only wants to know the shapes of their outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels.programs.preparation import layerprof_pack
from layerprof.kernels.tiles import blocks, tiles_for

_SHAPES_ONLY = ContextVar("shapes only", default=False)
_PACKED_AT_ONCE = 1024


@contextmanager
def shapes_only() -> Iterator[None]:
    before = _SHAPES_ONLY.set(True)
    try:
        yield
    finally:
        _SHAPES_ONLY.reset(before)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    if not _SHAPES_ONLY.get():
        kernel.run(*arguments, grid=grid, warmup=False, **options)


class Positions:
    """A kernel whose programs each take a tile of the `count` positions of x."""

    def __init__(self, kernel: Any, x: Tensor, count: int, columns: int = 0, least: int = 0):
        """It steps through `columns`, by `least` or more at a time."""
        self._kernel, self._x = kernel, x
        sizes = int(x.shape[-1]), int(columns), int(least)
        self._tiles = tiles_for(kernel.__name__, x.device, *sizes)
        self.programs = blocks(count, self._tiles["POSITIONS"])

    def new_norm_sums(self) -> Tensor:
        return self._x.new_empty((self.programs, 2 * self._x.shape[-1]), dtype=torch.float32)

    def __call__(self, *arguments: Any) -> None:
        launch(self._kernel, (self.programs,), *arguments, **self._tiles)


def pack(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """End to end, in `dtype`. Made on every call: a kept copy would miss an optimizer's step."""
    sizes = [weight.numel() for weight in weights]
    starts = tuple(accumulate(sizes, initial=0))
    packed = weights[0].new_empty(starts[-1], dtype=dtype)
    grid = blocks(max(sizes), _PACKED_AT_ONCE), len(weights)
    launch(layerprof_pack, grid, tuple(weights), packed, starts, _PACKED_AT_ONCE)
    return packed


def sum_over_positions(gradient: Tensor, inputs: Tensor) -> Tensor:
    """A weight's gradient, in fp32: cuBLAS would add a 16-bit product's parts in 16 bits."""
    if not gradient.is_cuda:
        return gradient.T.float() @ inputs.float()
    return torch.mm(gradient.T, inputs, out_dtype=torch.float32)
