"""What every factory in the catalogue is told, apart from its layer's own options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layerprof.layers.assembly import Alone, assemble
from layerprof.layers.costs import Costs
from layerprof.layers.synthetic import pair_mask, token_mask
from layerprof.layers.weights import load_weights
from layerprof.measuring.precision import PRECISIONS
from layerprof.measuring.workload import Cost, Workload
from layerprof.spec.catalogue import RANDOM


@dataclass(frozen=True)
class Recipe:
    seq: int
    source: str
    batch: int
    mask: str
    precision: str
    device: torch.device
    seed: int
    weights: str
    block: int

    @property
    def costs(self) -> Costs:
        return Costs(self.batch, self.seq, self.precision)

    @property
    def half_weights(self) -> bool:
        return PRECISIONS[self.precision].storage.itemsize == 2

    def masks(self) -> tuple[Tensor, Tensor]:
        """Of tokens and of pairs. Call it after building the module, and before drawing inputs.

        It seeds afresh, because building draws differently for each source.
        """
        torch.manual_seed(self.seed + 1)  # with the weights' seed, inputs would repeat them
        tokens = token_mask(self.mask, self.batch, self.seq, self.device)
        return tokens, pair_mask(tokens)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(self.batch, *shape, device=self.device)

    def single(self, width: int) -> Tensor:
        return self.random(self.seq, width)

    def pair(self, width: int) -> Tensor:
        return self.random(self.seq, self.seq, width)

    def workload(
        self,
        module: Any,
        inputs: Sequence[Tensor],
        output_mask: Sequence[Tensor],
        costs: Mapping[str, Cost],
        home: str,
        whole: bool = True,
    ) -> Workload:
        """`module` is a block or a stack, and `costs` those of one block's sub-layers, by name.

        `home` and `whole` say where a checkpoint keeps the blocks: see `load_weights`.
        """
        blocks = list(getattr(module, "layers", [module]))
        workload = assemble(module, inputs, output_mask, costs, self.seed, len(blocks))
        self._load(blocks, home, whole)
        return workload

    def alone(
        self, module: Alone, inputs: Sequence[Tensor], output_mask: Tensor, cost: Cost, home: str
    ) -> Workload:
        workload = assemble(module, inputs, [output_mask], {module.name: cost}, self.seed)
        self._load(list(module.children()), f"{home}.{module.name}", whole=True)
        return workload

    def _load(self, blocks: Sequence[nn.Module], home: str, whole: bool) -> None:
        if self.weights != RANDOM:
            load_weights(blocks, self.weights, home, self.block, whole)


def factory(build: Callable[..., Workload]) -> Callable[..., Workload]:
    """Turns `build(recipe, **options)` into a function that the catalogue can name."""

    def from_axes(
        seq: int,
        *,
        source: str,
        batch: int,
        mask: str,
        precision: str,
        device: torch.device,
        seed: int,
        weights: str = RANDOM,
        block: int = 0,
        **options: Any,
    ) -> Workload:
        recipe = Recipe(seq, source, batch, mask, precision, device, seed, weights, block)
        return build(recipe, **options)

    return from_axes
