"""Tile sizes, from a table: tuning at run time would cost seconds for each new shape."""

import math
from typing import Any, NamedTuple

import torch

# Biases, key masks and softmax statistics are padded to this, so that every tile is whole.
PADDING = 128


class Tiles(NamedTuple):
    queries: int
    keys: int
    rows: int = 1  # pair rows that share each tile of the bias
    warps: int = 4
    stages: int = 3
    registers: int | None = None

    def launch(self) -> dict[str, Any]:
        sizes = {"QUERIES": self.queries, "KEYS": self.keys, "ROWS": self.rows}
        # Told its stages, a loop prefetches the bias too, and not only the operands of products.
        prefetch = {"PREFETCH": self.stages}
        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return sizes | prefetch | options


# By kernel, for heads up to 32 wide and for heads of 64. The first of each pair, here and below,
# was chosen with scripts/tune_kernels.py on an H100.
CORE = {
    "layerprof_attention_forward": (Tiles(64, 64, registers=96), Tiles(64, 32)),
    "layerprof_attention_keys_backward": (Tiles(32, 64, registers=96), Tiles(32, 64)),
    "layerprof_attention_queries_backward": (
        Tiles(64, 32, rows=2, registers=168),
        Tiles(64, 32, rows=2, stages=2),
    ),
    "layerprof_attention_bias_backward": (Tiles(64, 64, stages=2), Tiles(64, 64, stages=2)),
}
# (positions, columns at a time, warps, stages, registers) by kernel: for pair widths up to 128 on
# a card with an H100's shared memory, and for all else.
POSITIONS: dict[str, tuple[tuple[Any, ...], ...]] = {
    "layerprof_project": ((64, 64, 4, 2, 96), (64, 64, 4, 2, None)),
    "layerprof_project_backward": ((64, 64, 4, 4, None), (32, 64, 4, 2, None)),
    "layerprof_gate": ((64, 32, 4, 3, 168), (32, 32, 4, 1, None)),
    "layerprof_gate_backward": ((64, 64, 4, 2, None), (32, 32, 4, 1, None)),
    "layerprof_edges": ((64, 32, 4, 2, 96), (64, 32, 4, 2, None)),
    "layerprof_edges_backward": ((128, 32, 8, 3, None), (32, 32, 4, 1, None)),
    "layerprof_triangles": ((64, 32, 4, 2, None), (32, 32, 4, 1, None)),
    "layerprof_triangles_backward": ((64, 32, 4, 2, None), (32, 32, 4, 1, None)),
    "layerprof_transition": ((128, 32, 8, 3, 128), (32, 32, 4, 1, None)),
    "layerprof_transition_backward": ((128, 32, 8, 3, None), (32, 32, 4, 1, None)),
    "layerprof_pair_bias": ((64, 0, 4, 2, None), (16, 0, 4, 1, None)),
    "layerprof_pair_bias_backward": ((32, 0, 4, 3, None), (16, 0, 4, 1, None)),
}
# (rows, positions at a time, warps, stages), likewise.
WEIGHTS = {"layerprof_weights_backward": ((128, 64, 8, 4), (64, 32, 8, 3))}
# (rows, columns, summed at a time, warps, stages), for layers that narrow and that widen.
LINEAR = {
    "layerprof_linear": ((16, 32, 128, 4, 4), (32, 64, 64, 4, 3)),
    "layerprof_linear_backward": ((32, 64, 64, 4, 3), (32, 64, 64, 4, 3)),
}
# (tokens of a program, tokens at a time, warps, stages)
SINGLE_ATTENTION = {
    "layerprof_single_attention": (16, 64, 4, 3),
    "layerprof_single_attention_backward": (16, 64, 4, 2),
}
_HOPPER_SHARED_BYTES = 227 * 1024


def core_tiles(kernel: str, head_dim: int) -> Tiles:
    return CORE[kernel][int(head_dim) > 32]


def card() -> tuple[int, int]:
    """The current GPU's shared memory for one program, in bytes, and its multiprocessors."""
    if not torch.cuda.is_available():  # Triton's interpreter
        return _HOPPER_SHARED_BYTES, 8
    found: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    return found.shared_memory_per_block_optin, found.multi_processor_count


def _is_tight(width: int) -> bool:
    return width > 128 or card()[0] < _HOPPER_SHARED_BYTES


def tiles_for(kernel: str, width: int, columns: int = 0, least: int = 0) -> dict[str, Any]:
    # ptxas 12.8 loses an operand's address in some loops of a single step, unless tiles are small.
    is_small = _is_tight(width) or 0 < columns <= 64
    positions, step, warps, stages, registers = POSITIONS[kernel][is_small]
    steps = {"STEP": math.gcd(columns, max(step, least))} if columns else {}
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    return {"POSITIONS": positions} | steps | options


def weight_tiles(width: int) -> dict[str, Any]:
    names = "TILE", "STEP", "num_warps", "num_stages"
    return dict(zip(names, WEIGHTS["layerprof_weights_backward"][_is_tight(width)], strict=True))


def linear_tiles(kernel: str, widens: bool) -> dict[str, Any]:
    names = "DOWN", "ACROSS", "STEP", "num_warps", "num_stages"
    return dict(zip(names, LINEAR[kernel][widens], strict=True))


def single_attention_tiles(kernel: str) -> dict[str, Any]:
    names = "TILE", "STEP", "num_warps", "num_stages"
    return dict(zip(names, SINGLE_ATTENTION[kernel], strict=True))


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def padded(size: int) -> int:
    return blocks(size, PADDING) * PADDING


def plane_side(size: int) -> int:
    """Keeps a plane's rows aligned for cuBLAS, and makes every tile of up to 256 whole."""
    return blocks(size, 16) * 16
