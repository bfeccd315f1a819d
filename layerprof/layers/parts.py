"""The Pairformer block's sub-layers, each alone, on the inputs that it gets inside a block."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from layerprof.backends import plain
from layerprof.layers import boltz, builtin
from layerprof.layers.assembly import Alone, assemble, chunk_rows
from layerprof.layers.pairformer import HOME
from layerprof.layers.recipe import Recipe, factory
from layerprof.measuring.precision import PRECISIONS
from layerprof.measuring.workload import Workload


def _build(recipe: Recipe, boltz_file: str, name: str, *sizes: Any) -> nn.Module:
    """The built-in classes have the names and the arguments of Boltz's."""
    if recipe.source == "builtin":
        return getattr(builtin, name)(*sizes)
    return boltz.for_weights(
        recipe.half_weights, boltz.build(f"layers.{boltz_file}.{name}", *sizes)
    )


@factory
def triangle_multiplication(recipe: Recipe, c_z: int, direction: str) -> Workload:
    name = "tri_mul_out" if direction == "outgoing" else "tri_mul_in"
    part = _build(recipe, "triangular_mult", f"TriangleMultiplication{direction.title()}", c_z)
    _, pairs = recipe.masks()
    cost = recipe.costs.triangle_multiplication(c_z)
    return recipe.alone(Alone(name, part), (recipe.pair(c_z), pairs), pairs, cost, HOME)


@factory
def triangle_attention(
    recipe: Recipe, c_z: int, heads: int, head_dim: int, node: str, chunk: int | str
) -> Workload:
    name = "tri_att_start" if node == "starting" else "tri_att_end"
    sizes = c_z, head_dim, heads, node == "starting"
    part = _build(recipe, "triangular_attention.attention", "TriangleAttention", *sizes)
    _, pairs = recipe.masks()
    alone = Alone(name, part, partial(chunk_rows, chunk, recipe.seq))
    cost = recipe.costs.triangle_attention(c_z, heads, head_dim)
    return recipe.alone(alone, (recipe.pair(c_z), pairs), pairs, cost, HOME)


@factory
def transition(recipe: Recipe, c_z: int, c_s: int, track: str) -> Workload:
    name, width = ("transition_z", c_z) if track == "pair" else ("transition_s", c_s)
    part = _build(recipe, "transition", "Transition", width, 4 * width)
    tokens, pairs = recipe.masks()
    mask = pairs if track == "pair" else tokens
    x = recipe.random(*mask.shape[1:], width)
    cost = recipe.costs.transition(mask.numel(), width)
    return recipe.alone(Alone(name, part), (x,), mask, cost, HOME)


class SingleAttention(nn.Module):
    """The single track's attention with the norm before it, since kernels fuse the two."""

    def __init__(self, c_s: int, attention: nn.Module) -> None:
        super().__init__()
        self.pre_norm_s, self.attention = nn.LayerNorm(c_s), attention

    def forward(
        self,
        s: Tensor,
        z: Tensor,
        mask: Tensor,
        *,
        attend: Callable[..., Tensor] = plain.attend_to_pair,
    ) -> Tensor:
        return attend(self, s, z, mask)


@factory
def attention_pair_bias(recipe: Recipe, c_z: int, c_s: int, single_heads: int) -> Workload:
    attention = _build(recipe, "attentionv2", "AttentionPairBias", c_s, c_z, single_heads)
    module, (tokens, _) = SingleAttention(c_s, attention), recipe.masks()
    inputs = recipe.single(c_s), recipe.pair(c_z), tokens
    costs = {"attention": recipe.costs.attention_pair_bias(c_s, c_z, single_heads)}
    return recipe.workload(module, inputs, [tokens], costs, HOME, whole=False)


class BareAttention(nn.Module):
    """Triangle attention between its projections. Backends replace `attention_core`."""

    def __init__(self, core: plain.Core, chunk: int | str) -> None:
        super().__init__()
        self.attention_core = self.plain_core = core
        self.chunk = chunk

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        rows = chunk_rows(self.chunk, q.shape[1], self.training)
        if rows and self.attention_core is self.plain_core:  # kernels never hold the logits
            return plain.in_chunks(self.plain_core, rows, q, k, v, bias, mask)
        return self.attention_core(q, k, v, bias, mask)


def _boltz_core(
    attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor
) -> Tensor:
    return attention(q / q.shape[-1] ** 0.5, k, v, [1e9 * (mask.float() - 1), bias])


@factory
def triangle_attention_core(
    recipe: Recipe, heads: int, head_dim: int, chunk: int | str
) -> Workload:
    core: plain.Core = plain.attention_core
    if recipe.source == "boltz":
        primitives = boltz.boltz_module("layers.triangular_attention.primitives")
        core = partial(_boltz_core, primitives._attention)
    _, pairs = recipe.masks()
    # In the type and the layout in which the projections leave them.
    dtype = PRECISIONS[recipe.precision].compute
    q, k, v = (
        recipe.pair(heads * head_dim).to(dtype).unflatten(-1, (heads, -1)).transpose(2, 3)
        for _ in range(3)
    )
    bias = recipe.pair(heads).to(dtype).movedim(-1, 1).unsqueeze(1)
    inputs = q, k, v, bias, pairs[:, :, None, None] != 0
    cost = recipe.costs.triangle_attention_core(heads, head_dim)
    return assemble(BareAttention(core, chunk), inputs, [pairs[:, :, None]], cost, recipe.seed)
