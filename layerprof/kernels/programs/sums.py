"""Adds up the shares of gradients that many programs found, in a fixed order."""

import triton
import triton.language as tl


@triton.jit
def _add(shares, count, out, tile, SIZE: tl.constexpr, STRIDE: tl.constexpr, COLUMNS: tl.constexpr):
    ROWS: tl.constexpr = 4096 // COLUMNS
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, count, ROWS, loop_unroll_factor=2):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        valid = (rows < count)[:, None] & (columns < SIZE)[None, :]
        total += tl.load(shares + rows[:, None] * STRIDE + columns[None, :], valid, other=0.0)
    tl.store(out + columns, tl.sum(total, 0), columns < SIZE)


@triton.jit
def layerprof_sums(
    shares, odd_counts, out,
    STARTS: tl.constexpr, STRIDES: tl.constexpr, COLUMNS: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """The sum over the rows of shares[i] goes to STARTS[i], by the programs from PROGRAMS[i] on.

    Each count of rows comes doubled plus one: within a tuple, Triton would compile again for
    counts of 1 and for multiples of 16.
    """
    for i in tl.static_range(len(shares)):
        if (tl.program_id(0) >= PROGRAMS[i]) & (tl.program_id(0) < PROGRAMS[i + 1]):
            _add(
                shares[i], odd_counts[i] // 2, out + STARTS[i], tl.program_id(0) - PROGRAMS[i],
                STARTS[i + 1] - STARTS[i], STRIDES[i], COLUMNS[i],
            )  # fmt: skip
