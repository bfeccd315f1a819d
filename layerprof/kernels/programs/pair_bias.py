"""The single track's pair bias: LayerNorm and projection in one read of z, to padded planes."""

import triton
import triton.language as tl

from layerprof.kernels.programs.norms import (
    per_channel,
    standardize,
    standardize_backward,
    store_norm_shares,
)
from layerprof.kernels.programs.pair_tiles import (
    from_the_end,
    in_planes,
    load_rows,
    load_whole,
    locate_in_planes,
    store_rows,
)
from layerprof.kernels.programs.projections import precise_dot


@triton.jit
def _heads(HEADS: tl.constexpr):
    heads = tl.arange(0, triton.next_power_of_2((HEADS + 15) // 16 * 16))
    return heads, heads < HEADS


@triton.jit(do_not_specialize=["n"])
def layerprof_pair_bias(
    z, norm_weight, norm_bias, eps, weight, bias, n, side, count,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    numbers, in_z, _ = locate_in_planes(from_the_end(), n, side, POSITIONS)
    heads = _heads(HEADS)
    w, x = load_whole(weight, heads, WIDTH), standardize(load_rows(z, in_z, WIDTH), eps, WIDTH)[0]
    x = x * per_channel(norm_weight, WIDTH) + per_channel(norm_bias, WIDTH)
    biases = precise_dot(x.to(w.dtype), tl.trans(w))
    tl.store(in_planes(bias, numbers, heads[0], count), biases, heads[1][None, :])


@triton.jit(do_not_specialize=["n"])
def layerprof_pair_bias_backward(
    z, norm_weight, norm_bias, eps, weight, d_bias, d_z, shares, n, side, count,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    """Each program takes many tiles. `shares` gets its part of the three weights' gradients.

    All three follow from two sums: of the bias's gradient, and of its products with the
    standardized z.
    """
    heads, gain = _heads(HEADS), per_channel(norm_weight, WIDTH)
    w = load_whole(weight, heads, WIDTH)
    scaled = (w * gain).to(w.dtype)
    products = tl.zeros(w.shape, tl.float32)
    totals = tl.zeros((POSITIONS, w.shape[0]), tl.float32)
    for tile_number in range(tl.program_id(0), count // POSITIONS, tl.num_programs(0)):
        numbers, in_z, _ = locate_in_planes(tile_number, n, side, POSITIONS)
        incoming = tl.load(in_planes(d_bias, numbers, heads[0], count), heads[1][None, :], 0.0)
        standard, factor = standardize(load_rows(z, in_z, WIDTH), eps, WIDTH)
        totals += incoming
        incoming = incoming.to(w.dtype)
        products = precise_dot(tl.trans(incoming), standard.to(w.dtype), products)
        gradient = standardize_backward(precise_dot(incoming, scaled), standard, factor, WIDTH)
        store_rows(d_z, in_z, WIDTH, gradient)
    total = tl.sum(totals, 0)[:, None]
    shares += tl.program_id(0) * (2 + HEADS) * WIDTH
    store_norm_shares(shares, tl.sum(w * products, 0), tl.sum(w * total, 0), WIDTH)
    d_weight = products * gain + total * per_channel(norm_bias, WIDTH)
    store_rows(shares + 2 * WIDTH, heads, WIDTH, d_weight)
