"""Folds a LayerNorm's weight and bias into the weights that follow it, and unfolds the gradients.

A module's weights are stacked as rows of the pair's width. All but the last follow its first
norm; the last follows a second norm, or none. See `norms` for why a row's mean acts as a bias.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.norms import LIFT, per_channel, store_norm_shares
from layerprof.kernels.programs.pair_tiles import (
    channels_of,
    load_columns,
    load_whole,
    locate_rows,
    store_columns,
    store_rows,
)


@triton.jit
def _keeping_sums(w, like, WIDTH: tl.constexpr):
    """Rounded, with what each row's sum lost given to its small values, which round finely.

    That loss would be a bias, the same at every position, and would grow through a deep stack.
    """
    is_channel = (channels_of(WIDTH) < WIDTH)[None, :]
    w = tl.where(is_channel, w, 0.0)
    rounded = w.to(like.dtype.element_ty).to(tl.float32)
    is_small = is_channel & (tl.abs(w) < tl.sum(tl.abs(w), 1)[:, None] * (0.3 / WIDTH))
    lost = tl.sum(w - rounded, 1) / tl.maximum(1.0, tl.sum(is_small.to(tl.float32), 1))
    return tl.where(is_small, rounded + lost[:, None], rounded)


@triton.jit
def _fold(weight, norm, folded, plain, ROWS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    tile = locate_rows(tl.program_id(0), ROWS, TILE)
    w = load_whole(weight, tile, WIDTH).to(tl.float32)
    with_norm = w
    if len(norm):
        gain, bias = per_channel(norm[0], WIDTH), per_channel(norm[1], WIDTH)
        with_norm = w * gain + tl.sum(w * (bias / LIFT - gain), 1)[:, None] * (1 / WIDTH)
        with_norm = _keeping_sums(with_norm, folded, WIDTH)
    store_columns(folded, tile, WIDTH, channels_of(WIDTH), with_norm)
    store_columns(plain, tile, WIDTH, channels_of(WIDTH), w)


@triton.jit
def layerprof_fold(
    weights, first_norm, last_norm, folded,
    STARTS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Weight i takes the rows from STARTS[i]. Plain copies follow, for the norms' gradients."""
    for i in tl.static_range(len(weights)):
        if tl.program_id(1) == i:
            target = folded + STARTS[i] * WIDTH
            _fold(
                weights[i], last_norm if i == len(weights) - 1 else first_norm, target,
                target + STARTS[len(weights)] * WIDTH, STARTS[i + 1] - STARTS[i], WIDTH, TILE,
            )  # fmt: skip


@triton.jit
def _share(
    factors, norm, plain, shares, tile_number, first_share, count,
    ROWS: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    outputs = tile_number * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, triton.next_power_of_2(WIDTH)), tl.float32)
    # In turns, so that programs which read the same positions do so at the same time.
    steps = tl.maximum(1, tl.cdiv(tl.cdiv(count, STEP) - tl.program_id(1), tl.num_programs(1)))
    for step in range(steps):  # at least one, or ptxas serializes the products
        tile = locate_rows(tl.program_id(1) + step * tl.num_programs(1), count, STEP)
        by_output = load_columns(factors[0], tile, STRIDE, outputs)
        total = tl.dot(tl.trans(by_output), load_whole(factors[1], tile, WIDTH), total)
    share, rows = first_share + tl.program_id(1), (outputs, outputs < ROWS)
    target = shares[0] + share * ROWS * WIDTH
    if len(norm):
        of_bias = tl.sum(total, 1)[:, None] / (LIFT * WIDTH)
        total -= LIFT * of_bias
        w = load_whole(plain, rows, WIDTH).to(tl.float32)
        of_norm = shares[1] + (share * ((ROWS + TILE - 1) // TILE) + tile_number) * 2 * WIDTH
        store_norm_shares(of_norm, tl.sum(w * total, 0), tl.sum(w * of_bias, 0), WIDTH)
        total = total * per_channel(norm[0], WIDTH) + of_bias * per_channel(norm[1], WIDTH)
        store_rows(target, rows, WIDTH, total)
    else:  # an output projection, whose weight is [channels, rows]
        channels = channels_of(WIDTH)[None, :]
        tl.store(
            target + channels * ROWS + outputs[:, None],
            total,
            rows[1][:, None] & (channels < WIDTH),
        )


@triton.jit(do_not_specialize=["first_share", "count"])
def layerprof_weights_backward(
    first, first_norm, first_shares, last, last_norm, last_shares, folded, first_share, count,
    FIRST: tl.constexpr, STRIDE: tl.constexpr, LAST: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Each program sums one tile of the gradients over its share of the positions.

    `first` and `last` are each two factors, [positions, rows] and [positions, channels].
    """
    TILES: tl.constexpr = (FIRST + TILE - 1) // TILE
    plain, tile = folded + (FIRST + LAST) * WIDTH, tl.program_id(0)
    if tile < TILES:
        _share(
            first, first_norm, plain, first_shares, tile, first_share, count,
            FIRST, STRIDE, WIDTH, TILE, STEP,
        )  # fmt: skip
    else:
        _share(
            last, last_norm, plain + FIRST * WIDTH, last_shares, tile - TILES, first_share, count,
            LAST, LAST, WIDTH, TILE, STEP,
        )  # fmt: skip
