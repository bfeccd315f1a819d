"""Which of a Boltz module's outputs are padding, where right kernels may give any value."""

import inspect
from itertools import chain

from torch import Tensor, nn

from layerprof.layers.synthetic import pair_mask
from layerprof.measuring.nested import tensor_paths, tensors_in
from layerprof.measuring.workload import OutputMask, Workload

_MASKS = "mask", "pair_mask", "token_mask", "token_pad_mask"  # as arguments, or among `feats`


def real_tokens(module: nn.Module, workload: Workload) -> OutputMask:
    _, *names = inspect.signature(type(module).forward).parameters
    given = dict(zip(names, workload.inputs, strict=False)) | dict(workload.kwargs)
    named = zip(tensor_paths(given), tensors_in(given), strict=True)
    masks = [tensor for path, tensor in named if path.rpartition(".")[2] in _MASKS]

    def mask_of(output: Tensor) -> Tensor | None:
        positions = output.shape[:-1]
        own = (mask for mask in masks if mask.shape == positions)
        of_pairs = (
            pair_mask(m) for m in masks if m.ndim == 2 and (*m.shape, m.shape[1]) == positions
        )
        return next(chain(own, of_pairs), None)

    return mask_of
