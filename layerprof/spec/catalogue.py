"""The layers that can be named, and their options. A new layer is one file and one entry here."""

import os
from collections.abc import Mapping
from functools import partial

from layerprof.spec.errors import UsageError, choose, spelling
from layerprof.spec.layer import Layer, Option
from layerprof.spec.settings import text
from layerprof.spec.suites import SUITES
from layerprof.spec.values import Value, probability, switch, whole_number
from layerprof.spec.variants import PLAIN

RANDOM = "random"  # the weights, where no file is given


def _chunk(what: str, value: object) -> Value:
    if spelling(value) == "auto":
        return "auto"
    if spelling(value) in ("none", "0", "false", "off"):
        return "none"
    try:
        return whole_number(what, value)
    except UsageError:
        raise UsageError(f"{what} takes auto, none or a number of rows, not {value!r}") from None


def _auto_or_switch(what: str, value: object) -> Value:
    try:
        return "auto" if spelling(value) == "auto" else switch(what, value)
    except UsageError:
        raise UsageError(f"{what} takes auto, true or false, not {value!r}") from None


def _weights(_: str, value: object) -> Value:
    file = os.path.expanduser(text("--weights", value))  # noqa: PTH111  keeps the ./ of ./random
    if file != RANDOM and not os.path.isfile(file):  # noqa: PTH113  never raises
        raise UsageError(f"--weights takes a file, and there is none at {file}")
    return file


def _choice(summary: str, *values: str) -> Option:
    return Option(values[0], partial(choose, valid=values), f"{summary}: {' or '.join(values)}")


_width = partial(whole_number, most=16_384)
_count = partial(whole_number, most=1_000)

PAIR = {"c_z": Option(128, _width, "width of the pair representation")}
SINGLE = {
    "c_s": Option(384, _width, "width of the single representation"),
    "single_heads": Option(16, _count, "heads of the single track's attention"),
}
HEADS = {
    "heads": Option(4, _count, "heads of triangle attention"),
    "head_dim": Option(32, _width, "width of each of those heads"),
}
CHUNK = {
    "chunk": Option(
        "auto", _chunk, "rows of plain attention at once: a number, none, or auto (as in Boltz)"
    )
}
DROPOUT = {"dropout": Option(0.25, probability, "dropout rate in training")}
STACK = {
    "blocks": Option(1, _count, "blocks in the stack"),
    "checkpoint": Option(False, switch, "recompute each block in the backward pass"),
}
MSA = {
    "c_m": Option(64, _width, "width of the MSA representation"),
    "msa_depth": Option(1024, partial(whole_number, most=65_536), "sequences in the MSA"),
    "msa_chunk": Option(
        "auto", _auto_or_switch, "chunk the MSA in inference: true, false, or auto (as in Boltz)"
    ),
}
MSA_DROPOUT = {"msa_dropout": Option(0.15, probability, "dropout rate of the MSA in training")}
DIFFUSION = {
    "c_token": Option(768, _width, "width of the diffusion transformer"),
    "token_heads": Option(16, _count, "heads of its attention"),
    "samples": Option(1, _count, "diffusion samples of each input, which share its pair bias"),
}
WEIGHTS = {
    "weights": Option(RANDOM, _weights, "a checkpoint or state dict; the same as --weights"),
    "block": Option(0, partial(_count, least=0), "the first block to take from that file"),
}
_PAIR_STACK = HEADS | DROPOUT | STACK | CHUNK | WEIGHTS
_ATTENTION_VARIANTS = (PLAIN, "cueq-attn", "sdpa", "trifast", "fused")
_BOLTZ = ("boltz",)

LAYERS = {
    "pairformer": Layer(
        "Boltz-2's Pairformer block, or a stack of them",
        "layerprof.layers.pairformer:pairformer",
        PAIR | SINGLE | _PAIR_STACK,
    ),
    "pair-block": Layer(
        "the same without the single track",
        "layerprof.layers.pairformer:pair_block",
        PAIR | _PAIR_STACK,
    ),
    "triangle-multiplication": Layer(
        "a triangle multiplicative update",
        "layerprof.layers.parts:triangle_multiplication",
        PAIR | {"direction": _choice("the edges multiplied", "outgoing", "incoming")} | WEIGHTS,
        variants=(PLAIN, "cueq-mul", "cueq-tuned", "fused"),
    ),
    "triangle-attention": Layer(
        "triangle attention, with its norm, projections and gate",
        "layerprof.layers.parts:triangle_attention",
        PAIR | HEADS | {"node": _choice("the node shared", "starting", "ending")} | CHUNK | WEIGHTS,
        variants=_ATTENTION_VARIANTS,
    ),
    "triangle-attention-core": Layer(
        "triangle attention from q, k, v and the bias alone",
        "layerprof.layers.parts:triangle_attention_core",
        HEADS | CHUNK,
        variants=_ATTENTION_VARIANTS,
    ),
    "transition": Layer(
        "the gated MLP of either track",
        "layerprof.layers.parts:transition",
        PAIR | {"c_s": SINGLE["c_s"], "track": _choice("the track", "pair", "single")} | WEIGHTS,
        variants=(PLAIN, "fused"),
    ),
    "attention-pair-bias": Layer(
        "the single track's attention, biased by the pairs",
        "layerprof.layers.parts:attention_pair_bias",
        PAIR | SINGLE | WEIGHTS,
        variants=(PLAIN, "cueq-tuned", "fused"),
    ),
    "msa-block": Layer(
        "Boltz-2's MSA block, or a stack of them",
        "layerprof.layers.msa:msa_block",
        PAIR | MSA | MSA_DROPOUT | _PAIR_STACK,
        _BOLTZ,
    ),
    "outer-product-mean": Layer(
        "that block's update of the pairs from the MSA",
        "layerprof.layers.msa:outer_product_mean",
        PAIR | MSA | WEIGHTS,
        _BOLTZ,
        variants=(PLAIN,),
    ),
    "pair-weighted-averaging": Layer(
        "that block's update of the MSA from the pairs",
        "layerprof.layers.msa:pair_weighted_averaging",
        PAIR | MSA | WEIGHTS,
        _BOLTZ,
        variants=(PLAIN,),
    ),
    "diffusion-block": Layer(
        "a block of Boltz-2's diffusion transformer over tokens, or a stack",
        "layerprof.layers.diffusion:diffusion_block",
        DIFFUSION | STACK | WEIGHTS,
        _BOLTZ,
        variants=(PLAIN,),
    ),
    "pairformer-v1": Layer(
        "Boltz-1's Pairformer block, or a stack of them",
        "layerprof.layers.pairformer:pairformer_v1",
        PAIR | SINGLE | _PAIR_STACK,
        _BOLTZ,
    ),
    **SUITES,
}


def find_layer(name: str) -> Layer:
    """A name from the catalogue, or else a user's FILE.py:FUNCTION or module:function."""
    return LAYERS.get(name) or Layer("a workload of your own", name, sources=("user",), variants=())


def check_together(options: Mapping[str, Value]) -> None:
    for whole, split in (("c_s", "single_heads"), ("c_token", "token_heads")):
        width, heads = options.get(whole), options.get(split)
        if isinstance(width, int) and isinstance(heads, int) and width % heads:
            nearest = max(1, round(width / heads)) * heads
            raise UsageError(f"{whole}={width} is not a multiple of {split}={heads}; try {nearest}")
    if options.get("weights") == RANDOM and options.get("block"):
        raise UsageError("--set block chooses a block of the --weights file, and none is given")
