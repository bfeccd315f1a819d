"""A pass of an operation, worked out once for its shapes and then replayed.

At short lengths the host decides a step's time. A replay only allocates buffers and launches
kernels that are compiled already, on addresses. Each buffer lives from its first use to its last.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from layerprof.kernels.launching import Step, recording

# Given the buffers and their addresses, by slot, and the stream.
Replay = Callable[[list[Any], list[int], int], None]


class _View(NamedTuple):
    slot: int
    tensor: Tensor  # without memory

    def of(self, buffers: list[Tensor]) -> Tensor:
        buffer, like = buffers[self.slot], self.tensor
        start = buffer.storage_offset() + like.storage_offset()
        return buffer.as_strided(like.shape, like.stride(), start)

    def place(self) -> tuple[int, int]:
        return self.slot, int(self.tensor.storage_offset()) * self.tensor.itemsize


def _is_group(argument: object) -> bool:
    return type(argument) is tuple and any(isinstance(item, Tensor) for item in argument)


def _on_tensors(step: Step, view: Callable[[Tensor], _View]) -> Replay:
    leaves, nesting = tree_flatten(step.arguments)
    views = [view(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def replay(buffers: list[Any], _: list[int], __: int) -> None:
        found = [leaf.of(buffers) if isinstance(leaf, _View) else leaf for leaf in views]
        step.run(*tree_unflatten(found, nesting))

    return replay


def _on_addresses(step: Step, view: Callable[[Tensor], _View], device: torch.device) -> Replay:
    kernel, given = step.function, list(enumerate(step.arguments))
    with torch.cuda.device(device):
        compiled = kernel.run(*step.arguments, grid=step.grid, warmup=True, **step.options)
        launcher = compiled.run  # which also loads it
    grid = (*step.grid, 1, 1)[:3]
    fixed = [*step.arguments, *(step.options[name] for name in kernel.arg_names[len(given) :])]
    singles = [(i, *view(tensor).place()) for i, tensor in given if isinstance(tensor, Tensor)]
    groups = [(i, [view(t).place() for t in group]) for i, group in given if _is_group(group)]

    def replay(_: list[Any], addresses: list[int], stream: int) -> None:
        values = fixed.copy()
        for index, slot, offset in singles:
            values[index] = addresses[slot] + offset
        for index, places in groups:
            values[index] = tuple([addresses[slot] + offset for slot, offset in places])
        # Through `compiled`, because Triton unloads a kernel that nothing refers to.
        loaded = compiled.function, compiled.packed_metadata
        launcher(*grid, stream, *loaded, None, None, None, *values)  # without Triton's hooks

    return replay


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Plan:
    def __init__(
        self, function: Callable[[], Sequence[Tensor]], inputs: list[Tensor], device: torch.device
    ) -> None:
        """`function` reads the `inputs`, which have no memory. Its results are whole buffers."""
        with recording() as steps:
            results = function()
        slots = {_storage(tensor): slot for slot, tensor in enumerate(inputs)}
        shapes = {_storage(tensor): tensor.shape for tensor in results}
        starting: list[list[Any]] = [[] for _ in steps]
        last_uses = {}
        for number, step in enumerate(steps):
            for tensor in filter(torch.is_tensor, tree_leaves(step.arguments)):
                if (storage := _storage(tensor)) not in slots:
                    slots[storage] = len(slots)
                    flat = tensor.untyped_storage().nbytes() // tensor.itemsize
                    starting[number].append(
                        (slots[storage], shapes.get(storage, flat), tensor.dtype)
                    )
                last_uses[slots[storage]] = number
        self._results, self._new = [slots[_storage(t)] for t in results], len(slots) - len(inputs)
        ending = [
            [slot for slot, last in last_uses.items() if last == n and slot not in self._results]
            for n in range(len(steps))
        ]
        self._device = device if device.type == "cuda" else None

        def view(tensor: Tensor) -> _View:
            return _View(slots[_storage(tensor)], tensor)

        def prepare(step: Step) -> Replay:
            is_compiled = step.grid and self._device
            return _on_addresses(step, view, device) if is_compiled else _on_tensors(step, view)

        with ThreadPoolExecutor() as threads:  # so that new kernels compile side by side
            self._steps = list(zip(starting, threads.map(prepare, steps), ending, strict=True))

    def run(self, inputs: list[Tensor], addresses: list[int]) -> list[Tensor]:
        """The inputs are contiguous, aligned to 16 bytes, and on the current device."""
        buffers: list[Any] = inputs + [None] * self._new
        addresses, new_empty = addresses + [0] * self._new, inputs[0].new_empty
        stream = torch._C._cuda_getCurrentRawStream(self._device.index) if self._device else 0
        for starting, replay, ending in self._steps:
            for slot, shape, dtype in starting:
                buffers[slot] = new_empty(shape, dtype=dtype)
                addresses[slot] = buffers[slot].data_ptr()
            replay(buffers, addresses, stream)
            for slot in ending:
                buffers[slot] = None
        return [buffers[slot] for slot in self._results]
