"""The transition of a wide stream with few positions, in any precision. Its tensors and its
reference are those of `pair_transition`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerprof.kernels.launching import launch
from layerprof.kernels.operation import Call, Operation
from layerprof.kernels.programs import transitions
from layerprof.kernels.single_layers import linear, linear_backward, norm, norm_backward
from layerprof.kernels.tiles import blocks
from layerprof.kernels.weights import sum_shares

_UNITS_AT_ONCE = 1024


def _over_units(kernel: Any, hidden: Tensor, *tensors: Tensor) -> None:
    grid = (blocks(hidden.numel(), _UNITS_AT_ONCE),)
    launch(kernel, grid, *tensors, hidden.numel(), hidden.shape[1], _UNITS_AT_ONCE)


def _forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    s, (normed, *records) = tensors[0], norm(tensors[0], tensors[1:3], call)
    projected = linear(normed, tensors[3:5])
    hidden = normed.new_empty((normed.shape[0], tensors[3].shape[0]))
    _over_units(transitions.layerprof_transition_units, hidden, projected, hidden)
    out = linear(hidden, tensors[5:], None, call.if_residual(s), call.new_output(s, tensors[1]))
    return out, normed, projected, hidden, *records


def _backward(
    tensors: Sequence[Tensor], call: Call, kept: Sequence[Tensor], d_out: Tensor
) -> Sequence[Tensor]:
    normed, projected, hidden, *records = kept
    d_hidden, d_out_weight = linear_backward(hidden, tensors[4:], d_out)
    d_projected = torch.empty_like(projected)
    kernel = transitions.layerprof_transition_units_backward
    _over_units(kernel, hidden, projected, d_hidden, d_projected)
    d_normed, d_weights = linear_backward(normed, tensors[2:4], d_projected)
    d_s, shares = norm_backward(tensors[0], records, call, d_normed, d_out)
    return d_s, sum_shares((shares,), tensors[0].dtype), d_weights, d_out_weight


single_transition = Operation("single_transition", _forward, _backward, stacks=[2, 2, 1])
