"""flash-linear-attention's chunked kernels beside causal flash attention."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import normalize, scaled_dot_product_attention

from layerprof.backends.backend import require
from layerprof.layers import causal_references as references
from layerprof.measuring.contender import Proof
from layerprof.measuring.precision import PRECISIONS
from layerprof.measuring.workload import Cost, Function, Traits, Workload
from layerprof.spec.errors import Unavailable

Shape = tuple[int, int, int, int]  # [B, N, H, D]
# The references walk token by token. Two and a half chunks of 64 still cover the state that one
# chunk hands to the next, and a ragged end.
_CHECKED_LENGTH, _CHECKED_BATCH = 160, 2
_LEAST_LOG_DECAY = -0.61  # RWKV-7 keeps its own above -exp(-0.5)
_WIDEST_HEAD = 256
_INSTALL_FLA = "pip install 'layerprof[linear-attention]'"


def _flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _flash_attn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn import flash_attn_func

    return flash_attn_func(q, k, v, causal=True)


def _gla(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    from fla.ops import chunk_gla

    return chunk_gla(q, k, v, log_decay)[0]


def _retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from fla.ops import chunk_retention

    return chunk_retention(q, k, v)[0]


def _rwkv6(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, bonus: Tensor) -> Tensor:
    from fla.ops import chunk_rwkv6

    return chunk_rwkv6(q, k, v, log_decay, bonus)[0]


def _rwkv7(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, a: Tensor, b: Tensor) -> Tensor:
    from fla.ops import chunk_rwkv7

    # The bound lets it use tensor cores and chunks of 64 tokens, not 16.
    return chunk_rwkv7(q, log_decay, k, v, a, b, lower_bound=_LEAST_LOG_DECAY)[0]


class Definition(NamedTuple):
    name: str
    reference: Function
    # For one token of one head, given the length and the head's width. Those of the linear forms
    # are the recurrence's: a chunked kernel does more, so that it can use matrix products.
    multiply_adds: Callable[[int, int], int]


class Kernel(NamedTuple):
    call: Function
    computes: Definition
    launches: str  # a pattern for the name of a kernel that only it launches
    library: tuple[str, str] | None = ("fla.ops", _INSTALL_FLA)


_SOFTMAX = Definition("softmax attention", references.softmax_attention, lambda n, d: (n + 1) * d)
_GLA = Definition("GLA", references.gla, lambda n, d: 2 * d * d)
_RETENTION = Definition("retention", references.retention, lambda n, d: 2 * d * d)
_RWKV6 = Definition("RWKV-6", references.rwkv6, lambda n, d: 2 * d * d + 2 * d)
_RWKV7 = Definition("RWKV-7", references.rwkv7, lambda n, d: 4 * d * d)
KERNELS = {
    "flash": Kernel(_flash, _SOFTMAX, "pytorch_flash.*flash_fwd", library=None),
    "flash-attn": Kernel(
        _flash_attn,
        _SOFTMAX,
        "flash_fwd",
        ("flash_attn", "pip install flash-attn --no-build-isolation"),
    ),
    "gla": Kernel(_gla, _GLA, "^chunk_gla_fwd_A"),
    "retention": Kernel(_retention, _RETENTION, "^chunk_fwd_kernel_o"),
    "rwkv6": Kernel(_rwkv6, _RWKV6, "^chunk_rwkv6_fwd_A"),
    "rwkv7": Kernel(_rwkv7, _RWKV7, "^chunk_dplr_fwd"),
}


def _draw(
    names: Collection[str], shape: Shape, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """The named inputs, in the ranges that keep each recurrence stable."""
    noise = partial(torch.randn, dtype=dtype, device=device)
    inputs = {name: noise(shape) for name in "qkv"}
    if "log_decay" in names:
        # A tenth is forgotten at each token, so the state matters well into the next chunk.
        inputs["log_decay"] = -0.6 * (noise(shape) - 2).sigmoid()
    if "bonus" in names:
        inputs["bonus"] = noise(shape[2:])
    if "a" in names:
        inputs["a"] = normalize(noise(shape), dim=-1)
        inputs["b"] = -inputs["a"] * noise(shape).sigmoid()
    return inputs


def _parameters(function: Function) -> list[str]:
    return list(inspect.signature(function).parameters)


def _given_its_own(function: Function) -> Function:
    """Takes a dict of inputs, and passes on those that `function` names."""
    names = _parameters(function)
    return lambda inputs: function(*[inputs[name] for name in names])


def _load(kernel: Kernel, q: Tensor) -> None:
    if q.is_cuda and q.element_size() > 2:
        raise Unavailable("these kernels are made for 16 bits; use --precision bf16 or fp16")
    if q.is_cuda and q.shape[-1] > _WIDEST_HEAD:
        raise Unavailable(f"these kernels are made for a head_dim of at most {_WIDEST_HEAD}")
    if kernel.library:
        require(*kernel.library)


def _cost(kernel: Kernel, shape: Shape, dtype: torch.dtype) -> Cost:
    batch, seq, heads, head_dim = shape
    multiply_adds = batch * seq * heads * kernel.computes.multiply_adds(seq, head_dim)
    sizes = [shape[2:] if name == "bonus" else shape for name in _parameters(kernel.call)]
    return Cost(2 * multiply_adds, sum(map(math.prod, [*sizes, shape])) * dtype.itemsize)


def linear_attention(
    seq: int, *, batch: int, precision: str, device: torch.device, heads: int, head_dim: int
) -> Workload:
    # Under autocast too the inputs have 16 bits, since in a model they come from projections.
    dtype, shape = PRECISIONS[precision].compute, (batch, seq, heads, head_dim)

    def inputs_for(variants: Iterable[str], shape: Shape = shape) -> tuple[dict[str, Tensor]]:
        names = {name for variant in variants for name in _parameters(KERNELS[variant].call)}
        return (_draw(names, shape, dtype, device),)

    short = inputs_for(KERNELS, (min(batch, _CHECKED_BATCH), min(seq, _CHECKED_LENGTH), *shape[2:]))
    traits = {
        name: Traits(
            computes=kernel.computes.name,
            cost=_cost(kernel, shape, dtype),
            proofs=(Proof(name, kernel.launches, f"no kernel's name matches {kernel.launches!r}"),),
            load=partial(_load, kernel, short[0]["q"]),
            needs_gpu=kernel.library is not None,
        )
        for name, kernel in KERNELS.items()
    }
    return Workload(
        variants={name: _given_its_own(kernel.call) for name, kernel in KERNELS.items()},
        inputs=short,
        inputs_for=inputs_for,
        check_inputs=short,
        reference={name: _given_its_own(k.computes.reference) for name, k in KERNELS.items()},
        edits_inputs=False,
        traits=traits,
    )
