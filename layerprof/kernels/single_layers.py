"""The LayerNorm and the linear layers that both of the single track's operations are made of."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerprof.kernels.launching import launch
from layerprof.kernels.operation import Call
from layerprof.kernels.programs import linears, norms
from layerprof.kernels.tiles import blocks, linear_tiles

MOST_WIDTH = 2048  # a norm holds whole rows in registers
_TOKENS = 2  # of a norm's program
_SPAN = 384  # outputs behind one piece of a gradient; a multiple of every tile's step


def norm(s: Tensor, parameters: Sequence[Tensor], call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a [tokens, C] matrix, then what backward needs."""
    count, width = s.numel() // s.shape[-1], s.shape[-1]
    normed = s.new_empty((count, width), dtype=call.dtype)
    records = call.new_norm_records(s, count, torch.float32)
    arguments = s, *parameters, call.eps, normed, *records, count, width
    launch(norms.layerprof_norm, (blocks(count, _TOKENS),), *arguments, _TOKENS)
    return normed, *records


def norm_backward(
    weight: Tensor, records: Sequence[Tensor], call: Call, d_normed: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of s, with the residual's, and shares of the parameters'."""
    (pieces, count, width), d_s = d_normed.shape, call.new_input_gradient(d_out)
    shares = d_normed.new_empty((blocks(count, _TOKENS), 2 * width))
    launch(
        norms.layerprof_norm_backward, (len(shares),), weight, *records, d_normed,
        call.if_residual(d_out), d_s, shares, count, pieces, width, _TOKENS,
    )  # fmt: skip
    return d_s, shares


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
    """The gradient of x, in fp32, and those of the weights, end to end.

    From several weights the first comes in pieces to be added, so that more programs share it.
    """
    count, (outputs, inputs), widens = x.shape[0], weights[0].shape, len(weights) > 1
    span = _SPAN if widens else outputs
    pieces = len(weights) * blocks(outputs, span)
    d_x = x.new_empty((pieces, count, inputs), dtype=torch.float32)
    d_weights = weights[0].new_empty(len(weights) * outputs * inputs)
    tiles = linear_tiles("layerprof_linear_backward", widens)
    across = blocks(inputs, tiles["ACROSS"])
    of_x, of_weights = (across * blocks(n, tiles["DOWN"]) for n in (count, len(weights) * outputs))
    launch(
        linears.layerprof_linear_backward, (pieces * of_x + of_weights,), x, tuple(weights), d_out,
        d_x, d_weights, count, of_x, inputs, outputs, span, **tiles,
    )  # fmt: skip
    return d_x, d_weights
