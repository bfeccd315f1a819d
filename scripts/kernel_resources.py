"""Compiles the fused kernels for several GPUs, on any machine, and prints what each needs.

Exits 1 if one needs more shared memory than its card has, compiles again for a new length, or is
assembled wrongly.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from layerprof.backends import fused_modules, plain
from layerprof.backends.swapping import find_backend, install
from layerprof.kernels import tiles
from layerprof.kernels.operation import plan_for
from layerprof.layers.builtin import PairformerBlock
from layerprof.spec.variants import OPERATIONS

SHARED_KIB = {80: 163, 89: 99, 90: 227}  # for one block, by compute capability


class Compiler:
    """Stands in for the CUDA driver, and turns each launch into a compilation."""

    def __init__(self) -> None:
        self.capability, self.compiled, self._run = 0, {}, JITFunction.run

    def get_current_device(self):
        return self.capability  # Triton keeps one cache for each device

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launch(self, kernel, *args, **options):
        compiled = self._run(kernel, *args, **options | {"warmup": True})
        self.compiled[compiled.hash] = compiled


def dump(kernel, what: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        command, beside = [tool, f"--dump-{what}", cubin], {"PATH": str(tool.parent)}
        return subprocess.run(
            command, env=beside, capture_output=True, text=True, check=True
        ).stdout


def registers_and_spills(kernel) -> tuple[int, int]:
    usage = re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "resource-usage"))
    return tuple(map(int, usage.groups()))


def reads_unset_register(kernel) -> bool:
    """The sign of a fault in ptxas 12.8, which then takes a product's operand from nowhere."""
    code = dump(kernel, "sass") if "wgmma" in kernel.asm["ptx"] else ""
    written = set()
    for name, target, sources in re.findall(r"(\S+) (?:U?P\w, )?UR(\d+), ([^;]*);", code):
        if name.startswith("UIADD3") and set(re.findall(r"UR(\d+)", sources)) - written:
            return True
        written |= {target, str(int(target) + (".64" in name or "WIDE" in name))}
    return False


def training_steps(sizes: str, lengths: list[int]) -> None:
    width, heads, head_dim = map(int, sizes.split(","))
    block = PairformerBlock(384, width, 16, 0.25, head_dim, heads)
    install(block, {operation: find_backend(operation, "fused") for operation in OPERATIONS})
    for n in lengths:
        s, z, mask = torch.zeros(1, n, 384), torch.zeros(1, n, n, width), torch.ones(1, n)
        with torch.autocast("cpu", torch.bfloat16):
            z = plain.pair_block(block, z.requires_grad_(), torch.ones(1, n, n))
        s = block.attention(s, z, mask, block.pre_norm_s, residual=True)
        block.transition_s(s, residual=True).sum().backward()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, nargs="+", default=list(SHARED_KIB))
    parser.add_argument("--sizes", nargs="+", default=["128,4,32", "256,4,64"], help="C,H,D")
    options = parser.parse_args()
    driver.set_active(compiler := Compiler())
    JITFunction.run = lambda kernel, *args, **options: compiler.launch(kernel, *args, **options)
    fused_modules.INTERPRETED = True  # so that it takes tensors on the CPU
    tiles.card = lambda: (1024 * SHARED_KIB[compiler.capability], 132)
    failed = False
    for compiler.capability, sizes in product(options.capability, options.sizes):
        compiler.compiled.clear()
        plan_for.cache_clear()
        for deterministic in (True, False):
            torch.use_deterministic_algorithms(deterministic)
            training_steps(sizes, [16])
        kernels = list(compiler.compiled.values())
        training_steps(sizes, [1, 37])
        for again in list(compiler.compiled.values())[len(kernels) :]:
            failed = True
            print(f"{again.name} compiled again for a new length", file=sys.stderr)
        for kernel in kernels:
            kib = kernel.metadata.shared / 1024
            failed |= kib > SHARED_KIB[compiler.capability]
            if reads_unset_register(kernel):
                failed = True
                print(f"{kernel.name} was assembled wrongly for {sizes}", file=sys.stderr)
            registers, spilled = registers_and_spills(kernel)
            print(
                f"sm_{compiler.capability} {sizes:9} {kernel.name:38} {kib:4.0f} KiB shared, "
                f"{registers:3} registers, {spilled} bytes spilled"
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
