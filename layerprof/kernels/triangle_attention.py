"""The whole triangle-attention module as one operation, for the starting or the ending node.

Its tensors are z [B, N, N, C], the norm's weight and bias, and the weights of q, k, v, the gate,
the bias and the output. `triangle_attention` in `backends.plain` is the plain reference. Backward
keeps the normed z, q, k, v and the attended values, so memory grows as N^2.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels import core
from layerprof.kernels.key_masks import KeyMask, new_key_mask
from layerprof.kernels.launching import over_positions
from layerprof.kernels.operation import Call, Operation
from layerprof.kernels.programs import attention_front as front
from layerprof.kernels.programs import attention_tail as tail
from layerprof.kernels.tiles import padded
from layerprof.kernels.weights import WeightGradients, Weights

MOST_HEADS: int = front.MOST_HEADS.value


def supports(inner: int, heads: int) -> bool:
    return heads <= MOST_HEADS and inner // heads in core.HEAD_WIDTHS


class _Layout:
    def __init__(self, z: Tensor, weights: Weights, call: Call) -> None:
        self.batch, self.n, _, self.width = z.shape
        self.inner, self.heads = weights.first[0].shape[0], weights.first[4].shape[0]
        self.head_dim, self.count = self.inner // self.heads, self.batch * self.n**2
        steps = (1, self.n) if call.transposed else (self.n, 1)
        self.sizes = self.n, self.count, *steps, padded(self.n), self.width, self.inner, self.heads

    def launch(self, kernel: Any, *arguments: Any, least: int = 0) -> None:
        over_positions(
            kernel, self.count, self.width, *arguments, *self.sizes, columns=self.inner, least=least
        )

    def by_head(self, matrix: Tensor, part: int = 0) -> Tensor:
        """One of the projections in a [positions, columns] matrix, as the core takes it."""
        stride = matrix.shape[1]
        shape = self.batch, self.n, self.heads, self.n, self.head_dim
        strides = self.n**2 * stride, self.n * stride, self.head_dim, stride, 1
        return matrix.as_strided(shape, strides, matrix.storage_offset() + part * self.inner)

    def qkv(self, matrix: Tensor) -> core.Triple:
        return self.by_head(matrix, 0), self.by_head(matrix, 1), self.by_head(matrix, 2)


def _forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    assert call.mask is not None
    z, weights = tensors[0], Weights.of(tensors[1:])
    shape, (folded, lifts) = _Layout(z, weights, call), weights.fold(call.dtype)
    projected = folded.new_empty((shape.count, 3 * shape.inner))
    bias = core.new_bias(folded, shape.batch, shape.heads, shape.n)
    norm, scale = call.new_norm_records(z, shape.count, call.dtype), math.sqrt(shape.head_dim)
    keys = new_key_mask(call.mask)
    shape.launch(
        front.layerprof_project, z, call.eps, folded, lifts, projected, bias, scale, *norm,
        call.mask, *keys,
    )  # fmt: skip
    attended = folded.new_empty((shape.count, shape.inner))
    by_head = shape.by_head(attended)
    log_totals: Any = core.per_query_buffer(by_head, math.inf) if call.keeps else None
    core.forward_into(by_head, log_totals, shape.qkv(projected), bias, keys)
    out = call.new_output(z, tensors[1])
    shape.launch(
        tail.layerprof_gate, z, call.eps, folded, lifts, attended, call.draws, call.rate,
        call.residual, out,
    )  # fmt: skip
    return out, folded, lifts, *norm, projected, attended, bias, log_totals, *keys


def _backward(
    tensors: Sequence[Tensor], call: Call, kept: Sequence[Tensor], d_out: Tensor
) -> Sequence[Tensor]:
    weights = Weights.of(tensors)
    shape = _Layout(d_out, weights, call)
    folded, lifts, lifted, factors, projected, attended, bias, log_totals, *keys = kept
    d_projected = folded.new_empty((shape.count, 4 * shape.inner + MOST_HEADS))
    d_update, gated, d_attended = map(torch.empty_like, (lifted, attended, attended))
    by_head = shape.by_head(d_attended)
    deltas = core.per_query_buffer(by_head, 0)
    shape.launch(
        tail.layerprof_gate_backward, lifted, folded, attended, call.draws, call.rate, d_out,
        d_update, gated, d_attended, d_projected, deltas, least=shape.head_dim,
    )  # fmt: skip
    d_bias = core.backward_into(
        shape.qkv(d_projected), shape.qkv(projected), bias, KeyMask(*keys), by_head, log_totals,
        deltas,
    )  # fmt: skip
    d_z = call.new_input_gradient(d_out)
    shape.launch(
        front.layerprof_project_backward, lifted, factors, folded, lifts, d_projected, d_bias,
        call.if_residual(d_out), d_z,
    )  # fmt: skip
    gradients = WeightGradients(weights, folded, lifts, shape.count)
    gradients.add((d_projected, lifted), (gated, d_update))
    return d_z, gradients.totals()


triangle_attention = Operation("triangle_attention", _forward, _backward, stacks=[8])
