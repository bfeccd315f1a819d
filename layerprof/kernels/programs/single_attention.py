"""The single track's gated attention, in fp32.

Each token's q, k, v and gate logits lie side by side in `projected`. A `head` is (the item's first
token, the head's first channel, its plane of the bias). Masked keys lose 1e6, as in Boltz.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.pair_tiles import channels_of
from layerprof.kernels.programs.projections import precise_dot, sigmoid


@triton.jit
def _head(n, side, HEADS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr):
    """Also this program's tokens."""
    tiles = tl.cdiv(side, TILE)
    plane, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE
    batch = tl.num_programs(0) // tiles // HEADS
    head = (plane % batch * n).to(tl.int64), plane // batch * D, plane.to(tl.int64)
    return head, first + tl.arange(0, TILE)


@triton.jit
def _cells(matrix, STRIDE: tl.constexpr, head, tokens, n, D: tl.constexpr):
    channels = channels_of((D + 15) // 16 * 16)[None, :]
    pointers = matrix + (head[0] + tokens[:, None]) * STRIDE + head[1] + channels
    return pointers, (tokens[:, None] < n) & (channels < D)


@triton.jit
def _load(matrix, STRIDE: tl.constexpr, head, tokens, n, D: tl.constexpr):
    pointers, valid = _cells(matrix, STRIDE, head, tokens, n, D)
    return tl.load(pointers, valid, other=0.0).to(tl.float32)


@triton.jit
def _store(matrix, STRIDE: tl.constexpr, head, tokens, n, D: tl.constexpr, values):
    pointers, valid = _cells(matrix, STRIDE, head, tokens, n, D)
    tl.store(pointers, values, valid)


@triton.jit
def _part(projected, PART: tl.constexpr, head, tokens, n, C: tl.constexpr, D: tl.constexpr):
    return _load(projected + PART * C, 4 * C, head, tokens, n, D)


@triton.jit
def _bias_cells(bias, head, queries, keys, side):
    pointers = bias + (head[2] * side + queries[:, None]) * side + keys[None, :]
    return pointers, (queries < side)[:, None] & (keys < side)[None, :]


@triton.jit
def _logits(q, k, bias, mask, head, queries, keys, n, side):
    """`q` is scaled already."""
    pointers, valid = _bias_cells(bias, head, queries, keys, side)
    counts = tl.load(mask + head[0] + keys, keys < n, other=0).to(tl.float32)
    penalty = tl.where(keys < n, (counts - 1) * 1e6, float("-inf"))
    return precise_dot(q, tl.trans(k)) + tl.load(pointers, valid, other=0.0) + penalty[None, :]


@triton.jit(do_not_specialize=["n"])
def layerprof_single_attention(
    projected, bias, mask, gated, log_totals, n, side,
    HEADS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    C: tl.constexpr = HEADS * D
    head, queries = _head(n, side, HEADS, D, TILE)
    q = _part(projected, 0, head, queries, n, C, D) * D**-0.5
    highest = tl.full((TILE,), -1e30, tl.float32)
    total, weighted = tl.zeros_like(highest), tl.zeros_like(q)
    for start in range(0, n, STEP):
        keys = start + tl.arange(0, STEP)
        k, v = _part(projected, 1, head, keys, n, C, D), _part(projected, 2, head, keys, n, C, D)
        logits = _logits(q, k, bias, mask, head, queries, keys, n, side)
        higher = tl.maximum(highest, tl.max(logits, 1))
        weights, decay = tl.exp(logits - higher[:, None]), tl.exp(highest - higher)
        weighted = precise_dot(weights, v, weighted * decay[:, None])
        highest, total = higher, total * decay + tl.sum(weights, 1)
    gate = sigmoid(_part(projected, 3, head, queries, n, C, D))
    _store(gated, C, head, queries, n, D, weighted / total[:, None] * gate)
    tl.store(log_totals + head[2] * side + queries, highest + tl.log(total), queries < side)


@triton.jit
def _of_queries(saved, head, queries, n, side, C: tl.constexpr, D: tl.constexpr):
    """q, the attended values' gradient, the log totals, the deltas, and the gate's gradient."""
    projected, gated, d_gated, log_totals = saved
    gate = sigmoid(_part(projected, 3, head, queries, n, C, D))
    incoming = _load(d_gated, C, head, queries, n, D)
    products = incoming * _load(gated, C, head, queries, n, D)
    return (
        _part(projected, 0, head, queries, n, C, D) * D**-0.5,
        incoming * gate,
        tl.load(log_totals + head[2] * side + queries, queries < n, other=float("inf")),
        tl.sum(products, 1),
        products * (1 - gate),
    )


@triton.jit
def _weights_and_gradients(of_queries, k, v, bias, mask, head, queries, keys, n, side):
    q, d_attended, log_total, delta, _ = of_queries
    weights = tl.exp(_logits(q, k, bias, mask, head, queries, keys, n, side) - log_total[:, None])
    return weights, weights * (precise_dot(d_attended, tl.trans(v)) - delta[:, None])


@triton.jit
def _queries_backward(
    saved, bias, mask, d_projected, d_bias, head, queries, n, side,
    C: tl.constexpr, D: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    of_queries = _of_queries(saved, head, queries, n, side, C, D)
    _store(d_projected + 3 * C, 4 * C, head, queries, n, D, of_queries[4])
    d_q = tl.zeros_like(of_queries[0])
    for start in range(0, side, STEP):
        keys = start + tl.arange(0, STEP)
        k, v = _part(saved[0], 1, head, keys, n, C, D), _part(saved[0], 2, head, keys, n, C, D)
        _, d_logits = _weights_and_gradients(
            of_queries, k, v, bias, mask, head, queries, keys, n, side
        )
        pointers, valid = _bias_cells(d_bias, head, queries, keys, side)
        tl.store(pointers, d_logits, valid)
        d_q = precise_dot(d_logits, k, d_q)
    _store(d_projected, 4 * C, head, queries, n, D, d_q * D**-0.5)


@triton.jit
def _keys_backward(
    saved, bias, mask, d_projected, head, keys, n, side,
    C: tl.constexpr, D: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    k, v = _part(saved[0], 1, head, keys, n, C, D), _part(saved[0], 2, head, keys, n, C, D)
    d_k, d_v = tl.zeros_like(k), tl.zeros_like(v)
    for start in range(0, n, STEP):
        queries = start + tl.arange(0, STEP)
        of_queries = _of_queries(saved, head, queries, n, side, C, D)
        weights, d_logits = _weights_and_gradients(
            of_queries, k, v, bias, mask, head, queries, keys, n, side
        )
        d_k = precise_dot(tl.trans(d_logits), of_queries[0], d_k)
        d_v = precise_dot(tl.trans(weights), of_queries[1], d_v)
    _store(d_projected + C, 4 * C, head, keys, n, D, d_k)
    _store(d_projected + 2 * C, 4 * C, head, keys, n, D, d_v)


@triton.jit(do_not_specialize=["n"])
def layerprof_single_attention_backward(
    projected, bias, mask, gated, log_totals, d_gated, d_projected, d_bias, n, side,
    HEADS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Half of the programs take a tile of queries, and half a tile of keys."""
    C: tl.constexpr = HEADS * D
    head, tokens = _head(n, side, HEADS, D, TILE)
    saved = projected, gated, d_gated, log_totals
    if tl.program_id(1):
        _queries_backward(saved, bias, mask, d_projected, d_bias, head, tokens, n, side, C, D, STEP)
    else:
        _keys_backward(saved, bias, mask, d_projected, head, tokens, n, side, C, D, STEP)
