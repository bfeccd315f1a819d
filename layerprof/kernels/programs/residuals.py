"""How a module's update joins the stream: dropout, and the residual connection.

`draws` has a uniform random number for each line, which is dropped if that is below the rate.
Without `draws` there is no dropout, and without `residual` the output is the bare update.
"""

import triton
import triton.language as tl

from layerprof.kernels.programs.pair_tiles import load_rows, store_rows


@triton.jit
def dropout_factors(draws, rate, lines, tile):
    if draws is None:
        return 1.0
    else:  # noqa: RET505  Triton compiles whatever follows a return
        return tl.where(tl.load(draws + lines, tile[1], 0.0) >= rate, 1 / (1 - rate), 0.0)[:, None]


@triton.jit
def start_of_sum(z, RESIDUAL: tl.constexpr):
    """A sum of products that starts from z saves reading z again."""
    return z.to(tl.float32) if RESIDUAL else tl.zeros(z.shape, tl.float32)


@triton.jit
def store_update(out, tile, WIDTH: tl.constexpr, update, residual, start=0):
    """`update` has whole rows, or the columns from `start` on."""
    COLUMNS: tl.constexpr = WIDTH if update.shape[1] > WIDTH else update.shape[1]
    if residual is not None:
        update += load_rows(residual + start, tile, COLUMNS, WIDTH, ONCE=True)
    store_rows(out + start, tile, COLUMNS, update, WIDTH)
