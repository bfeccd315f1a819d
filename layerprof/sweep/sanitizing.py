"""`doctor --sanitize`: one training step of each backend under compute-sanitizer's memcheck."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from layerprof.spec.case import Case
from layerprof.spec.messages import Exercise, Open
from layerprof.spec.variants import PRESETS, Variant, parse_variant
from layerprof.sweep.process import WorkerLost, WorkerProcess

TOOL = "compute-sanitizer"
HOW_TO_GET_IT = (
    "it comes with the CUDA Toolkit, or alone with "
    "`conda install -c conda-forge cuda-sanitizer-api`; put it on PATH or set CUDA_HOME"
)
# A prime, so that every tile has a ragged edge, and past 100, where cuEquivariance's kernels begin.
CASE = Case(layer="pairformer", source="builtin", seq=107, mask="holes")
_AT_ONCE = 6  # each takes a core and a CUDA context


class Finding(NamedTuple):
    clean: bool
    text: str


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(TOOL) or shutil.which(TOOL, path=toolkit)


def covering_variants() -> list[Variant]:
    """Between them they run every backend: those that are no part of a larger one."""
    pairs = {name: set(preset.backends.items()) for name, preset in PRESETS.items()}
    return [
        parse_variant(n) for n, own in pairs.items() if not any(own < p for p in pairs.values())
    ]


def read_log(log: str, failure: str | None) -> Finding:
    """Only the tool's own summary shows that it was watching until the end."""
    lines = [line.strip("= ") for line in log.splitlines()]
    report = [line for line in lines if line and not re.match("COMPUTE-SAN|ERROR SUMMARY", line)]
    summary = re.search(r"ERROR SUMMARY: (\d+) error", log)
    if report and not (summary and summary[1] == "0"):
        return Finding(False, f"failed: {' '.join(report[:2])[:300]}")
    if failure or not summary or summary[1] != "0":
        return Finding(False, f"failed: {failure or f'{TOOL} did not report a clean run'}")
    return Finding(True, "no memory errors")


def _launcher(tool: str, log: Path) -> list[str]:
    return [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",  # or an overrun would land in the allocator's pool
        tool,
        "--tool=memcheck",
        "--padding=256",
        "--report-api-errors=no",  # libraries probe the driver with calls that may fail
        "--show-backtrace=no",
        "--print-limit=1",
        f"--log-file={log}",
    ]


def _exercise(worker: WorkerProcess, opening: Open, request: Exercise, log: Path) -> Finding:
    try:
        worker.ask(opening)
        failure = worker.ask(request)
        worker.finish()
    except WorkerLost as lost:
        failure = str(lost)
    return read_log(log.read_text(errors="replace"), failure)


def sanitize(
    tool: str, opening: Open, case: Case, variants: Sequence[Variant], timeout: float
) -> dict[str, Finding]:
    """A process for each variant, since a bad access ends the one that made it."""
    findings: dict[str, Finding] = {}
    for start in range(0, len(variants), _AT_ONCE):
        # The workers end first, so that an interrupt does not wait for the threads.
        with ThreadPoolExecutor(_AT_ONCE) as threads, ExitStack() as stack:
            running = {}
            for variant in variants[start : start + _AT_ONCE]:
                log = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)
                worker = stack.enter_context(closing(WorkerProcess(timeout, _launcher(tool, log))))
                request = Exercise(case, variant)
                running[variant.name] = threads.submit(_exercise, worker, opening, request, log)
            findings |= {name: future.result() for name, future in running.items()}
    return findings
