"""Compiles the fused kernels for several GPUs, on any machine, and prints what each needs.

Exits 1 if one needs more shared memory than its card has, or compiles again for a new length.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from layerprof.kernels.triangle_attention import triangle_attention

SHARED_KIB = {80: 163, 89: 99, 90: 227}  # for one block, by compute capability


class Compiler:
    """Stands in for the CUDA driver, and turns each launch into a compilation."""

    def __init__(self) -> None:
        self.capability, self.compiled = 0, {}

    def get_current_device(self):
        return self.capability  # Triton keeps one cache for each device

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launch(self, kernel, *args, **options):
        compiled = kernel.run(*args, grid=(1,), warmup=True, **options)
        self.compiled[compiled.hash] = compiled


def registers_and_spills(kernel) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def training_step(n: int, width: int, heads: int, head_dim: int, starting: bool) -> None:
    inner, half = heads * head_dim, partial(torch.zeros, dtype=torch.bfloat16)
    z, norm = torch.zeros(1, n, n, width, requires_grad=True), torch.zeros(2, width)
    weights = half(4 * inner + heads, width), half(width, inner)
    masks = torch.ones(1, n, n), torch.ones(1, n, 1, 1)
    triangle_attention(z, *norm, *weights, *masks, heads, starting, 1e-5)[0].backward(z.detach())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, nargs="+", default=list(SHARED_KIB))
    parser.add_argument("--sizes", nargs="+", default=["128,4,32", "256,4,64"], help="C,H,D")
    options = parser.parse_args()
    driver.set_active(compiler := Compiler())
    JITFunction.__getitem__ = lambda kernel, _: partial(compiler.launch, kernel)
    failed = False
    for compiler.capability in options.capability:
        for sizes in options.sizes:
            compiler.compiled.clear()
            for n, starting in ((16, True), (1, False), (131, False)):
                torch.use_deterministic_algorithms(False)
                training_step(n, *map(int, sizes.split(",")), starting)
            names = [kernel.name for kernel in compiler.compiled.values()]
            failed |= len(names) != len(set(names))
            torch.use_deterministic_algorithms(True)
            training_step(16, *map(int, sizes.split(",")), True)
            for kernel in compiler.compiled.values():
                kib = kernel.metadata.shared / 1024
                failed |= kib > SHARED_KIB[compiler.capability]
                registers, spilled = registers_and_spills(kernel)
                print(
                    f"sm_{compiler.capability} {sizes:9} {kernel.name:38} {kib:4.0f} KiB shared, "
                    f"{registers:3} registers, {spilled} bytes spilled"
                )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
