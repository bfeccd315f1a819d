"""Times candidate tiles for each fused kernel on a GPU, fastest first, for kernels/tiles.py.

Candidates are compiled side by side into Triton's cache, and then timed one after another.
"""

import argparse
import multiprocessing
from collections import defaultdict
from itertools import zip_longest

import torch

from layerprof.kernels import tiles
from layerprof.kernels.tiles import Tiles
from layerprof.kernels.triangle_attention import triangle_attention

CANDIDATES = {
    "forward": [
        Tiles(64, 64, stages=2, registers=96),
        Tiles(64, 64, registers=96),
        Tiles(64, 64),
        Tiles(64, 32, registers=80),
        Tiles(64, 32, 2, registers=128),
        Tiles(128, 64, warps=8, registers=128),
    ],
    "keys": [
        Tiles(32, 64, registers=96),
        Tiles(32, 64, stages=4, registers=96),
        Tiles(32, 64),
        Tiles(64, 64, registers=128),
        Tiles(64, 128, warps=8, registers=128),
    ],
    "queries": [
        Tiles(64, 32, 2, registers=168),
        Tiles(64, 32, 2, registers=128),
        Tiles(64, 32, 2, stages=4, registers=168),
        Tiles(64, 32, 4),
        Tiles(64, 64, 2),
    ],
    "project": [(128, 4, 3), (128, 8, 3), (128, 8, 2), (64, 4, 3), (64, 4, 2), (256, 8, 3)],
    "project backward": [(64, 4, 3), (64, 8, 3), (64, 4, 2), (128, 8, 3), (32, 4, 3), (64, 8, 2)],
    "gate": [(64, 4, 2), (64, 8, 2), (128, 8, 2), (64, 4, 1), (32, 4, 2), (32, 4, 1)],
    "gate backward": [(64, 4, 2), (64, 8, 2), (128, 8, 2), (64, 8, 1), (32, 4, 2), (32, 4, 1)],
}
KERNELS = {
    "layerprof_attention_forward": "forward",
    "layerprof_attention_keys_backward": "keys",
    "layerprof_attention_queries_backward": "queries",
    "layerprof_project": "project",
    "layerprof_project_backward": "project backward",
    "layerprof_gate": "gate",
    "layerprof_gate_backward": "gate backward",
}
# The kernels do not affect one another, so each round tries a candidate for every one of them.
ROUNDS = [dict(zip(CANDIDATES, row, strict=True)) for row in zip_longest(*CANDIDATES.values())]


def use(choices) -> None:
    for name, choice in choices.items():
        table = tiles.CORE if name in tiles.CORE else tiles.POSITIONS
        table[name] = (choice or CANDIDATES[name][0], table[name][1])


def training_step(n: int):
    with torch.device("cuda"):
        z, norm = torch.randn(1, n, n, 128, requires_grad=True), torch.randn(2, 128)
        weights = [(torch.randn(rows, 128) / 11).bfloat16() for rows in (516, 128)]
        masks = torch.ones(1, n, n), torch.ones(1, n, 1, 1)

    def step():
        triangle_attention(z, *norm, *weights, *masks, 4, True, 1e-5)[0].backward(z.detach())
        z.grad = None

    return step


def compile_round(choices) -> bool:
    use(choices)
    try:
        training_step(16)()
    except Exception as error:
        print(f"{choices} failed: {str(error)[:200]}")
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq", type=int, default=768)
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(len(ROUNDS)) as pool:
        compiles = pool.map(compile_round, ROUNDS)
    step, found = training_step(options.seq), defaultdict(list)
    for choices in (choices for choices, ok in zip(ROUNDS, compiles, strict=True) if ok):
        use(choices)
        step()
        with torch.profiler.profile() as profiler:
            for _ in range(3):
                step()
        for event in profiler.key_averages():
            if (name := KERNELS.get(event.key)) and choices[name]:
                found[name].append((event.device_time / 1000, choices[name]))
    for name, times in found.items():
        print(name)
        for ms, choice in sorted(times, key=lambda pair: pair[0]):
            print(f"  {ms:.3f} ms  {tuple(choice)}")


if __name__ == "__main__":
    main()
