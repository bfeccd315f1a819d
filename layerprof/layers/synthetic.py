"""Random weights and masks, under which a wrong kernel cannot pass."""

from typing import TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)
_MASKED_SHARE = 0.15


@torch.no_grad()
def randomize(module: Module, seed: int | None = None) -> Module:
    """Gives every parameter, norms and biases too, random values that keep activations near 1.

    A freshly initialised block is the identity, with most gradients zero, so any kernel would seem
    right. The values depend on the names and shapes alone, given a seed.
    """
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    for name, parameter in sorted(module.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator, device="cpu")
        if parameter.ndim > 1:
            parameter.copy_(noise * parameter[0].numel() ** -0.5)
        else:
            parameter.copy_(0.1 * noise + name.endswith("weight"))
    return module


def token_mask(kind: str, batch: int, seq: int, device: torch.device | str) -> Tensor:
    """[B, N], with 1 where a token is real."""
    mask = torch.full((batch, seq), float(kind != "empty"))
    hidden = min(seq - 1, max(1, round(_MASKED_SHARE * seq)))
    if kind == "padded":
        for item, row in enumerate(mask):  # each item of a batch has its own length
            row[max(1, seq - hidden - item) :] = 0
    elif kind == "holes":
        for row in mask:
            row[torch.randperm(seq)[:hidden]] = 0
    return mask.to(device)


def pair_mask(tokens: Tensor) -> Tensor:
    return tokens[:, :, None] * tokens[:, None, :]
