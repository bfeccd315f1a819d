"""torch.compile, with an account of what was really compiled."""

import inspect
from collections import Counter
from importlib import import_module
from types import FunctionType
from typing import Any

import torch

from layerprof.measuring.workload import Function

# Past its limit on recompilation Dynamo runs a function eagerly, with only a log line.
_NO_LIMIT = {"recompile_limit": 10_000, "accumulated_recompile_limit": 10_000}


def _call(function: Function, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _backward_outside_autocast() -> Any:
    """By default the compiler assumes otherwise, and runs fp32 regions backward in 16 bits."""
    config: Any = import_module("torch._functorch.config")
    known = hasattr(config, "backward_pass_autocast")  # since torch 2.9
    return config.patch({"backward_pass_autocast": "off"} if known else {})


def _isolation() -> dict[str, Any]:
    """After a graph break, inner functions' compilations would count against the caller's limit."""
    known = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if known else {}


class Compiled:
    """A function compiled afresh, for static shapes."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self.graphs_run = 0
        self.breaks: Counter[str] = Counter()  # by reason
        self.from_cache = False
        self._has_run = False
        # Dynamo keeps its cache, and its decisions to skip a frame, on the code object.
        entry = FunctionType(_call.__code__.replace(), _call.__globals__)
        backend = self._counting_inductor
        self._entry = torch.compile(entry, backend=backend, dynamic=False, **_isolation())

    def _counting_inductor(self, graph: Any, example_inputs: Any) -> Function:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, example_inputs)

        def counted(*args: Any) -> Any:
            self.graphs_run += 1
            return compiled(*args)

        return counted

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_run:
            return self._entry(self._function, args, kwargs)
        counters = torch._dynamo.utils.counters
        breaks, inductor = Counter(counters["graph_break"]), Counter(counters["inductor"])
        with torch._dynamo.config.patch(_NO_LIMIT), _backward_outside_autocast():
            outputs = self._entry(self._function, args, kwargs)
        self._has_run = True
        self.breaks = counters["graph_break"] - breaks
        work = counters["inductor"] - inductor
        self.from_cache = work["fxgraph_cache_hit"] > 0 and not work["fxgraph_cache_miss"]
        return outputs
