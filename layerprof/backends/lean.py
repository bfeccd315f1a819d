"""Plain PyTorch in little memory, for the fp32 reference: the same values, recomputed in chunks."""

from functools import partial

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layerprof.backends.backend import Backend
from layerprof.backends.plain import attention_core, in_chunks, use_core

_LOGITS_AT_ONCE = {"cuda": 2**28, "cpu": 2**25}


def _core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    rows = max(1, _LOGITS_AT_ONCE[q.device.type] // bias.numel())
    if rows >= q.shape[1]:
        return attention_core(q, k, v, bias, mask)
    recomputed = partial(checkpoint, attention_core, use_reentrant=False, preserve_rng_state=False)
    # In fp32, so that the bias's gradient is summed over the chunks without rounding.
    return in_chunks(recomputed, rows, q, k, v, bias.float(), mask)


ATTENTION = Backend(partial(use_core, _core), needs_gpu=False)
