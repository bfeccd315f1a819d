"""The whole triangle-attention module as one operation, for the starting or the ending node.

Its tensors are z [B, N, N, C], the norm's weight and bias, and the weights of q, k, v, the gate,
the bias and the output. `triangle_attention` in `backends.plain` is the plain reference. Backward
keeps z, q, k, v and the attended values, so memory grows as N^2.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels import core
from layerprof.kernels.key_masks import KeyMask, key_mask
from layerprof.kernels.launching import Positions, pack, sum_over_positions
from layerprof.kernels.operation import Call, Operation
from layerprof.kernels.programs import attention_front as front
from layerprof.kernels.programs import attention_tail as tail
from layerprof.kernels.tiles import padded

MOST_HEADS: int = front.MOST_HEADS.value


def supports(inner: int, heads: int) -> bool:
    return heads <= MOST_HEADS and inner // heads in core.HEAD_WIDTHS


class _Layout:
    def __init__(self, tensors: Sequence[Tensor], call: Call) -> None:
        self.z, self.norm = tensors[0], (*tensors[1:3], call.eps)
        self.batch, self.n, _, self.width = self.z.shape
        self.inner, self.heads = tensors[3].shape[0], tensors[7].shape[0]
        self.head_dim, self.count = self.inner // self.heads, self.batch * self.n**2
        steps = (1, self.n) if call.transposed else (self.n, 1)
        self.sizes = self.n, self.count, *steps, padded(self.n), self.width, self.inner, self.heads

    def stage(self, kernel: Any, least: int = 0) -> Positions:
        return Positions(kernel, self.z, self.count, self.inner, least)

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
    shape, z, weights = _Layout(tensors, call), tensors[0], pack(tensors[3:], call.dtype)
    projected = weights.new_empty((shape.count, 3 * shape.inner))
    bias = core.new_bias(weights, shape.batch, shape.heads, shape.n)
    shape.stage(front.layerprof_project)(
        z, *shape.norm, weights, projected, bias, math.sqrt(shape.head_dim), *shape.sizes
    )
    attended = weights.new_empty((shape.count, shape.inner))
    keys = key_mask(call.mask.mT if call.transposed else call.mask)
    log_totals = core.forward_into(shape.by_head(attended), shape.qkv(projected), bias, keys)
    kept = (weights, projected, attended, bias, log_totals, *keys) if call.keeps else ()
    del projected  # in inference the output then takes its memory
    out = call.new_output(z, tensors[1])
    shape.stage(tail.layerprof_gate)(
        z, *shape.norm, weights, attended, call.draws, call.rate, call.if_residual(z), out,
        *shape.sizes,
    )  # fmt: skip
    return out, *kept


def _backward(
    tensors: Sequence[Tensor], call: Call, kept: Sequence[Tensor], d_out: Tensor
) -> Sequence[Tensor]:
    shape, z = _Layout(tensors, call), tensors[0]
    weights, projected, attended, bias, log_totals, *keys = kept
    d_projected = weights.new_empty((shape.count, 4 * shape.inner + MOST_HEADS))
    normed, d_update = (weights.new_empty((shape.count, shape.width)) for _ in range(2))
    gated, d_attended = torch.empty_like(attended), torch.empty_like(attended)
    by_head = shape.by_head(d_attended)
    deltas = core.per_query_buffer(by_head, 0)
    shape.stage(tail.layerprof_gate_backward, least=shape.head_dim)(
        z, *shape.norm, weights, attended, call.draws, call.rate, d_out, normed, d_update, gated,
        d_attended, d_projected, deltas, *shape.sizes,
    )  # fmt: skip
    d_out_weight = sum_over_positions(d_update, gated)
    del d_update, gated
    d_bias = core.backward_into(
        shape.qkv(d_projected), shape.qkv(projected), bias, KeyMask(*keys), by_head, log_totals,
        deltas,
    )  # fmt: skip
    del d_attended, by_head
    stage = shape.stage(front.layerprof_project_backward)
    d_z, sums = torch.empty_like(z), stage.new_norm_sums()
    stage(
        z, *shape.norm, weights, d_projected, d_bias, call.if_residual(d_out), d_z, sums,
        *shape.sizes,
    )  # fmt: skip
    d_weights = sum_over_positions(d_projected, normed)[: 4 * shape.inner + shape.heads]
    return d_z, sums.sum(0), d_weights, d_out_weight


triangle_attention = Operation("triangle_attention", _forward, _backward, stacks=(1, 2, 5, 1))
