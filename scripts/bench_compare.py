"""Checks the regression gate on a GPU: no alarm for unchanged code, one for each 10% slowdown.

Every run is a separate `layerprof` process that measures a Pairformer block at a length bound by
the host and at one bound by the GPU. Starting a process takes most of the time, so each run is
compared with all the others. Exits 1 on a false alarm or a miss.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import layerprof
from layerprof.report.differences import Difference, Trend, differences

HOST_BOUND, GPU_BOUND = 128, 384
SLOWDOWN = 0.10

WORKLOAD = '''
import torch

from layerprof.layers.building import build_workload
from layerprof.spec.case import Case

EXTRA_MS = {extra_ms}


def spin_cycles(ms):
    """How long torch's spinning kernel must run to keep the GPU busy for `ms`."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(200_000_000)  # brings the clock up, and hides the next launch
    start.record()
    torch.cuda._sleep(20_000_000)
    end.record()
    end.synchronize()
    return round(20_000_000 * ms / start.elapsed_time(end))


def block(seq, device):
    workload = build_workload(Case(layer="pairformer", source="builtin", seq=seq), device)
    if seq in EXTRA_MS:
        cycles = spin_cycles(EXTRA_MS[seq])
        workload.baseline.register_forward_hook(lambda *_: torch.cuda._sleep(cycles))
    return workload
'''


def measure(folder: Path, name: str, extra_ms: dict) -> layerprof.Results:
    (folder / "block.py").write_text(WORKLOAD.format(extra_ms=extra_ms))
    flags = f"--seq {HOST_BOUND} {GPU_BOUND} --variant torch --device cuda --strict --overwrite"
    command = [sys.executable, "-m", "layerprof", "block.py:block", *flags.split()]
    start = time.perf_counter()
    done = subprocess.run(
        [*command, "--out", f"{name}.jsonl"], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"The run {name} failed:\n{done.stdout}{done.stderr}")
    rows = layerprof.load(folder / f"{name}.jsonl")
    times = (f"N={row.seq}: step {row.step_ms:.2f} ms, GPU {row.gpu_ms:.3f} ms" for row in rows)
    print(f"{name:12} {'; '.join(times)} ({time.perf_counter() - start:.1f} s)", flush=True)
    return rows


def describe(kind: str, found: list[Difference]) -> None:
    for seq in (HOST_BOUND, GPU_BOUND):
        cases = [d for d in found if d.row.seq == seq]
        changes = [d.time.ratio.value - 1 for d in cases]
        figures = Counter(d.time.figure for d in cases)
        print(
            f"{kind}, N={seq}: {sum(d.is_regression for d in cases)} alarms and "
            f"{sum(d.time.trend is Trend.UNCLEAR for d in cases)} 'cannot tell' in {len(cases)} "
            f"comparisons; time {min(changes):+.1%} to {max(changes):+.1%}, by {dict(figures)}"
        )


def check(folder: Path, unchanged_runs: int, slowed_runs: int) -> bool:
    unchanged = [measure(folder, f"unchanged-{i}", {}) for i in range(unchanged_runs)]
    extra_ms = {row.seq: SLOWDOWN * row.gpu_ms for row in unchanged[0]}
    slowed = [measure(folder, f"slowed-{i}", extra_ms) for i in range(slowed_runs)]

    reruns = [d for pair in itertools.permutations(unchanged, 2) for d in differences(*pair)]
    planted = [d for pair in itertools.product(unchanged, slowed) for d in differences(*pair)]
    describe("Unchanged", reruns)
    describe("10% slower", planted)
    both_kinds = {d.row.seq for d in reruns if d.row.host_bound} == {HOST_BOUND}
    if not both_kinds:
        print(f"Here, N={HOST_BOUND} is not the one length that is bound by the host.")
    quiet = not any(d.is_regression for d in reruns)
    return both_kinds and quiet and all(d.time.trend is Trend.UP for d in planted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unchanged", type=int, default=5, help="runs of unchanged code")
    parser.add_argument("--slowed", type=int, default=2, help="runs with the slowdown")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        held = check(folder, options.unchanged, options.slowed)
    print("The gate holds." if held else "Missed.")
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
