"""Addressing and scores, shared by the kernels of the attention core.

A line is one row of one batch item. `strides` step over lines, heads and positions; the channels
of a head are contiguous. Scores are q.k plus a bias that was divided by the softmax's scale, so
that one multiply-add takes them to base 2.
"""

import triton
import triton.language as tl


@triton.jit
def place(
    HEADS: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, FROM_END: tl.constexpr = False
):
    """This program's batch item, first row, head and first position.

    A kernel that goes `FROM_END` starts on the rows that the one before it left in L2.
    """
    group = tl.num_programs(1) - 1 - tl.program_id(1) if FROM_END else tl.program_id(1)
    return (
        tl.program_id(2),
        group * ROWS,
        tl.program_id(0) % HEADS,
        tl.program_id(0) // HEADS * TILE,
    )


@triton.jit
def line_of(item, row, n):
    """A group of rows that overhangs the last row repeats it."""
    return (item * n + tl.minimum(row, n - 1)).to(tl.int64)


@triton.jit
def addresses(tensor, strides, line, head, positions, D: tl.constexpr):
    start = tensor + line * strides[0] + head.to(tl.int64) * strides[1]
    return start + (positions[:, None] * strides[2] + tl.arange(0, D)[None, :])


@triton.jit
def load(tensor, strides, line, head, positions, n, D: tl.constexpr, RAGGED: tl.constexpr = True):
    pointers = addresses(tensor, strides, line, head, positions, D)
    return tl.load(pointers, positions[:, None] < n, other=0.0) if RAGGED else tl.load(pointers)


@triton.jit
def store(tensor, strides, line, head, positions, n, values):
    pointers = addresses(tensor, strides, line, head, positions, values.shape[1])
    tl.store(pointers, values.to(tensor.dtype.element_ty), positions[:, None] < n)


@triton.jit
def plane_tile(planes, plane, n_padded, down, across):
    start = planes + plane.to(tl.int64) * n_padded * n_padded
    return start + (down[:, None] * n_padded + across[None, :])


@triton.jit
def per_query(statistics, line, head, heads, n_padded, queries):
    return statistics + (line * heads + head) * n_padded + queries


@triton.jit
def key_range(spans, item, row, n, KEYS: tl.constexpr, ROWS: tl.constexpr):
    """Where the tiles that need no mask end, and where the keys do, for a group of rows."""
    # Row by row: after a reduction ptxas takes the loops for divergent, and serializes products.
    first_masked, end = n, 0
    for r in tl.static_range(ROWS):
        span = spans + 2 * line_of(item, row + r, n)
        first_masked = tl.minimum(first_masked, tl.load(span))
        end = tl.maximum(end, tl.load(span + 1))
    return first_masked // KEYS * KEYS, end


@triton.jit
def scores(q, k, bias, additive, line, n_padded, keys, MASKED: tl.constexpr):
    found = tl.dot(q, tl.trans(k), bias)
    if MASKED:
        found += tl.load(additive + line * n_padded + keys)[None, :]
    return found
