"""Small operations written with index operations, einx and native calls, in torch and JAX."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from layerprof.backends.backend import require
from layerprof.layers import tensor_notations as written
from layerprof.layers.jax_steps import Jitted, load_jax
from layerprof.layers.tensor_notations import EPSILON, Array, Basics, split_heads
from layerprof.measuring.precision import PRECISIONS
from layerprof.measuring.workload import Function, Traits, Workload
from layerprof.spec.errors import Unavailable

_TORCH = Basics(torch.einsum, torch.rsqrt, torch.softmax, functional.silu)


def _in_jax(notation: Function, *arrays: Array) -> Array:
    import jax

    return notation(Basics(jax.numpy.einsum, jax.lax.rsqrt, jax.nn.softmax, jax.nn.silu), *arrays)


def _torch_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, scale.shape, scale, shift, EPSILON)


def _torch_batch_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    rows = x.flatten(0, 1)
    return torch.batch_norm(rows, scale, shift, None, None, True, 0, EPSILON, True).view(x.shape)


def _jax_norm(x: Array, scale: Array, shift: Array, *, over_batch: bool) -> Array:
    import jax

    return jax.nn.standardize(x, (0, 1) if over_batch else 2, epsilon=EPSILON) * scale + shift


def _torch_attention(q: Tensor, k: Tensor, v: Tensor, *, heads: int) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in split_heads(heads, q, k, v))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def _jax_attention(q: Array, k: Array, v: Array, *, heads: int) -> Array:
    import jax

    return jax.nn.dot_product_attention(*split_heads(heads, q, k, v)).reshape(q.shape)


class Sizes(NamedTuple):
    batch: int
    seq: int
    channels: int
    hidden: int
    heads: int
    head_dim: int


class Operation(NamedTuple):
    inputs: tuple[Tensor, ...]  # the first has the shape of the output
    flops: int
    index: Function
    einx: Function
    torch_native: Function | None = None
    jax_native: Function | None = None


def _tokens(sizes: Sizes) -> Tensor:
    """Channels and tokens have means of their own, or a mean along the wrong axis would pass."""
    batch, seq, channels = sizes[:3]
    means = torch.randn(channels) + torch.randn(batch, seq, 1)
    return torch.randn(batch, seq, channels) + means / 2


def _projection(inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    return torch.randn(outputs, inputs) * inputs**-0.5, torch.randn(outputs)


def _norm(sizes: Sizes, over_batch: bool, one_pass: bool) -> Operation:
    x = _tokens(sizes)
    return Operation(
        (x, torch.randn(sizes.channels), torch.randn(sizes.channels)),
        7 * x.numel(),  # it has no matrix product: two sums, a square, and four steps to apply them
        partial(written.index_norm, over_batch=over_batch, one_pass=one_pass),
        partial(written.einx_norm, over_batch=over_batch, one_pass=one_pass),
        _torch_batch_norm if over_batch else _torch_layer_norm,
        partial(_jax_norm, over_batch=over_batch),
    )


def _channel_linear(sizes: Sizes) -> Operation:
    x = _tokens(sizes)
    return Operation(
        (x, *_projection(sizes.channels, sizes.channels)),
        2 * x.numel() * sizes.channels,
        written.index_linear,
        written.einx_linear,
        functional.linear,
    )


def _spatial_mlp(sizes: Sizes) -> Operation:
    x = _tokens(sizes)
    return Operation(
        (x, *_projection(sizes.seq, sizes.hidden), *_projection(sizes.hidden, sizes.seq)),
        4 * x.numel() * sizes.hidden,
        written.index_spatial_mlp,
        written.einx_spatial_mlp,
    )


def _attention(sizes: Sizes) -> Operation:
    q, k, v = (torch.randn(sizes.batch, sizes.seq, sizes.heads * sizes.head_dim) for _ in "qkv")
    forms = written.index_attention, written.einx_attention, _torch_attention, _jax_attention
    with_heads = (partial(form, heads=sizes.heads) for form in forms)
    return Operation((q, k, v), 4 * q.numel() * sizes.seq, *with_heads)


OPERATIONS: dict[str, Callable[[Sizes], Operation]] = {
    "layer-norm": partial(_norm, over_batch=False, one_pass=False),
    "layer-norm-one-pass": partial(_norm, over_batch=False, one_pass=True),
    "batch-norm": partial(_norm, over_batch=True, one_pass=False),
    "batch-norm-one-pass": partial(_norm, over_batch=True, one_pass=True),
    "channel-linear": _channel_linear,
    "spatial-mlp": _spatial_mlp,
    "attention": _attention,
}


def _no_native_call(framework: str, *_: object) -> None:
    raise Unavailable(f"{framework} has no single call for this operation")


def _load_einx(jax_on: torch.device | None = None) -> None:
    if jax_on:
        load_jax(jax_on)
    require("einx", "pip install 'layerprof[tensor-ops]'")


def tensor_ops(
    seq: int,
    *,
    batch: int,
    precision: str,
    device: torch.device,
    op: str,
    channels: int,
    hidden: int,
    heads: int,
    head_dim: int,
) -> Workload:
    with device:
        operation = OPERATIONS[op](Sizes(batch, seq, channels, hidden, heads, head_dim))
    jax_native = operation.jax_native
    values_moved = sum(tensor.numel() for tensor in (operation.inputs[0], *operation.inputs))
    needs_jax = Traits(load=partial(load_jax, device))
    return Workload(
        variants={
            "index": partial(operation.index, _TORCH),
            "einx": partial(operation.einx, _TORCH),
            "native": operation.torch_native or partial(_no_native_call, "torch"),
            "jax-index": Jitted(partial(_in_jax, operation.index)),
            "jax-einx": Jitted(partial(_in_jax, operation.einx)),
            "jax-native": Jitted(jax_native) if jax_native else partial(_no_native_call, "JAX"),
        },
        inputs=operation.inputs,
        flops=operation.flops,
        bytes=values_moved * PRECISIONS[precision].storage.itemsize,
        edits_inputs=False,
        traits={
            "einx": Traits(load=_load_einx, overhead_over="index"),
            "jax-index": needs_jax,
            "jax-einx": Traits(load=partial(_load_einx, device), overhead_over="jax-index"),
            "jax-native": needs_jax if jax_native else Traits(),
        },
    )
