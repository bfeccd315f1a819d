"""The LayerNorm and the linear layers that both of the single track's operations are made of."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerprof.kernels.launching import Positions, launch
from layerprof.kernels.operation import Call
from layerprof.kernels.programs import linears, norms
from layerprof.kernels.tiles import blocks, linear_tiles

MOST_WIDTH = 2048  # a norm holds whole rows in registers


def norm(s: Tensor, parameters: Sequence[Tensor], call: Call) -> Tensor:
    """Returns a [tokens, C] matrix."""
    count, width = s.numel() // s.shape[-1], s.shape[-1]
    normed = s.new_empty((count, width), dtype=call.dtype)
    Positions(norms.layerprof_norm, s, count)(s, *parameters, call.eps, normed, count, width)
    return normed


def norm_backward(
    s: Tensor, parameters: Sequence[Tensor], call: Call, d_normed: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of s, with the residual's, and those of the parameters."""
    stage = Positions(norms.layerprof_norm_backward, s, len(d_normed))
    d_s, sums = torch.empty_like(s), stage.new_norm_sums()
    stage(s, *parameters, call.eps, d_normed, call.if_residual(d_out), d_s, sums, *d_normed.shape)
    return d_s, sums.sum(0)


def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    first_bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    count, (outputs, inputs) = x.shape[0], weights[0].shape
    out = x.new_empty((count, len(weights) * outputs)) if out is None else out
    tiles = linear_tiles("layerprof_linear", widens=len(weights) > 1)
    grid = blocks(count, tiles["DOWN"]) * blocks(outputs, tiles["ACROSS"]), len(weights)
    launch(
        linears.layerprof_linear, grid, x, tuple(weights), first_bias, residual, out, count,
        inputs, outputs, **tiles,
    )  # fmt: skip
    return out


def linear_backward(x: Tensor, weights: Sequence[Tensor], d_out: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of x, in fp32, and those of the weights."""
    count, (outputs, inputs) = x.shape[0], weights[0].shape
    d_x = x.new_empty(x.shape, dtype=torch.float32)
    d_weights = weights[0].new_empty((len(weights) * outputs, inputs))
    tiles = linear_tiles("layerprof_linear_backward", widens=len(weights) > 1)
    across = blocks(inputs, tiles["ACROSS"])
    of_x, of_weights = (across * blocks(len(d), tiles["DOWN"]) for d in (d_x, d_weights))
    launch(
        linears.layerprof_linear_backward, (of_x + of_weights,), x, tuple(weights), d_out, d_x,
        d_weights, count, of_x, inputs, outputs, **tiles,
    )  # fmt: skip
    return d_x, d_weights
