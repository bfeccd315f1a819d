"""What the catalogue's layers share: a stack of blocks, and the step from module to Workload."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from layerprof.backends import lean
from layerprof.backends.swapping import twin
from layerprof.layers.costs import total
from layerprof.layers.synthetic import randomize
from layerprof.measuring.workload import Cost, Workload
from layerprof.spec.variants import PLAIN

CHUNK_ABOVE = 384  # the length past which Boltz chunks finely in inference
# From this many input values up, the reference recomputes each sub-layer in its backward pass.
_RECOMPUTE_FROM = 800 * 800 * 128


def chunk_rows(chunk: int | str, seq: int, training: bool) -> int | None:
    if chunk == "auto":  # the rule of Boltz's own stack
        return None if training else 128 if seq > CHUNK_ABOVE else 512
    return chunk if isinstance(chunk, int) else None


class Stack(nn.Module):
    """Copies of a block in sequence.

    The first `streams` arguments pass through them; the rest are masks.
    """

    def __init__(
        self, block: nn.Module, streams: int, blocks: int, checkpoint: bool, chunk: int | str
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList([block, *(copy.deepcopy(block) for _ in range(blocks - 1))])
        self.streams, self.recompute, self.chunk = streams, checkpoint, chunk

    def chunking(self, seq: int) -> tuple[Any, ...]:
        """The block's arguments after the masks."""
        return (chunk_rows(self.chunk, seq, self.training),)

    def forward(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        streams, masks = arguments[: self.streams], arguments[self.streams :]
        others = *masks, *self.chunking(masks[0].shape[1])
        for block in self.layers:
            if self.recompute and self.training:  # reentrant, as in Boltz
                outputs = checkpoint(block, *streams, *others, use_reentrant=True)
            else:
                outputs = block(*streams, *others)
            streams = outputs if self.streams > 1 else (outputs,)
        return streams


class Alone(nn.Module):
    """One sub-layer, under the name that it has in a block.

    `chunking` is told whether this is training, and gives the sub-layer's last argument.
    """

    def __init__(
        self, name: str, part: nn.Module, chunking: Callable[[bool], object] | None = None
    ) -> None:
        super().__init__()
        self.name, self.chunking = name, chunking
        self.add_module(name, part)

    def forward(self, *inputs: Tensor) -> Tensor:
        chunk = [self.chunking(self.training)] if self.chunking else []
        return getattr(self, self.name)(*inputs, *chunk)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _reference(module: nn.Module, parts: Iterable[str], large: bool) -> nn.Module:
    """The same function in less memory, since fp32 needs more than any variant."""
    reference = twin(module, {"attn": lean.ATTENTION})
    if isinstance(reference, Stack):
        reference.recompute = len(reference.layers) > 1
    for path, part in reference.named_modules():
        if large and path.rpartition(".")[2] in parts:
            part.forward = partial(_recomputed, part.forward)
    return reference


def assemble(
    module: nn.Module,
    inputs: Sequence[Tensor],
    output_mask: Sequence[Tensor],
    costs: Mapping[str, Cost] | Cost,
    seed: int,
    repeats: int = 1,
) -> Workload:
    """`costs` is that of each sub-layer of one block, or of a module that has no sub-layers."""
    parts = {} if isinstance(costs, Cost) else {n: total([c], repeats) for n, c in costs.items()}
    cost = costs if isinstance(costs, Cost) else total(parts.values())
    large = max(tensor.numel() for tensor in inputs) >= _RECOMPUTE_FROM
    randomize(module, seed).to(inputs[0].device)
    return Workload(
        variants={PLAIN: module},
        inputs=inputs,
        reference=_reference(module, parts, large),
        output_mask=output_mask,
        flops=cost.flops,
        bytes=cost.bytes,
        parts=parts,
        edits_inputs=False,
    )
