"""Runs a user's Python file, and carries a user's functions to the worker."""

import ast
import importlib.util
import io
import linecache
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from layerprof.spec.errors import RunReached

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def run_file(path: Path) -> ModuleType:
    """Runs a user's file, up to its own call of `layerprof.run` if it has one."""
    name = path.stem if path.stem not in sys.modules else f"_layerprof_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    with suppress(RunReached):
        spec.loader.exec_module(module)
    return module


import_file = cache(run_file)


def _jit_again(
    jit: Callable[..., object],
    function: FunctionType,
    options: dict[str, Any],
    scope: dict[str, Any],
    lines: list[str],
) -> object:
    # Triton compiles from the source, and a notebook's cell is in no file.
    file = function.__code__.co_filename
    linecache.cache[file] = 0, None, lines, file
    function.__globals__.update(scope)
    return jit(function, **options)


def _reduce_kernel(kernel: Any) -> tuple[Any, ...]:
    """A Triton kernel holds locks and loaded binaries, so the worker makes its own."""
    function = kernel.fn
    # Triton also looks up the names in annotations, which the bytecode does not mention.
    named = {node.id for node in ast.walk(kernel.parse()) if isinstance(node, ast.Name)}
    named -= set(function.__code__.co_varnames)
    scope = {name: value for name, value in function.__globals__.items() if name in named}
    options = {name: getattr(kernel, name) for name in _JIT_OPTIONS}
    lines = linecache.getlines(function.__code__.co_filename)
    return _jit_again, (type(kernel), function, options, scope, lines)


def pickled(value: object) -> bytes:
    """With the functions of a script or a notebook by value, their Triton kernels included."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: object) -> Any:
            triton = sys.modules.get("triton")  # there are no kernels unless the user imported it
            if triton and isinstance(item, triton.JITFunction):
                return _reduce_kernel(item)
            return super().reducer_override(item)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
