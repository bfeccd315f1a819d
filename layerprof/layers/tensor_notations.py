"""The same operations with index operations and with einx, for torch and JAX alike.

`x` is [batch, tokens, channels]. The two notations ask for the same arithmetic in the same order,
so that what differs is einx's own work. Only what einx 0.3 and 0.4 have in common is used.
"""

from typing import Any, NamedTuple

from layerprof.measuring.workload import Function

Array = Any  # of either framework
EPSILON = 1e-5


class Basics(NamedTuple):
    """A framework's functions, where arrays have no method that both frameworks share."""

    einsum: Function
    rsqrt: Function
    softmax: Function
    silu: Function


def index_norm(
    basics: Basics, x: Array, scale: Array, shift: Array, *, over_batch: bool, one_pass: bool
) -> Array:
    def mean(values: Array) -> Array:
        return values.mean((0, 1)) if over_batch else values.mean(2)[:, :, None]

    centre = mean(x)
    centred = x - centre
    variance = mean(x * x) - centre * centre if one_pass else mean(centred * centred)
    return centred * basics.rsqrt(variance + EPSILON) * scale + shift


def einx_norm(
    basics: Basics, x: Array, scale: Array, shift: Array, *, over_batch: bool, one_pass: bool
) -> Array:
    import einx

    reduce = "[b n] c" if over_batch else "b n [c]"
    spread = "b n c, c -> b n c" if over_batch else "b n c, b n -> b n c"
    centre = einx.mean(reduce, x)
    centred = einx.subtract(spread, x, centre)
    if one_pass:
        variance = einx.mean(reduce, x * x) - centre * centre
    else:
        variance = einx.mean(reduce, centred * centred)
    x = einx.multiply(spread, centred, basics.rsqrt(variance + EPSILON))
    return einx.add("b n c, c -> b n c", einx.multiply("b n c, c -> b n c", x, scale), shift)


def index_linear(basics: Basics, x: Array, weight: Array, bias: Array) -> Array:
    return basics.einsum("bnc,dc->bnd", x, weight) + bias


def einx_linear(basics: Basics, x: Array, weight: Array, bias: Array) -> Array:
    import einx

    return einx.add("b n d, d -> b n d", einx.dot("b n [c], d [c] -> b n d", x, weight), bias)


def index_spatial_mlp(
    basics: Basics, x: Array, up: Array, up_bias: Array, down: Array, down_bias: Array
) -> Array:
    x = basics.silu(basics.einsum("bnc,mn->bmc", x, up) + up_bias[:, None])
    return basics.einsum("bmc,nm->bnc", x, down) + down_bias[:, None]


def einx_spatial_mlp(
    basics: Basics, x: Array, up: Array, up_bias: Array, down: Array, down_bias: Array
) -> Array:
    import einx

    x = einx.dot("b [n] c, m [n] -> b m c", x, up)
    x = basics.silu(einx.add("b m c, m -> b m c", x, up_bias))
    return einx.add("b n c, n -> b n c", einx.dot("b [m] c, n [m] -> b n c", x, down), down_bias)


def split_heads(heads: int, *arrays: Array) -> list[Array]:
    """[batch, tokens, heads, width]"""
    return [x.reshape(x.shape[0], x.shape[1], heads, -1) for x in arrays]


def index_attention(basics: Basics, q: Array, k: Array, v: Array, *, heads: int) -> Array:
    shape = q.shape
    q, k, v = split_heads(heads, q, k, v)
    scores = basics.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    return basics.einsum("bhij,bjhd->bihd", basics.softmax(scores, 3), v).reshape(shape)


def einx_attention(basics: Basics, q: Array, k: Array, v: Array, *, heads: int) -> Array:
    import einx

    scores = einx.dot("b i (h [d]), b j (h [d]) -> b h i j", q, k, h=heads)
    weights = einx.softmax("b h i [j]", scores * (q.shape[-1] // heads) ** -0.5)
    return einx.dot("b h i [j], b [j] (h d) -> b i (h d)", weights, v)
