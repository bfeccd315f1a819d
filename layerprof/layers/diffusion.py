"""Boltz-2's diffusion transformer over tokens."""

from layerprof.layers import boltz
from layerprof.layers.recipe import Recipe, factory
from layerprof.measuring.workload import Workload

HOME = "structure_module.score_model.token_transformer.layers.{}"


@factory
def diffusion_block(
    recipe: Recipe, c_token: int, token_heads: int, samples: int, blocks: int, checkpoint: bool
) -> Workload:
    stack = boltz.build(
        "modules.transformersv2.DiffusionTransformer",
        blocks,
        token_heads,
        c_token,
        activation_checkpointing=checkpoint,
    )
    tokens = recipe.masks()[0].repeat_interleave(samples, 0)
    a, conditioning = (recipe.random(samples, recipe.seq, c_token).flatten(0, 1) for _ in range(2))
    # Boltz projects the pairs to every block's bias once, before the diffusion steps.
    inputs = a, conditioning, recipe.pair(blocks * token_heads), tokens
    parts = recipe.costs.diffusion_block(samples, c_token, token_heads)
    workload = recipe.workload(stack, inputs, [tokens], parts, HOME)
    workload.kwargs = {"multiplicity": samples}
    return workload
