"""Run by test_watch_ranks.py under torchrun. Each rank writes what it saw to a file."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import layerprof
from layerprof.training import ranks


class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(0.05 * dist.get_rank())
        return super().forward(x)


def train(profile):
    for _ in range(4):
        model(torch.ones(1, 8 + 8 * rank, 4)).sum().backward()
        profile.step()


def record(name, profile):
    seen[name] = {
        "lengths": sorted({(row.rank, row.length) for row in profile.rows()}),
        "slowest": profile.slowest_rank,
        "text": str(profile),
    }


dist.init_process_group("gloo")
rank, seen = dist.get_rank(), {}
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), Slow(4, 4)))

with layerprof.watch(model, every=1) as profile:
    train(profile)
record("both", profile)

with suppress(KeyError), layerprof.watch(model, every=1) as profile:
    train(profile)
    if rank == 1:
        raise KeyError("bad batch")
record("one raises", profile)

ranks.PATIENCE_S = 0.2
with layerprof.watch(model, every=1) as profile:
    train(profile)
    if rank == 1:
        dist.barrier()
if rank == 0:
    dist.barrier()
record("one is stuck", profile)

ranks.PATIENCE_S = 600
if rank == 0:
    with layerprof.watch(model.module) as profile:
        model.module(torch.ones(1, 8, 4))
    record("one watches", profile)

Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()
