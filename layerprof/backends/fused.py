"""layerprof's own Triton kernels, as backends. Triton is imported only when one is loaded."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.torch_version import TorchVersion

from layerprof.backends import plain
from layerprof.backends.backend import Backend, require, set_forward
from layerprof.measuring.contender import Proof
from layerprof.spec.errors import Unavailable

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_FIX = "it needs Triton 3.6 or later, which comes with torch 2.10"


def _load() -> Any:
    if TorchVersion(require("triton", _FIX).__version__) < "3.6":
        raise Unavailable(_FIX)
    return require("layerprof.backends.fused_modules", _FIX)


def _install(forward: str, module: Any) -> None:
    if hasattr(module, "attention_core"):
        plain.use_core(_load().attention_core, module)
    else:
        set_forward(module, getattr(_load(), forward))
        module.adds_residual = True


def _install_pair_bias(owner: Any) -> None:
    plain.use_pair_bias_attention(_load().single_attention, owner)
    owner.attention.adds_residual = True


def _fold_residuals(block: Any) -> None:
    """Boltz-2's blocks get the same forward pass with the residuals left to the sub-layers."""
    forward = type(block).forward
    if forward.__module__ == "boltz.model.layers.pairformer" and "forward" not in vars(block):
        if hasattr(block, "pre_norm_s"):
            set_forward(block, plain.pairformer_block)
        elif hasattr(block, "tri_att_start"):
            set_forward(block, plain.pair_block)


def _backend(install: Callable[[Any], None], subject: str, kernel: str, needs: str) -> Backend:
    widths = "a pair width from 64 to 256 that is a multiple of 16"
    proof = Proof(f"fused {subject}", kernel, f"it needs Ampere or later, {needs}, and {widths}")
    return Backend(install, (proof,), _load, not INTERPRETED, prepare_block=_fold_residuals)


ATTENTION = _backend(
    partial(_install, "attention"),
    "triangle attention",
    "layerprof_attention",
    "bf16 or fp16, at most 16 heads of width 16, 32 or 64",
)
MULTIPLICATION = _backend(
    partial(_install, "multiplication"), "multiplication", "layerprof_edges", "bf16 or fp16"
)
TRANSITION = _backend(
    partial(_install, "transition"), "transition", "layerprof_transition", "bf16 or fp16"
)
PAIR_BIAS = _backend(
    _install_pair_bias,
    "pair-bias attention",
    "layerprof_pair_bias",
    "at most 64 heads of width 64 or less",
)
