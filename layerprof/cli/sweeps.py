"""The commands that run many cases: a config file's, and the search for what fits."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from layerprof.cli.profile import GivenFlags, given, run_and_print
from layerprof.cli.saved import show
from layerprof.report.formats import printable


def sweep(config: Path, /, *, dry_run: bool = False, flags: GivenFlags = None) -> int:
    """Profile the cases of a config file. Flags override the file.

    The rows are saved to --out, or else to the config's name with .jsonl in the current folder.

    Args:
        config: A YAML file whose keys are the flags below, and layer and exclude.
        dry_run: List the cases, and measure nothing.
    """
    from layerprof.sweep.config import load_config
    from layerprof.sweep.preview import preview

    request = load_config(config, given(flags))
    if dry_run:
        show(*preview(request).listing().printed(request.format))
        return 0
    code = run_and_print(request)
    print(f"The rows are in {printable(str(request.out))}", file=sys.stderr)
    return code


@dataclass
class FitFlags:
    memory: str | None = None
    """The card's size, as in 24GiB. Default: all of this card."""
    variant: list[str] | None = None
    """See `layerprof list`. Default: torch cueq-attn cueq-mul cueq fused."""
    mode: list[str] | None = None
    """train (the default), infer, or both."""
    precision: list[str] | None = None
    """Default: bf16-mixed."""
    batch: list[str] | None = None
    """Default: 1."""
    mask: list[str] | None = None
    """Default: full."""
    set: list[str] | None = None
    """The layer's options, as in blocks=48 checkpoint=true."""
    source: list[str] | None = None
    """boltz or builtin."""
    plugin: list[str] | None = None
    """Python files that register backends."""
    device: str | None = None
    """cuda (the default) or cuda:N; or cpu, which counts tensors in the host's memory."""
    compile: bool | None = None
    """Add +compile to every variant. Each length is compiled anew."""
    cuda_graph: bool | None = None
    """Add +graph to every variant."""
    format: str | None = None
    """table (the default), markdown, csv or json."""
    timeout: str | None = None
    """Seconds that one step may take. Default: 900."""
    strict: bool | None = None
    """Exit 1 unless every variant ran as asked and has a length that fits."""
    seed: str | None = None
    """Seeds weights and inputs. Default: 0."""


def fit(layer: str, /, *, flags: Annotated[FitFlags | None, Parameter(name="*")] = None) -> int:
    """Find the longest input that fits in memory, by real runs under a cap.

    Args:
        layer: A name from `layerprof list`, FILE.py:FUNCTION or module:function.
    """
    from layerprof.report.limits import exit_code, limits_listing
    from layerprof.sweep.fitting import find_limits, parse_memory
    from layerprof.sweep.request import Sweep

    chosen = asdict(flags or FitFlags())
    memory = chosen.pop("memory")
    request = Sweep.from_flags(layer, chosen)
    limits = []
    try:
        for limit in find_limits(request, None if memory is None else parse_memory(memory)):
            limits.append(limit)
    finally:
        if limits:
            show(*limits_listing(limits).printed(request.format))
    return exit_code(limits, request.strict)
