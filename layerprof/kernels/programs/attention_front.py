"""Triangle attention's first stage: LayerNorm, then q, k, v and the bias, in one read of z.

The rows of `weights` are those of q, k, v, the gate and the bias. Each position's q, k and v lie
side by side in `projected`; the bias goes to planes of its own, one for each head.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.masks import store_key_mask
from layerprof.kernels.programs.norms import lift, lift_backward
from layerprof.kernels.programs.pair_tiles import (
    from_the_end,
    load_columns,
    load_rows,
    load_whole,
    locate,
    store_columns,
)
from layerprof.kernels.programs.projections import project, project_backward
from layerprof.kernels.programs.residuals import store_update

MOST_HEADS = tl.constexpr(16)  # the narrowest product that tensor cores do
RUN_TIME = ["n", "count", "row_step", "column_step"]


@triton.jit
def _bias_cells(planes, tile, lines, columns, n, n_padded, HEADS: tl.constexpr):
    heads = tl.arange(0, MOST_HEADS)[None, :]
    plane = ((lines // n * HEADS)[:, None] + heads).to(tl.int64)
    pointers = planes + (plane * n_padded + (lines % n)[:, None]) * n_padded + columns[:, None]
    return pointers, tile[1][:, None] & (heads < HEADS)


@triton.jit
def _bias_weight(weights, WIDTH: tl.constexpr, INNER: tl.constexpr, HEADS: tl.constexpr):
    heads = tl.arange(0, MOST_HEADS)
    return load_whole(weights, (4 * INNER + heads, heads < HEADS), WIDTH)


@triton.jit(do_not_specialize=RUN_TIME)
def layerprof_project(
    z, eps, weights, lifts, projected, bias, bias_scale, lifted, factors, mask, additive, spans,
    n, count, row_step, column_step, n_padded,
    WIDTH: tl.constexpr, INNER: tl.constexpr, HEADS: tl.constexpr,
    POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    own, in_z, lines, columns = locate(tl.program_id(0), n, count, row_step, column_step, POSITIONS)
    x = lift(load_rows(z, in_z, WIDTH, ONCE=True), eps, lifts, WIDTH, own, lifted, factors)
    biases = tl.dot(x, tl.trans(_bias_weight(weights, WIDTH, INNER, HEADS))) * bias_scale
    pointers, valid = _bias_cells(bias, own, lines, columns, n, n_padded, HEADS)
    tl.store(pointers, biases.to(x.dtype), valid)
    for start in range(0, 3 * INNER, STEP):
        outputs = start + tl.arange(0, STEP)
        store_columns(projected, own, 3 * INNER, outputs, project(x, weights, outputs, WIDTH))
    # The first programs also ready the mask, which saves a launch.
    for line in range(tl.program_id(0), count // n, tl.num_programs(0)):
        keys = mask + line // n * n * n + line % n * row_step
        store_key_mask(keys, column_step, additive, spans, tl.cast(line, tl.int64), n, n_padded)


@triton.jit(do_not_specialize=RUN_TIME)
def layerprof_project_backward(
    lifted, factors, weights, lifts, d_projected, d_bias, d_residual, d_z,
    n, count, row_step, column_step, n_padded,
    WIDTH: tl.constexpr, INNER: tl.constexpr, HEADS: tl.constexpr,
    POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`d_projected` has the gradients of q, k, v and the gate's logits. The bias's is copied
    into its last columns, so that one product gives the gradient of all five weights."""
    own, in_z, lines, columns = locate(from_the_end(), n, count, row_step, column_step, POSITIONS)
    STRIDE: tl.constexpr = 4 * INNER + MOST_HEADS
    pointers, valid = _bias_cells(d_bias, own, lines, columns, n, n_padded, HEADS)
    d_biases = tl.load(pointers, valid, other=0.0).to(weights.dtype.element_ty)
    store_columns(d_projected, own, STRIDE, 4 * INNER + tl.arange(0, MOST_HEADS), d_biases)
    d_x = tl.dot(d_biases, _bias_weight(weights, WIDTH, INNER, HEADS))
    for start in range(0, 4 * INNER, STEP):
        outputs = start + tl.arange(0, STEP)
        d_outputs = load_columns(d_projected, own, STRIDE, outputs)
        d_x = project_backward(d_x, d_outputs, weights, outputs, WIDTH)
    gradient = lift_backward(d_x, load_whole(lifted, own, WIDTH), lifts, factors, own, WIDTH)
    store_update(d_z, in_z, WIDTH, gradient, d_residual)
