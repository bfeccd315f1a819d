"""The whole triangle-attention module as one operation, for the starting or the ending node.

`triangle_attention` in `backends.plain` is the plain reference. Backward keeps z, the projections
and the attended values, so memory grows as N^2.
"""

import math
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels import attention_front, attention_tail, core
from layerprof.kernels.key_masks import KeyMask, key_mask
from layerprof.kernels.tiles import blocks, padded, position_tiles

MOST_HEADS: int = attention_front.MOST_HEADS.value
Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def supports(z: Tensor, out_weight: Tensor, heads: int) -> bool:
    square = z.ndim == 4 and z.shape[1] == z.shape[2] and 0 < z.numel() // z.shape[3] < 2**31 - 256
    widths = 64 <= z.shape[-1] <= 256 and z.shape[-1] % 16 == 0
    return (
        square
        and widths
        and heads <= MOST_HEADS
        and out_weight.shape[1] // heads in core.HEAD_WIDTHS
    )


class _Layout:
    def __init__(self, z: Tensor, out_weight: Tensor, heads: int, starting: bool) -> None:
        self.batch, self.n, _, self.width = z.shape
        self.inner, self.heads, self.starting = out_weight.shape[1], heads, starting
        self.head_dim, self.count = self.inner // heads, self.batch * self.n**2
        self.places = self.n, self.count, *((self.n, 1) if starting else (1, self.n))
        self.channels = self.width, 1 << (self.width - 1).bit_length()
        self.step = math.gcd(self.inner, 64)

    def launch(self, kernel: Any, name: str, *arguments: Any) -> None:
        tiles = position_tiles(name, self.width)
        kernel[(blocks(self.count, tiles["POSITIONS"]),)](*arguments, **tiles)

    def by_head(self, matrix: Tensor, part: int = 0) -> Tensor:
        """One of the projections in a [positions, columns] matrix, as the core takes it."""
        stride = matrix.shape[1]
        shape = self.batch, self.n, self.heads, self.n, self.head_dim
        strides = self.n**2 * stride, self.n * stride, self.head_dim, stride, 1
        return matrix.as_strided(shape, strides, matrix.storage_offset() + part * self.inner)

    def qkv(self, matrix: Tensor) -> core.Triple:
        return self.by_head(matrix, 0), self.by_head(matrix, 1), self.by_head(matrix, 2)

    def key_mask(self, mask: Tensor) -> KeyMask:
        return key_mask(mask if self.starting else mask.mT)


def _sum_over_positions(gradient: Tensor, inputs: Tensor) -> Tensor:
    """Asked for a 16-bit product, cuBLAS also adds its partial sums in 16 bits."""
    if not gradient.is_cuda:
        return gradient.T @ inputs
    return torch.mm(gradient.T, inputs, out_dtype=torch.float32).to(inputs.dtype)


def _new_output(z: Tensor, weights: Tensor, dropout: Tensor | None) -> Tensor:
    dtype = weights.dtype if dropout is None else torch.promote_types(z.dtype, dropout.dtype)
    return z.new_empty(z.shape, dtype=dtype)


@torch.library.custom_op("layerprof::triangle_attention", mutates_args=())
def triangle_attention(
    z: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    weights: Tensor,
    out_weight: Tensor,
    mask: Tensor,
    dropout: Tensor | None,
    heads: int,
    starting: bool,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the update or, given `dropout`, z + dropout * update; then what backward needs.

    z is [B, N, N, C] and contiguous, and mask [B, N, N]. `weights` stacks those of q, k, v, the
    gate and the bias, in the 16-bit type to compute in. `dropout` is contiguous, with a factor for
    each row of the starting node or each column of the ending node.
    """
    shape = _Layout(z, out_weight, heads, starting)
    projected = weights.new_empty(shape.count, 4 * shape.inner)
    attended = weights.new_empty(shape.count, shape.inner)
    bias, out = (
        core.new_bias(weights, shape.batch, heads, shape.n),
        _new_output(z, weights, dropout),
    )
    with torch.cuda.device_of(z):
        shape.launch(
            attention_front.layerprof_project, "project",
            z, norm_weight, norm_bias, weights, projected, bias, *shape.places, padded(shape.n),
            eps, math.sqrt(shape.head_dim), *shape.channels, 4 * shape.inner, heads,
        )  # fmt: skip
        log_totals = core.forward_into(
            shape.by_head(attended), shape.qkv(projected), bias, shape.key_mask(mask)
        )
        shape.launch(
            attention_tail.layerprof_gate, "gate",
            attended, projected, out_weight, z, dropout, out, *shape.places, *shape.channels,
            shape.inner, shape.step,
        )  # fmt: skip
    return out, projected, attended, bias, log_totals


@triangle_attention.register_fake
def _(z: Tensor, *arguments: Any) -> Five:
    _, _, weights, out_weight, _, dropout, heads, _, _ = arguments
    batch, n, inner = z.shape[0], z.shape[1], out_weight.shape[1]
    return (
        _new_output(z, weights, dropout),
        weights.new_empty(batch * n * n, 4 * inner),
        weights.new_empty(batch * n * n, inner),
        weights.new_empty(batch, heads, padded(n), padded(n)),
        weights.new_empty(batch, n, heads, padded(n), dtype=torch.float32),
    )


@torch.library.custom_op("layerprof::triangle_attention_backward", mutates_args=())
def triangle_attention_backward(
    z: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    weights: Tensor,
    out_weight: Tensor,
    mask: Tensor,
    dropout: Tensor | None,
    projected: Tensor,
    attended: Tensor,
    bias: Tensor,
    log_totals: Tensor,
    d_out: Tensor,
    heads: int,
    starting: bool,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of z, of the LayerNorm's two parameters stacked, and of both weights."""
    shape, d_out = _Layout(z, out_weight, heads, starting), d_out.contiguous()
    d_projected = weights.new_empty(shape.count, 4 * shape.inner + MOST_HEADS)
    per_position = weights.new_empty(shape.count, shape.width)  # d_update, and later the normed z
    gated, d_attended = torch.empty_like(attended), torch.empty_like(attended)
    deltas = core.per_query_buffer(shape.by_head(attended), 0)
    with torch.cuda.device_of(z), torch.autocast(z.device.type, enabled=False):
        shape.launch(
            attention_tail.layerprof_gate_backward, "gate backward",
            attended, projected, out_weight, d_out, dropout, per_position, gated, d_attended,
            d_projected, deltas, *shape.places, padded(shape.n), *shape.channels, shape.inner,
            shape.step, shape.head_dim,
        )  # fmt: skip
        d_out_weight = _sum_over_positions(per_position, gated)
        d_bias = core.backward_into(
            shape.qkv(d_projected), shape.qkv(projected), bias, shape.key_mask(mask),
            shape.by_head(d_attended), log_totals, deltas,
        )  # fmt: skip
        del gated, d_attended
        tiles = blocks(shape.count, position_tiles("project backward", shape.width)["POSITIONS"])
        norm_sums, d_z = (
            z.new_empty(tiles, 2, shape.width, dtype=torch.float32),
            torch.empty_like(z),
        )
        shape.launch(
            attention_front.layerprof_project_backward, "project backward",
            z, norm_weight, norm_bias, weights, d_projected, d_bias,
            None if dropout is None else d_out, d_z, per_position, norm_sums, *shape.places,
            padded(shape.n), eps, *shape.channels, 4 * shape.inner, heads,
        )  # fmt: skip
        d_weights = _sum_over_positions(d_projected, per_position)[: len(weights)]
    return d_z, norm_sums.sum(0).to(norm_weight.dtype), d_weights, d_out_weight


@triangle_attention_backward.register_fake
def _(z: Tensor, norm_weight: Tensor, _: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    d_norm = norm_weight.new_empty(2, z.shape[-1])
    return torch.empty_like(z), d_norm, *map(torch.empty_like, arguments[:2])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Five) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:7], *output[1:])
    ctx.settings = inputs[7:]


def _backward(ctx: Any, d_out: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    d_z, d_norm, *d_weights = triangle_attention_backward(*ctx.saved_tensors, d_out, *ctx.settings)
    return d_z, *d_norm.unbind(), *d_weights, *[None] * 5


triangle_attention.register_autograd(_backward, setup_context=_keep)
