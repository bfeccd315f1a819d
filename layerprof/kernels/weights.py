"""A pair module's weights: folded for its kernels, and the way back to their gradients."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from layerprof.kernels.launching import launch
from layerprof.kernels.programs.folding import layerprof_fold, layerprof_weights_backward
from layerprof.kernels.programs.sums import layerprof_sums
from layerprof.kernels.tiles import blocks, card, weight_tiles

Factors = tuple[Tensor, Tensor]  # [positions, rows] and [positions, channels]
_FOLDED_AT_ONCE = 4  # rows, one for each warp


class Weights(NamedTuple):
    """Gradients come end to end in this order."""

    first_norm: tuple[Tensor, ...]
    first: tuple[Tensor, ...]  # which all read that norm's output
    last_norm: tuple[Tensor, ...]  # empty, if the last weight reads something else
    last: Tensor

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> "Weights":
        end = -3 if tensors[-2].ndim == 1 else -1
        return Weights(
            tuple(tensors[:2]), tuple(tensors[2:end]), tuple(tensors[end:-1]), tensors[-1]
        )

    def fold(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """With each norm's lifts. Done on every call, or it would miss an optimizer's step."""
        weights, width = (*self.first, self.last), self.first_norm[0].numel()
        rows = [weight.numel() // width for weight in weights]
        starts = tuple(accumulate(rows, initial=0))
        folded = self.last.new_empty((2, starts[-1], width), dtype=dtype)
        lifts = folded.new_empty((1 + bool(self.last_norm), width))
        launch(
            layerprof_fold, (blocks(max(rows), _FOLDED_AT_ONCE), len(rows)), weights,
            self.first_norm, self.last_norm, folded, lifts, starts, width, _FOLDED_AT_ONCE,
        )  # fmt: skip
        return folded, lifts


class WeightGradients:
    """Sums over the positions, which may come in several pieces.

    Not with cuBLAS, whose split sums have been 3% off at lengths that are no multiple of 8.
    """

    def __init__(
        self, weights: Weights, folded: Tensor, lifts: Tensor, count: int, pieces: int = 1
    ) -> None:
        self._weights, self._folded, self._lifts, self._taken = weights, folded, lifts, 0
        _, rows, self._width = folded.shape
        last = weights.last.numel() // self._width
        self._rows = rows - last, last
        self._tiles, programs = weight_tiles(self._width), card()[1]
        tiles = [blocks(rows, self._tiles["TILE"]) for rows in self._rows]
        splits = min(max(1, programs // sum(tiles)), blocks(count, self._tiles["STEP"]))
        self._grid = sum(tiles), splits
        self._shares = [
            self._new_shares(pieces * splits, *sizes)
            for sizes in zip(
                self._rows, tiles, (weights.first_norm, weights.last_norm), strict=True
            )
        ]

    def _new_shares(self, shares: int, rows: int, tiles: int, norm: object) -> tuple[Tensor, ...]:
        shapes = [(shares, rows * self._width), (shares * tiles, 2 * self._width)][: 1 + bool(norm)]
        return tuple([self._folded.new_empty(shape, dtype=torch.float32) for shape in shapes])

    def add(self, first: Factors, last: Factors) -> None:
        weights, (count, stride) = self._weights, first[0].shape
        launch(
            layerprof_weights_backward, self._grid, first, weights.first_norm, self._shares[0],
            last, weights.last_norm, self._shares[1], self._folded, self._lifts, self._taken, count,
            self._rows[0], stride, self._rows[1], self._width, **self._tiles,
        )  # fmt: skip
        self._taken += self._grid[1]

    def totals(self) -> Tensor:
        first, last = self._shares
        return sum_shares((*first[::-1], *last[::-1]), self._weights.first_norm[0].dtype)


def sum_shares(shares: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    """The sum over each matrix's rows, end to end."""
    odd, sizes = tuple(2 * len(matrix) + 1 for matrix in shares), [m.shape[1] for m in shares]
    # A small gradient has many shares, so its programs take few columns and many rows.
    columns = tuple(256 if size > 2**13 else 16 for size in sizes)
    starts, programs = (
        tuple(accumulate(n, initial=0)) for n in (sizes, map(blocks, sizes, columns))
    )
    out, strides = shares[0].new_empty(starts[-1], dtype=dtype), tuple(m.stride(0) for m in shares)
    launch(layerprof_sums, programs[-1:], shares, odd, out, starts, strides, columns, programs)
    return out
