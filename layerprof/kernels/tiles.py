"""Tile sizes, from a table: tuning at run time would cost seconds for each new shape."""

import math
from functools import cache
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
# (positions, columns at a time, warps, stages, registers, tiles to prefetch ahead) by kernel: for
# pair widths up to 128 on a card with an H100's shared memory, and for all else. With 64 positions
# or more, Triton 3.6 has built a single stage wrongly.
POSITIONS: dict[str, tuple[tuple[Any, ...], ...]] = {
    "layerprof_project": ((64, 64, 4, 2, None, 96), (64, 64, 4, 2, None, 96)),
    "layerprof_project_backward": ((64, 64, 4, 3, 168, 96), (32, 64, 4, 2, None, 96)),
    "layerprof_gate": ((64, 32, 4, 2, 168, 96), (32, 32, 4, 1, None, 96)),
    "layerprof_gate_backward": ((64, 64, 4, 2, None, 96), (32, 32, 4, 1, None, 96)),
    "layerprof_edges": ((64, 32, 4, 2, 96, 96), (64, 32, 4, 2, None, 96)),
    "layerprof_edges_backward": ((128, 64, 8, 2, None, 48), (32, 32, 4, 1, None, 96)),
    "layerprof_triangles": ((64, 32, 4, 2, None, 96), (32, 32, 4, 1, None, 96)),
    "layerprof_triangles_backward": ((64, 32, 4, 2, None, 96), (32, 32, 4, 1, None, 96)),
    "layerprof_transition": ((128, 32, 8, 3, 128, 48), (32, 32, 4, 1, None, 96)),
    "layerprof_transition_backward": ((128, 32, 8, 3, None, 48), (32, 32, 4, 1, None, 96)),
    "layerprof_pair_bias": ((64, 0, 4, 2, None, 96), (16, 0, 4, 1, None, 96)),
    "layerprof_pair_bias_backward": ((32, 0, 4, 1, None, 1), (16, 0, 4, 1, None, 1)),
}
# (rows, positions at a time, warps, stages, programs for each multiprocessor), likewise.
WEIGHTS = {"layerprof_weights_backward": ((128, 64, 8, 4, 1), (64, 32, 8, 3, 1))}
# (rows, columns, summed at a time, warps, stages), for layers that narrow and that widen.
LINEAR = {
    "layerprof_linear": ((32, 32, 64, 2, 3), (64, 32, 64, 4, 3)),
    "layerprof_linear_backward": ((32, 64, 64, 4, 3), (32, 64, 64, 4, 3)),
}
# (tokens of a program, tokens at a time, warps, stages)
SINGLE_ATTENTION = {
    "layerprof_single_attention": (16, 64, 4, 2),
    "layerprof_single_attention_backward": (16, 64, 4, 2),
}
_HOPPER_SHARED_BYTES = 227 * 1024


def core_tiles(kernel: str, head_dim: int) -> Tiles:
    return CORE[kernel][int(head_dim) > 32]


def shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _HOPPER_SHARED_BYTES
    card: Any = torch.cuda.get_device_properties(device)
    return card.shared_memory_per_block_optin


def _is_tight(device: torch.device, width: int) -> bool:
    return width > 128 or shared_bytes(device) < _HOPPER_SHARED_BYTES


@cache
def tiles_for(
    kernel: str, device: torch.device, width: int, columns: int, least: int
) -> dict[str, Any]:
    positions, step, warps, stages, registers, ahead = POSITIONS[kernel][_is_tight(device, width)]
    steps = {"STEP": math.gcd(columns, max(step, least))} if columns else {}
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    return {"POSITIONS": positions, "AHEAD": ahead} | steps | options


@cache
def weight_tiles(device: torch.device, width: int) -> tuple[dict[str, Any], int]:
    """Also the number of programs that fill the card."""
    *tiles, programs = WEIGHTS["layerprof_weights_backward"][_is_tight(device, width)]
    on_gpu = device.type == "cuda"
    programs *= torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 8
    return dict(zip(("TILE", "STEP", "num_warps", "num_stages"), tiles, strict=True)), programs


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
