"""Triangle multiplication's first stage: LayerNorm, gated projections and mask.

The rows of `weights` are those of p_in, g_in, g_out and p_out. `edges` has a plane for each
channel of both factors, with zeros in its padding.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.norms import lift, lift_backward
from layerprof.kernels.programs.pair_tiles import (
    all_of,
    from_the_end,
    in_planes,
    load_columns,
    load_rows,
    load_whole,
    locate_in_planes,
    store_columns,
)
from layerprof.kernels.programs.projections import (
    gate_backward,
    paired,
    project_backward,
    project_pair,
    side_by_side,
    sigmoid,
)
from layerprof.kernels.programs.residuals import store_update


@triton.jit
def _mask_factors(mask, in_z):
    return tl.load(mask + in_z[0], in_z[1], other=0).to(tl.float32)[:, None]


@triton.jit(do_not_specialize=["n"])
def layerprof_edges(
    z, eps, weights, lifts, mask, edges, lifted, factors, n, side, count,
    WIDTH: tl.constexpr, POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    numbers, in_z, _ = locate_in_planes(tl.program_id(0), n, side, POSITIONS)
    counts = _mask_factors(mask, in_z)
    x = lift(
        load_rows(z, in_z, WIDTH, ONCE=True), eps, lifts, WIDTH, all_of(numbers), lifted, factors
    )
    for start in range(0, 2 * WIDTH, STEP):
        outputs = start + tl.arange(0, STEP)
        values, logits = project_pair(x, weights, paired(start, STEP, 2 * WIDTH), WIDTH)
        gated = (values * sigmoid(logits) * counts).to(x.dtype)
        tl.store(in_planes(edges, numbers, outputs, count), gated)


@triton.jit(do_not_specialize=["n"])
def layerprof_edges_backward(
    lifted, factors, weights, lifts, mask, d_edges, d_residual, d_projected, d_z, n, side, count,
    WIDTH: tl.constexpr, POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The last fifth of `d_projected` has the output gate's gradient; this writes the rest."""
    numbers, in_z, _ = locate_in_planes(from_the_end(), n, side, POSITIONS)
    own = all_of(numbers)
    x = load_whole(lifted, own, WIDTH)
    counts, d_x = _mask_factors(mask, in_z), tl.zeros(x.shape, tl.float32)
    for start in range(0, 2 * WIDTH, STEP):
        outputs, rows = start + tl.arange(0, STEP), paired(start, STEP, 2 * WIDTH)
        values, logits = project_pair(x, weights, rows, WIDTH)
        d_gated = tl.load(in_planes(d_edges, numbers, outputs, count)) * counts
        of_values, of_logits = gate_backward(d_gated, values, sigmoid(logits))
        both = side_by_side(of_values, of_logits, weights)
        store_columns(d_projected, own, 5 * WIDTH, rows, both)
        d_x = project_backward(d_x, both, weights, rows, WIDTH)
    for start in range(4 * WIDTH, 5 * WIDTH, STEP):
        outputs = start + tl.arange(0, STEP)
        d_logits = load_columns(d_projected, own, 5 * WIDTH, outputs)
        d_x = project_backward(d_x, d_logits, weights, outputs, WIDTH)
    store_update(d_z, in_z, WIDTH, lift_backward(d_x, x, lifts, factors, own, WIDTH), d_residual)
