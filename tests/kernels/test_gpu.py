import runpy
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.gpu
if torch.cuda.is_available():
    globals().update(
        (name, value)
        for name, value in runpy.run_path(str(Path(__file__).with_name("cases.py"))).items()
        if name.startswith("test_") or name == "poisoned_buffers"
    )


def test_offsets_past_32_bits():
    from layerprof.backends import fused, plain
    from layerprof.layers.builtin import TriangleAttention
    from layerprof.layers.synthetic import randomize

    n, kept = 3000, 40
    module = randomize(TriangleAttention(128, 32, 4), seed=0).cuda()
    z = torch.randn(1, n, n, 128, device="cuda", requires_grad=True)
    mask = torch.zeros(1, n, n, device="cuda")
    mask[:, -kept:, -kept:] = 1  # the far corner, which plain PyTorch can check alone
    corner = z.detach()[:, -kept:, -kept:].clone().requires_grad_()
    gradient = torch.randn_like(corner)
    expected = plain.triangle_attention(module, corner)
    expected.backward(gradient)
    with torch.autocast("cuda", torch.bfloat16):
        found = fused._attention(module, z, mask)[:, -kept:, -kept:]
    found.backward(gradient)
    for ours, exact in ((found, expected), (z.grad[:, -kept:, -kept:], corner.grad)):
        assert (ours - exact).norm() < 0.015 * exact.norm()
