"""Puts a pair mask in the form that the attention core reads."""

import triton
import triton.language as tl

from layerprof.kernels.tiles import PADDING

KEYS = tl.constexpr(PADDING)


@triton.jit
def store_key_mask(mask, key_stride, additive, spans, line, n, n_padded):
    """`mask` points to the line's first key."""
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


@triton.jit(do_not_specialize=["n", "batch_stride", "row_stride", "key_stride"])
def layerprof_key_mask(mask, additive, spans, n, n_padded, batch_stride, row_stride, key_stride):
    line = tl.program_id(0).to(tl.int64)
    mask += line // n * batch_stride + line % n * row_stride
    store_key_mask(mask, key_stride, additive, spans, line, n, n_padded)
