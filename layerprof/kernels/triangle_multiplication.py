"""The whole triangle multiplication as one operation. cuBLAS does the contraction.

Its tensors are z [B, N, N, C], the weight and bias of each norm, and the weights of p_in, g_in,
g_out and p_out. `triangle_multiplication` in `backends.plain` is the plain reference. Backward
keeps z, both factors and their product, and recomputes the rest.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels.launching import Positions, pack, sum_over_positions
from layerprof.kernels.operation import Call, Operation
from layerprof.kernels.programs import multiplication_front as front
from layerprof.kernels.programs import multiplication_tail as tail
from layerprof.kernels.tiles import plane_side


class _Layout:
    def __init__(self, tensors: Sequence[Tensor], call: Call) -> None:
        assert call.mask is not None
        self.z, self.mask = tensors[0], call.mask.contiguous()
        self.norm, self.out_norm = (*tensors[1:3], call.eps), tensors[3:5]
        self.batch, n, _, self.width = self.z.shape
        self.side = plane_side(n)
        self.count = self.batch * self.side**2
        self.sizes = n, self.side, self.count, self.width

    def stage(self, kernel: Any) -> Positions:
        return Positions(kernel, self.z, self.count, self.width)


def _forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    shape, z, weights = _Layout(tensors, call), tensors[0], pack(tensors[5:], call.dtype)
    edges = weights.new_empty((2, shape.width * shape.batch, shape.side, shape.side))
    shape.stage(front.layerprof_edges)(z, *shape.norm, weights, shape.mask, edges, *shape.sizes)
    a, b = edges.unbind()
    product = torch.bmm(a.mT, b) if call.transposed else torch.bmm(a, b.mT)
    kept = (weights, edges, product) if call.keeps else ()
    del edges, a, b  # in inference the output then takes their memory
    out = call.new_output(z, tensors[1])
    shape.stage(tail.layerprof_triangles)(
        z, *shape.norm, weights, product, *shape.out_norm, call.draws, call.rate,
        call.if_residual(z), out, *shape.sizes,
    )  # fmt: skip
    return out, *kept


def _contract_backward(edges: Tensor, d_product: Tensor, incoming: bool) -> Tensor:
    d_edges = torch.empty_like(edges)
    (a, b), (d_a, d_b) = edges.unbind(), d_edges.unbind()
    torch.bmm(*((b, d_product.mT) if incoming else (d_product, b)), out=d_a)
    torch.bmm(*((a, d_product) if incoming else (d_product.mT, a)), out=d_b)
    return d_edges


def _backward(
    tensors: Sequence[Tensor], call: Call, kept: Sequence[Tensor], d_out: Tensor
) -> Sequence[Tensor]:
    shape, z, (weights, edges, product) = _Layout(tensors, call), tensors[0], kept
    d_projected = weights.new_empty((shape.count, 5 * shape.width))
    normed, d_values = (weights.new_empty((shape.count, shape.width)) for _ in range(2))
    stage = shape.stage(tail.layerprof_triangles_backward)
    d_product, out_sums = torch.empty_like(product), stage.new_norm_sums()
    stage(
        z, *shape.norm, weights, product, *shape.out_norm, call.draws, call.rate, d_out, normed,
        d_values, d_projected, d_product, out_sums, *shape.sizes,
    )  # fmt: skip
    d_out_weight = sum_over_positions(d_values, normed)
    d_edges = _contract_backward(edges, d_product, call.transposed)
    del d_values, d_product
    stage = shape.stage(front.layerprof_edges_backward)
    d_z, sums = torch.empty_like(z), stage.new_norm_sums()
    stage(
        z, *shape.norm, weights, shape.mask, d_edges, call.if_residual(d_out), normed, d_projected,
        d_z, sums, *shape.sizes,
    )  # fmt: skip
    d_weights = sum_over_positions(d_projected, normed)
    return d_z, sums.sum(0), out_sums.sum(0), d_weights, d_out_weight


triangle_multiplication = Operation(
    "triangle_multiplication", _forward, _backward, stacks=(1, 2, 2, 3, 1)
)
