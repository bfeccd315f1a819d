import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.gpu
if torch.cuda.is_available():
    globals().update(
        (name, value)
        for name, value in runpy.run_path(str(Path(__file__).with_name("cases.py"))).items()
        if name.startswith("test_") or name == "poisoned_buffers"
    )


def test_offsets_past_32_bits():
    import layerprof
    from layerprof.layers.builtin import PairformerBlock

    n, kept = 3000, 40
    block = layerprof.randomize(PairformerBlock(384, 128, 16, 0.0, 32, 4), seed=0).cuda()
    s, z = (torch.randn(1, n, *rest, device="cuda") for rest in ((384,), (n, 128)))
    mask = torch.zeros(1, n, device="cuda")
    mask[:, -kept:] = 1  # the far corner, which plain PyTorch can check alone
    gradients = torch.randn_like(s[:, -kept:]), torch.randn_like(z[:, -kept:, -kept:])

    def corners(s, z):
        return s[:, -kept:], z[:, -kept:, -kept:]

    def step(s, z, mask, autocast):
        inputs = s.detach().requires_grad_(), z.detach().requires_grad_()
        with torch.autocast("cuda", torch.bfloat16, autocast):
            outputs = checkpoint_each(block, *inputs, mask, mask[:, :, None] * mask[:, None])
        of_inputs = torch.autograd.grad(corners(*outputs), inputs, gradients)
        return *corners(*outputs), *corners(*of_inputs)

    expected = step(*corners(s, z), mask[:, -kept:], autocast=False)
    layerprof.accelerate(block)
    for ours, exact in zip(step(s, z, mask, autocast=True), expected, strict=True):
        assert (ours - exact).norm() < 0.015 * exact.norm()


def checkpoint_each(block, *arguments):
    """Recomputes each sub-layer in backward, so that the test leaves room on the card."""
    for layer in block.children():
        if getattr(layer, "adds_residual", False):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return block(*arguments)
