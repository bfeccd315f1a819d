"""Forward passes that run a module on the fused kernels, or else as it would run unswitched.

Given `dropout`, or `residual`, each returns its input plus the update.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerprof.backends import plain
from layerprof.backends.backend import is_outgoing
from layerprof.backends.fused import INTERPRETED
from layerprof.backends.plain import Dropout, compute_dtype
from layerprof.kernels import core, pair_bias_attention, triangle_attention
from layerprof.kernels.operation import Call
from layerprof.kernels.pair_transition import pair_transition
from layerprof.kernels.single_layers import MOST_WIDTH
from layerprof.kernels.single_transition import single_transition
from layerprof.kernels.tiles import padded
from layerprof.kernels.triangle_multiplication import triangle_multiplication

_HALVES = torch.bfloat16, torch.float16
_FLOATS = *_HALVES, torch.float32
_PLAIN_LAYERS_FROM = (
    "torch.nn.modules.linear",
    "torch.nn.modules.normalization",
    "boltz.model.layers.triangular_attention.primitives",
)


def _can_launch(x: Tensor) -> bool:
    is_capable = torch.cuda.get_device_properties(x.device).major >= 8 if x.is_cuda else INTERPRETED
    return is_capable and x.numel() > 0 and x.shape[0] <= core.MOST_ITEMS


def _has_pair_width(x: Tensor) -> bool:
    return 64 <= x.shape[-1] <= 256 and x.shape[-1] % 16 == 0


def _is_pair(z: Tensor) -> bool:
    shape = z.shape
    is_square = len(shape) == 4 and shape[1] == shape[2]
    return is_square and _has_pair_width(z) and shape[0] * padded(shape[1]) ** 2 < 2**31


def _are_plain(unbiased: Sequence[Any], biased: Sequence[Any]) -> bool:
    """The kernels read only the parameters that Boltz has, and would miss an adapter's."""
    return (
        all(type(layer).forward.__module__ in _PLAIN_LAYERS_FROM for layer in (*unbiased, *biased))
        and all(isinstance(layer, nn.Linear) and layer.bias is None for layer in unbiased)
        and all(getattr(layer, "bias", None) is not None for layer in biased)
    )


def _is_learned(mask: Tensor | None) -> bool:
    return mask is not None and mask.requires_grad and torch.is_grad_enabled()


def _pair_call(
    z: Tensor, mask: Tensor | None, eps: float, dropout: Dropout | None, transposed: bool
) -> Call | None:
    """None where the triangle kernels cannot run."""
    dtype = compute_dtype(z)
    if dtype not in _HALVES or not _is_pair(z) or not _can_launch(z) or _is_learned(mask):
        return None
    mask = z.new_ones(()) if mask is None else mask
    if mask.shape != z.shape[:-1]:
        mask = mask.expand(z.shape[:-1])
    draws, rate = dropout or (None, 0.0)
    return Call(mask, draws, dtype, eps, z.dtype, dropout is not None, float(rate), transposed)


def _joined(z: Tensor, update: Tensor, dropout: Dropout | None, norm: Any) -> Tensor:
    return update if dropout is None else z + dropout.scale(norm.weight.dtype) * update


def attention_core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    dtype = compute_dtype(q)
    if dtype not in _HALVES or q.shape[-1] not in core.HEAD_WIDTHS or not _can_launch(q):
        return plain.attention_core(q, k, v, bias, mask)
    return core.attention_core(q.to(dtype), k.to(dtype), v.to(dtype), bias, mask)[0]


def attention(
    module: Any,
    x: Tensor,
    mask: Tensor | None = None,
    chunk_size: int | None = None,
    use_kernels: bool = False,
    *,
    dropout: Dropout | None = None,
) -> Tensor:
    mha, norm = module.mha, module.layer_norm
    call, gate = _pair_call(x, mask, norm.eps, dropout, not module.starting), mha.linear_g
    layers = mha.linear_q, mha.linear_k, mha.linear_v, gate, module.linear, mha.linear_o
    is_plain = _are_plain(layers, [norm])
    if call and is_plain and triangle_attention.supports(gate.out_features, mha.no_heads):
        tensors = [x, norm.weight, norm.bias, *[layer.weight for layer in layers]]
        return triangle_attention.triangle_attention(tensors, call)
    update = type(module).forward(module, x, mask, chunk_size, use_kernels)
    return _joined(x, update, dropout, norm)


def multiplication(
    module: Any,
    x: Tensor,
    mask: Tensor,
    use_kernels: bool = False,
    *,
    dropout: Dropout | None = None,
) -> Tensor:
    first, last = module.norm_in, module.norm_out
    call = _pair_call(x, mask, first.eps, dropout, not is_outgoing(module))
    layers = module.p_in, module.g_in, module.g_out, module.p_out
    if call and _are_plain(layers, [first, last]) and first.eps == last.eps:
        *front, out = [layer.weight for layer in layers]
        tensors = [x, first.weight, first.bias, *front, last.weight, last.bias, out]
        return triangle_multiplication(tensors, call)
    return _joined(x, type(module).forward(module, x, mask, use_kernels), dropout, first)


def transition(
    module: Any, x: Tensor, chunk_size: int | None = None, *, residual: bool = False
) -> Tensor:
    norm, layers, dtype = module.norm, (module.fc1, module.fc2, module.fc3), compute_dtype(x)
    width, out = x.shape[-1], layers[2]
    fits = _are_plain(layers, [norm]) and out.out_features == width and out.in_features % 16 == 0
    if fits and dtype in _FLOATS and _can_launch(x):
        tensors = [x, norm.weight, norm.bias, *[layer.weight for layer in layers]]
        call = Call(None, None, dtype, norm.eps, x.dtype, residual)
        if x.ndim <= 3 and width <= MOST_WIDTH:
            return single_transition(tensors, call)
        if dtype in _HALVES and _has_pair_width(x):
            return pair_transition(tensors, call)
    update = type(module).forward(module, x, *([chunk_size] if chunk_size else []))
    return x + update if residual else update


def single_attention(
    module: Any, s: Tensor, z: Tensor, mask: Tensor, norm: Any, *, residual: bool = False
) -> Tensor:
    """In the weights' own precision, also under autocast."""
    pair_norm, pair_projection, *_ = module.proj_z
    gain, query = norm.weight, module.proj_q
    fits = _is_pair(z) and z.shape[:2] == s.shape[:2] == mask.shape and norm.eps == pair_norm.eps
    fits = fits and pair_bias_attention.supports(s.shape[-1], module.num_heads, z.shape[-1])
    layers = module.proj_k, module.proj_v, module.proj_g, module.proj_o
    is_plain = _are_plain([*layers, pair_projection], [query, norm, pair_norm])
    if fits and is_plain and not _is_learned(mask) and gain.dtype in _FLOATS and _can_launch(z):
        tensors = [
            s, z, query.weight, *[layer.weight for layer in layers], gain, norm.bias, query.bias,
            pair_norm.weight, pair_norm.bias, pair_projection.weight,
        ]  # fmt: skip
        call = Call(mask, None, gain.dtype, norm.eps, s.dtype, residual)
        return pair_bias_attention.pair_bias_attention(tensors, call)
    update = plain.attend_after(norm, partial(type(module).forward, module), s, z, mask)
    return s + update if residual else update
