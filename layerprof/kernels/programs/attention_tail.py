"""Triangle attention's last stage: gate, output projection, dropout and residual.

The gate is made here from z, which the residual needs anyway. The output projection's weight
follows the other five in `weights`.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.attention_front import MOST_HEADS, RUN_TIME
from layerprof.kernels.programs.norms import lift
from layerprof.kernels.programs.pair_tiles import (
    load_columns,
    load_rows,
    load_whole,
    locate,
    store_columns,
    store_rows,
)
from layerprof.kernels.programs.projections import project, sigmoid, weight_columns
from layerprof.kernels.programs.residuals import dropout_factors, start_of_sum


@triton.jit
def _operands(
    x, attended, own, weights, inner, WIDTH: tl.constexpr, INNER: tl.constexpr, HEADS: tl.constexpr
):
    return (
        load_columns(attended, own, INNER, inner).to(tl.float32),
        sigmoid(project(x, weights, 3 * INNER + inner, WIDTH)),
        weight_columns(weights + (4 * INNER + HEADS) * WIDTH, inner, INNER, WIDTH),
    )


@triton.jit(do_not_specialize=RUN_TIME)
def layerprof_gate(
    z, eps, weights, lifts, attended, draws, rate, RESIDUAL: tl.constexpr, out,
    n, count, row_step, column_step, n_padded,
    WIDTH: tl.constexpr, INNER: tl.constexpr, HEADS: tl.constexpr,
    POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    own, in_z, lines, _ = locate(tl.program_id(0), n, count, row_step, column_step, POSITIONS)
    raw = load_rows(z, in_z, WIDTH, ONCE=True)
    x, total = lift(raw, eps, lifts, WIDTH), start_of_sum(raw, RESIDUAL)
    kept = dropout_factors(draws, rate, lines, own)
    for start in range(0, INNER, STEP):
        inner = start + tl.arange(0, STEP)
        values, gate, w = _operands(x, attended, own, weights, inner, WIDTH, INNER, HEADS)
        total = tl.dot((values * gate * kept).to(w.dtype), tl.trans(w), total)
    store_rows(out, in_z, WIDTH, total)


@triton.jit(do_not_specialize=RUN_TIME)
def layerprof_gate_backward(
    lifted, weights, attended, draws, rate, d_out,
    d_update, gated, d_attended, d_projected, deltas,
    n, count, row_step, column_step, n_padded,
    WIDTH: tl.constexpr, INNER: tl.constexpr, HEADS: tl.constexpr,
    POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also writes the core's deltas, and the factors of the weights' gradients."""
    own, in_z, lines, columns = locate(tl.program_id(0), n, count, row_step, column_step, POSITIONS)
    x = load_whole(lifted, own, WIDTH)
    incoming = load_rows(d_out, in_z, WIDTH).to(tl.float32)
    incoming = (incoming * dropout_factors(draws, rate, lines, own)).to(x.dtype)
    store_rows(d_update, own, WIDTH, incoming)
    D: tl.constexpr = INNER // HEADS
    for start in range(0, INNER, STEP):
        inner = start + tl.arange(0, STEP)
        values, gate, w = _operands(x, attended, own, weights, inner, WIDTH, INNER, HEADS)
        d_values = (tl.dot(incoming, w) * gate).to(x.dtype)
        # From the rounded gradient that the core will read, so that each softmax's sums cancel.
        products = d_values.to(tl.float32) * values
        store_columns(gated, own, INNER, inner, values * gate)
        store_columns(d_attended, own, INNER, inner, d_values)
        d_logits = products * (1 - gate)
        store_columns(d_projected, own, 4 * INNER + MOST_HEADS, 3 * INNER + inner, d_logits)
        heads = lines.to(tl.int64)[:, None] * HEADS + start // D + tl.arange(0, STEP // D)
        by_head = tl.sum(tl.reshape(products, (POSITIONS, STEP // D, D)), 2)
        tl.store(deltas + heads * n_padded + columns[:, None], by_head, own[1][:, None])
