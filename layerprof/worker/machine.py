"""Chooses the worker's device, and makes it ready to measure on."""

import os
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import torch
from torch import Tensor
from torch.nn.functional import linear

from layerprof.measuring.device import Device, device_for
from layerprof.spec.errors import UsageError, describe
from layerprof.spec.host import available_bytes


def _why_no_gpu() -> str | None:
    if torch.version.cuda is None:
        return f"this torch ({torch.__version__}) is built without CUDA"
    if torch.cuda.is_available():
        return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every card"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return "torch says: " + describe(error).removeprefix("RuntimeError: ").partition(". ")[0]
    return "torch finds none"


def _guard_host_memory() -> None:
    """Past this limit an allocation raises. Without it the host would swap, or kill something."""
    if sys.platform == "linux":
        limit = psutil.Process().memory_info().data + int(0.95 * available_bytes())
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or limit < soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def _small_forward(device: torch.device) -> Tensor:
    weight = torch.ones(64, 64, device=device, requires_grad=True)
    half = weight.to(torch.bfloat16)
    return linear(weight, weight, weight[0]).softmax(-1) * linear(half, half, half[0]).sigmoid()


def _warm_up(device: Device, meanwhile: Callable[[], object]) -> None:
    """Starts the libraries that any step needs, so that no variant's first call pays for them."""
    with ThreadPoolExecutor(1) as thread:  # CUDA starts without the interpreter's lock
        started = thread.submit(_small_forward, device.torch)
        meanwhile()
        started.result()
    product = _small_forward(device.torch)
    product.backward(product.detach())
    device.synchronize()


def open_device(
    requested: str | None, meanwhile: Callable[[], object]
) -> tuple[Device, str | None]:
    """The device and, where it is not a GPU, why the variants that need one are unavailable."""
    cause = "--device is cpu" if requested == "cpu" else _why_no_gpu()
    if cause and requested not in (None, "cpu"):
        raise UsageError(f"--device {requested} needs an NVIDIA GPU, and {cause}")
    if cause:
        device = device_for("cpu")
        _warm_up(device, meanwhile)
        _guard_host_memory()
        return device, f"needs an NVIDIA GPU, and {cause}"
    index, count = int((requested or "").partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise UsageError(f"there is no --device {requested}; the last is cuda:{count - 1}")
    device = device_for(f"cuda:{index}")
    _warm_up(device, meanwhile)
    torch.cuda.set_device(index)
    return device, None
