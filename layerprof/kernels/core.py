"""The attention core: softmax(q.k / sqrt(D) + bias) v for each pair row, over unmasked keys.

q, k, v and the output are [B, N, H, N, D], with any strides that keep D contiguous and the rows
of all batch items evenly spaced. `attention_core` in `backends.plain` is the plain reference.
"""

import math
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels.key_masks import KeyMask, key_mask
from layerprof.kernels.launching import launch, perform
from layerprof.kernels.programs import core_backward, core_forward
from layerprof.kernels.tiles import PADDING, blocks, core_tiles, padded

HEAD_WIDTHS = (16, 32, 64)
MOST_ITEMS = 65_535  # in a batch, which is the last axis of the grid
_TURNED = 32  # the side of a tile of the bias, as it is transposed
Triple = tuple[Tensor, Tensor, Tensor]


def _strides(tensor: Tensor) -> tuple[int, ...]:
    by_item, by_row, *within = tensor.stride()[:4]
    return by_row if tensor.shape[1] > 1 else by_item, *within


def _in_one_layout(q: Tensor, k: Tensor, v: Tensor) -> Triple:
    """As they are, if that is head by head or as projections leave them. Otherwise, copies."""
    if all(tensor.transpose(2, 3).is_contiguous() for tensor in (q, k, v)):
        return q, k, v
    return q.contiguous(), k.contiguous(), v.contiguous()


def _new_gradients(q: Tensor, k: Tensor, v: Tensor) -> Triple:
    first = torch.empty_like(_in_one_layout(q, k, v)[0])
    return first, torch.empty_like(first), torch.empty_like(first)


def padded_buffer(like: Tensor, shape: tuple[int, ...], n: int, fill: float, dtype: Any) -> Tensor:
    """Only the padding needs `fill`: kernels write the rest."""
    buffer = like.new_empty(shape, dtype=dtype)
    # A symbolic length is not compared, or the compiler would tell aligned ones from the rest.
    if isinstance(n, int) and n != padded(n):
        perform(Tensor.fill_, buffer, fill)
    return buffer


def new_bias(like: Tensor, batch: int, heads: int, n: int) -> Tensor:
    """To hold the bias times sqrt(D)."""
    return padded_buffer(like, (batch, heads, padded(n), padded(n)), n, 0, like.dtype)


def per_query_buffer(q: Tensor, fill: float) -> Tensor:
    batch, n, heads = q.shape[:3]
    return padded_buffer(q, (batch, n, heads, padded(n)), n, fill, torch.float32)


def _grid(q: Tensor, tile: int, rows: int) -> tuple[int, int, int]:
    batch, n, heads = q.shape[:3]
    return heads * blocks(n, tile), blocks(n, rows), batch


def _sizes(q: Tensor) -> tuple[int, int, float]:
    return q.shape[1], padded(q.shape[1]), math.log2(math.e) / math.sqrt(q.shape[-1])


def forward_into(
    out: Tensor, log_totals: Tensor | None, qkv: Triple, bias: Tensor, mask: KeyMask
) -> None:
    """The backward pass needs each query's log total, with +inf in the padding."""
    q = qkv[0]
    heads, width = q.shape[2], q.shape[4]
    tiles = core_tiles("layerprof_attention_forward", width)
    launch(
        core_forward.layerprof_attention_forward, _grid(q, tiles.queries, tiles.rows),
        *qkv, _strides(q), bias, *mask, out, _strides(out), log_totals, *_sizes(q), heads, width,
        **tiles.launch(),
    )  # fmt: skip


def backward_into(
    d_qkv: Triple,
    qkv: Triple,
    bias: Tensor,
    mask: KeyMask,
    d_out: Tensor,
    log_totals: Tensor,
    deltas: Tensor,
) -> Tensor:
    """Returns the gradient of the bias, as it was before scaling: fp32, and padded."""
    q, (d_q, d_k, d_v) = qkv[0], d_qkv
    batch, n, heads, _, width = q.shape
    inputs, scale = (*qkv, _strides(q)), width**-0.5
    upstream = d_out, _strides(d_out), log_totals, deltas
    by_key, d_bias = torch.empty_like(bias), torch.empty_like(bias, dtype=torch.float32)
    grid = batch * heads, *[bias.shape[-1] // _TURNED] * 2
    launch(
        core_backward.layerprof_attention_turn_bias, grid, bias, by_key, d_bias, padded(n), _TURNED
    )
    tiles = core_tiles("layerprof_attention_keys_backward", width)
    launch(
        core_backward.layerprof_attention_keys_backward, _grid(q, tiles.keys, 1),
        *inputs, by_key, *mask, *upstream, d_k, d_v, _strides(d_q), *_sizes(q),
        scale, heads, width, **tiles.launch(),
    )  # fmt: skip
    in_order = torch.are_deterministic_algorithms_enabled()
    tiles = core_tiles("layerprof_attention_queries_backward", width)
    launch(
        core_backward.layerprof_attention_queries_backward, _grid(q, tiles.queries, tiles.rows),
        *inputs, bias, *mask, *upstream, d_q, None if in_order else d_bias, _strides(d_q),
        *_sizes(q), scale, heads, width, **tiles.launch(),
    )  # fmt: skip
    if in_order:
        tiles = core_tiles("layerprof_attention_bias_backward", width)
        grid = batch * heads, blocks(n, tiles.queries), blocks(n, tiles.keys)
        launch(
            core_backward.layerprof_attention_bias_backward, grid,
            *inputs, bias, mask.additive, *upstream, d_bias, *_sizes(q), heads, width,
            **tiles.launch(),
        )  # fmt: skip
    return d_bias


def _operands(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> tuple[Any, ...]:
    batch, n, heads, _, width = q.shape
    scaled = new_bias(q, batch, heads, n)
    torch.mul(bias[:, 0], math.sqrt(width), out=scaled[..., :n, :n])
    return _in_one_layout(q, k, v), scaled, key_mask(mask[:, :, 0, 0])


@torch.library.custom_op("layerprof::attention_core", mutates_args=())
def attention_core(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """bias is [B, 1, H, N, N] and mask [B, N, 1, 1, N]. Returns the output and the log totals."""
    out, log_totals = q.new_empty(q.shape), per_query_buffer(q, math.inf)
    with torch.cuda.device_of(q):
        forward_into(out, log_totals, *_operands(q, k, v, bias, mask))
    return out, log_totals


@attention_core.register_fake
def _(q: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    shape = *q.shape[:3], padded(q.shape[1])
    return q.new_empty(q.shape), q.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("layerprof::attention_core_backward", mutates_args=())
def attention_core_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor,
    out: Tensor,
    log_totals: Tensor,
    d_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _, n, heads, _, width = q.shape
    q, k, v = _in_one_layout(q, k, v)
    d_qkv = _new_gradients(q, k, v)
    d_out, deltas = d_out.contiguous(), torch.empty_like(log_totals)
    with torch.cuda.device_of(q):
        launch(
            core_backward.layerprof_attention_deltas, _grid(q, PADDING, 1),
            out, d_out, _strides(out), deltas, n, padded(n), heads, width, PADDING,
        )  # fmt: skip
        qkv, scaled, keys = _operands(q, k, v, bias, mask)
        d_bias = backward_into(d_qkv, qkv, scaled, keys, d_out, log_totals, deltas)
    return *d_qkv, bias.new_empty(bias.shape).copy_(d_bias[:, None, :, :n, :n])


@attention_core_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return *_new_gradients(q, k, v), bias.new_empty(bias.shape)


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *output)


def _backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *attention_core_backward(*ctx.saved_tensors, d_out), None


attention_core.register_autograd(_backward, setup_context=_keep)
