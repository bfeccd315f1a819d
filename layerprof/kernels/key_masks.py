"""A pair mask in the form that lets attention skip dead tiles and not mask full ones."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerprof.kernels.tiles import PADDING, padded


class KeyMask(NamedTuple):
    additive: Tensor  # [B, N, padded N]: 0 for a key that counts, otherwise -inf
    spans: Tensor  # [B, N, 2]: the first key that is masked, and one past the last that is not


@triton.jit(do_not_specialize=["n", "batch_stride", "row_stride", "key_stride"])
def layerprof_key_mask(  # type: ignore[no-untyped-def]
    mask, additive, spans, n, n_padded, batch_stride, row_stride, key_stride, KEYS: tl.constexpr
):
    line = tl.program_id(0).to(tl.int64)
    mask += line // n * batch_stride + line % n * row_stride
    first_masked = tl.full((KEYS,), 2**30, tl.int32)
    end = tl.zeros((KEYS,), tl.int32)
    for start in range(0, n_padded, KEYS):
        keys = start + tl.arange(0, KEYS)
        counts = tl.load(mask + keys.to(tl.int64) * key_stride, keys < n, other=0) != 0
        tl.store(additive + line * n_padded + keys, tl.where(counts, 0.0, float("-inf")))
        first_masked = tl.minimum(first_masked, tl.where(counts, n, keys))
        end = tl.maximum(end, tl.where(counts, keys + 1, 0))
    tl.store(spans + 2 * line, tl.min(first_masked))
    tl.store(spans + 2 * line + 1, tl.max(end))


def key_mask(mask: Tensor) -> KeyMask:
    """`mask` is [B, row, key], with any strides, and nonzero where a key counts."""
    batch, n, _ = mask.shape
    additive = mask.new_empty(batch, n, padded(n), dtype=torch.float32)
    spans = mask.new_empty(batch, n, 2, dtype=torch.int32)
    layerprof_key_mask[(batch * n,)](mask, additive, spans, n, padded(n), *mask.stride(), PADDING)
    return KeyMask(additive, spans)
