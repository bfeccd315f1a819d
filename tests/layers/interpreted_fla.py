"""Runs flash-linear-attention's own kernels in Triton's interpreter, and prints their statuses."""

import json
import os
import sys

os.environ |= {"TRITON_INTERPRET": "1", "FLA_CACHE_RESULTS": "0"}

import fla.ops  # noqa: F401
from triton.runtime.autotuner import Autotuner

from layerprof.layers.building import build_workload
from layerprof.measuring.bench import set_up_bench
from layerprof.measuring.checking import Checker
from layerprof.measuring.device import device_for
from layerprof.spec.case import Case


class LoopIndex(int):
    """The kernels convert their loop indices, which the interpreter leaves as Python's ints."""

    def to(self, dtype):
        return int(self)


for name, module in list(sys.modules.items()):
    if name.startswith("fla.ops"):
        module.range = lambda *bounds: map(LoopIndex, range(*bounds))
Autotuner.prune_configs = lambda self, kwargs: self.configs[-1:]
Autotuner._bench = lambda self, /, *args, **kwargs: [0.0]

# The interpreter has no bf16.
case = Case(layer="linear-attention", seq=80, precision="fp16", options={"heads": 1})
workload = build_workload(case)
workload.inputs_for = None  # the short inputs serve every variant
verdicts = {}
with set_up_bench(workload, [], case, device_for("cpu"), seed=0) as bench:
    for variant in sys.argv[1:]:
        checker = Checker(workload, workload.reference_for(variant), bench, seed=0)
        verdict = checker.check(workload.variants[variant], None)
        verdicts[variant] = verdict.wrong or verdict.empty or "ok"
print(json.dumps(verdicts))
