"""Boltz-2's Pairformer block, from Boltz itself or built in."""

import torch
from torch import nn

from layerprof.backends.backend import set_forward
from layerprof.backends.plain import pairformer_block
from layerprof.layers import boltz, builtin
from layerprof.layers.assembly import Stack, assemble
from layerprof.layers.costs import Costs
from layerprof.layers.synthetic import pair_mask, token_mask
from layerprof.measuring.precision import PRECISIONS
from layerprof.measuring.workload import Workload


def pairformer(
    seq: int,
    *,
    source: str,
    batch: int,
    mask: str,
    precision: str,
    device: torch.device,
    seed: int,
    c_z: int,
    c_s: int,
    single_heads: int,
    heads: int,
    head_dim: int,
    dropout: float,
    blocks: int,
    checkpoint: bool,
    chunk: int | str,
) -> Workload:
    def block() -> nn.Module:
        sizes = c_s, c_z, single_heads, dropout, head_dim, heads
        if source == "builtin":
            return builtin.PairformerBlock(*sizes)
        layer = boltz.build("layers.pairformer.PairformerLayer", *sizes, v2=True)
        if PRECISIONS[precision].storage.itemsize == 2:
            # Boltz's own glue promotes both streams to fp32. Its sub-layers are kept.
            set_forward(layer, pairformer_block)
            boltz.allow_half_weights(layer)
        return layer

    stack = Stack((block() for _ in range(blocks)), 2, checkpoint, chunk)
    torch.manual_seed(seed)  # after building, which draws differently for each source
    tokens = token_mask(mask, batch, seq, device)
    masks = tokens, pair_mask(tokens)
    s = torch.randn(batch, seq, c_s, device=device)
    z = torch.randn(batch, seq, seq, c_z, device=device)
    costs = Costs(batch, seq, precision)
    parts = costs.pair_block(c_z, heads, head_dim) | costs.single_track(c_s, c_z, single_heads)
    return assemble(stack, (s, z, *masks), masks, parts, seed, blocks)
