"""The machine and libraries that a row was measured on, and the state of its card."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import pynvml
import torch

from layerprof import __version__
from layerprof.measuring.device import Device
from layerprof.results.row import MIB, Conditions, Environment

_LIBRARIES = (
    "triton",
    "boltz",
    "openfold3",
    "protenix",
    "cuequivariance-torch",
    "cuequivariance-ops-torch-cu12",
    "cuequivariance-ops-torch-cu13",
    "trifast",
    "fla-core",
    "flash-attn",
    "einx",
    "jax",
)
_VARIABLES = re.compile(
    r"(CUEQ|TRITON|TORCHINDUCTOR|TORCHDYNAMO|TORCH|PYTORCH|CUBLAS|CUBLASLT|TRIFAST|FLA|XLA)_.*"
    r"|CUDA_(VISIBLE_DEVICES|LAUNCH_BLOCKING|MODULE_LOADING)|NVIDIA_TF32_OVERRIDE"
    r"|(OMP|MKL)_NUM_THREADS|(ONEDNN|DNNL)_MAX_CPU_ISA"
)
# Results are shared, so credentials and paths stay out. Every CUEQ_ variable is kept.
_PRIVATE = re.compile(r"TOKEN|SECRET|PASSWORD|KEY|URL|^(?!CUEQ_).*(DIR|HOME|PATH|CACHE)$")
_THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


@cache
def _library_versions() -> dict[str, str]:
    versions = {
        "layerprof": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


@cache
def _nvml_handle(device: torch.device) -> Any:
    pynvml.nvmlInit()
    # By UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES.
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")


def describe_environment(device: Device) -> Environment:
    environment = Environment(
        device=_processor(),
        device_type=device.type,
        memory_mib=psutil.virtual_memory().total / MIB,
        cpu=_processor(),
        threads=torch.get_num_threads(),
        platform=platform.platform(),
        versions=dict(_library_versions()),
        variables={
            name: value
            for name, value in sorted(os.environ.items())
            if _VARIABLES.fullmatch(name) and not _PRIVATE.search(name)
        },
    )
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device.torch)
        environment.device = card.name
        environment.memory_mib = card.total_memory / MIB
        environment.capability = f"{card.major}.{card.minor}"
        with suppress(pynvml.NVMLError):  # NVML fails under MIG and WSL
            pynvml.nvmlInit()
            environment.driver = pynvml.nvmlSystemGetDriverVersion()
    return environment


def read_conditions(device: Device) -> Conditions | None:
    if device.type != "cuda":
        return None
    with suppress(pynvml.NVMLError):
        card = _nvml_handle(device.torch)
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(card)
        return Conditions(
            sm_mhz=pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM),
            max_sm_mhz=pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_SM),
            memory_mhz=pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_MEM),
            throttled=[name for bit, name in _THROTTLE_REASONS.items() if reasons & bit],
            # Counted, not matched by ID: inside a container NVML gives the host's process IDs.
            other_processes=max(0, len(pynvml.nvmlDeviceGetComputeRunningProcesses(card)) - 1),
        )
    return None


def worst_conditions(readings: Sequence[Conditions | None]) -> Conditions | None:
    if not (taken := [reading for reading in readings if reading]):
        return None
    return Conditions(
        sm_mhz=min(reading.sm_mhz for reading in taken),
        max_sm_mhz=taken[0].max_sm_mhz,
        memory_mhz=min(reading.memory_mhz for reading in taken),
        throttled=sorted({reason for reading in taken for reason in reading.throttled}),
        other_processes=max(reading.other_processes for reading in taken),
    )
