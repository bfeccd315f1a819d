"""Tile sizes, from a table: tuning at run time would cost seconds for each new shape."""

from typing import Any, NamedTuple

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
    "forward": (Tiles(64, 64, stages=2, registers=96), Tiles(64, 32)),
    "keys": (Tiles(32, 64, registers=96), Tiles(32, 64)),
    "queries": (Tiles(64, 32, rows=2, registers=168), Tiles(64, 32, rows=2, stages=2)),
    "bias": (Tiles(64, 64, stages=2), Tiles(64, 64, stages=2)),
}
# (pair positions, warps, stages) by kernel, for pair widths up to 128 and up to 256.
POSITIONS = {
    "project": ((64, 4, 3), (64, 4, 2)),
    "project backward": ((64, 4, 3), (32, 4, 2)),
    "gate": ((64, 4, 2), (32, 4, 1)),
    "gate backward": ((32, 4, 2), (32, 4, 1)),
}


def core_tiles(kernel: str, head_dim: int) -> Tiles:
    return CORE[kernel][head_dim > 32]


def position_tiles(kernel: str, width: int) -> dict[str, Any]:
    positions, warps, stages = POSITIONS[kernel][width > 128]
    return {"POSITIONS": positions, "num_warps": warps, "num_stages": stages}


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def padded(size: int) -> int:
    return blocks(size, PADDING) * PADDING
