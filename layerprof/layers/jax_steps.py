"""Runs a JAX function under jax.jit as a variant, on the bench's own inputs and gradients."""

import os
from collections.abc import Callable
from typing import Any

import torch

from layerprof.backends.backend import require
from layerprof.measuring.step import Bench, Foreign, Mark, Outcome
from layerprof.measuring.workload import Function
from layerprof.spec.errors import Unavailable


def load_jax(device: torch.device) -> Any:
    # Otherwise JAX takes three quarters of the card at its first use.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax = require("jax", "pip install 'layerprof[tensor-ops]'")
    try:
        jax.devices(device.type)
    except RuntimeError as error:
        cuda = (torch.version.cuda or "").partition(".")[0]
        raise Unavailable(f"jax cannot use this GPU; pip install 'jax[cuda{cuda}]'") from error
    return jax


class Jitted(Foreign):
    """`function` takes arrays and returns one. In training, one program runs both passes."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, bench: Bench) -> Callable[[Mark], Outcome]:
        if bench.precision.mixed:
            raise Unavailable("JAX has no autocast; use --precision bf16, fp16, tf32 or fp32")
        jax, leaves = load_jax(bench.device.torch), bench.arguments.args

        def forward(*inputs: Any) -> list[Any]:
            # JAX multiplies fp32 matrices in TF32 unless it is told not to.
            exact = bench.precision.compute == torch.float32 and not bench.precision.tf32
            with jax.default_matmul_precision("highest" if exact else "default"):
                return [self._function(*inputs)]

        def both_passes(gradient: Any, *inputs: Any) -> list[Any]:
            outputs, backward = jax.vjp(forward, *inputs)
            return [*outputs, *backward([gradient])]

        arrays = [jax.dlpack.from_dlpack(leaf.detach()) for leaf in leaves]
        if bench.train:
            output_like = leaves[0].new_empty(jax.eval_shape(forward, *arrays)[0].shape)
            arrays.insert(0, jax.dlpack.from_dlpack(bench.outputs.gradient(0, output_like)))
        program = jax.jit(both_passes if bench.train else forward)
        bench.device.synchronize()  # JAX reads the inputs from a stream of its own

        def step(mark: Mark) -> Outcome:
            mark()
            results = program(*arrays)
            for result in results:
                result.block_until_ready()
            mark()
            output, *gradients = map(torch.from_dlpack, results)
            return Outcome([output], dict(zip(leaves, gradients, strict=bench.train)))

        return step
