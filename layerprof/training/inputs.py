"""The tensors in a call's arguments, and the sequence length that they show."""

from collections.abc import Mapping

import torch

from layerprof.measuring.nested import tensors_in

_TOKEN_MASKS = ("token_pad_mask", "token_mask")
_PLAIN = frozenset({bool, int, float, str, type(None)})


def tensors_of(values: object) -> list[torch.Tensor]:
    try:
        return tensors_in(values)
    except RecursionError:  # a structure that holds itself must not end someone's training
        return []


def arguments(args: tuple, kwargs: dict[str, object]) -> list[object]:
    """Without the flags and sizes, which cost more to search than the tensors do."""
    return [value for value in (*args, *kwargs.values()) if type(value) not in _PLAIN]


def is_sequence_first(model: torch.nn.Module) -> bool:
    """PyTorch's own transformers and recurrent layers take (N, batch, channels) by default."""
    if not type(model).__module__.startswith("torch.nn"):
        return False
    declared = (module.batch_first for module in model.modules() if hasattr(module, "batch_first"))
    return not next(declared, True)


def shapes_and_length(
    inputs: list[object], sequence_first: bool
) -> tuple[tuple[torch.Size, ...], int | None]:
    """The length is a token mask's, or else the first (..., N, channels) or ids (..., N)."""
    batches = [value for value in inputs if isinstance(value, Mapping)]
    masks = tensors_of([batch.get(key) for batch in batches for key in _TOKEN_MASKS])
    tensors = [tensor for tensor in tensors_of(inputs) if not tensor.is_nested]
    lengths = [mask.shape[-1] for mask in masks if mask.ndim]
    lengths += [len(it) for it in tensors if sequence_first and it.ndim == 3]
    lengths += [it.shape[-2 if it.is_floating_point() else -1] for it in tensors if it.ndim > 1]
    return tuple(tensor.shape for tensor in tensors), next(iter(lengths), None)
