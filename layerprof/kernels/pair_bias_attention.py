"""The single track's attention as one operation, with the norm before it and its pair bias.

Its tensors are s [B, N, C] and z; the weights of q, k, v and the gate; the output's; the weight and
bias of s's norm; q's bias; then the weight and bias of z's norm, and the weight that projects it.
`attend_to_pair` in `backends.plain` is the plain reference.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels.launching import launch, over_positions
from layerprof.kernels.operation import Call, Operation
from layerprof.kernels.programs import pair_bias, single_attention
from layerprof.kernels.single_layers import (
    MOST_WIDTH,
    linear,
    linear_backward,
    norm,
    norm_backward,
)
from layerprof.kernels.tiles import blocks, card, plane_side, single_attention_tiles, tiles_for
from layerprof.kernels.weights import sum_shares

_MOST_HEADS = _WIDEST_HEAD = 64
_BIAS_PROGRAMS = 2  # for each multiprocessor


def supports(width: int, heads: int, pair_width: int) -> bool:
    if heads > 32 and pair_width > 128:  # the bias's backward pass would outgrow an sm_89
        return False
    return width <= MOST_WIDTH and heads <= _MOST_HEADS and width // heads <= _WIDEST_HEAD


class _Layout:
    def __init__(self, s: Tensor, tensors: Sequence[Tensor], call: Call) -> None:
        assert call.mask is not None
        self.mask, self.z = call.mask, tensors[0]
        self.projections, self.output, self.norm = tensors[1:5], tensors[5:6], tensors[6:8]
        self.query_bias, self.pairs = tensors[8], (self.z, *tensors[9:11], call.eps, tensors[11])
        (batch, self.n, width), (self.heads, pair_width) = s.shape, tensors[11].shape
        self.head_dim, self.side = width // self.heads, plane_side(self.n)
        self.planes, self.count = self.heads * batch, batch * self.side**2
        self.bias_sizes = self.n, self.side, self.count, pair_width, self.heads

    def attend(self, kernel: Any, roles: int, *tensors: Tensor) -> None:
        tiles = single_attention_tiles(kernel.__name__)
        grid = self.planes * blocks(self.side, tiles["TILE"]), roles
        launch(kernel, grid, *tensors, self.n, self.side, self.heads, self.head_dim, **tiles)


def _forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    s, shape = tensors[0], _Layout(tensors[0], tensors[1:], call)
    normed, *records = norm(s, shape.norm, call)
    projected = linear(normed, shape.projections, shape.query_bias)
    bias = normed.new_empty((shape.planes, shape.side, shape.side))
    arguments = *shape.pairs, bias, *shape.bias_sizes
    over_positions(pair_bias.layerprof_pair_bias, shape.count, shape.z.shape[-1], *arguments)
    gated = torch.empty_like(normed)
    log_totals = s.new_empty((shape.planes, shape.side), dtype=torch.float32)
    kernel = single_attention.layerprof_single_attention
    shape.attend(kernel, 1, projected, bias, shape.mask, gated, log_totals)
    out = linear(gated, shape.output, None, call.if_residual(s), call.new_output(s, normed))
    return out, normed, projected, bias, gated, log_totals, *records


def _bias_backward(shape: _Layout, d_bias: Tensor) -> tuple[Tensor, Tensor]:
    kernel, z = pair_bias.layerprof_pair_bias_backward, shape.z
    tiles = tiles_for(kernel.__name__, z.shape[-1])
    programs = min(shape.count // tiles["POSITIONS"], _BIAS_PROGRAMS * card()[1])
    d_z = z.new_empty(z.numel())
    shares = z.new_empty((programs, (2 + shape.heads) * z.shape[-1]), dtype=torch.float32)
    launch(kernel, (programs,), *shape.pairs, d_bias, d_z, shares, *shape.bias_sizes, **tiles)
    return d_z, shares


def _backward(
    tensors: Sequence[Tensor], call: Call, kept: Sequence[Tensor], d_out: Tensor
) -> Sequence[Tensor]:
    shape = _Layout(d_out, tensors, call)
    normed, projected, bias, gated, log_totals, *records = kept
    d_gated, d_out_weight = linear_backward(gated, shape.output, d_out)
    d_projected, d_bias = torch.empty_like(projected), torch.empty_like(bias)
    shape.attend(
        single_attention.layerprof_single_attention_backward, 2,
        projected, bias, shape.mask, gated, log_totals, d_gated, d_projected, d_bias,
    )  # fmt: skip
    d_normed, d_weights = linear_backward(normed, shape.projections, d_projected)
    d_s, norm_shares = norm_backward(shape.norm[0], records, call, d_normed, d_out)
    d_z, pair_shares = _bias_backward(shape, d_bias)
    shares = norm_shares, d_projected[:, : normed.shape[1]], pair_shares
    return d_s, d_z, d_weights, d_out_weight, sum_shares(shares, call.dtype)


pair_bias_attention = Operation("pair_bias_attention", _forward, _backward, stacks=[1, 4, 1, 6])
