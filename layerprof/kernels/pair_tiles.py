"""Tiles of pair positions, and the LayerNorm over their channels.

Positions are numbered by (batch item, row, column) as an operation sees them. `steps` turns that
into a place in the pair tensor, so the ending node reads a transposed tensor without a copy.
"""

import triton
import triton.language as tl


@triton.jit
def locate(n, count, row_step, column_step, POSITIONS: tl.constexpr):
    """(number, line, column, place in the pair tensor, whether it exists) of each position."""
    numbers = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS)
    lines, columns = numbers // n, numbers % n
    places = lines // n * n * n + lines % n * row_step + columns * column_step
    return numbers.to(tl.int64), lines, columns, places.to(tl.int64), numbers < count


@triton.jit
def load_rows(matrix, rows, stride: tl.constexpr, columns, valid):
    return tl.load(matrix + rows[:, None] * stride + columns[None, :], valid, other=0.0)


@triton.jit
def store_rows(matrix, rows, stride: tl.constexpr, columns, valid, values):
    pointers = matrix + rows[:, None] * stride + columns[None, :]
    tl.store(pointers, values.to(matrix.dtype.element_ty), valid)


@triton.jit
def channels_of(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    channels = tl.arange(0, BLOCK)
    return channels, (channels < WIDTH)[None, :]


@triton.jit
def standardize(x, is_channel, eps, WIDTH: tl.constexpr):
    """Returns x with mean 0 and variance 1, and the factor that it was scaled by."""
    x = x.to(tl.float32)
    centred = tl.where(is_channel, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + eps)[:, None]
    return centred * factor, factor


@triton.jit
def standardize_backward(gradient, standard, factor, WIDTH: tl.constexpr):
    along = tl.sum(gradient * standard, 1)[:, None] / WIDTH
    return (gradient - tl.sum(gradient, 1)[:, None] / WIDTH - standard * along) * factor


@triton.jit
def per_channel(vector, channels, is_channel):
    return tl.load(vector + channels[None, :], is_channel, other=0.0).to(tl.float32)
