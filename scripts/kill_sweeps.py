"""Kills a sweep's parent, its worker or both at random moments, and then resumes it.

Every finished row must survive, --resume must complete the file, and no process may be left.
Needs Linux, and no GPU. Exits 1 if any round fails.
"""

import argparse
import ctypes
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from targets import Targets

import layerprof

LENGTHS = list(range(8, 40))  # enough that most blows land while rows are being measured
VARIANTS = ["torch", "sdpa"]
EVERY_ROW = sorted((seq, variant) for seq in LENGTHS for variant in VARIANTS)
CONFIG = f"""\
layer: triangle-attention
source: builtin
device: cpu
effort: quick
seq: {LENGTHS}
variant: {VARIANTS}
"""
SWEEP = [sys.executable, "-m", "layerprof", "sweep", "run.yaml"]
BLOWS = [
    ("the worker", signal.SIGKILL),
    ("the parent", signal.SIGKILL),
    ("both", signal.SIGKILL),
    ("the parent", signal.SIGTERM),
    ("the parent", signal.SIGINT),
]
PR_SET_CHILD_SUBREAPER = 36
PATIENCE_S = 120


def start(folder: Path, *flags: str) -> psutil.Popen:
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return psutil.Popen([*SWEEP, *flags], cwd=folder, text=True, **pipes)


def strike(parent: psutil.Popen, victim: str, blow: signal.Signals) -> None:
    workers = parent.children()
    for process in {"the worker": workers, "the parent": [parent]}.get(victim, [parent, *workers]):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(blow)


def ok_lines(out: Path) -> set[bytes]:
    lines = out.read_bytes().splitlines(keepends=True) if out.exists() else []
    return {line for line in lines if line.endswith(b"\n") and b'"status":"ok"' in line}


def one_round(folder: Path, victim: str, blow: signal.Signals, after_s: float) -> list[str]:
    """What went wrong."""
    out = folder / "run.jsonl"
    out.unlink(missing_ok=True)
    parent = start(folder)
    time.sleep(after_s)
    before = ok_lines(out)
    strike(parent, victim, blow)
    said = parent.communicate(timeout=PATIENCE_S)[1]
    _, left = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=5)
    for process in left:
        process.kill()
    saved = ok_lines(out)
    announced = len(re.findall(r"^\[\d+/", said, re.MULTILINE))
    lost_with_worker = len(VARIANTS) * (victim != "the parent")
    resumed = start(folder, "--resume")
    said += resumed.communicate(timeout=PATIENCE_S)[1]
    rows = sorted((row.seq, row.variant, row.status) for row in layerprof.load(out))
    odd = [row for row in rows if row[2] != "ok"]
    faults = {
        "a process was left": left,
        "a traceback was printed": "Traceback" in said,
        "a finished row was not saved": len(saved) < announced * len(VARIANTS) - lost_with_worker,
        "a saved row was lost": not before <= saved <= ok_lines(out),
        "--resume failed": resumed.returncode,
        "rows are missing or repeated": [row[:2] for row in rows] != EVERY_ROW,
        f"rows are not ok: {odd}": odd,
    }
    return [fault for fault, found in faults.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # Orphans then become this script's children, where they can be counted.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    chance, targets = random.Random(options.seed), Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "run.yaml").write_text(CONFIG)
        began = time.monotonic()
        subprocess.run(SWEEP, cwd=folder, check=True, capture_output=True)
        whole_s = time.monotonic() - began
        for number in range(options.rounds):
            victim, blow = BLOWS[number % len(BLOWS)]
            after_s = chance.uniform(0, whole_s)
            faults = one_round(folder, victim, blow, after_s)
            what = f"{blow.name} to {victim} after {after_s:.2f} of {whole_s:.2f} s"
            targets.hold(not faults, "; ".join([what, *faults]))
    targets.exit()


if __name__ == "__main__":
    main()
