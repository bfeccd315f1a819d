"""The commands that measure."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from layerprof.sweep.flags import Flags

if TYPE_CHECKING:
    from layerprof.sweep.request import Sweep

GivenFlags = Annotated[Flags | None, Parameter(name="*")]


def given(flags: Flags | None) -> dict[str, object]:
    return {name: value for name, value in asdict(flags or Flags()).items() if value is not None}


def run_and_print(sweep: "Sweep") -> int:
    from layerprof.report.formats import FORMATS
    from layerprof.results.row import exit_code
    from layerprof.sweep.execution import execute

    render = FORMATS[sweep.format]
    rows = execute(sweep, lambda finished: print(render(finished)))
    print(render(rows))
    return exit_code(rows, sweep.strict)


def profile(layer: str, /, *, flags: GivenFlags = None) -> int:
    """Profile a layer.

    Args:
        layer: A name from `layerprof list`, FILE.py:FUNCTION or module:function.
    """
    from layerprof.sweep.request import Sweep

    return run_and_print(Sweep.from_flags(layer, given(flags)))


def list_catalogue() -> None:
    """List the layers, the variants and their options."""
    from layerprof.report.catalogue import catalogue_text

    print(catalogue_text())


def doctor(
    *, device: str | None = None, sanitize: bool = False, plugin: list[str] | None = None
) -> int:
    """Show what works on this machine, and the fix for what does not.

    Args:
        device: cuda, cuda:N or cpu. Default: a GPU if there is one.
        sanitize: Also run a small, unaligned case of each backend under compute-sanitizer.
        plugin: Python files that call layerprof.register_backend; theirs are examined too.
    """
    from layerprof.sweep.doctor import examine

    text, healthy = examine(device, sanitize, plugin)
    print(text)
    return int(not healthy)
