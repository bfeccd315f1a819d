"""The files of --trace: a timeline for Perfetto, and a snapshot for PyTorch's memory viewer."""

import json
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from layerprof.measuring.breakdown import Attribution
from layerprof.measuring.device import Device
from layerprof.measuring.trace import Trace
from layerprof.results.row import Row


def file_stem(row: Row) -> str:
    options = (f"{key}={value}" for key, value in row.options.items())
    layer = row.layer.rpartition("/")[2]
    axes = layer, row.source, row.mode, row.precision, f"b{row.batch}", row.mask, *options
    name = "_".join([*axes, *([f"n{row.seq}"] if row.seq else []), row.variant])
    return re.sub(r"[^\w.+=,-]", "-", name)[-200:]


@contextmanager
def memory_history(device: Device) -> Iterator[None]:
    """Has the CUDA allocator record call stacks, unless the caller already does."""
    ours = device.type == "cuda" and not torch._C._cuda_isHistoryEnabled()
    if ours:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=1_000_000)
    try:
        yield
    finally:
        if ours:
            torch.cuda.memory._record_memory_history(enabled=None)


def _cpu_snapshot(attribution: Attribution) -> dict[str, Any]:
    """The CPU allocator keeps no history, so the profiler's events are put in its format."""
    history = []
    for at_ns, address, size in attribution.allocations():
        name, phase = attribution.owner(at_ns)
        frames = [{"filename": name, "line": 0, "name": phase}]
        entry = {"addr": address, "size": abs(size), "stream": 0, "frames": frames}
        actions = ["alloc"] if size > 0 else ["free_requested", "free_completed"]
        history += [entry | {"action": action} for action in actions]
    return {"segments": [], "device_traces": [history]}


def write_trace_files(stem: Path, trace: Trace, attribution: Attribution, device: Device) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    snapshot = (
        torch.cuda.memory._snapshot() if device.type == "cuda" else _cpu_snapshot(attribution)
    )
    Path(f"{stem}.memory.pickle").write_bytes(pickle.dumps(snapshot))
    timeline = Path(f"{stem}.trace.json")
    trace.profiler.export_chrome_trace(str(timeline))
    content = json.loads(timeline.read_bytes())
    origin_ns = content.get("baseTimeNanoseconds", 0)
    # The profiler labels forward calls only. Backward gets a track of its own.
    content["traceEvents"] += [
        {"ph": "X", "pid": "layerprof", "tid": "backward", "name": owner.name}
        | {"ts": (start - origin_ns) / 1000, "dur": (end - start) / 1000}
        for start, end, owner in attribution.nodes
    ]
    timeline.write_text(json.dumps(content))
