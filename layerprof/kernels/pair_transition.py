"""The transition of a narrow stream with many positions, such as the pairs or the MSA.

Its tensors are x [..., C], the norm's weight and bias, and the weights of fc1, fc2 and fc3.
`transition` in `backends.plain` is the plain reference. Backward keeps only the normed x.
"""

from collections.abc import Sequence

from torch import Tensor

from layerprof.kernels.launching import over_positions
from layerprof.kernels.operation import Call, Operation
from layerprof.kernels.programs import transitions
from layerprof.kernels.tiles import blocks
from layerprof.kernels.weights import WeightGradients, Weights

# Backward writes the hidden units and their gradients, which would be the block's peak. So it takes
# x in two pieces, where that is large enough for the launches not to matter.
_SMALLEST_SPLIT = 2**17


def _forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    x, (folded, lifts) = tensors[0], Weights.of(tensors[1:]).fold(call.dtype)
    units, width = tensors[3].shape
    out, count = call.new_output(x, tensors[1]), x.numel() // width
    norm = call.new_norm_records(x, count, call.dtype)
    over_positions(
        transitions.layerprof_transition, count, width, x, call.eps, folded, lifts, call.residual,
        out, *norm, count, width, units, columns=units,
    )  # fmt: skip
    return out, folded, lifts, *norm


def _piece_backward(
    piece: Sequence[Tensor], folded: Tensor, lifts: Tensor, call: Call, gradients: WeightGradients
) -> None:
    lifted, factors, d_out, d_x = piece
    (count, width), units = lifted.shape, folded.shape[1] // 3
    d_update, hidden, d_projected = (
        folded.new_empty((count, columns)) for columns in (width, units, 2 * units)
    )
    over_positions(
        transitions.layerprof_transition_backward, count, width, lifted, factors, folded, lifts,
        d_out, call.if_residual(d_out), d_update, hidden, d_projected, d_x, count, width, units,
        columns=units,
    )  # fmt: skip
    gradients.add((d_projected, lifted), (hidden, d_update))


def _backward(
    tensors: Sequence[Tensor], call: Call, kept: Sequence[Tensor], d_out: Tensor
) -> Sequence[Tensor]:
    (folded, lifts, lifted, factors), d_x = kept, call.new_input_gradient(d_out)
    pieces: list[Sequence[Tensor]] = [(lifted, factors, d_out, d_x)]
    if (count := len(lifted)) > _SMALLEST_SPLIT:
        rows = lifted, factors, d_out.view_as(lifted), d_x.view_as(lifted)
        half = 16 * blocks(count, 32)  # so that the second piece is aligned too
        pieces = list(zip(*(tensor.split(half) for tensor in rows), strict=True))
    gradients = WeightGradients(Weights.of(tensors), folded, lifts, count, len(pieces))
    for piece in pieces:
        _piece_backward(piece, folded, lifts, call, gradients)
    return d_x, gradients.totals()


pair_transition = Operation("pair_transition", _forward, _backward, stacks=[5])
