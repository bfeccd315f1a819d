"""Times candidate tiles for each fused kernel on a GPU, fastest first, for kernels/tiles.py.

Candidates are timed in a block's training step.
A figure is a kernel's microseconds in one step, over all its launches.
"""

import argparse
import math
import multiprocessing
from collections import defaultdict
from contextlib import contextmanager
from functools import partial, partialmethod
from itertools import product, zip_longest

import torch
from triton.runtime import JITFunction
from triton.runtime.errors import OutOfResources, PTXASError

from layerprof import accelerate, randomize
from layerprof.backends import fused_modules  # noqa: F401  once, before the processes fork
from layerprof.kernels import tiles
from layerprof.kernels.tiles import Tiles
from layerprof.layers.builtin import PairformerBlock
from layerprof.measuring.precision import PRECISIONS


def shapes(*shapes, steps=(32, 64), stages=(2, 3)):
    """Each of `shapes` is (positions, warps, registers)."""
    return [(p, step, w, s, r) for (p, w, r), step, s in product(shapes, steps, stages)]


LIGHT = shapes((64, 4, None), (128, 8, 128), (128, 4, None), (64, 4, 96))
HEAVY = shapes((64, 4, None), (128, 8, None), (64, 4, 168), (32, 4, None), stages=(1, 2))
UNSTEPPED = shapes(
    (64, 4, None), (32, 4, None), (16, 4, None), (32, 2, None), (128, 8, None), (16, 2, None),
    (64, 4, 128), (16, 1, None), steps=[0], stages=(1, 2),
)  # fmt: skip
LINEAR = [
    (down, across, step, warps, 3)
    for down, across, warps in (
        (16, 32, 2), (32, 32, 2), (32, 32, 4), (32, 64, 4), (64, 16, 4), (64, 32, 4), (64, 64, 4),
        (64, 128, 8),
    )
    for step in (32, 64)
]  # fmt: skip
ATTENTION = list(product((16, 32, 64), (32, 64), (2, 4), [2]))
CANDIDATES = {
    "layerprof_attention_forward": [
        Tiles(64, 64, stages=2, registers=96),
        Tiles(64, 64, registers=96),
        Tiles(64, 64),
        Tiles(64, 32, registers=80),
        Tiles(64, 32, 2, registers=128),
        Tiles(128, 64, warps=8, registers=128),
    ],
    "layerprof_attention_keys_backward": [
        Tiles(32, 64, registers=96),
        Tiles(32, 64, stages=4, registers=96),
        Tiles(64, 64, registers=128),
    ],
    "layerprof_attention_queries_backward": [
        Tiles(64, 32, 2, registers=168),
        Tiles(64, 32, 2, registers=128),
        Tiles(64, 32, 4),
    ],
    "layerprof_project": LIGHT,
    "layerprof_edges": LIGHT,
    "layerprof_gate": shapes(
        (64, 4, None), (128, 8, 128), (64, 4, 168), (64, 4, 128), stages=(1, 2)
    ),
    "layerprof_triangles": shapes(
        (64, 4, None), (128, 8, 128), (64, 4, 128), (32, 4, None), stages=(1, 2)
    ),
    "layerprof_transition": shapes((128, 8, None), (128, 8, 128), (64, 4, 168), (256, 16, 128)),
    "layerprof_project_backward": shapes(
        (64, 4, None), (128, 8, None), (64, 8, 128), (32, 4, None)
    ),
    "layerprof_gate_backward": HEAVY,
    "layerprof_edges_backward": HEAVY,
    "layerprof_triangles_backward": HEAVY,
    "layerprof_transition_backward": HEAVY,
    "layerprof_pair_bias": UNSTEPPED,
    "layerprof_pair_bias_backward": UNSTEPPED,
    "layerprof_single_attention": ATTENTION,
    "layerprof_single_attention_backward": ATTENTION,
    "layerprof_linear": LINEAR,
    "layerprof_linear_backward": LINEAR,
}
STEPS = 3


def use(choices) -> None:
    tiles.tiles_for.cache_clear()
    for name, choice in choices.items():
        if name in tiles.LINEAR:
            tiles.LINEAR[name] = choice, choice
        elif name in tiles.SINGLE_ATTENTION:
            tiles.SINGLE_ATTENTION[name] = choice
        else:
            table = tiles.CORE if name in tiles.CORE else tiles.POSITIONS
            table[name] = choice, table[name][1]


@contextmanager
def launches_checked():
    """Names a kernel that faults. One that does not build is left out from then on."""
    run, unbuilt = JITFunction.run, set()

    def launch(kernel, *arguments, wait=False, **options):
        try:
            if kernel.__name__ not in unbuilt:
                run(kernel, *arguments, **options)
        except (OutOfResources, PTXASError):
            unbuilt.add(kernel.__name__)
        if wait:
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                raise RuntimeError(f"{kernel.__name__} faulted with {options}") from error

    JITFunction.run = partialmethod(launch, wait=True)
    yield
    JITFunction.run = launch


def training_step(n: int, precision: str):
    chosen = PRECISIONS[precision]
    block = randomize(PairformerBlock(384, 128, 16, 0.25, 32, 4))
    accelerate(block.to("cuda", chosen.storage))
    like = {"device": "cuda", "dtype": chosen.storage}
    streams = [torch.randn(1, n, *rest, **like, requires_grad=True) for rest in ((384,), (n, 128))]
    masks = torch.ones(1, n, **like), torch.ones(1, n, n, **like)

    def step():
        with chosen.autocast("cuda"):
            outputs = block(*streams, *masks)
        torch.autograd.grad(outputs, streams, streams)

    return step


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
        with launches_checked():
            steps = [training_step(n, options.precision) for n in options.seq]
            try:
                steps[0]()
            finally:
                all_built.wait()
        with turn:
            times = [kernel_times(step) for step in steps]
            torch.cuda.empty_cache()
        return times
    except RuntimeError as error:
        print(f"A round failed: {str(error)[:300]}")
        return [{}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(CANDIDATES))
    parser.add_argument("--seq", type=int, nargs="+", default=[256, 384, 768])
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
