"""Triangle multiplication's last stage: LayerNorm, projection, gate, dropout and residual."""

import triton
import triton.language as tl

from layerprof.kernels.programs.norms import lift, lift_backward
from layerprof.kernels.programs.pair_tiles import (
    all_of,
    channels_of,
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
    project,
    project_backward,
    sigmoid,
)
from layerprof.kernels.programs.residuals import dropout_factors, store_update


@triton.jit
def _cells(planes, numbers, count, WIDTH: tl.constexpr):
    channels = channels_of(WIDTH)
    return in_planes(planes, numbers, channels, count), (channels < WIDTH)[None, :]


@triton.jit
def _values_and_gate(x, y, weights, outputs, WIDTH: tl.constexpr):
    logits = project(x, weights, 4 * WIDTH + outputs, WIDTH)
    return project(y, weights, 5 * WIDTH + outputs, WIDTH), sigmoid(logits)


@triton.jit(do_not_specialize=["n"])
def layerprof_triangles(
    z, eps, weights, lifts, product, draws, rate, residual, out, lifted_product, factors,
    n, side, count, WIDTH: tl.constexpr, POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    numbers, in_z, lines = locate_in_planes(from_the_end(), n, side, POSITIONS)
    pointers, valid = _cells(product, numbers, count, WIDTH)
    y = tl.load(pointers, valid, other=0.0, eviction_policy="evict_first")
    kept = dropout_factors(draws, rate, lines, in_z)
    x = lift(load_rows(z, in_z, WIDTH), eps, lifts, WIDTH)
    # A product with the identity is the cheapest way to give each thread a position's channels.
    own = tl.arange(0, POSITIONS)
    y = tl.dot((own[:, None] == own[None, :]).to(y.dtype), y)
    y = lift(y, eps, lifts + WIDTH, WIDTH, all_of(numbers), lifted_product, factors)
    for start in range(0, WIDTH, STEP):
        outputs = start + tl.arange(0, STEP)
        values, gate = _values_and_gate(x, y, weights, outputs, WIDTH)
        store_update(out, in_z, WIDTH, values * gate * kept, residual, start)


@triton.jit(do_not_specialize=["n"])
def layerprof_triangles_backward(
    lifted, lifted_product, factors, weights, lifts, draws, rate, d_out, d_values, d_projected,
    d_product, n, side, count,
    WIDTH: tl.constexpr, POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also writes p_out's `d_values`, and the gate's part of `d_projected`."""
    numbers, in_z, lines = locate_in_planes(tl.program_id(0), n, side, POSITIONS)
    own = all_of(numbers)
    x, y = load_whole(lifted, own, WIDTH), load_whole(lifted_product, own, WIDTH)
    kept, d_y = dropout_factors(draws, rate, lines, in_z), tl.zeros(y.shape, tl.float32)
    for start in range(0, WIDTH, STEP):
        outputs = start + tl.arange(0, STEP)
        values, gate = _values_and_gate(x, y, weights, outputs, WIDTH)
        incoming = load_columns(d_out, in_z, WIDTH, outputs).to(tl.float32) * kept
        of_values, of_logits = gate_backward(incoming, values, gate)
        store_columns(d_values, own, WIDTH, outputs, of_values)
        store_columns(d_projected, own, 5 * WIDTH, 4 * WIDTH + outputs, of_logits)
        d_y = project_backward(d_y, of_values, weights, 5 * WIDTH + outputs, WIDTH)
    pointers, valid = _cells(d_product, numbers, count, WIDTH)
    gradient = lift_backward(d_y, y, lifts + WIDTH, factors, own, WIDTH)
    tl.store(pointers, gradient.to(x.dtype), valid)
