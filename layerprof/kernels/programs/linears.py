"""The single track's linear layers: several weights of one shape, applied to the same few rows.

Tiles are small, since there is little work to share out. Outputs lie side by side.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.projections import precise_dot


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


@triton.jit(do_not_specialize=["count"])
def layerprof_linear(
    x, weights, first_bias, residual, out, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    part, weight = tl.program_id(1), weights[0]
    for other in tl.static_range(1, len(weights)):
        if part == other:
            weight = weights[other]
    rows, outputs = _place(tl.program_id(0), OUTPUTS, DOWN, ACROSS)
    total = tl.zeros((DOWN, ACROSS), tl.float32)
    for start in range(0, INPUTS, STEP):
        inputs = start + tl.arange(0, STEP)
        xs = _load(x, rows, inputs, count, INPUTS, INPUTS)
        w = _load(weight, outputs, inputs, OUTPUTS, INPUTS, INPUTS)
        total = precise_dot(xs, tl.trans(w.to(xs.dtype)), total)
    if first_bias is not None:
        total += tl.load(first_bias + outputs, (outputs < OUTPUTS) & (part == 0), 0.0)[None, :]
    if residual is not None:
        total += _load(residual, rows, outputs, count, OUTPUTS, OUTPUTS)
    _store(out + part * OUTPUTS, rows, outputs, count, OUTPUTS, len(weights) * OUTPUTS, total)


@triton.jit(do_not_specialize=["count", "input_programs"])
def layerprof_linear_backward(
    x, weights, d_out, d_x, d_weights, count, input_programs,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The first programs find the input's gradient, and the others the weights', stacked."""
    ALL: tl.constexpr = len(weights) * OUTPUTS
    dtype: tl.constexpr = x.dtype.element_ty
    total = tl.zeros((DOWN, ACROSS), tl.float32)
    if tl.program_id(0) < input_programs:
        rows, inputs = _place(tl.program_id(0), INPUTS, DOWN, ACROSS)
        for part in tl.static_range(len(weights)):
            for start in range(0, OUTPUTS, STEP):
                units = start + tl.arange(0, STEP)
                incoming = _load(d_out + part * OUTPUTS, rows, units, count, OUTPUTS, ALL)
                w = _load(weights[part], units, inputs, OUTPUTS, INPUTS, INPUTS)
                total = precise_dot(incoming.to(dtype), w.to(dtype), total)
        _store(d_x, rows, inputs, count, INPUTS, INPUTS, total)
    else:
        outputs, inputs = _place(tl.program_id(0) - input_programs, INPUTS, DOWN, ACROSS)
        for start in range(0, count, STEP):
            summed = start + tl.arange(0, STEP)
            by_row = _load(d_out, summed, outputs, count, ALL, ALL).to(dtype)
            xs = _load(x, summed, inputs, count, INPUTS, INPUTS)
            total = precise_dot(tl.trans(by_row), xs, total)
        _store(d_weights, outputs, inputs, ALL, INPUTS, INPUTS, total)
