"""Triangle attention's last stage: gate, output projection, dropout and residual.

`dropout` has one factor for each line. Where it is None there is no residual either, and the
output is the bare update. The gate's logits are the last quarter of `projected`.
"""

import triton
import triton.language as tl

from layerprof.kernels.attention_front import MOST_HEADS
from layerprof.kernels.pair_tiles import channels_of, load_rows, locate, store_rows

_RUN_TIME = ["n", "count", "row_step", "column_step"]


@triton.jit
def _gate_inputs(attended, projected, numbers, inner, exists, INNER: tl.constexpr):
    logits = load_rows(projected, numbers, 4 * INNER, 3 * INNER + inner, exists[:, None])
    values = load_rows(attended, numbers, INNER, inner, exists[:, None])
    return values.to(tl.float32), tl.sigmoid(logits.to(tl.float32))


@triton.jit(do_not_specialize=_RUN_TIME)
def layerprof_gate(
    attended, projected, weight, z, dropout, out, n, count, row_step, column_step,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, INNER: tl.constexpr, STEP: tl.constexpr,
    POSITIONS: tl.constexpr,
):  # fmt: skip
    numbers, lines, _, places, exists = locate(n, count, row_step, column_step, POSITIONS)
    channels, is_channel = channels_of(WIDTH, BLOCK)
    update = tl.zeros((POSITIONS, BLOCK), tl.float32)
    for start in range(0, INNER, STEP):
        inner = start + tl.arange(0, STEP)
        values, gate = _gate_inputs(attended, projected, numbers, inner, exists, INNER)
        w = load_rows(weight, channels, INNER, inner, tl.trans(is_channel))
        update = tl.dot((values * gate).to(w.dtype), tl.trans(w), update)
    valid = exists[:, None] & is_channel
    if dropout is not None:
        update *= tl.load(dropout + lines, exists, other=0.0)[:, None]
        update += load_rows(z, places, WIDTH, channels, valid)
    store_rows(out, places, WIDTH, channels, valid, update)


@triton.jit(do_not_specialize=_RUN_TIME)
def layerprof_gate_backward(
    attended, projected, weight, d_out, dropout, d_update, gated, d_attended, d_projected, deltas,
    n, count, row_step, column_step, n_padded,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, INNER: tl.constexpr, STEP: tl.constexpr,
    D: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    """Also writes the core's deltas, and the two factors of the weight's gradient."""
    numbers, lines, columns, places, exists = locate(n, count, row_step, column_step, POSITIONS)
    channels, is_channel = channels_of(WIDTH, BLOCK)
    valid = exists[:, None] & is_channel
    incoming = load_rows(d_out, places, WIDTH, channels, valid).to(tl.float32)
    if dropout is not None:
        incoming *= tl.load(dropout + lines, exists, other=0.0)[:, None]
    incoming = incoming.to(weight.dtype.element_ty)
    store_rows(d_update, numbers, WIDTH, channels, valid, incoming)
    for start in range(0, INNER, STEP):
        inner = start + tl.arange(0, STEP)
        values, gate = _gate_inputs(attended, projected, numbers, inner, exists, INNER)
        d_gated = tl.dot(incoming, load_rows(weight, channels, INNER, inner, tl.trans(is_channel)))
        d_values = (d_gated * gate).to(incoming.dtype)
        # From the rounded gradient that the core will read, so that each softmax's sums cancel.
        products = d_values.to(tl.float32) * values
        store_rows(gated, numbers, INNER, inner, exists[:, None], values * gate)
        store_rows(d_attended, numbers, INNER, inner, exists[:, None], d_values)
        store_rows(
            d_projected, numbers, 4 * INNER + MOST_HEADS, 3 * INNER + inner, exists[:, None],
            products * (1 - gate),
        )  # fmt: skip
        heads = lines.to(tl.int64)[:, None] * (INNER // D) + start // D + tl.arange(0, STEP // D)
        by_head = tl.sum(tl.reshape(products, (POSITIONS, STEP // D, D)), 2)
        tl.store(deltas + heads * n_padded + columns[:, None], by_head, exists[:, None])
