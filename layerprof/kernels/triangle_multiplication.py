"""The whole triangle multiplication as one operation. cuBLAS does the contraction.

Its tensors are z [B, N, N, C]; the first norm's weight and bias; the weights of p_in, g_in and
g_out; the second norm's; and p_out's. `triangle_multiplication` in `backends.plain` is the plain
reference. Backward keeps both factors, and z and the product as their norms left them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels.launching import over_positions, perform
from layerprof.kernels.operation import Call, Operation
from layerprof.kernels.programs import multiplication_front as front
from layerprof.kernels.programs import multiplication_tail as tail
from layerprof.kernels.tiles import plane_side
from layerprof.kernels.weights import WeightGradients, Weights


class _Layout:
    def __init__(self, z: Tensor) -> None:
        batch, n, _, self.width = z.shape
        side = plane_side(n)
        self.count, self.planes = batch * side**2, (self.width * batch, side, side)
        self.sizes = n, side, self.count, self.width

    def launch(self, kernel: Any, *arguments: Any) -> None:
        over_positions(kernel, self.count, self.width, *arguments, *self.sizes, columns=self.width)


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.bmm(a, b, out=out)


def _forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    z, (folded, lifts) = tensors[0], Weights.of(tensors[1:]).fold(call.dtype)
    shape = _Layout(z)
    edges, product = folded.new_empty((2, *shape.planes)), folded.new_empty(shape.planes)
    norm, out_norm = (call.new_norm_records(z, shape.count, call.dtype) for _ in range(2))
    shape.launch(front.layerprof_edges, z, call.eps, folded, lifts, call.mask, edges, *norm)
    a, b = edges.unbind()
    perform(_multiply, *((a.mT, b) if call.transposed else (a, b.mT)), product)
    out = call.new_output(z, tensors[1])
    shape.launch(
        tail.layerprof_triangles, z, call.eps, folded, lifts, product, call.draws, call.rate,
        call.if_residual(z), out, *out_norm,
    )  # fmt: skip
    return out, folded, lifts, edges, *norm, *out_norm


def _contract_backward(edges: Tensor, d_product: Tensor, incoming: bool) -> Tensor:
    d_edges = torch.empty_like(edges)
    (a, b), (d_a, d_b) = edges.unbind(), d_edges.unbind()
    perform(_multiply, *((b, d_product.mT) if incoming else (d_product, b)), d_a)
    perform(_multiply, *((a, d_product) if incoming else (d_product.mT, a)), d_b)
    return d_edges


def _backward(
    tensors: Sequence[Tensor], call: Call, kept: Sequence[Tensor], d_out: Tensor
) -> Sequence[Tensor]:
    shape, (folded, lifts, edges, lifted, factors, *out_norm) = _Layout(d_out), kept
    d_projected = folded.new_empty((shape.count, 5 * shape.width))
    d_values, d_product = torch.empty_like(lifted), folded.new_empty(shape.planes)
    shape.launch(
        tail.layerprof_triangles_backward, lifted, *out_norm, folded, lifts, call.draws, call.rate,
        d_out, d_values, d_projected, d_product,
    )  # fmt: skip
    d_edges = _contract_backward(edges, d_product, call.transposed)
    d_z = call.new_input_gradient(d_out)
    shape.launch(
        front.layerprof_edges_backward, lifted, factors, folded, lifts, call.mask, d_edges,
        call.if_residual(d_out), d_projected, d_z,
    )  # fmt: skip
    gradients = WeightGradients(Weights.of(tensors), folded, lifts, shape.count)
    gradients.add((d_projected, lifted), (d_values, out_norm[0]))
    return d_z, gradients.totals()


triangle_multiplication = Operation("triangle_multiplication", _forward, _backward, stacks=[8])
