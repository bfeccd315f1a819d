"""NVIDIA cuEquivariance: as Boltz calls it, and tuned."""

import ctypes
import logging
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from layerprof.backends.backend import Backend, is_outgoing, require, set_forward
from layerprof.backends.plain import (
    biased_attention,
    compute_dtype,
    use_core,
    use_pair_bias_attention,
)
from layerprof.measuring.contender import Proof
from layerprof.spec.errors import Unavailable

_ATTENTION = Proof(
    "cuEquivariance attention",
    r"cudnn_fmha|triangle_attention|tri_?att",
    "it runs plain PyTorch at N <= 100, at N <= 200 for heads under 32 wide, and for head widths "
    "that it has no kernel for",
    refusals={"FP32 backward pass": "has no backward pass in fp32; use --precision bf16-mixed"},
)
_MULTIPLICATION = Proof(
    "cuEquivariance multiplication",
    r"fused_sigmoid_gated_dual_gemm|trimul",
    "it runs plain PyTorch at N <= 100",
    refusals={r"AssertionError.*% META": "needs a pair width (c_z) that is a multiple of 32"},
)
_BF16_ROUTE = Proof(
    "cuEquivariance's bf16 multiplication route",
    r"kf_trimul",
    "it needs the CUDA 13 wheel, Hopper or later, and in training a length that it was built "
    "for, such as 256, 384, 512 or 768",
    precisions=("bf16-mixed", "bf16"),
)
_PAIR_BIAS = Proof(
    "cuEquivariance pair-bias attention",
    r"pair_repr_to_attention_bias|_pair_bias_only_fwd|_attn_fwd",
    "PyTorch's formula is the faster one here",
    required=False,
)


@cache
def load() -> None:
    major = (torch.version.cuda or "13").partition(".")[0]
    fix = f"pip install cuequivariance-torch cuequivariance-ops-torch-cu{major}"
    if find_spec("cuequivariance_ops_torch") and find_spec("triton"):
        _hash_triton_meanwhile()
    try:
        operations = require("cuequivariance_ops_torch", fix)
    except Unavailable as error:
        raise Unavailable(_deeper_cause(major, fix) or str(error)) from error
    require("cuequivariance_torch", fix)
    if failed := getattr(operations, "IMPORT_EXCEPTION", None):
        raise Unavailable(f"its Triton kernels do not load ({failed.splitlines()[-1]}); {fix}")
    # It reports as errors the tuning tables that it does not ship for this card.
    with patch.object(
        logging.getLogger("cuequivariance_ops.triton.cache_manager"), "disabled", True
    ):
        operations.init_triton_cache()  # or a compiled region would break to read it


def _hash_triton_meanwhile() -> None:
    """Before its first kernel Triton hashes its own library, which need not wait for imports."""
    if triton_key := getattr(import_module("triton.runtime.cache"), "triton_key", None):
        threading.Thread(target=triton_key, daemon=True).start()


def _deeper_cause(major: str, fix: str) -> str | None:
    """The import error blames libcue_ops.so, whatever it was that the library could not find."""
    for wheel in ("cuequivariance-ops-torch-cu12", "cuequivariance-ops-torch-cu13"):
        if not wheel.endswith(major) and any(True for _ in metadata.distributions(name=wheel)):
            return f"{wheel} does not match torch's CUDA {major}; pip uninstall {wheel}, then {fix}"
    if package := sys.modules.get("cuequivariance_ops"):
        try:
            ctypes.CDLL(f"{package.root_dir()}/lib/libcue_ops.so")
        except OSError as error:
            return f"cuEquivariance's CUDA library does not load ({error}); {fix} --upgrade"
    return None


def _attention_core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    from cuequivariance_torch import triangle_attention

    return triangle_attention(q, k, v, bias, mask=mask, scale=q.shape[-1] ** -0.5)


def _multiply(
    module: Any, x: Tensor, mask: Tensor, use_kernels: bool = False, *, bf16_route: bool = False
) -> Tensor:
    from cuequivariance_torch import triangle_multiplicative_update

    return triangle_multiplicative_update(
        x,
        direction="outgoing" if is_outgoing(module) else "incoming",
        mask=mask,
        norm_in_weight=module.norm_in.weight,
        norm_in_bias=module.norm_in.bias,
        p_in_weight=module.p_in.weight,
        g_in_weight=module.g_in.weight,
        norm_out_weight=module.norm_out.weight,
        norm_out_bias=module.norm_out.bias,
        p_out_weight=module.p_out.weight,
        g_out_weight=module.g_out.weight,
        eps=module.norm_in.eps,
        precision="bfloat16" if bf16_route and compute_dtype(x) is torch.bfloat16 else None,
    )


def _with_kernels(module: Any, x: Tensor, mask: Any = None, *_: Any, **__: Any) -> Tensor:
    return type(module).forward(module, x, mask, use_kernels=True)


def _as_boltz_does(install_own: Callable[[Any], None], module: Any) -> None:
    """Boltz's modules take their own kernel path. Others get the same calls, graph breaks too."""
    if any(cls.__module__.startswith("boltz.") for cls in type(module).__mro__):
        set_forward(module, _with_kernels)
    else:
        install_own(module)


@torch.compiler.disable
def _uncompiled_core(*arguments: Tensor) -> Tensor:
    return _attention_core(*arguments)


@torch.compiler.disable
def _uncompiled_multiply(*args: Any, **kwargs: Any) -> Tensor:
    return _multiply(*args, **kwargs)


def _pair_bias(norm: Any, projection: Any, z: Tensor) -> Tensor:
    from cuequivariance_ops_torch import pair_repr_to_attention_bias

    if torch.compiler.is_compiling():  # the compiler's own fusion is the faster one
        return projection(norm(z)).movedim(-1, 1)
    weights = projection.weight, None, norm.weight, norm.bias
    return pair_repr_to_attention_bias(z, None, *weights, projection.out_features, 1, norm.eps)[0]


def _pair_bias_attention(attention: Any, s: Tensor, z: Tensor, mask: Tensor, norm: Any) -> Tensor:
    from cuequivariance_torch import attention_pair_bias

    pair_norm, pair_projection = attention.proj_z[0], attention.proj_z[1]
    # Its whole kernel is 16-bit, with over twice the error of Boltz's fp32 single track.
    if norm.weight.dtype is torch.float32:
        with torch.autocast("cuda", enabled=False):
            s, bias = norm(s.float()), _pair_bias(pair_norm, pair_projection, z.float())
            return biased_attention(attention, s, bias, mask, s)
    return attention_pair_bias(
        s,
        z,
        mask,
        attention.num_heads,
        w_ln_a=norm.weight,
        b_ln_a=norm.bias,
        w_proj_q=attention.proj_q.weight,
        b_proj_q=attention.proj_q.bias,
        w_proj_k=attention.proj_k.weight,
        w_proj_v=attention.proj_v.weight,
        w_proj_g=attention.proj_g.weight,
        w_proj_o=attention.proj_o.weight,
        w_proj_z=pair_projection.weight,
        w_ln_z=pair_norm.weight,
        b_ln_z=pair_norm.bias,
        eps=norm.eps,
    )[0]


def _if_installed(backend: Backend) -> Backend:
    proofs = tuple(replace(proof, required=False) for proof in backend.proofs)
    return replace(backend, proofs=proofs, optional=True)


ATTENTION = Backend(
    partial(_as_boltz_does, partial(use_core, _uncompiled_core)), (_ATTENTION,), load
)
MULTIPLICATION = Backend(
    partial(_as_boltz_does, partial(set_forward, forward=_uncompiled_multiply)),
    (_MULTIPLICATION,),
    load,
)
TUNED_ATTENTION = Backend(partial(use_core, _attention_core), (_ATTENTION,), load)
TUNED_MULTIPLICATION = Backend(
    partial(set_forward, forward=_multiply, bf16_route=True), (_MULTIPLICATION, _BF16_ROUTE), load
)
TUNED_PAIR_BIAS = Backend(
    partial(use_pair_bias_attention, _pair_bias_attention), (_PAIR_BIAS,), load
)
BEST_MULTIPLICATION = _if_installed(TUNED_MULTIPLICATION)
BEST_PAIR_BIAS = _if_installed(TUNED_PAIR_BIAS)
