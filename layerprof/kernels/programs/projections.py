"""Products of a tile with a slice of a weight, and the gates made from them."""

import triton
import triton.language as tl

from layerprof.kernels.programs.pair_tiles import all_of, channels_of, load_columns, load_whole


@triton.jit
def weight_rows(weight, outputs, WIDTH: tl.constexpr):
    """[outputs, channels] of a weight that reads the pair's channels."""
    return load_whole(weight, (outputs, all_of(outputs)[1]), WIDTH)


@triton.jit
def weight_columns(weight, inputs, INPUTS: tl.constexpr, WIDTH: tl.constexpr):
    """[channels, inputs] of a weight that writes the pair's channels."""
    channels = channels_of(WIDTH)
    return load_columns(weight, (channels, channels < WIDTH), INPUTS, inputs)


@triton.jit
def project(x, weight, outputs, WIDTH: tl.constexpr):
    return tl.dot(x, tl.trans(weight_rows(weight, outputs, WIDTH)))


@triton.jit
def project_backward(d_x, d_outputs, weight, outputs, WIDTH: tl.constexpr):
    """Adds to `d_x`."""
    return tl.dot(d_outputs.to(weight.dtype.element_ty), weight_rows(weight, outputs, WIDTH), d_x)


@triton.jit
def paired(start, STEP: tl.constexpr, APART: tl.constexpr):
    """The same rows of two weights, so that one product serves both."""
    numbers = tl.arange(0, 2 * STEP)
    return start + numbers % STEP + numbers // STEP * APART


@triton.jit
def project_pair(x, weight, rows, WIDTH: tl.constexpr):
    both = project(x, weight, rows, WIDTH)
    return tl.split(tl.permute(tl.reshape(both, both.shape[0], 2, both.shape[1] // 2), 0, 2, 1))


@triton.jit
def side_by_side(first, second, like):
    """The inverse of that split, in the type that `like` points to."""
    both = tl.join(first.to(like.dtype.element_ty), second.to(like.dtype.element_ty))
    return tl.reshape(tl.permute(both, 0, 2, 1), first.shape[0], 2 * first.shape[1])


@triton.jit
def _high_and_low(x):
    high = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def precise_dots(a, b, totals):
    """For fp32 operands, three TF32 products that together keep 20 bits of each.

    Each adds to a total of its own, so that none waits for another.
    """
    main, left, right = totals
    if a.dtype == tl.float32:
        a, a_low = _high_and_low(a)
        b, b_low = _high_and_low(b)
        left, right = tl.dot(a_low, b, left, "tf32"), tl.dot(a, b_low, right, "tf32")
    return tl.dot(a, b, main, "tf32"), left, right


@triton.jit
def precise_dot(a, b, total=None):
    zeros = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    main, left, right = precise_dots(a, b, (zeros if total is None else total, zeros, zeros))
    return left + right + main if a.dtype == tl.float32 else main


@triton.jit
def sigmoid(x):
    # A reciprocal square root, squared, takes fewer instructions than a division.
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def gate_backward(d_gated, values, gate):
    """The gradients of the values and of the gate's logits."""
    d_values = d_gated * gate
    return d_values, d_values * values * (1 - gate)


@triton.jit
def swiglu(logits, values):
    return logits * sigmoid(logits) * values


@triton.jit
def swiglu_backward(d_hidden, logits, values):
    """The hidden units, and the gradients of the logits and of the values."""
    gate = sigmoid(logits)
    silu = logits * gate
    return silu * values, d_hidden * values * (gate + silu * (1 - gate)), d_hidden * silu
