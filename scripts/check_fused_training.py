"""Whether the fused kernels stay right through depth and through training, on a GPU with Boltz.

Compares the output of 48 blocks with fp32, and trains a small stack with each variant.
"""

import argparse
import copy
from statistics import fmean

import torch
from boltz.model.layers.pairformer import PairformerModule
from targets import Targets

import layerprof

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MOST_ERROR = 1.5  # times plain PyTorch's
targets = Targets()


def stack(blocks, seed=0):
    return layerprof.randomize(PairformerModule(384, 128, blocks, v2=True), seed).to(DEVICE)


def switched(model, variant):
    layerprof.accelerate(model := copy.deepcopy(model), variant)
    return model


def random_inputs(n):
    s, z = (torch.randn(1, n, *rest, device=DEVICE) for rest in ((384,), (n, 128)))
    return s, z, torch.ones(1, n, device=DEVICE), torch.ones(1, n, n, device=DEVICE)


@torch.no_grad()
def depth(n, blocks):
    model, inputs = stack(blocks).eval(), random_inputs(n)
    exact, errors = model(*inputs), {}
    for variant in ("torch", "fused"):
        with torch.autocast(DEVICE, torch.bfloat16):
            outputs = switched(model, variant)(*inputs)
        errors[variant] = [(a - b).norm() / b.norm() for a, b in zip(outputs, exact, strict=True)]
    for name, plain, ours in zip("sz", errors["torch"], errors["fused"], strict=True):
        finding = f"{name} after {blocks} blocks: error {ours:.2e}, {ours / plain:.2f}x plain"
        targets.hold(ours <= MOST_ERROR * plain, finding)


def losses(model, n, steps, seed):
    """Each track learns to mix its input's channels, with dropout, on new data at every step."""
    torch.manual_seed(seed)
    optimizer, found = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(steps):
        inputs = random_inputs(n)
        with torch.autocast(DEVICE, torch.bfloat16):
            outputs = model(*inputs)
        pairs = zip(outputs, inputs, strict=False)
        loss = sum((out - x - x.roll(1, -1).tanh()).square().mean() for out, x in pairs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


def training(n, steps, seeds):
    """Rounding sends each run its own way, so one seed cannot rank two variants."""
    gaps = {"cueq": [], "fused": []}
    for seed in range(seeds):
        plain = losses(stack(2, seed), n, steps, seed)
        for name, found in gaps.items():
            curve = losses(switched(stack(2, seed), name), n, steps, seed)
            found.append((curve / plain - 1).abs().mean().item())
        said = ", ".join(f"{name} {found[-1]:.2%}" for name, found in gaps.items())
        finding = f"seed {seed}: the loss falls from {plain[0]:.3f} to {plain[-1]:.3f}; gap {said}"
        targets.hold(plain[-1] < plain[0] / 2, finding)
    theirs, ours = map(fmean, gaps.values())
    targets.hold(ours <= theirs, f"mean gap to plain's loss: cueq {theirs:.2%}, fused {ours:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq", type=int, default=128)
    parser.add_argument("--blocks", type=int, default=48)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    depth(options.seq, options.blocks)
    training(options.seq, options.steps, options.seeds)
    targets.exit()
