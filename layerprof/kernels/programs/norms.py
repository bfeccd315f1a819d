"""LayerNorm over a tile's channels, in fp32.

The pair kernels leave a norm's weight and bias to the projections that follow it. They multiply
the *lifted* input: standardized, plus a constant for each channel. Standardized channels sum to
zero, so a number added to a whole row of weights then acts as a bias, and `folding` puts the norm's
bias there.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.pair_tiles import (
    channels_of,
    load_whole,
    locate_rows,
    store_columns,
    store_rows,
)


@triton.jit
def standardize(x, eps, WIDTH: tl.constexpr):
    """Returns x with mean 0 and variance 1, and the factor that it was scaled by."""
    x = x.to(tl.float32)
    centred = x - tl.sum(x, 1)[:, None] * (1 / WIDTH)
    if x.shape[1] > WIDTH:
        centred = tl.where((channels_of(WIDTH) < WIDTH)[None, :], centred, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred, 1) * (1 / WIDTH) + eps)
    return centred * factor[:, None], factor


@triton.jit
def standardize_backward(gradient, standard, factor, WIDTH: tl.constexpr):
    along = tl.sum(gradient * standard, 1)[:, None] * (1 / WIDTH)
    mean = tl.sum(gradient, 1)[:, None] * (1 / WIDTH)
    return (gradient - mean - standard * along) * factor[:, None]


@triton.jit
def per_channel(vector, WIDTH: tl.constexpr):
    channels = channels_of(WIDTH)[None, :]
    return tl.load(vector + channels, channels < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _load_in_halves(vector, WIDTH: tl.constexpr):
    """Triton rearranges a tile to suit a load as wide as a program, and fits narrower ones in."""
    half = tl.arange(0, triton.next_power_of_2(WIDTH) // 2)
    others = half + half.shape[0]
    both = tl.join(tl.load(vector + half), tl.load(vector + others, others < WIDTH, other=0.0))
    return tl.reshape(tl.trans(both), 1, 2 * half.shape[0]).to(tl.float32)


@triton.jit
def lift(x, eps, lifts, WIDTH: tl.constexpr, tile=None, lifted=None, factors=None):
    """In the type of the `lifts`. Given `lifted`, it keeps what backward needs."""
    standard, factor = standardize(x, eps, WIDTH)
    x = (standard + _load_in_halves(lifts, WIDTH)).to(lifts.dtype.element_ty)
    if lifted is not None:
        store_rows(lifted, tile, WIDTH, x)
        tl.store(factors + tile[0], factor, tile[1])
    return x


@triton.jit
def lift_backward(d_x, x, lifts, factors, tile, WIDTH: tl.constexpr):
    factor = tl.load(factors + tile[0], tile[1], other=0.0)
    return standardize_backward(
        d_x, x.to(tl.float32) - _load_in_halves(lifts, WIDTH), factor, WIDTH
    )


@triton.jit
def store_norm_shares(shares, d_weight, d_bias, WIDTH: tl.constexpr):
    channels = channels_of(WIDTH)
    tl.store(shares + channels, d_weight, channels < WIDTH)
    tl.store(shares + WIDTH + channels, d_bias, channels < WIDTH)


@triton.jit(do_not_specialize=["count"])
def layerprof_norm(
    x, weight, bias, eps, out, standards, factors, count,
    WIDTH: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    """The whole LayerNorm, for the single track."""
    tile = locate_rows(tl.program_id(0), count, POSITIONS)
    standard, factor = standardize(load_whole(x, tile, WIDTH), eps, WIDTH)
    store_columns(
        out,
        tile,
        WIDTH,
        channels_of(WIDTH),
        standard * per_channel(weight, WIDTH) + per_channel(bias, WIDTH),
    )
    if standards is not None:
        store_columns(standards, tile, WIDTH, channels_of(WIDTH), standard)
        tl.store(factors + tile[0], factor, tile[1])


@triton.jit(do_not_specialize=["count"])
def layerprof_norm_backward(
    weight, standards, factors, d_normed, d_residual, d_x, shares, count,
    PIECES: tl.constexpr, WIDTH: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    """`d_normed` comes in pieces to be added. `shares` is for the weight's and bias's gradients."""
    tile = locate_rows(tl.program_id(0), count, POSITIONS)
    standard = load_whole(standards, tile, WIDTH)
    incoming = tl.zeros_like(standard)
    for piece in tl.static_range(PIECES):
        incoming += load_whole(d_normed, (tile[0] + piece * count, tile[1]), WIDTH)
    shares += tl.program_id(0).to(tl.int64) * 2 * WIDTH
    store_norm_shares(shares, tl.sum(incoming * standard, 0), tl.sum(incoming, 0), WIDTH)
    factor = tl.load(factors + tile[0], tile[1], other=0.0)
    gradient = standardize_backward(incoming * per_channel(weight, WIDTH), standard, factor, WIDTH)
    if d_residual is not None:
        gradient += load_whole(d_residual, tile, WIDTH)
    store_columns(d_x, tile, WIDTH, channels_of(WIDTH), gradient)
