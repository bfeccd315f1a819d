"""The Pairformer's blocks: Boltz-2's, with and without the single track, and Boltz-1's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from layerprof.backends import plain
from layerprof.layers import boltz, builtin
from layerprof.layers.assembly import Stack
from layerprof.layers.recipe import Recipe, factory
from layerprof.measuring.workload import Workload

HOME = "pairformer_module.layers.{}"


def _v1_block(
    block: Any, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor, rows: int | None
) -> tuple[Tensor, Tensor]:
    z = plain.pair_block(block, z, pair_mask, rows)
    s = s + block.attention(s, z, mask)
    return s + block.transition_s(s), z


def _two_tracks(
    recipe: Recipe,
    new_block: Callable[..., nn.Module],
    c_z: int,
    c_s: int,
    single_heads: int,
    heads: int,
    head_dim: int,
    dropout: float,
    **stacking: Any,
) -> Workload:
    block = new_block(c_s, c_z, single_heads, dropout, head_dim, heads)
    stack, masks, costs = Stack(block, 2, **stacking), recipe.masks(), recipe.costs
    parts = costs.pair_block(c_z, heads, head_dim) | costs.single_track(c_s, c_z, single_heads)
    inputs = recipe.single(c_s), recipe.pair(c_z), *masks
    return recipe.workload(stack, inputs, masks, parts, HOME)


@factory
def pairformer(recipe: Recipe, **options: Any) -> Workload:
    def new_block(*sizes: Any) -> nn.Module:
        if recipe.source == "builtin":
            return builtin.PairformerBlock(*sizes)
        block = boltz.build("layers.pairformer.PairformerLayer", *sizes, v2=True)
        return boltz.for_weights(recipe.half_weights, block, plain.pairformer_block)

    return _two_tracks(recipe, new_block, **options)


@factory
def pairformer_v1(recipe: Recipe, **options: Any) -> Workload:
    def new_block(*sizes: Any) -> nn.Module:
        block = boltz.build("modules.trunk.PairformerLayer", *sizes)
        return boltz.for_weights(recipe.half_weights, block, _v1_block)

    return _two_tracks(recipe, new_block, **options)


@factory
def pair_block(
    recipe: Recipe, c_z: int, heads: int, head_dim: int, dropout: float, **stacking: Any
) -> Workload:
    sizes = c_z, dropout, head_dim, heads
    if recipe.source == "builtin":
        block: nn.Module = builtin.PairBlock(*sizes)
    else:
        block = boltz.build("layers.pairformer.PairformerNoSeqLayer", *sizes)
        boltz.for_weights(recipe.half_weights, block, plain.pair_block)
    stack, (_, pairs) = Stack(block, 1, **stacking), recipe.masks()
    parts = recipe.costs.pair_block(c_z, heads, head_dim)
    return recipe.workload(stack, (recipe.pair(c_z), pairs), [pairs], parts, HOME, whole=False)
