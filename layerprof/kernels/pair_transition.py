"""The transition of a narrow stream with many positions, such as the pairs or the MSA.

Its tensors are x [..., C], the norm's weight and bias, and the weights of fc1, fc2 and fc3.
`transition` in `backends.plain` is the plain reference. Backward keeps only x.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from layerprof.kernels.launching import Positions, pack, sum_over_positions
from layerprof.kernels.operation import Call, Operation
from layerprof.kernels.programs import transitions
from layerprof.kernels.tiles import blocks

# Backward writes seven times x for the weights' gradients, which would be the block's peak. So it
# takes x in up to three pieces, where that is large enough for the launches not to matter.
_MOST_PIECES, _SMALLEST_SPLIT = 3, 2**16


def _forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    x, weights, (hidden, width) = tensors[0], pack(tensors[3:], call.dtype), tensors[3].shape
    out, count = call.new_output(x, tensors[1]), x.numel() // width
    Positions(transitions.layerprof_transition, x, count, hidden)(
        *tensors[:3], call.eps, weights, call.if_residual(x), out, count, width, hidden
    )
    return out, weights


def _piece_backward(
    x: Tensor, d_out: Tensor, d_x: Tensor, tensors: Sequence[Tensor], weights: Tensor, call: Call
) -> list[Tensor]:
    (count, width), units = x.shape, tensors[3].shape[0]
    normed, d_update, hidden, d_projected = (
        weights.new_empty((count, columns)) for columns in (width, width, units, 2 * units)
    )
    stage = Positions(transitions.layerprof_transition_backward, x, count, units)
    sums = stage.new_norm_sums()
    stage(
        x, *tensors[1:3], call.eps, weights, d_out, call.if_residual(d_out), normed, d_update,
        hidden, d_projected, d_x, sums, count, width, units,
    )  # fmt: skip
    factors = (d_projected, normed), (d_update, hidden)
    return [sums.sum(0), *(sum_over_positions(*pair) for pair in factors)]


def _backward(
    tensors: Sequence[Tensor], call: Call, kept: Sequence[Tensor], d_out: Tensor
) -> Sequence[Tensor]:
    x, d_x = tensors[0], torch.empty_like(tensors[0])
    pieces = min(_MOST_PIECES, blocks(x.numel() // x.shape[-1], _SMALLEST_SPLIT))
    split = (tensor.view(-1, x.shape[-1]).chunk(pieces) for tensor in (x, d_out, d_x))
    shares = [
        _piece_backward(piece, incoming, outgoing, tensors, kept[0], call)
        for piece, incoming, outgoing in zip(*split, strict=True)
    ]
    return d_x, *reduce(torch._foreach_add, shares)  # type: ignore[arg-type]


pair_transition = Operation("pair_transition", _forward, _backward, stacks=(1, 2, 2, 1))
