"""Asks for memory early, so that it is in L2 by the time that it is loaded.

Few programs fit on a multiprocessor, and each loads, computes and stores in turn. Without this
they would spend a third of their time waiting for memory that is far from busy.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.pair_tiles import channels_of, in_planes

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_BITS = tl.constexpr(int(__import__("os").environ.get("GRAIN", 512)))  # that one request fetches


@triton.jit
def later_tile(AHEAD: tl.constexpr):
    """The number of a tile whose program will start soon."""
    return tl.minimum(tl.program_id(0) + AHEAD, tl.num_programs(0) - 1)


@triton.jit
def _request(pointers):
    if not _INTERPRETED:
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_rows(matrix, tile, WIDTH: tl.constexpr, STRIDE: tl.constexpr = None):
    if matrix is not None:
        STEP: tl.constexpr = _BITS // matrix.dtype.element_ty.primitive_bitwidth
        columns = tl.minimum(channels_of((WIDTH + STEP - 1) // STEP) * STEP, WIDTH - 1)
        starts = tl.where(tile[1], tile[0], 0) * (WIDTH if STRIDE is None else STRIDE)
        _request(matrix + starts[:, None] + columns[None, :])


@triton.jit
def prefetch_planes(planes, tile_number, count, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr):
    STEP: tl.constexpr = _BITS // planes.dtype.element_ty.primitive_bitwidth
    numbers = tile_number * POSITIONS + tl.arange(0, (POSITIONS + STEP - 1) // STEP) * STEP
    channels = tl.minimum(channels_of(CHANNELS), CHANNELS - 1)
    _request(tl.trans(in_planes(planes, numbers, channels, count)))
