"""How an operation starts work: at once, or as a step of a plan that is being recorded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from layerprof.kernels.tiles import blocks, tiles_for


class Step(NamedTuple):
    function: Any  # a kernel if there is a grid, and otherwise a function of tensors
    arguments: tuple[Any, ...]
    grid: tuple[int, ...] = ()
    options: dict[str, Any] = {}  # noqa: RUF012

    def run(self, *arguments: Any) -> None:
        (self.function[self.grid] if self.grid else self.function)(*arguments, **self.options)


_RECORDED: ContextVar[list[Step] | None] = ContextVar("recorded steps", default=None)


@contextmanager
def recording() -> Iterator[list[Step]]:
    """Nothing runs, so the tensors need no memory."""
    steps: list[Step] = []
    before = _RECORDED.set(steps)
    try:
        yield steps
    finally:
        _RECORDED.reset(before)


def _take(step: Step) -> None:
    if (steps := _RECORDED.get()) is None:
        step.run(*step.arguments)
    else:
        steps.append(step)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    # The tiles were tuned with fused multiply-adds, which Triton 3.10 makes optional.
    _take(Step(kernel, arguments, grid, options | {"enable_fp_fusion": True}))


def perform(function: Callable[..., object], *arguments: Any) -> None:
    """For PyTorch's own operations, which must write to one of their arguments."""
    _take(Step(function, arguments))


def over_positions(
    kernel: Any, count: int, width: int, *arguments: Any, columns: int = 0, least: int = 0
) -> None:
    """Each program takes a tile of the positions, and steps through `columns`."""
    tiles = tiles_for(kernel.__name__, int(width), int(columns), int(least))
    launch(kernel, (blocks(count, tiles["POSITIONS"]),), *arguments, **tiles)
