"""A pair mask in the form that lets attention skip dead tiles and not mask full ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from layerprof.kernels.launching import launch
from layerprof.kernels.programs.masks import layerprof_key_mask
from layerprof.kernels.tiles import padded


class KeyMask(NamedTuple):
    additive: Tensor  # [B, N, padded N]: 0 for a key that counts, otherwise -inf
    spans: Tensor  # [B, N, 2]: the first key that is masked, and one past the last that is not


def new_key_mask(mask: Tensor) -> KeyMask:
    batch, n, _ = mask.shape
    additive = mask.new_empty((batch, n, padded(n)), dtype=torch.float32)
    return KeyMask(additive, mask.new_empty((batch, n, 2), dtype=torch.int32))


def key_mask(mask: Tensor) -> KeyMask:
    """`mask` is [B, row, key], with any strides, and nonzero where a key counts."""
    (batch, n, _), keys = mask.shape, new_key_mask(mask)
    launch(layerprof_key_mask, (batch * n,), mask, *keys, n, padded(n), *mask.stride())
    return keys
