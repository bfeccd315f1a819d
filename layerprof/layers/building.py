"""From a case to its Workload, for the catalogue's layers and users' own alike."""

import inspect
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from layerprof.measuring.workload import Workload
from layerprof.spec.case import Case
from layerprof.spec.catalogue import find_layer
from layerprof.spec.errors import RunReached, UsageError, describe, unknown
from layerprof.spec.user_code import import_file


def find_function(reference: str) -> Callable[..., Any]:
    """`reference` is FILE.py:FUNCTION or module:function."""
    home, _, name = reference.rpartition(":")
    try:
        module = import_file(Path(home).resolve()) if home.endswith(".py") else import_module(home)
    except (Exception, SystemExit, RunReached) as error:
        raise UsageError(f"cannot import {home}: {describe(error)}") from error
    if not callable(function := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise unknown(f"function in {home}:", name, defined)
    return function


def _arguments(
    factory: Callable[..., Any], case: Case, device: torch.device, seed: int
) -> dict[str, Any]:
    """The options, and whichever of the other axes the factory names."""
    layer = find_layer(case.layer)
    signature = inspect.signature(factory)
    named = list(signature.parameters)[1:]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    axes = {name: getattr(case, name) for name in ("source", "mode", "precision", "batch", "mask")}
    axes |= {"device": device, "seed": seed}
    for name, usual in {"batch": layer.batch, "mask": "full"}.items():
        if axes[name] != usual and name not in named:
            raise UsageError(f"--{name} needs {case.layer} to take an argument named {name}")
    for name in case.options:
        if name not in named and not takes_any:
            raise unknown(f"option of {case.layer}:", name, [n for n in named if n not in axes])
    arguments = {name: axes[name] for name in named if name in axes}
    arguments |= layer.with_defaults(case.options)
    try:
        signature.bind(case.seq, **arguments)
    except TypeError as error:
        raise UsageError(
            f"{case.layer} is called with a length and --set's options: {error}"
        ) from None
    return arguments


def build_workload(case: Case, device: torch.device | str = "cpu", seed: int = 0) -> Workload:
    factory = find_function(find_layer(case.layer).factory)
    arguments = _arguments(factory, case, torch.device(device), seed)
    torch.manual_seed(seed)
    workload = factory(case.seq, **arguments)
    if not isinstance(workload, Workload):
        kind = type(workload).__name__
        raise UsageError(f"{case.layer} must return a layerprof.Workload, not {kind}")
    return workload
