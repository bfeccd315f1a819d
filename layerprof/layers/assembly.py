"""What the catalogue's layers share: a stack of blocks, and the step from module to Workload."""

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

# From this many input values up, the reference recomputes each sub-layer in its backward pass.
_RECOMPUTE_FROM = 800 * 800 * 128


def chunk_rows(chunk: int | str, seq: int, training: bool) -> int | None:
    if chunk == "auto":  # the rule of Boltz's own stack
        return None if training else 128 if seq > 384 else 512
    return chunk if isinstance(chunk, int) else None


class Stack(nn.Module):
    """Blocks in sequence. The first `streams` arguments pass through them; the rest are masks."""

    def __init__(
        self, blocks: Iterable[nn.Module], streams: int, recompute: bool, chunk: int | str
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(blocks)
        self.streams, self.recompute, self.chunk = streams, recompute, chunk

    def forward(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        streams, masks = arguments[: self.streams], arguments[self.streams :]
        rows = chunk_rows(self.chunk, masks[0].shape[1], self.training)
        for block in self.layers:
            if self.recompute and self.training:  # reentrant, as in Boltz
                outputs = checkpoint(block, *streams, *masks, rows, use_reentrant=True)
            else:
                outputs = block(*streams, *masks, rows)
            streams = outputs if self.streams > 1 else (outputs,)
        return streams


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
