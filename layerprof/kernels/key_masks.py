"""A pair mask in the form that lets attention skip dead tiles and not mask full ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from layerprof.kernels.launching import launch
from layerprof.kernels.programs.masks import layerprof_key_mask
from layerprof.kernels.tiles import PADDING, padded


class KeyMask(NamedTuple):
    additive: Tensor  # [B, N, padded N]: 0 for a key that counts, otherwise -inf
    spans: Tensor  # [B, N, 2]: the first key that is masked, and one past the last that is not


def key_mask(mask: Tensor) -> KeyMask:
    """`mask` is [B, row, key], with any strides, and nonzero where a key counts."""
    batch, n, _ = mask.shape
    additive = mask.new_empty(batch, n, padded(n), dtype=torch.float32)
    spans = mask.new_empty(batch, n, 2, dtype=torch.int32)
    sizes = n, padded(n), *mask.stride(), PADDING
    launch(layerprof_key_mask, (batch * n,), mask, additive, spans, *sizes)
    return KeyMask(additive, spans)
