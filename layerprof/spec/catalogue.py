"""The layers that can be named, and their options. A new layer is one file and one entry here."""

from collections.abc import Mapping
from functools import partial

from layerprof.spec.errors import UsageError, spelling
from layerprof.spec.layer import Layer, Option
from layerprof.spec.suites import SUITES
from layerprof.spec.values import Value, probability, switch, whole_number


def _chunk(what: str, value: object) -> Value:
    if spelling(value) == "auto":
        return "auto"
    if spelling(value) in ("none", "0", "false", "off"):
        return "none"
    try:
        return whole_number(what, value)
    except UsageError:
        raise UsageError(f"{what} takes auto, none or a number of rows, not {value!r}") from None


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
STACK = {
    "dropout": Option(0.25, probability, "dropout rate in training"),
    "blocks": Option(1, _count, "blocks in the stack"),
    "checkpoint": Option(False, switch, "recompute each block in the backward pass"),
}


LAYERS = {
    "pairformer": Layer(
        "Boltz-2's Pairformer block, or a stack of them",
        "layerprof.layers.pairformer:pairformer",
        PAIR | SINGLE | HEADS | STACK | CHUNK,
    ),
    **SUITES,
}


def find_layer(name: str) -> Layer:
    """A name from the catalogue, or else a user's FILE.py:FUNCTION or module:function."""
    return LAYERS.get(name) or Layer("a workload of your own", name, sources=("user",), variants=())


def check_together(options: Mapping[str, Value]) -> None:
    width, heads = options.get("c_s"), options.get("single_heads")
    if isinstance(width, int) and isinstance(heads, int) and width % heads:
        nearest = max(1, round(width / heads)) * heads
        raise UsageError(f"c_s={width} is not a multiple of single_heads={heads}; try {nearest}")
