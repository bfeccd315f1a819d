"""Triangle attention through PyTorch's scaled_dot_product_attention."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from layerprof.backends.backend import Backend
from layerprof.backends.plain import mask_bias, use_core
from layerprof.measuring.contender import Proof


def _core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    # It takes one additive mask, so the bias is repeated for every row and memory grows as N^3.
    keys = mask_bias(mask, torch.float16)  # finite in every dtype
    # The fused kernels need the sum's last dimension dense, and the ending node transposes it.
    additive = bias.contiguous().to(q.dtype) + keys.contiguous().to(q.dtype)
    rows = (tensor.flatten(0, 1) for tensor in (q, k, v, additive))
    return scaled_dot_product_attention(*rows).unflatten(0, q.shape[:2])  # type: ignore[arg-type]


ATTENTION = Backend(
    partial(use_core, _core),
    (
        Proof(
            "a fused SDPA kernel",
            r"fmha_cutlass|flash_fwd|cudnn.*sdpa",
            "PyTorch chose its math implementation for these shapes",
        ),
    ),
    needs_gpu=False,
)
