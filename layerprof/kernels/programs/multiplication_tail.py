"""Triangle multiplication's last stage: LayerNorm, projection, gate, dropout and residual."""

import triton
import triton.language as tl

from layerprof.kernels.programs.multiplication_front import whole
from layerprof.kernels.programs.norms import load_normed, normalize, normalize_backward
from layerprof.kernels.programs.pair_tiles import (
    channels_of,
    in_planes,
    load_columns,
    locate_in_planes,
    store_columns,
    store_rows,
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
def _load_product(product, numbers, count, WIDTH: tl.constexpr):
    pointers, valid = _cells(product, numbers, count, WIDTH)
    return tl.load(pointers, valid, other=0.0)


@triton.jit
def _values_and_gate(x, y, weights, outputs, WIDTH: tl.constexpr):
    logits = project(x, weights, 4 * WIDTH + outputs, WIDTH)
    return project(y, weights, 5 * WIDTH + outputs, WIDTH), sigmoid(logits)


@triton.jit(do_not_specialize=["n"])
def layerprof_triangles(
    z, norm_weight, norm_bias, eps, weights, product, out_weight, out_bias, draws, rate,
    residual, out, n, side, count,
    WIDTH: tl.constexpr, POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    numbers, in_z, lines = locate_in_planes(tl.program_id(0), n, side, POSITIONS)
    y = _load_product(product, numbers, count, WIDTH)
    x = load_normed(z, in_z, (norm_weight, norm_bias, eps), weights, WIDTH)
    y = normalize(y, (out_weight, out_bias, eps), WIDTH).to(x.dtype)
    factors = dropout_factors(draws, rate, lines, in_z)
    for start in range(0, WIDTH, STEP):
        outputs = start + tl.arange(0, STEP)
        values, gate = _values_and_gate(x, y, weights, outputs, WIDTH)
        store_update(out, in_z, WIDTH, values * gate * factors, residual, start)


@triton.jit(do_not_specialize=["n"])
def layerprof_triangles_backward(
    z, norm_weight, norm_bias, eps, weights, product, out_weight, out_bias, draws, rate, d_out,
    normed_product, d_values, d_projected, d_product, norm_sums, n, side, count,
    WIDTH: tl.constexpr, POSITIONS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also writes the two factors of p_out's gradient, and the gate's part of `d_projected`."""
    numbers, in_z, lines = locate_in_planes(tl.program_id(0), n, side, POSITIONS)
    out_norm, own = (out_weight, out_bias, eps), whole(numbers)
    y = _load_product(product, numbers, count, WIDTH)
    x = load_normed(z, in_z, (norm_weight, norm_bias, eps), weights, WIDTH)
    y = normalize(y, out_norm, WIDTH).to(x.dtype)
    store_rows(normed_product, own, WIDTH, y)
    factors, d_y = dropout_factors(draws, rate, lines, in_z), tl.zeros(y.shape, tl.float32)
    for start in range(0, WIDTH, STEP):
        outputs = start + tl.arange(0, STEP)
        values, gate = _values_and_gate(x, y, weights, outputs, WIDTH)
        incoming = load_columns(d_out, in_z, WIDTH, outputs).to(tl.float32) * factors
        of_values, of_logits = gate_backward(incoming, values, gate)
        store_columns(d_values, own, WIDTH, outputs, of_values)
        store_columns(d_projected, own, 5 * WIDTH, 4 * WIDTH + outputs, of_logits)
        d_y = project_backward(d_y, of_values, weights, 5 * WIDTH + outputs, WIDTH)
    raw = _load_product(product, numbers, count, WIDTH)
    pointers, valid = _cells(d_product, numbers, count, WIDTH)
    tl.store(pointers, normalize_backward(d_y, raw, out_norm, norm_sums, WIDTH).to(x.dtype), valid)
