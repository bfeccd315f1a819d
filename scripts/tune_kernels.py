"""Times candidate tiles for each fused kernel on a GPU, fastest first, for kernels/tiles.py.

Candidates are timed in a block's training step.
A figure is a kernel's microseconds in one step, over all its launches.
"""

import argparse
import math
import multiprocessing
from collections import defaultdict
from functools import partial
from itertools import zip_longest

import torch

from layerprof import accelerate, randomize
from layerprof.backends import fused_modules  # noqa: F401  once, before the processes fork
from layerprof.kernels import tiles
from layerprof.kernels.tiles import Tiles
from layerprof.layers.builtin import PairformerBlock
from layerprof.measuring.precision import PRECISIONS


def around(kernel, *others):
    """Today's choice, and others."""
    name = f"layerprof_{kernel}"
    return name, [(tiles.CORE | tiles.POSITIONS | tiles.WEIGHTS)[name][0], *others]


N = None  # no limit on registers
LINEAR = [(32, 64, 64, 4, 3), (16, 32, 128, 4, 4), (16, 64, 128, 8, 3), (64, 32, 64, 4, 3)]
ATTENTION = [(16, 64, 4, 2), (16, 64, 4, 3), (16, 32, 2, 3), (64, 64, 4, 2)]
CANDIDATES = dict([
    around("attention_forward", Tiles(64, 64, stages=2, registers=96), Tiles(64, 32, 2)),
    around("attention_keys_backward", Tiles(32, 64, stages=4), Tiles(64, 64, registers=128)),
    around("attention_queries_backward", Tiles(64, 32, 4), Tiles(64, 32, 2, registers=128)),
    around("project", (64, 64, 4, 3, N), (128, 64, 8, 3, 128), (64, 32, 4, 4, N)),
    around("edges", (128, 32, 8, 3, 128), (64, 32, 4, 3, N), (64, 16, 4, 3, 96)),
    around("gate", (64, 64, 4, 2, N), (64, 32, 4, 2, 168), (128, 64, 8, 2, 128)),
    around("triangles", (64, 64, 4, 2, 168), (64, 128, 4, 2, N), (64, 32, 4, 3, 128)),
    around("transition", (64, 32, 4, 3, 168), (128, 64, 8, 3, N), (64, 16, 4, 3, 128)),
    around("project_backward", (64, 64, 4, 3, N), (64, 64, 8, 3, 128), (128, 64, 8, 4, N)),
    around("gate_backward", (64, 32, 4, 2, N), (128, 32, 8, 2, 128), (32, 64, 4, 2, N)),
    around("edges_backward", (64, 16, 4, 4, N), (128, 64, 8, 2, N), (128, 16, 8, 4, N)),
    around("triangles_backward", (64, 128, 4, 2, N), (128, 32, 8, 3, N), (64, 16, 4, 4, N)),
    around("transition_backward", (64, 32, 4, 3, N), (64, 16, 4, 3, N)),
    around("pair_bias", (32, 0, 2, 2, N)),
    around("pair_bias_backward", (32, 0, 4, 1, N), (16, 0, 4, 3, N)),
    around("weights_backward", (128, 64, 8, 3), (128, 128, 8, 3)),
    ("layerprof_single_attention", ATTENTION),
    ("layerprof_single_attention_backward", ATTENTION),
    ("layerprof_linear", LINEAR),
    ("layerprof_linear_backward", LINEAR),
])  # fmt: skip
STEPS = 3


def use(choices) -> None:
    for name, choice in choices.items():
        if name in tiles.LINEAR:
            tiles.LINEAR[name] = choice, choice
        elif name in tiles.SINGLE_ATTENTION:
            tiles.SINGLE_ATTENTION[name] = choice
        else:
            (table,) = (t for t in (tiles.CORE, tiles.POSITIONS, tiles.WEIGHTS) if name in t)
            table[name] = choice, table[name][1]


def training_step(n: int, precision: str, variant: str = "fused"):
    torch.manual_seed(0)
    chosen = PRECISIONS[precision]
    block = randomize(PairformerBlock(384, 128, 16, 0.0, 32, 4))
    accelerate(block.to("cuda", chosen.storage), variant)
    like = {"device": "cuda", "dtype": chosen.storage}
    streams = [torch.randn(1, n, *rest, **like, requires_grad=True) for rest in ((384,), (n, 128))]
    masks = torch.ones(1, n, **like), torch.ones(1, n, n, **like)

    def step():
        with chosen.autocast("cuda"):
            outputs = block(*streams, *masks)
        return *outputs, *torch.autograd.grad(
            outputs, [*streams, block.tri_mul_out.p_in.weight], streams
        )

    return step


def check(found, expected, choices) -> None:
    """Triton builds some tiles wrongly."""
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True)]
    if not all(error < 0.03 for error in errors):
        print(f"Wrong: outputs and gradients are off by {errors}\n  with {choices}")


def kernel_times(step) -> dict[str, float]:
    """A linear layer that widens is told from one that narrows by its turn."""
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(STEPS):
            step()
    launches = defaultdict(list)
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        launches[event.name()].append(event.duration_ns() / 1000 / STEPS)
    for name, first_widens in (("layerprof_linear", True), ("layerprof_linear_backward", False)):
        each = launches.pop(name, [])
        launches[f"{name} widening"] = each[not first_widens :: 2]
        launches[f"{name} narrowing"] = each[first_widens::2]
    return {name: sum(each) for name, each in launches.items() if each}


def time_round(options, all_built, turn, choices) -> list[dict[str, float]]:
    """In a process of its own, so that rounds build side by side and a fault loses only one."""
    try:
        use(choices)
        try:
            steps = [training_step(n, options.precision) for n in options.seq]
            check(steps[0](), training_step(options.seq[0], options.precision, "torch")(), choices)
        finally:
            all_built.wait()
        with turn:
            times = [kernel_times(step) for step in steps]
            torch.cuda.empty_cache()
        return times
    except Exception as error:
        print(f"Failed: {str(error)[:200]}\n  with {choices}")
        return [{}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(CANDIDATES))
    parser.add_argument("--seq", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--precision", default="bf16-mixed")
    options = parser.parse_args()
    # The kernels do not affect one another, so each round tries a candidate for every one of them.
    rounds = [
        {name: choice for name, choice in zip(options.kernels, row, strict=True) if choice}
        for row in zip_longest(*map(CANDIDATES.get, options.kernels))
    ]
    context, found = multiprocessing.get_context("fork"), defaultdict(list)
    with context.Manager() as shared, context.Pool(len(rounds)) as pool:
        run = partial(time_round, options, shared.Barrier(len(rounds)), shared.Lock())
        for choices, times in zip(rounds, pool.map(run, rounds, chunksize=1), strict=True):
            for name in times[0]:
                if choice := choices.get(name.split()[0]):
                    found[name].append(([at_length[name] for at_length in times], tuple(choice)))
    for name, timed in found.items():
        print(name, *(f"N={n}" for n in options.seq))
        for times, choice in sorted(timed, key=lambda pair: math.prod(pair[0])):
            print(*(f"{microseconds:8.1f}" for microseconds in times), "", choice)


if __name__ == "__main__":
    main()
