"""Times compare, report and load as whole commands: 10,000 rows within 3 s, linear in the rows.

The rows are copies of a saved run's, arranged in several shapes. Needs no GPU. Exits 1 on a miss.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import layerprof
from layerprof.results.row import Row

SAMPLE = Path(__file__).parents[1] / "tests" / "data" / "format-1.jsonl"
ROWS, LIMIT_S = 10_000, 3.0
# Twice the rows may take this many times as long; quadratic work would approach 4.
MOST_GROWTH = 2.6

SHAPES: dict[str, Callable[[int], dict[str, Any]]] = {
    "one long series": lambda i: {"seq": 8 + i // 4, "variant": f"v{i % 4}"},
    "series of 20": lambda i: {
        "batch": 1 + i // 20,
        "seq": 128 << i // 4 % 5,
        "variant": f"v{i % 4}",
    },
    "series of 1": lambda i: {"batch": 1 + i},
    "all variants": lambda i: {"seq": 128, "variant": f"v{i}"},
    "all labels": lambda i: {"seq": 8 + i, "label": f"run {i}"},
}
COMMANDS = {
    "load": ["-c", "import layerprof; layerprof.load('old.jsonl')"],
    "compare": ["-m", "layerprof", "compare", "old.jsonl", "old.jsonl"],
    "report": ["-m", "layerprof", "report", "old.jsonl"],
    **{
        suffix: ["-m", "layerprof", "report", "old.jsonl", "--out", f"report{suffix}"]
        for suffix in (".html", ".png", ".svg", ".md", ".csv")
    },
}


def seconds(arguments: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def timings(sample: list[Row], shape: str, count: int, repeats: int) -> list[float]:
    """For each command, the best of `repeats`."""
    rows = (
        replace(row, **SHAPES[shape](i)) for i, row in zip(range(count), itertools.cycle(sample))
    )
    with tempfile.TemporaryDirectory() as folder:
        layerprof.Results(rows).save(Path(folder, "old.jsonl"))
        return [min(seconds(c, folder) for _ in range(repeats)) for c in COMMANDS.values()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", default=SAMPLE, help="the results file whose rows are copied")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    sample = list(layerprof.load(options.sample))
    print(f"{'seconds':16}{'rows':>7}", *(f"{name:>7}" for name in COMMANDS))
    misses = []
    for shape in SHAPES:
        half, full = (timings(sample, shape, count, options.repeats) for count in (ROWS // 2, ROWS))
        for count, times in ((ROWS // 2, half), (ROWS, full)):
            print(f"{shape:16}{count:7,}", *(f"{taken:7.2f}" for taken in times), flush=True)
        misses += [
            f"{name} on {shape}"
            for name, short, long in zip(COMMANDS, half, full, strict=True)
            if long > LIMIT_S or long > MOST_GROWTH * short
        ]
    print(f"Missed: {', '.join(misses)}." if misses else f"All within {LIMIT_S:g} s, and linear.")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
