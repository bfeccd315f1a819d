"""layerprof's own Triton kernels. Whatever they do not support takes the plain path."""

import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from layerprof.backends import cueq, plain
from layerprof.backends.backend import Backend, require, set_forward
from layerprof.measuring.contender import Proof
from layerprof.spec.errors import Unavailable

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def _compute_dtype(tensor: Tensor) -> torch.dtype | None:
    """The 16-bit type that the kernels would compute in, or None if they cannot run."""
    kind = tensor.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype
    runs = (
        torch.cuda.get_device_capability(tensor.device)[0] >= 8 if tensor.is_cuda else _INTERPRETED
    )
    return dtype if runs and dtype in (torch.bfloat16, torch.float16) else None


def _core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    from layerprof.kernels.core import HEAD_WIDTHS, attention_core

    if (dtype := _compute_dtype(q)) is None or q.shape[-1] not in HEAD_WIDTHS or not q.numel():
        return plain.attention_core(q, k, v, bias, mask)
    return attention_core(q.to(dtype), k.to(dtype), v.to(dtype), bias, mask)[0]


def _attention(
    module: Any,
    x: Tensor,
    mask: Tensor | None = None,
    chunk_size: int | None = None,
    use_kernels: bool = False,
    *,
    dropout: Tensor | None = None,
) -> Tensor:
    """Given the `dropout` factors, it returns x + dropout * update."""
    from layerprof.kernels.triangle_attention import supports, triangle_attention

    mha, norm, dtype = module.mha, module.layer_norm, _compute_dtype(x)
    if dtype is None or mha.linear_g is None or not supports(x, mha.linear_o.weight, mha.no_heads):
        update = plain.triangle_attention(module, x, mask, chunk_size)
        return update if dropout is None else x + dropout * update
    # Stacked on every call, since a cached copy would go stale after an optimizer step.
    projections = mha.linear_q, mha.linear_k, mha.linear_v, mha.linear_g, module.linear
    weights = torch.cat([projection.weight for projection in projections]).to(dtype)
    mask = x.new_ones(()) if mask is None else mask
    return triangle_attention(
        x.contiguous(),
        norm.weight,
        norm.bias,
        weights,
        mha.linear_o.weight.to(dtype).contiguous(),
        mask.detach().expand(x.shape[:-1]),
        None if dropout is None else dropout.contiguous(),
        mha.no_heads,
        module.starting,
        norm.eps,
    )[0]


def _install(module: Any) -> None:
    if hasattr(module, "attention_core"):
        plain.use_core(_core, module)
    else:
        set_forward(module, _attention)
        module.adds_residual = True


def _fold_residuals(block: Any) -> None:
    """Boltz-2's blocks get the same forward pass with the residual left to the attention."""
    forward = type(block).forward
    if forward.__module__ == "boltz.model.layers.pairformer" and "forward" not in vars(block):
        if hasattr(block, "pre_norm_s"):
            set_forward(block, plain.pairformer_block)
        elif hasattr(block, "tri_att_start"):
            set_forward(block, plain.pair_block)


def _load() -> None:
    fix = "it needs Triton 3.6 or later, which comes with torch 2.10"
    if TorchVersion(require("triton", fix).__version__) < "3.6":
        raise Unavailable(fix)
    require("layerprof.kernels.triangle_attention", fix)


def _if_installed(backend: Backend) -> Backend:
    proofs = tuple(replace(proof, required=False) for proof in backend.proofs)
    return replace(backend, proofs=proofs, optional=True)


_PROOF = Proof(
    "fused triangle attention",
    r"layerprof_attention",
    "it needs Ampere or later, bf16 or fp16, at most 16 heads of width 16, 32 or 64, and a pair "
    "width from 64 to 256 that is a multiple of 16",
)
ATTENTION = Backend(
    _install,
    (_PROOF,),
    _load,
    needs_gpu=not _INTERPRETED,
    prepare_block=_fold_residuals,
)
BEST_MULTIPLICATION = _if_installed(cueq.TUNED_MULTIPLICATION)
BEST_PAIR_BIAS = _if_installed(cueq.TUNED_PAIR_BIAS)
