"""Triangle attention's first stage: LayerNorm and all five projections, in one read of z.

The rows of `weights` are those of q, k, v, the gate and the bias. Each position's q, k, v and gate
lie side by side in `projected`; the bias goes to planes of its own, one for each head.
"""

import triton
import triton.language as tl

from layerprof.kernels.pair_tiles import (
    channels_of,
    load_rows,
    locate,
    per_channel,
    standardize,
    standardize_backward,
    store_rows,
)

MOST_HEADS = tl.constexpr(16)  # the narrowest product that tensor cores do
_COLUMNS = tl.constexpr(64)  # of the projections, at a time
_RUN_TIME = ["n", "count", "row_step", "column_step"]


@triton.jit
def _bias_addresses(planes, lines, columns, n, n_padded, HEADS: tl.constexpr):
    plane = ((lines // n * HEADS)[:, None] + tl.arange(0, MOST_HEADS)[None, :]).to(tl.int64)
    return planes + (plane * n_padded + (lines % n)[:, None]) * n_padded + columns[:, None]


@triton.jit(do_not_specialize=_RUN_TIME)
def layerprof_project(
    z, norm_weight, norm_bias, weights, projected, bias,
    n, count, row_step, column_step, n_padded, eps, bias_scale,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PROJECTED: tl.constexpr, HEADS: tl.constexpr,
    POSITIONS: tl.constexpr,
):  # fmt: skip
    numbers, lines, columns, places, exists = locate(n, count, row_step, column_step, POSITIONS)
    channels, is_channel = channels_of(WIDTH, BLOCK)
    x = load_rows(z, places, WIDTH, channels, exists[:, None] & is_channel)
    x, _ = standardize(x, is_channel, eps, WIDTH)
    x = x * per_channel(norm_weight, channels, is_channel)
    x = (x + per_channel(norm_bias, channels, is_channel)).to(weights.dtype.element_ty)
    for start in range(0, PROJECTED, _COLUMNS):
        outputs = start + tl.arange(0, _COLUMNS)
        w = load_rows(weights, outputs, WIDTH, channels, is_channel)
        store_rows(projected, numbers, PROJECTED, outputs, exists[:, None], tl.dot(x, tl.trans(w)))
    heads = tl.arange(0, MOST_HEADS)
    of_heads = (heads < HEADS)[:, None] & is_channel
    biases = tl.dot(x, tl.trans(load_rows(weights, PROJECTED + heads, WIDTH, channels, of_heads)))
    tl.store(
        _bias_addresses(bias, lines, columns, n, n_padded, HEADS),
        (biases * bias_scale).to(bias.dtype.element_ty),
        exists[:, None] & (heads < HEADS)[None, :],
    )


@triton.jit(do_not_specialize=_RUN_TIME)
def layerprof_project_backward(
    z, norm_weight, norm_bias, weights, d_projected, d_bias, d_residual, d_z, normed, norm_sums,
    n, count, row_step, column_step, n_padded, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PROJECTED: tl.constexpr, HEADS: tl.constexpr,
    POSITIONS: tl.constexpr,
):  # fmt: skip
    """Also readies the weights' gradient, which is then the product of two of its outputs.

    It writes `normed`, and copies the bias's gradient into the last columns of `d_projected`.
    `norm_sums` gets this tile's share of the gradients of the LayerNorm's weight and bias.
    """
    numbers, lines, columns, places, exists = locate(n, count, row_step, column_step, POSITIONS)
    channels, is_channel = channels_of(WIDTH, BLOCK)
    valid = exists[:, None] & is_channel
    STRIDE: tl.constexpr = PROJECTED + MOST_HEADS
    heads = tl.arange(0, MOST_HEADS)
    d_biases = tl.load(
        _bias_addresses(d_bias, lines, columns, n, n_padded, HEADS),
        exists[:, None] & (heads < HEADS)[None, :],
        other=0.0,
    ).to(weights.dtype.element_ty)
    store_rows(d_projected, numbers, STRIDE, PROJECTED + heads, exists[:, None], d_biases)
    of_heads = (heads < HEADS)[:, None] & is_channel
    d_x = tl.dot(d_biases, load_rows(weights, PROJECTED + heads, WIDTH, channels, of_heads))
    for start in range(0, PROJECTED, _COLUMNS):
        outputs = start + tl.arange(0, _COLUMNS)
        d_outputs = load_rows(d_projected, numbers, STRIDE, outputs, exists[:, None])
        d_x = tl.dot(d_outputs, load_rows(weights, outputs, WIDTH, channels, is_channel), d_x)
    standard, factor = standardize(
        load_rows(z, places, WIDTH, channels, valid), is_channel, eps, WIDTH
    )
    gain = per_channel(norm_weight, channels, is_channel)
    x = standard * gain + per_channel(norm_bias, channels, is_channel)
    store_rows(normed, numbers, WIDTH, channels, valid, x)
    sums = norm_sums + tl.program_id(0).to(tl.int64) * 2 * WIDTH + channels[None, :]
    tl.store(sums, tl.sum(d_x * standard, 0)[None, :], is_channel)
    tl.store(sums + WIDTH, tl.sum(d_x, 0)[None, :], is_channel)
    gradient = standardize_backward(d_x * gain, standard, factor, WIDTH)
    if d_residual is not None:
        gradient += load_rows(d_residual, places, WIDTH, channels, valid)
    store_rows(d_z, places, WIDTH, channels, valid, gradient)
