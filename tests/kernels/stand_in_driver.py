"""Replays a plan as on a GPU, with Triton's real compiler and a driver that only keeps count.

Prints how many kernels were launched, and how many of those were not loaded at the time.
"""

import contextlib
import gc
import itertools
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from layerprof.kernels.launching import launch
from layerprof.kernels.plans import Plan
from layerprof.kernels.programs.transitions import layerprof_transition_units as kernel

handles, loaded, launched = itertools.count(1), set(), []


def load_binary(*_):
    loaded.add(handle := next(handles))
    return handle, handle, 0, 0, 1024


def record_launch(x, y, z, stream, handle, *_):
    launched.append(handle in loaded)


driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda *_: record_launch,
        utils=SimpleNamespace(
            load_binary=load_binary,
            unload_module=loaded.remove,
            get_device_properties=lambda _: {"max_shared_mem": 2**17},
        ),
    )
)
torch.cuda.device = lambda _: contextlib.nullcontext()
torch._C._cuda_getCurrentRawStream = lambda _: 0
projected = torch.empty(2, 32, device="meta")


def twice():
    hidden = projected.new_empty(2, 16)
    for _ in range(2):
        launch(kernel, (1,), projected, hidden, 32, 16, 32)
    return [hidden]


plan = Plan(twice, [projected], torch.device("cuda:0"))
kernel.device_caches.clear()  # as when two threads compile a kernel, and one replaces the other's
gc.collect()
plan.run([projected], [0])
print(len(launched), launched.count(False))
