"""The fastest that this device multiplies matrices and copies memory, measured once and cached."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import torch

from layerprof.measuring.device import Device
from layerprof.measuring.precision import Precision
from layerprof.measuring.workload import Cost
from layerprof.results.row import MIB, Environment


class Ceilings(msgspec.Struct):
    tflops: float
    gb_per_s: float

    def floor_ms(self, cost: Cost) -> float:
        return max(cost.flops / self.tflops / 1e9, cost.bytes / self.gb_per_s / 1e6)


def _best_ms(work: Callable[[], object], device: Device) -> float:
    work()
    marks = [device.mark()]
    for _ in range(8):
        work()
        marks.append(device.mark())
    return min(device.spans_ms(marks))


def _measure(device: Device, precision: Precision) -> Ceilings:
    side, size = (8192, 512 * MIB) if device.type == "cuda" else (1024, 128 * MIB)
    a, b = torch.randn(2, side, side, device=device.torch, dtype=precision.compute)
    product_ms = _best_ms(lambda: a @ b, device)
    source, target = torch.rand(2, size // 4, device=device.torch)
    copy_ms = _best_ms(lambda: target.copy_(source), device)
    return Ceilings(2 * side**3 / product_ms / 1e9, 2 * size / copy_ms / 1e6)


def ceilings(device: Device, precision: Precision, environment: Environment) -> Ceilings:
    machine = environment.device, environment.driver, environment.threads, torch.__version__
    key = hashlib.sha256(repr((machine, precision.compute, precision.tf32)).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerprof"
    path = folder / f"ceilings-{key[:16]}.json"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Ceilings)
    measured = _measure(device, precision)
    with suppress(OSError):  # a read-only home costs only the time to measure again
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(measured))
    return measured
