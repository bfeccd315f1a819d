"""Triangle attention through trifast's Triton kernels."""

from functools import partial

import torch
from torch import Tensor

from layerprof.backends.backend import Backend, require
from layerprof.backends.plain import use_core
from layerprof.measuring.contender import Proof
from layerprof.spec.errors import Unavailable


@torch.compiler.disable  # Inductor compiles the kernels anew, and in torch 2.11 fails to
def _attend(*arguments: Tensor) -> Tensor:
    from trifast import triangle_attention

    return triangle_attention(*arguments)


def _core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    if (width := q.shape[-1]) < 16 or width & (width - 1):
        raise Unavailable("trifast needs a head_dim that is a power of two, from 16 up")
    # Heads come before rows, and its mask is true where a key is left out. Its backward pass
    # saves these as given and needs them contiguous.
    q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in (q, k, v))
    left_out = (~mask[:, :, 0, 0]).contiguous()
    return _attend(q, k, v, bias[:, 0].contiguous(), left_out).transpose(1, 2)


ATTENTION = Backend(
    partial(use_core, _core),
    (Proof("trifast", r"^_fwd(_\d+)?$", "no kernel of that library was launched"),),
    partial(require, "trifast", "pip install trifast"),
)
