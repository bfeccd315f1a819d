"""Workloads that fail in each way that a real kernel can."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import torch

import layerprof


def _raise(error):
    raise error


def _abort(x):
    print("LLVM ERROR: cannot select", flush=True)
    os.abort()


def _chatty(x):
    os.write(2, b"tuning kernel\n")
    return x.sin()


def _hang(x):
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock


def faults(seq):
    variants = {
        "good": torch.sin,
        "raises": lambda x: _raise(ValueError("bad shape")),
        "oom": lambda x: torch.empty(2**46, dtype=torch.uint8),
        "aborts": _abort,
        "segfaults": lambda x: ctypes.string_at(0),
        "hangs": _hang,
        "chatty": _chatty,
    }
    return layerprof.Workload(variants, (torch.randn(seq, 64),))


def counts_workers(seq, folder):
    Path(folder, str(os.getpid())).touch()
    if seq == 2:
        raise RuntimeError("no input of that length")
    return layerprof.Workload({"good": torch.sin}, (torch.randn(seq, 64),))


def reference_aborts(seq):
    """Until a file says otherwise."""
    reference = torch.sin if Path("cured").exists() else _abort
    variant = _abort if Path("worse").exists() else torch.sin
    return layerprof.Workload({"good": variant}, (torch.randn(seq, 64),), reference=reference)


def stalls_at_two(seq, folder):
    def step(x):
        if seq == 2:
            child = subprocess.Popen(["sleep", "600"])
            Path(folder, "pids.tmp").write_text(f"{os.getpid()} {child.pid}")
            Path(folder, "pids.tmp").rename(Path(folder, "pids"))
            _hang(x)
        time.sleep(0.001)
        return x.sin()

    return layerprof.Workload({"good": step}, (torch.randn(seq, 64),))


def bad_address(seq):
    def out_of_bounds(x):
        return x[torch.full((4,), 10**6, device=x.device)]

    def synchronises(x):
        return x.sin() * (x.sum().item() * 0 + 1)

    variants = {"good": torch.sin, "faults": out_of_bounds, "synchronises": synchronises}
    return layerprof.Workload(variants, (torch.randn(seq, 64),))


def takes_over_half_the_card(seq):
    def large(x):
        card = torch.cuda.get_device_properties(x.device).total_memory
        return x.sin() + torch.empty(int(0.55 * card), dtype=torch.uint8, device=x.device)[0] * 0

    return layerprof.Workload({"large": large}, (torch.randn(seq, 64),))
