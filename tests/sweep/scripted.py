"""A workload that tests steer through files in the current folder."""

import os
import time
from pathlib import Path

import torch

import layerprof


def workload(seq, width=4):
    """At a length N, waits while `hold-N` exists, having put its process ID in `held-N`."""
    with Path("built").open("a") as log:
        print(seq, file=log)

    def plain(x):
        if Path(f"hold-{seq}").exists():
            Path(f"pid-{seq}").write_text(str(os.getpid()))
            Path(f"pid-{seq}").rename(f"held-{seq}")
        while Path(f"hold-{seq}").exists():
            time.sleep(0.02)
        return x * x

    return layerprof.Workload({"plain": plain, "other": torch.square}, torch.randn(seq, width))


def square(seq):
    """In inference, its tensors take exactly 8 * seq**2 bytes."""
    return layerprof.Workload({"neg": torch.neg}, torch.randn(seq, seq), edits_inputs=False)


def needs_a_node(seq):
    if "SLURM_JOB_ID" not in os.environ:
        raise layerprof.UsageError("there is no GPU on the login node")
    return workload(seq)
