"""A kernel author's script: a tuned Triton kernel in an autograd function, and no main guard."""

import os

import torch
import triton
import triton.language as tl
from triton.language import constexpr

import layerprof
from layerprof.backends.plain import attention_core

ON_GPU = torch.cuda.is_available()
OVERRUN = int(os.environ.get("PLANTED_OVERRUN", "0"))


@triton.jit
def _load(pointers, inside):
    return tl.load(pointers, inside)


@triton.autotune([triton.Config({"BLOCK": 1024 * n}) for n in range(1, 2 + ON_GPU)], key=["count"])
@triton.jit(do_not_specialize=["count"])
def _copy_kernel(source, target, count, overrun, BLOCK: constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, _load(source + offsets, offsets < count + overrun), offsets < count)


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        copy = torch.empty_like(x)
        _copy_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](
            x, copy, x.numel(), OVERRUN
        )
        return copy

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def mine(q, k, v, bias, mask):
    return attention_core(q, k, v, Copy.apply(bias), mask)


layerprof.register_backend("mine", "attn", mine, kernels="^_copy_kernel$")
results = layerprof.run(
    "triangle-attention-core",
    seq=9,
    source="builtin",
    variant=["torch", "mine"],
    precision="fp32",
    effort="quick",
)
print(*(row.status for row in results), *results[1].kernels.get("mine", []))
