"""Plain PyTorch in little memory, for the fp32 reference: the same values, recomputed in chunks."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layerprof.backends.backend import Backend
from layerprof.backends.plain import attention_core, use_core

_LOGITS_AT_ONCE = {"cuda": 2**28, "cpu": 2**25}


def _core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    rows = max(1, _LOGITS_AT_ONCE[q.device.type] // bias.numel())
    if rows >= q.shape[1]:
        return attention_core(q, k, v, bias, mask)
    bias = bias.float()  # so that its gradient is summed over the chunks without rounding
    chunks = zip(*(tensor.split(rows, 1) for tensor in (q, k, v, mask)), strict=True)
    attended = [
        checkpoint(attention_core, *qkv, bias, keys, use_reentrant=False, preserve_rng_state=False)
        for *qkv, keys in chunks
    ]
    return torch.cat(attended, 1)


ATTENTION = Backend(partial(use_core, _core), needs_gpu=False)
