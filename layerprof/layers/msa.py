"""Boltz-2's MSA block, and its two operations between the MSA and the pairs. S is the depth."""

from typing import Any

from torch import Tensor

from layerprof.backends import plain
from layerprof.layers import boltz
from layerprof.layers.assembly import CHUNK_ABOVE, Alone, Stack
from layerprof.layers.recipe import Recipe, factory
from layerprof.layers.synthetic import token_mask
from layerprof.measuring.workload import Workload

HOME = "msa_module.layers.{}"
# Boltz's MSALayer fixes these.
_AVERAGING_HEADS, _AVERAGING_HEAD_DIM, _PRODUCT_WIDTH = 8, 32, 32
# The chunks of Boltz's MSAModule. Its sub-layers ignore them in training.
_PAIR_TRANSITION_CHUNK, _MSA_TRANSITION_CHUNK, _PRODUCT_CHUNK = 64, 32, 4


def _is_chunked(msa_chunk: bool | str, seq: int) -> bool:
    return seq > CHUNK_ABOVE if msa_chunk == "auto" else bool(msa_chunk)


def _msa_mask(recipe: Recipe, tokens: Tensor, depth: int) -> Tensor:
    """[B, S, N]. Sequences are masked in the same way as tokens."""
    return token_mask(recipe.mask, recipe.batch, depth, recipe.device)[..., None] * tokens[:, None]


class MsaStack(Stack):
    chunks_msa = False

    def chunking(self, seq: int) -> tuple[Any, ...]:
        sizes = _PAIR_TRANSITION_CHUNK, _MSA_TRANSITION_CHUNK, _PRODUCT_CHUNK
        chunks = (size if self.chunks_msa else None for size in sizes)
        return self.chunks_msa, *chunks, *super().chunking(seq)


def _msa_block(
    block: Any, z: Tensor, m: Tensor, pair_mask: Tensor, msa_mask: Tensor, *chunking: Any
) -> tuple[Tensor, Tensor]:
    by_head, _, transition_chunk, product_chunk, rows = chunking
    kept = plain.Dropout.drawn(block.msa_dropout * block.training, m).scale(m.dtype)
    m = m + kept * block.pair_weighted_averaging(m, z, pair_mask, by_head)
    m = m + block.msa_transition(m, transition_chunk)
    z = z + block.outer_product_mean(m, msa_mask, product_chunk)
    return plain.pair_block(block.pairformer_layer, z, pair_mask, rows), m


@factory
def msa_block(
    recipe: Recipe,
    c_z: int,
    c_m: int,
    msa_depth: int,
    msa_chunk: bool | str,
    msa_dropout: float,
    heads: int,
    head_dim: int,
    dropout: float,
    **stacking: Any,
) -> Workload:
    block = boltz.build("modules.trunkv2.MSALayer", c_m, c_z, msa_dropout, dropout, head_dim, heads)
    stack = MsaStack(boltz.for_weights(recipe.half_weights, block, _msa_block), 2, **stacking)
    stack.chunks_msa = _is_chunked(msa_chunk, recipe.seq)
    (tokens, pairs), costs = recipe.masks(), recipe.costs
    masks = pairs, _msa_mask(recipe, tokens, msa_depth)
    inputs = recipe.pair(c_z), recipe.random(msa_depth, recipe.seq, c_m), *masks
    parts = {
        "pair_weighted_averaging": costs.pair_weighted_averaging(
            msa_depth, c_m, c_z, _AVERAGING_HEADS, _AVERAGING_HEAD_DIM
        ),
        "msa_transition": costs.transition(costs.tokens * msa_depth, c_m),
        "outer_product_mean": costs.outer_product_mean(msa_depth, c_m, c_z, _PRODUCT_WIDTH),
        **costs.pair_block(c_z, heads, head_dim),
    }
    return recipe.workload(stack, inputs, masks, parts, HOME)


@factory
def outer_product_mean(
    recipe: Recipe, c_z: int, c_m: int, msa_depth: int, msa_chunk: bool | str
) -> Workload:
    part = boltz.build("layers.outer_product_mean.OuterProductMean", c_m, _PRODUCT_WIDTH, c_z)
    chunk = _PRODUCT_CHUNK if _is_chunked(msa_chunk, recipe.seq) else None
    alone = Alone("outer_product_mean", part, lambda _: chunk)
    tokens, pairs = recipe.masks()
    inputs = recipe.random(msa_depth, recipe.seq, c_m), _msa_mask(recipe, tokens, msa_depth)
    cost = recipe.costs.outer_product_mean(msa_depth, c_m, c_z, _PRODUCT_WIDTH)
    return recipe.alone(alone, inputs, pairs, cost, HOME)


@factory
def pair_weighted_averaging(
    recipe: Recipe, c_z: int, c_m: int, msa_depth: int, msa_chunk: bool | str
) -> Workload:
    heads, head_dim = _AVERAGING_HEADS, _AVERAGING_HEAD_DIM
    part = boltz.build("layers.pair_averaging.PairWeightedAveraging", c_m, c_z, head_dim, heads)
    by_head = _is_chunked(msa_chunk, recipe.seq)
    alone = Alone("pair_weighted_averaging", part, lambda _: by_head)
    tokens, pairs = recipe.masks()
    inputs = recipe.random(msa_depth, recipe.seq, c_m), recipe.pair(c_z), pairs
    cost = recipe.costs.pair_weighted_averaging(msa_depth, c_m, c_z, heads, head_dim)
    return recipe.alone(alone, inputs, tokens[:, None], cost, HOME)
