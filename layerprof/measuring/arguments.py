"""A workload's inputs on the device, and the random gradients that come back to its outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from layerprof.measuring.nested import map_tensors, tensor_paths, tensors_in
from layerprof.measuring.workload import OutputMask

_Slot = tuple[int, torch.Size, torch.dtype, torch.device]  # of an output


def _is_mask(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _copy(tensor: Tensor) -> Tensor:
    if not _is_strided(tensor) or tensor.is_contiguous():
        return tensor.clone()
    if any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        return tensor  # it is expanded, so nothing can write to it
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class Arguments:
    """In training, inputs need gradients as they do inside a model.

    Where the caller marked some with `requires_grad`, those do. Otherwise every floating input
    does, apart from masks, which hold only zeros and ones.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        convert: Callable[[Tensor], Tensor],
        train: bool,
    ) -> None:
        given = tuple(args), dict(kwargs)
        marked = any(tensor.requires_grad for tensor in tensors_in(given))
        placed: dict[Tensor, Tensor] = {}

        def place(tensor: Tensor) -> Tensor:
            if tensor not in placed:
                leaf = convert(tensor.detach())
                leaf = leaf.clone() if leaf.is_inference() else leaf
                if train and leaf.is_floating_point():
                    leaf.requires_grad_(tensor.requires_grad if marked else not _is_mask(leaf))
                placed[tensor] = leaf
            return placed[tensor]

        self.args, self.kwargs = map_tensors(place, given)
        self.tensors = list(placed.values())

    def trainable(self) -> dict[str, Tensor]:
        return {f"input {n}": leaf for n, leaf in enumerate(self.tensors) if leaf.requires_grad}


class Copies:
    """Of nested inputs, as a kernel sees them: with their strides, and one for each tensor."""

    def __init__(self, nested: Any) -> None:
        self._copies = {tensor: _copy(tensor) for tensor in dict.fromkeys(tensors_in(nested))}
        self._versions = [copy._version for copy in self._copies.values()]
        self.nested = map_tensors(self._copies.__getitem__, nested)

    def were_edited(self) -> bool:
        """By value too, since a raw kernel's writes are not counted."""
        return any(
            copy._version != version or (_is_strided(copy) and not torch.equal(copy, original))
            for (original, copy), version in zip(self._copies.items(), self._versions, strict=True)
        )


class Outputs:
    """The masks over a workload's outputs, and gradients for them that every variant shares."""

    def __init__(self, masks: OutputMask, rounding: torch.dtype, seed: int) -> None:
        self._masks = [masks] if isinstance(masks, Tensor) else masks or ()
        self._rounding, self._seed = rounding, seed
        self._gradients: dict[_Slot, Tensor] = {}
        self._unsettled: list[_Slot] = []
        self._paths: list[str] = []

    def order_of(self, returned: Any) -> list[int]:
        """For each output, its place among the tensors of `returned`.

        The first variant sets the order. Others' dicts are read by key, and anything else in order.
        """
        paths = tensor_paths(returned)
        self._paths = self._paths or paths
        places = {path: place for place, path in enumerate(paths)}
        if places.keys() >= set(self._paths):
            return [places[path] for path in dict.fromkeys([*self._paths, *paths])]
        return list(range(len(paths)))

    def name(self, index: int) -> str:
        return self._paths[index] if index < len(self._paths) else f"#{index}"

    def mask(self, index: int, output: Tensor) -> Tensor | None:
        masks = self._masks
        mask = masks(output) if callable(masks) else masks[index] if index < len(masks) else None
        if mask is None:
            return None
        mask = mask.to(output.device, torch.bool)
        return mask.reshape(*mask.shape, *[1] * (output.ndim - mask.ndim))

    def gradient(self, index: int, output: Tensor) -> Tensor:
        slot = index, output.shape, output.dtype, output.device
        if slot not in self._gradients:
            self._draw(slot)
            self._unsettled.append(slot)
        return self._gradients[slot]

    def _draw(self, slot: _Slot) -> None:
        index, shape, dtype, device = slot
        # An unusual seed, so that the gradient is never a copy of a user's random input.
        generator = torch.Generator(device).manual_seed(self._seed + 0x5EED0 + index)
        gradient = torch.randn(shape, device=device, generator=generator)
        if (mask := self.mask(index, gradient)) is not None:
            gradient.masked_fill_(~mask, 0)
        # Rounded first, so that outputs of every dtype receive the same values.
        self._gradients[slot] = gradient.to(self._rounding).to(dtype)

    def settle(self, release_cache: Callable[[], None]) -> None:
        """Draws new gradients again, into memory of their own.

        Made in the middle of a step, they pin its large segments, whose gaps would then hide part
        of what later steps reserve.
        """
        for slot in self._unsettled:
            del self._gradients[slot]
        while self._unsettled:
            release_cache()
            self._draw(self._unsettled.pop())
