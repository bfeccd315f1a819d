"""`layerprof.run`: the command line, from Python."""

import os
from collections.abc import Sequence
from typing import Any

from layerprof.report.results import Results
from layerprof.results.row import exit_code
from layerprof.spec.errors import RunReached
from layerprof.sweep.execution import execute
from layerprof.sweep.process import IN_WORKER
from layerprof.sweep.request import Sweep


def run(layer: str | Sequence[str], **flags: Any) -> Results:
    """Profiles a layer in a worker process. The keywords are the command line's flags.

    Each takes one value or a list; `set` also takes a dict. Bad usage raises `UsageError`. Any
    other failure is the status of a row, and with `strict=True` a `RuntimeError` at the end. If
    the run is interrupted, the rows that had finished are printed.

    >>> layerprof.run("pairformer", seq=[128, 256], variant=["torch", "cueq"], set={"blocks": 4})
    """
    if IN_WORKER in os.environ:
        raise RunReached
    sweep = Sweep.from_flags(layer, flags)
    results = Results(execute(sweep, lambda rows: print(Results(rows))))
    if sweep.strict and exit_code(results, strict=True):
        raise RuntimeError(f"not every row is ok:\n{results}")
    return results
