"""Folds a LayerNorm's weight and bias into the weights that follow it, and unfolds the gradients.

A module's weights are stacked as rows of the pair's width. All but the last follow its first
norm; the last follows a second norm, or none. See `norms` for the lifts, and how they carry a bias.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.norms import per_channel, store_norm_shares
from layerprof.kernels.programs.pair_tiles import (
    all_of,
    channels_of,
    load_columns,
    load_whole,
    locate_rows,
    store_columns,
    store_rows,
)

_MEAN_LIFT = tl.constexpr(0.25)  # adds 3% to the rounding error; less would inflate the weights


@triton.jit
def _choose_lifts(gain, like, WIDTH: tl.constexpr):
    """A lift makes its channel round coarsely, so most goes where the gain makes that matter least.

    Beside a few huge channels, which the gain turns down, an even lift would drown the others.
    """
    squares = gain * gain
    shares = 1 / (squares + (1e-4 / WIDTH * tl.sum(squares, 1)[:, None] + 1e-30))
    shares = tl.where((channels_of(WIDTH) < WIDTH)[None, :], shares, 0.0)
    return (shares / tl.sum(shares, 1)[:, None] * (_MEAN_LIFT * WIDTH)).to(like.dtype.element_ty)


@triton.jit
def _keeping_bias(w, lifts, like, WIDTH: tl.constexpr):
    """Rounded, with what each row's bias lost given to its small values, which round finely.

    That loss would be the same at every position, and would grow through a deep stack.
    """
    w = tl.where((channels_of(WIDTH) < WIDTH)[None, :], w, 0.0)
    rounded = w.to(like.dtype.element_ty).to(tl.float32)
    takers = tl.where(tl.abs(w) < tl.sum(tl.abs(w), 1)[:, None] * (0.3 / WIDTH), lifts, 0.0)
    fewest = tl.sum(lifts * lifts, 1) * (4 / WIDTH)  # or a few would have to move far
    lost = tl.sum((w - rounded) * lifts, 1) / tl.maximum(fewest, tl.sum(takers * takers, 1))
    return rounded + lost[:, None] * takers


@triton.jit
def _fold(
    weight, norm, folded, plain, chosen, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, STORES_LIFTS: tl.constexpr,
):  # fmt: skip
    tile, channels = locate_rows(tl.program_id(0), ROWS, TILE), channels_of(WIDTH)
    w = load_whole(weight, tile, WIDTH).to(tl.float32)
    with_norm = w
    if len(norm):
        repeated = all_of(0 * tile[0])  # with a copy for each row, no sum crosses warps
        gain = load_whole(norm[0], repeated, WIDTH).to(tl.float32)
        bias = load_whole(norm[1], repeated, WIDTH).to(tl.float32)
        lifts = _choose_lifts(gain, chosen, WIDTH)
        if STORES_LIFTS:
            store_columns(chosen, (repeated[0], tile[0] == 0), WIDTH, channels, lifts)
        lifts = lifts.to(tl.float32)
        carrier = tl.sum(w * (bias - gain * lifts), 1) / tl.sum(lifts, 1)
        with_norm = _keeping_bias(w * gain + carrier[:, None], lifts, folded, WIDTH)
    store_columns(folded, tile, WIDTH, channels, with_norm)
    store_columns(plain, tile, WIDTH, channels, w)


@triton.jit
def layerprof_fold(
    weights, first_norm, last_norm, folded, lifts,
    STARTS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Weight i takes the rows from STARTS[i]. Plain copies follow, for the norms' gradients."""
    LAST: tl.constexpr = len(weights) - 1
    for i in tl.static_range(len(weights)):
        if tl.program_id(1) == i:
            target = folded + STARTS[i] * WIDTH
            _fold(
                weights[i], last_norm if i == LAST else first_norm, target,
                target + STARTS[len(weights)] * WIDTH, lifts + i // LAST * WIDTH,
                STARTS[i + 1] - STARTS[i], WIDTH, TILE, i % LAST == 0,
            )  # fmt: skip


@triton.jit
def _share(
    factors, norm, lifts, plain, shares, tile_number, first_share, count,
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
        added = per_channel(lifts, WIDTH)
        of_bias = (tl.sum(total, 1) / tl.sum(added, 1))[:, None]
        total -= added * of_bias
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
    first, first_norm, first_shares, last, last_norm, last_shares, folded, lifts, first_share,
    count, FIRST: tl.constexpr, STRIDE: tl.constexpr, LAST: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Each program sums one tile of the gradients over its share of the positions.

    `first` and `last` are each two factors, [positions, rows] and [positions, channels].
    """
    TILES: tl.constexpr = (FIRST + TILE - 1) // TILE
    plain, tile = folded + (FIRST + LAST) * WIDTH, tl.program_id(0)
    if tile < TILES:
        _share(
            first, first_norm, lifts, plain, first_shares, tile, first_share, count,
            FIRST, STRIDE, WIDTH, TILE, STEP,
        )  # fmt: skip
    else:
        _share(
            last, last_norm, lifts + WIDTH, plain + FIRST * WIDTH, last_shares, tile - TILES,
            first_share, count, LAST, LAST, WIDTH, TILE, STEP,
        )  # fmt: skip
