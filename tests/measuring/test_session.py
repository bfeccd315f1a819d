import json
import pickle
import time
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerprof
from layerprof.backends.swapping import line_up
from layerprof.layers.building import build_workload
from layerprof.measuring.arguments import Arguments
from layerprof.measuring.bench import set_up_bench
from layerprof.measuring.compiling import Compiled
from layerprof.measuring.contender import Proof
from layerprof.measuring.device import device_for
from layerprof.measuring.step import Step
from layerprof.measuring.sublayers import SubLayer
from layerprof.measuring.trace import Kernel, busy_ms, trace_step
from layerprof.spec.case import Case
from layerprof.spec.collector import collection_paused
from layerprof.spec.variants import Variant

MIB_OF_FLOATS = 2**18


def quickly(target, *inputs, **flags):
    return layerprof.measure(target, *inputs, **{"effort": "quick", "precision": "fp32", **flags})


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_s, backward_s):
        ctx.seconds = backward_s
        time.sleep(forward_s)
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.seconds)
        return 2 * gradient, None, None


def test_each_pass_is_charged_its_own_time():
    (row,) = quickly(lambda x: Slow.apply(x, 0.002, 0.03), torch.randn(64))
    assert 2 <= row.forward_ms < 30 <= row.backward_ms <= row.step_ms
    assert row.step_p20_ms <= row.step_ms <= row.step_p80_ms
    assert len(row.samples.step_ms) == row.rounds >= 3


def test_memory_is_exact():
    def three_temporaries(x):
        kept = x.exp()  # saved for backward
        return (kept + torch.ones(4, MIB_OF_FLOATS).sum(0)).sum()

    x = torch.randn(MIB_OF_FLOATS)
    (row,) = quickly(three_temporaries, x)
    assert row.saved_mib == pytest.approx(1, abs=0.01)
    assert row.forward_peak_mib == row.peak_mib == pytest.approx(6, abs=0.01)


def test_what_was_not_measured_is_none():
    (row,) = quickly(torch.sin, torch.randn(64), mode="infer", no_check=True)
    assert row.status == "unchecked"
    unmeasured = row.backward_ms, row.saved_mib, row.gpu_ms, row.launches, row.error
    assert unmeasured == (None,) * 5


def test_steps_are_run_as_training_runs_them():
    module, seen, gradients = nn.Linear(8, 8), [], []

    def step(x, mask):
        seen.append((module.weight.grad, x.grad, x.requires_grad, mask.requires_grad))
        output = module(x) * mask
        output.register_hook(lambda g: gradients.append((g, torch.is_autocast_enabled("cpu"))))
        return output

    quickly(step, torch.randn(50, 8), torch.ones(50, 8), precision="bf16-mixed", no_check=True)
    assert set(seen) == {(None, None, True, False)}
    assert all(0.8 < gradient.std() < 1.2 and not autocast for gradient, autocast in gradients)


def test_a_variant_that_edits_its_input_gets_a_fresh_one_each_step():
    x, firsts = torch.full((64,), 3.0), set()

    def doubling(x):
        firsts.add(x[0].item())
        return x.mul_(2)

    for mode in ("train", "infer"):
        assert quickly({"a": lambda x: 2 * x, "b": doubling}, x, mode=mode)[1].status == "ok"
    assert firsts == {3.0}


def test_warnings_are_kept_with_their_row_and_not_shown(recwarn):
    def noisy(x):
        warnings.warn("use another dtype", stacklevel=1)
        return x.sin()

    quiet, loud = quickly({"quiet": torch.sin, "loud": noisy}, torch.randn(64))
    assert (quiet.warnings, loud.warnings) == ([], ["UserWarning: use another dtype"])
    assert not recwarn


def test_graph_breaks_are_counted_and_compiling_nothing_is_a_fallback():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    variants = {"whole": lambda x: x.sin().cos(), "broken": broken}
    variants["skipped"] = torch.compiler.disable(variants["whole"])
    whole, broken, skipped = quickly(variants, torch.randn(64), compile=True, mode="infer")
    assert (whole.status, whole.graph_breaks, broken.graph_breaks) == ("ok", 0, 1)
    assert whole.eager_step_ms > 0
    assert skipped.status == "fallback"


def test_the_tenth_shape_is_still_compiled(monkeypatch):
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda _: lambda graph, _: graph)

    def inner(x):
        torch._dynamo.graph_break()
        return x.sin()

    for size in range(2, 14):
        compiled = Compiled(inner)
        compiled(torch.randn(size))
        assert compiled.graphs_run == 1


def test_overlapping_kernels_count_once():
    spans = [(0, 4e6), (1e6, 2e6), (3e6, 5e6), (7e6, 8e6)]
    assert busy_ms(Kernel("k", start, end) for start, end in spans) == 6


def test_a_proof_names_the_layer_that_did_without_the_kernel():
    layers = tuple(SubLayer(name, name, nn.Identity()) for name in ("start", "end"))
    proof = Proof("fast", "^fast_", "why", layers=layers)
    kernels = [
        Kernel("fast_1", 50, 60, 5),
        Kernel("gemm", 60, 70, 15),
        Kernel("fast_2", 70, 80, 25),
    ]
    calls = [(0, 9, "start"), (10, 19, "end"), (30, 39, "other")]
    trace = SimpleNamespace(kernels=kernels, calls=calls)
    assert [kernel.name for kernel in proof.found_in(trace)] == ["fast_1", "fast_2"]
    assert proof.bypassed_by(trace) == ["end"]


class Uneven(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.small = nn.Sequential(nn.Linear(256, 256), nn.Tanh())
        self.large = nn.Sequential(nn.Linear(256, 8192), nn.Tanh(), nn.Linear(8192, 256))
        self.last = nn.Tanh()

    def forward(self, x):
        x = x + self.small(x)
        if self.reentrant is None:
            return self.last(x + self.large(x))
        return self.last(x + checkpoint(self.large, x, use_reentrant=self.reentrant))


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_breakdown_puts_time_and_memory_where_they_belong(reentrant):
    (row,) = quickly(Uneven(reentrant), torch.randn(256, 256), breakdown=True)
    parts = {part.name: part for part in row.breakdown}
    assert list(parts) == ["small", "large", "last", "(outside)"]
    assert sum(part.share for part in row.breakdown) == pytest.approx(1)
    assert sum(part.saved_mib for part in row.breakdown) == pytest.approx(row.saved_mib, abs=0.01)
    operations = {name: {kernel.name for kernel in part.kernels} for name, part in parts.items()}
    assert operations["last"] >= {"aten::tanh", "aten::tanh_backward"}
    assert "aten::mm" in operations["small"] & operations["large"] - operations["(outside)"]
    large = parts["large"]
    assert (large.calls, large.recompute_ms > 0) == (1, reentrant is not None)
    assert large.saved_mib == (8 if reentrant is None else 0)


def test_a_block_breakdown_has_rates_advice_and_trace_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    case = Case(layer="pairformer", source="builtin", seq=8, options={"blocks": 2, "c_s": 32})
    results = quickly(build_workload(case), breakdown=True, trace=tmp_path / "traces")
    *layers, outside = results[0].breakdown
    assert [part.calls for part in layers] == [2] * 7
    assert all(part.tflops > 0 and part.floor_ms > 0 for part in layers)
    assert outside.floor_ms is None
    assert "Attack " in repr(results)
    assert len(list(tmp_path.glob("layerprof/ceilings-*.json"))) == 1

    (timeline,) = tmp_path.glob("traces/*.trace.json")
    events = json.loads(timeline.read_text())["traceEvents"]
    forward = [event for event in events if event["name"] == "layer:tri_att_end"]
    backward = [event for event in events if event["name"] == "tri_att_end"]
    assert len(forward) == 2
    assert 0 < backward[0]["ts"] - forward[-1]["ts"] < 60e6
    (snapshot,) = tmp_path.glob("traces/*.memory.pickle")
    from torch.cuda._memory_viz import trace

    assert "cudaMalloc" not in (text := trace(pickle.loads(snapshot.read_bytes())))
    assert "del " in text


def test_a_cpu_breakdown_counts_time_outside_operations():
    class Waits(nn.Module):
        def forward(self, x):
            return Slow.apply(x, 0.02, 0.04)

    module = nn.Sequential(nn.Linear(8, 8), Waits())
    (row,) = quickly(module, torch.randn(8, 8), breakdown=True)
    assert row.breakdown[1].forward_ms >= 20
    assert row.breakdown[1].backward_ms >= 40


def test_a_garbage_collection_does_not_hide_part_of_the_peak():
    def step(x):
        _ = [[] for _ in range(50_000)]  # enough new objects to set off a collection
        cycle = [torch.ones(4 * MIB_OF_FLOATS)]
        cycle.append(cycle)
        return x.sin()

    device = device_for("cpu")
    workload = layerprof.Workload({"a": step}, (torch.randn(8),))
    contenders = line_up(workload, [Variant("a")], "no GPU")
    with set_up_bench(workload, contenders, Case(layer="a", mode="infer"), device, 0) as bench:
        peaks = [trace_step(Step(step, [], bench), device).peak_bytes for _ in range(4)]
    assert min(peaks) >= 4 * 2**20


def test_operators_are_traced_only_on_request_and_do_not_change_the_peak():
    device = device_for("cpu")
    workload = layerprof.Workload({"a": torch.sin}, (torch.randn(MIB_OF_FLOATS),))
    contenders = line_up(workload, [Variant("a")], "no GPU")
    with set_up_bench(workload, contenders, Case(layer="a", mode="infer"), device, 0) as bench:
        lean, full = (trace_step(Step(torch.sin, [], bench), device, (), o) for o in (False, True))
    assert "aten::sin" in {e.name() for e in full.events} - {e.name() for e in lean.events}
    assert lean.peak_bytes == full.peak_bytes >= 2**20


def test_converted_inputs_are_freed_without_a_collection():
    with collection_paused():
        copies = [weakref.ref(t) for t in Arguments([torch.ones(2)], {}, torch.clone, True).tensors]
        assert [copy() for copy in copies] == [None]
