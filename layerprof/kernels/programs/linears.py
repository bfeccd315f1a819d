"""The single track's linear layers: several weights of one shape, applied to the same few rows.

Tiles are small, since there is little work to share out. Outputs lie side by side.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.projections import precise_dots


@triton.jit
def _tile(matrix, down, across, height, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    valid = (down < height)[:, None] & (across < WIDTH)[None, :]
    return matrix + down[:, None].to(tl.int64) * STRIDE + across[None, :], valid


@triton.jit
def _load(matrix, down, across, height, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    pointers, valid = _tile(matrix, down, across, height, WIDTH, STRIDE)
    return tl.load(pointers, valid, other=0.0)


@triton.jit
def _store(matrix, down, across, height, WIDTH: tl.constexpr, STRIDE: tl.constexpr, values):
    pointers, valid = _tile(matrix, down, across, height, WIDTH, STRIDE)
    tl.store(pointers, values.to(matrix.dtype.element_ty), valid)


@triton.jit
def _place(number, WIDTH: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr):
    TILES: tl.constexpr = (WIDTH + ACROSS - 1) // ACROSS
    down = number // TILES * DOWN + tl.arange(0, DOWN)
    return down, number % TILES * ACROSS + tl.arange(0, ACROSS)


@triton.jit
def _zeros(DOWN: tl.constexpr, ACROSS: tl.constexpr):
    zeros = tl.zeros((DOWN, ACROSS), tl.float32)
    return zeros, zeros, zeros


@triton.jit
def _sum(totals):
    return totals[0] + (totals[1] + totals[2])


@triton.jit
def _chosen(weights, part):
    weight = weights[0]
    for other in tl.static_range(1, len(weights)):
        if part == other:
            weight = weights[other]
    return weight


@triton.jit(do_not_specialize=["count"])
def layerprof_linear(
    x, weights, first_bias, residual, out, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    part = tl.program_id(1)
    weight = _chosen(weights, part)
    rows, outputs = _place(tl.program_id(0), OUTPUTS, DOWN, ACROSS)
    totals = _zeros(DOWN, ACROSS)
    for start in range(0, INPUTS, STEP):
        inputs = start + tl.arange(0, STEP)
        xs = _load(x, rows, inputs, count, INPUTS, INPUTS)
        w = _load(weight, outputs, inputs, OUTPUTS, INPUTS, INPUTS)
        totals = precise_dots(xs, tl.trans(w.to(xs.dtype)), totals)
    total = _sum(totals)
    if first_bias is not None:
        total += tl.load(first_bias + outputs, part * OUTPUTS + outputs < OUTPUTS, 0.0)[None, :]
    if residual is not None:
        total += _load(residual, rows, outputs, count, OUTPUTS, OUTPUTS)
    _store(out + part * OUTPUTS, rows, outputs, count, OUTPUTS, len(weights) * OUTPUTS, total)


@triton.jit(do_not_specialize=["count", "tiles"])
def layerprof_linear_backward(
    x, weights, d_out, d_x, d_weights, count, tiles,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SPAN: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The first programs find the input's gradient, and the others the weights', stacked.

    The input's has `tiles` tiles, and comes in a piece for each SPAN of each weight's outputs.
    """
    ALL: tl.constexpr = len(weights) * OUTPUTS
    SPANS: tl.constexpr = (OUTPUTS + SPAN - 1) // SPAN
    dtype: tl.constexpr = x.dtype.element_ty
    totals, input_programs = _zeros(DOWN, ACROSS), tiles * len(weights) * SPANS
    if tl.program_id(0) < input_programs:
        piece = tl.program_id(0) // tiles
        rows, inputs = _place(tl.program_id(0) % tiles, INPUTS, DOWN, ACROSS)
        weight = _chosen(weights, piece // SPANS)
        for start in range(0, SPAN, STEP):
            units = piece % SPANS * SPAN + start + tl.arange(0, STEP)
            incoming = _load(d_out + piece // SPANS * OUTPUTS, rows, units, count, OUTPUTS, ALL)
            w = _load(weight, units, inputs, OUTPUTS, INPUTS, INPUTS)
            totals = precise_dots(incoming.to(dtype), w.to(dtype), totals)
        target = d_x + piece.to(tl.int64) * count * INPUTS
        _store(target, rows, inputs, count, INPUTS, INPUTS, _sum(totals))
    else:
        outputs, inputs = _place(tl.program_id(0) - input_programs, INPUTS, DOWN, ACROSS)
        for start in range(0, count, STEP):
            summed = start + tl.arange(0, STEP)
            by_row = _load(d_out, summed, outputs, count, ALL, ALL).to(dtype)
            xs = _load(x, summed, inputs, count, INPUTS, INPUTS)
            totals = precise_dots(tl.trans(by_row), xs, totals)
        _store(d_weights, outputs, inputs, ALL, INPUTS, INPUTS, _sum(totals))
