"""The single track's attention as one operation, with the norm before it and its pair bias.

Its tensors are s [B, N, C] and its norm's weight and bias; the weights of q, k, v and the gate;
q's bias; the output's weight; then z, its norm's weight and bias, and its projection's weight.
`attend_to_pair` in `backends.plain` is the plain reference.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels.launching import Positions, launch
from layerprof.kernels.operation import Call, Operation
from layerprof.kernels.programs import pair_bias, single_attention
from layerprof.kernels.single_layers import (
    MOST_WIDTH,
    linear,
    linear_backward,
    norm,
    norm_backward,
)
from layerprof.kernels.tiles import blocks, plane_side, single_attention_tiles

_MOST_HEADS = _WIDEST_HEAD = 64
_BIAS_PROGRAMS = 528  # four for each of an H100's multiprocessors


def supports(width: int, heads: int) -> bool:
    return width <= MOST_WIDTH and heads <= _MOST_HEADS and width // heads <= _WIDEST_HEAD


class _Layout:
    def __init__(self, tensors: Sequence[Tensor], call: Call) -> None:
        assert call.mask is not None
        self.mask, self.z = call.mask.contiguous(), tensors[9]
        self.pairs = *tensors[9:12], call.eps, tensors[12]
        (batch, self.n, width), (self.heads, pair_width) = tensors[0].shape, tensors[12].shape
        self.head_dim, self.side = width // self.heads, plane_side(self.n)
        self.planes, self.count = self.heads * batch, batch * self.side**2
        self.bias_sizes = self.n, self.side, self.count, pair_width, self.heads

    def attend(self, kernel: Any, roles: int, *tensors: Tensor) -> None:
        tiles = single_attention_tiles(kernel.__name__)
        grid = self.planes * blocks(self.side, tiles["TILE"]), roles
        launch(kernel, grid, *tensors, self.n, self.side, self.heads, self.head_dim, **tiles)


def _forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    shape, s, normed = _Layout(tensors, call), tensors[0], norm(tensors[0], tensors[1:3], call)
    projected = linear(normed, tensors[3:7], first_bias=tensors[7])
    bias = normed.new_empty((shape.planes, shape.side, shape.side))
    stage = Positions(pair_bias.layerprof_pair_bias, shape.z, shape.count)
    stage(*shape.pairs, bias, *shape.bias_sizes)
    gated = torch.empty_like(normed)
    log_totals = s.new_empty((shape.planes, shape.side), dtype=torch.float32)
    kernel = single_attention.layerprof_single_attention
    shape.attend(kernel, 1, projected, bias, shape.mask, gated, log_totals)
    out = linear(gated, tensors[8:9], None, call.if_residual(s), call.new_output(s, tensors[1]))
    return out, normed, projected, bias, gated, log_totals


def _bias_backward(shape: _Layout, d_bias: Tensor) -> tuple[Tensor, Tensor]:
    stage, z = Positions(pair_bias.layerprof_pair_bias_backward, shape.z, shape.count), shape.z
    stage.programs = min(stage.programs, _BIAS_PROGRAMS)
    d_z = torch.empty_like(z)
    sums = z.new_empty((stage.programs, 2 + shape.heads, z.shape[-1]), dtype=torch.float32)
    stage(*shape.pairs, d_bias, d_z, sums, *shape.bias_sizes)
    return d_z, sums.sum(0)


def _backward(
    tensors: Sequence[Tensor], call: Call, kept: Sequence[Tensor], d_out: Tensor
) -> Sequence[Tensor]:
    shape, (normed, projected, bias, gated, log_totals) = _Layout(tensors, call), kept
    d_gated, d_out_weight = linear_backward(gated, tensors[8:9], d_out)
    d_projected, d_bias = torch.empty_like(projected), torch.empty_like(bias)
    shape.attend(
        single_attention.layerprof_single_attention_backward, 2,
        projected, bias, shape.mask, gated, log_totals, d_gated, d_projected, d_bias,
    )  # fmt: skip
    d_normed, d_weights = linear_backward(normed, tensors[3:7], d_projected)
    return (
        *norm_backward(tensors[0], tensors[1:3], call, d_normed, d_out),
        d_weights,
        d_projected[:, : normed.shape[1]].sum(0),
        d_out_weight,
        *_bias_backward(shape, d_bias),
    )


pair_bias_attention = Operation(
    "pair_bias_attention", _forward, _backward, stacks=(1, 2, 4, 1, 1, 1, 3)
)
