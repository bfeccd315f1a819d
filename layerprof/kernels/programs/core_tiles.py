"""Addressing and scores, shared by the kernels of the attention core.

A line is one row of one batch item. `strides` step over lines, heads and positions; the channels
of a head are contiguous. Scores are q.k plus a bias that was divided by the softmax's scale, so
that one multiply-add takes them to base 2.
"""

import triton
import triton.language as tl


@triton.jit
def place(program, n, heads, TILE: tl.constexpr, ROWS: tl.constexpr):
    """A program's batch item, first row, head and first position. Tiles vary fastest."""
    tiles, groups = tl.cdiv(n, TILE), tl.cdiv(n, ROWS)
    group = program // (tiles * heads)
    return group // groups, group % groups * ROWS, program // tiles % heads, program % tiles * TILE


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
    span = spans + 2 * line_of(item, row + tl.arange(0, ROWS), n)
    return tl.min(tl.load(span)) // KEYS * KEYS, tl.max(tl.load(span + 1))


@triton.jit
def scores(q, k, bias, additive, line, n_padded, keys, MASKED: tl.constexpr):
    found = tl.dot(q, tl.trans(k), bias)
    if MASKED:
        found += tl.load(additive + line * n_padded + keys)[None, :]
    return found
