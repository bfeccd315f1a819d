"""The transition: LayerNorm, a SwiGLU layer and the residual.

For pairs it is one kernel, and the hidden units never reach memory in the forward pass. The rows
of `weights` are those of fc1 and fc2, and fc3's weight follows them.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.norms import lift, lift_backward
from layerprof.kernels.programs.pair_tiles import (
    from_the_end,
    load_rows,
    load_whole,
    locate_rows,
    store_columns,
    store_rows,
)
from layerprof.kernels.programs.projections import (
    paired,
    project_backward,
    project_pair,
    side_by_side,
    swiglu,
    swiglu_backward,
    weight_columns,
)
from layerprof.kernels.programs.residuals import start_of_sum, store_update


@triton.jit
def _out_weight(weights, units, WIDTH: tl.constexpr, HIDDEN: tl.constexpr):
    return weight_columns(weights + 2 * HIDDEN * WIDTH, units, HIDDEN, WIDTH)


@triton.jit(do_not_specialize=["count"])
def layerprof_transition(
    z, eps, weights, lifts, RESIDUAL: tl.constexpr, out, lifted, factors, count,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile = locate_rows(tl.program_id(0), count, POSITIONS)
    raw = load_rows(z, tile, WIDTH, ONCE=True)
    x, total = lift(raw, eps, lifts, WIDTH, tile, lifted, factors), start_of_sum(raw, RESIDUAL)
    for start in range(0, HIDDEN, STEP):
        logits, values = project_pair(x, weights, paired(start, STEP, HIDDEN), WIDTH)
        w = _out_weight(weights, start + tl.arange(0, STEP), WIDTH, HIDDEN)
        total = tl.dot(swiglu(logits, values).to(x.dtype), tl.trans(w), total)
    store_rows(out, tile, WIDTH, total)


@triton.jit(do_not_specialize=["count"])
def layerprof_transition_backward(
    lifted, factors, weights, lifts, d_out, d_residual, d_update, hidden, d_projected, d_z, count,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also writes the factors of the weights' gradients."""
    tile = locate_rows(from_the_end(), count, POSITIONS)
    x = load_whole(lifted, tile, WIDTH)
    incoming = load_rows(d_out, tile, WIDTH).to(x.dtype)
    store_rows(d_update, tile, WIDTH, incoming)
    d_x = tl.zeros(x.shape, tl.float32)
    for start in range(0, HIDDEN, STEP):
        units, rows = start + tl.arange(0, STEP), paired(start, STEP, HIDDEN)
        logits, values = project_pair(x, weights, rows, WIDTH)
        d_hidden = tl.dot(incoming, _out_weight(weights, units, WIDTH, HIDDEN))
        activations, d_logits, d_values = swiglu_backward(d_hidden, logits, values)
        store_columns(hidden, tile, HIDDEN, units, activations)
        both = side_by_side(d_logits, d_values, weights)
        store_columns(d_projected, tile, 2 * HIDDEN, rows, both)
        d_x = project_backward(d_x, both, weights, rows, WIDTH)
    store_update(d_z, tile, WIDTH, lift_backward(d_x, x, lifts, factors, tile, WIDTH), d_residual)


@triton.jit
def _halves(projected, count, HIDDEN: tl.constexpr, UNITS: tl.constexpr):
    units = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)
    places, valid = units + units // HIDDEN * HIDDEN, units < count
    logits = tl.load(projected + places, valid).to(tl.float32)
    return units, places, valid, logits, tl.load(projected + places + HIDDEN, valid).to(tl.float32)


@triton.jit
def layerprof_transition_units(projected, hidden, count, HIDDEN: tl.constexpr, UNITS: tl.constexpr):
    """The SwiGLU alone, for the single track."""
    units, _, valid, logits, values = _halves(projected, count, HIDDEN, UNITS)
    tl.store(hidden + units, swiglu(logits, values), valid)


@triton.jit
def layerprof_transition_units_backward(
    projected, d_hidden, d_projected, count, HIDDEN: tl.constexpr, UNITS: tl.constexpr
):
    units, places, valid, logits, values = _halves(projected, count, HIDDEN, UNITS)
    _, d_logits, d_values = swiglu_backward(tl.load(d_hidden + units, valid), logits, values)
    tl.store(d_projected + places, d_logits, valid)
    tl.store(d_projected + places + HIDDEN, d_values, valid)
