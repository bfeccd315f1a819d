"""LayerNorm over a tile's channels, in fp32. A `norm` is (weight, bias, eps)."""

import triton
import triton.language as tl

from layerprof.kernels.programs.pair_tiles import channels_of, load_rows, locate_rows, store_rows


@triton.jit
def standardize(x, eps, WIDTH: tl.constexpr):
    """Returns x with mean 0 and variance 1, and the factor that it was scaled by."""
    x = x.to(tl.float32)
    centred = x - tl.sum(x, 1)[:, None] * (1 / WIDTH)
    if x.shape[1] > WIDTH:
        centred = tl.where((channels_of(WIDTH) < WIDTH)[None, :], centred, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred, 1) * (1 / WIDTH) + eps)[:, None]
    return centred * factor, factor


@triton.jit
def standardize_backward(gradient, standard, factor, WIDTH: tl.constexpr):
    along = tl.sum(gradient * standard, 1)[:, None] * (1 / WIDTH)
    return (gradient - tl.sum(gradient, 1)[:, None] * (1 / WIDTH) - standard * along) * factor


@triton.jit
def per_channel(vector, WIDTH: tl.constexpr):
    channels = channels_of(WIDTH)[None, :]
    return tl.load(vector + channels, channels < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def normalize(x, norm, WIDTH: tl.constexpr):
    weight, bias, eps = norm
    return standardize(x, eps, WIDTH)[0] * per_channel(weight, WIDTH) + per_channel(bias, WIDTH)


@triton.jit
def load_normed(z, tile, norm, like, WIDTH: tl.constexpr):
    """In the type that the pointer `like` points to."""
    return normalize(load_rows(z, tile, WIDTH), norm, WIDTH).to(like.dtype.element_ty)


@triton.jit
def store_norm_sums(sums, d_weight, d_bias, WIDTH: tl.constexpr):
    channels = channels_of(WIDTH)
    tl.store(sums + channels, d_weight, channels < WIDTH)
    tl.store(sums + WIDTH + channels, d_bias, channels < WIDTH)


@triton.jit
def normalize_backward(d_normed, x, norm, sums, WIDTH: tl.constexpr):
    """`sums` gets this program's share of the gradients of the norm's weight and bias."""
    weight, _, eps = norm
    standard, factor = standardize(x, eps, WIDTH)
    sums += tl.program_id(0).to(tl.int64) * 2 * WIDTH
    store_norm_sums(sums, tl.sum(d_normed * standard, 0), tl.sum(d_normed, 0), WIDTH)
    return standardize_backward(d_normed * per_channel(weight, WIDTH), standard, factor, WIDTH)


@triton.jit
def store_input_gradient(d_z, tile, d_normed, z, norm, sums, d_residual, WIDTH: tl.constexpr):
    """The last step of a module's backward pass. It reads z again, to spare registers."""
    gradient = normalize_backward(d_normed, load_rows(z, tile, WIDTH), norm, sums, WIDTH)
    if d_residual is not None:
        gradient += load_rows(d_residual, tile, WIDTH)
    store_rows(d_z, tile, WIDTH, gradient)


@triton.jit(do_not_specialize=["count"])
def layerprof_norm(x, weight, bias, eps, out, count, WIDTH: tl.constexpr, POSITIONS: tl.constexpr):
    tile = locate_rows(count, POSITIONS)
    store_rows(out, tile, WIDTH, load_normed(x, tile, (weight, bias, eps), out, WIDTH))


@triton.jit(do_not_specialize=["count"])
def layerprof_norm_backward(
    x, weight, bias, eps, d_normed, d_residual, d_x, sums, count,
    WIDTH: tl.constexpr, POSITIONS: tl.constexpr,
):  # fmt: skip
    tile = locate_rows(count, POSITIONS)
    gradient = load_rows(d_normed, tile, WIDTH).to(tl.float32)
    store_input_gradient(d_x, tile, gradient, x, (weight, bias, eps), sums, d_residual, WIDTH)
