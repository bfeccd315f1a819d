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
    load_rows,
    load_whole,
    locate_rows,
    store_rows,
)


@triton.jit
def _fold(weight, norm, folded, plain, ROWS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    tile = locate_rows(tl.program_id(0), ROWS, TILE)
    w = load_rows(weight, tile, WIDTH).to(tl.float32)
    with_norm = w
    if len(norm):
        gain, bias = per_channel(norm[0], WIDTH), per_channel(norm[1], WIDTH)
        with_norm = w * gain + tl.sum(w * (bias / LIFT - gain), 1)[:, None] * (1 / WIDTH)
    store_rows(folded, tile, WIDTH, with_norm)
    store_rows(plain, tile, WIDTH, w)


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
    for step in range(tl.program_id(1), tl.cdiv(count, STEP), tl.num_programs(1)):
        tile = locate_rows(tl.cast(step, tl.int32), count, STEP)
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
