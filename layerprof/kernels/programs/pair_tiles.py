"""Tiles of pair positions: where they lie, and how they are read and written.

Positions are numbered by (batch item, row, column) as an operation sees them, and a line is one
row of one item. A tile is a pair of vectors: each position's row in a [positions, channels]
matrix, and whether it exists.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _strip(width, bits):
    """One line of the cache, or the whole of a narrower row."""
    return min(1024 // bits, triton.next_power_of_2(width))


@triton.jit
def from_the_end():
    """A program's tile, in a kernel that starts where the one before it ended, which is in L2."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def locate_rows(tile_number, count, POSITIONS: tl.constexpr):
    numbers = tile_number.to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    return numbers, numbers < count


@triton.jit
def locate(tile_number, n, count, row_step, column_step, POSITIONS: tl.constexpr):
    """The tile in the operation's own matrices, the tile in z, and its lines and columns.

    With the steps swapped, the ending node reads z transposed and needs no copy.
    """
    numbers = tile_number * POSITIONS + tl.arange(0, POSITIONS)
    lines, columns, exists = numbers // n, numbers % n, numbers < count
    places = lines // n * n * n + lines % n * row_step + columns * column_step
    return (numbers.to(tl.int64), exists), (places.to(tl.int64), exists), lines, columns


@triton.jit
def locate_in_planes(tile_number, n, side, POSITIONS: tl.constexpr):
    """Numbers in planes that are padded to `side`, the tile in z, and its lines."""
    numbers = tile_number * POSITIONS + tl.arange(0, POSITIONS)
    rows, columns = numbers // side % side, numbers % side
    lines = numbers // (side * side) * n + rows
    return numbers, ((lines * n + columns).to(tl.int64), (rows < n) & (columns < n)), lines


@triton.jit
def all_of(numbers):
    """The tile in a matrix that has a row for each of these."""
    return numbers.to(tl.int64), tl.full(numbers.shape, True, tl.int1)


@triton.jit
def in_planes(planes, numbers, channels, count):
    """Each channel has `count` positions side by side, as batched products need them."""
    return planes + channels[None, :].to(tl.int64) * count + numbers[:, None]


@triton.jit
def channels_of(WIDTH: tl.constexpr):
    return tl.arange(0, triton.next_power_of_2(WIDTH))


@triton.jit
def _cells(matrix, tile, STRIDE: tl.constexpr, columns):
    rows, exists = tile
    valid = exists[:, None]
    if STRIDE // columns.shape[0] * columns.shape[0] != STRIDE:
        valid &= (columns < STRIDE)[None, :]
    return matrix + rows[:, None] * STRIDE + columns[None, :], valid


@triton.jit
def load_columns(matrix, tile, STRIDE: tl.constexpr, columns):
    pointers, valid = _cells(matrix, tile, STRIDE, columns)
    return tl.load(pointers, valid, other=0.0)


@triton.jit
def store_columns(matrix, tile, STRIDE: tl.constexpr, columns, values):
    pointers, valid = _cells(matrix, tile, STRIDE, columns)
    tl.store(pointers, values.to(matrix.dtype.element_ty), valid)


@triton.jit
def load_whole(matrix, tile, WIDTH: tl.constexpr):
    """Rows that go straight into a product, or are too few for strips."""
    return load_columns(matrix, tile, WIDTH, channels_of(WIDTH))


@triton.jit
def _cells_in_strips(matrix, tile, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    """Whole rows as [positions, strips, channels of a strip].

    Triton gives a row's last axis to a warp's lanes. With narrow strips each thread holds much of
    a few rows, so a sum over channels takes few shuffles, and few addresses are worked out.
    """
    rows, exists = tile
    tl.static_assert(rows.shape[0] >= 8, "Triton 3.6 sums wrongly where a warp spans strips")
    STRIP: tl.constexpr = _strip(WIDTH, matrix.dtype.element_ty.primitive_bitwidth)
    starts = tl.arange(0, triton.next_power_of_2(WIDTH) // STRIP) * STRIP
    channels = starts[None, :, None] + tl.arange(0, STRIP)[None, None, :]
    valid = exists[:, None, None] & (channels < WIDTH)
    return matrix + rows[:, None, None] * STRIDE + channels, valid


@triton.jit
def load_rows(
    matrix, tile, WIDTH: tl.constexpr, STRIDE: tl.constexpr = None, ONCE: tl.constexpr = False
):
    """What is read only `ONCE` gives way in L2 to what the next kernel will read."""
    pointers, valid = _cells_in_strips(matrix, tile, WIDTH, WIDTH if STRIDE is None else STRIDE)
    strips = tl.load(pointers, valid, other=0.0, eviction_policy="evict_first" if ONCE else "")
    return tl.reshape(strips, strips.shape[0], triton.next_power_of_2(WIDTH))


@triton.jit
def store_rows(matrix, tile, WIDTH: tl.constexpr, values, STRIDE: tl.constexpr = None):
    pointers, valid = _cells_in_strips(matrix, tile, WIDTH, WIDTH if STRIDE is None else STRIDE)
    tl.store(pointers, tl.reshape(values.to(matrix.dtype.element_ty), pointers.shape), valid)
