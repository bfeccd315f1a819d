"""Trains a small stack of Boltz-2's Pairformer blocks to denoise pairs, and watches it.

pip install ".[boltz]"
python examples/watch_boltz.py
"""

from importlib.util import find_spec

import torch
from boltz.model.layers.pairformer import PairformerModule

import layerprof

on_gpu = torch.cuda.is_available()
device = "cuda" if on_gpu else "cpu"
lengths = (256, 384) if on_gpu else (16, 32)
use_kernels = on_gpu and find_spec("cuequivariance_torch") is not None

torch.manual_seed(0)
model = PairformerModule(384, 128, num_blocks=4, v2=True, activation_checkpointing=True).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def loss_on_a_batch(length):
    s = torch.randn(1, length, 384, device=device)
    clean = s[:, :, None, :128] + s[:, None, :, :128]
    # Boltz's checkpoints are reentrant, and give no gradients unless an input needs one.
    noisy = (clean + torch.randn_like(clean)).requires_grad_()
    mask = torch.ones(1, length, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
        _, z = model(s, noisy, mask, mask[:, :, None] * mask[:, None], use_kernels=use_kernels)
    return torch.nn.functional.mse_loss(z, clean)


with layerprof.watch(model, every=3) as profile:
    for step in range(18):
        optimizer.zero_grad()
        loss = loss_on_a_batch(lengths[step % 2])
        loss.backward()
        optimizer.step()
        profile.step()

print(f"Last loss: {loss.item():.3f}\n")
print(profile)
