import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import layerprof
from layerprof.layers.building import build_workload
from layerprof.layers.jax_steps import Jitted
from layerprof.layers.tensor_ops import OPERATIONS
from layerprof.measuring.bench import set_up_bench
from layerprof.measuring.device import device_for
from layerprof.spec.case import Case
from layerprof.spec.errors import UsageError
from layerprof.spec.suites import TENSOR_OPS
from layerprof.sweep.planning import plan_jobs
from layerprof.sweep.request import Sweep

pytest.importorskip("einx")
jax = pytest.importorskip("jax")

NO_NATIVE_CALL = {"channel-linear": {"jax-native"}, "spatial-mlp": {"native", "jax-native"}}


def small(op, device="cpu", seq=5, batch=3, channels=12):
    options = {"op": op, "channels": channels, "hidden": 7, "heads": 2, "head_dim": 4}
    return build_workload(Case(layer="tensor-ops", seq=seq, batch=batch, options=options), device)


def rows_of(workload, precision="fp32", **flags):
    results = layerprof.measure(workload, precision=precision, effort="quick", **flags)
    return {row.variant: row for row in results}


def planned(**flags):
    return plan_jobs(Sweep.from_flags("tensor-ops", flags), False, True, None)


def test_every_operation_is_measured_unless_one_is_chosen():
    jobs = planned()
    assert [job.case.options["op"] for job in jobs] == list(OPERATIONS)
    assert {job.case.precision for job in jobs} == {"fp32"}
    assert [variant.name for variant in jobs[0].variants] == list(small("attention").variants)
    (job,) = planned(set="op=layer_norm", precision="bf16")
    assert (job.case.options, job.case.precision) == ({"op": "layer-norm"}, "bf16")
    with pytest.raises(UsageError, match="did you mean 'attention'"):
        planned(set="op=atention")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("op", TENSOR_OPS)
def test_every_notation_gives_the_same_outputs_and_gradients(op, device):
    for name, row in rows_of(small(op, device)).items():
        if name in NO_NATIVE_CALL.get(op, ()):
            assert row.status == "unavailable" and "no single call" in row.detail
        else:
            assert row.status == "ok", (name, row.detail)
            assert row.gradient_error < 2e-5


@given(st.sampled_from(TENSOR_OPS), st.sampled_from([1, 4]), st.sampled_from([2, 4]))
def test_einx_agrees_where_axes_are_single_or_equal(op, seq, batch):
    workload = small(op, seq=seq, batch=batch, channels=4)
    index, einx = (workload.variants[name](*workload.inputs) for name in ("index", "einx"))
    torch.testing.assert_close(einx, index)


@pytest.mark.parametrize("op", ["channel-linear", "spatial-mlp", "attention"])
def test_flops_are_what_torch_counts(op):
    workload = small(op)
    with FlopCounterMode(display=False) as counter:
        workload.baseline(*workload.inputs)
    assert workload.flops == counter.get_total_flops()


@pytest.mark.parametrize("norm", ["layer-norm", "batch-norm"])
@pytest.mark.parametrize("notation", ["index", "einx"])
def test_only_the_one_pass_variance_cancels_far_from_zero(norm, notation):
    def drift(op):
        workload = small(op)
        (x, *weights), function = workload.inputs, workload.variants[notation]
        return (function(x + 1000, *weights) - function(x, *weights)).abs().max()

    assert drift(norm) < 2e-3 < drift(f"{norm}-one-pass")


def test_overhead_is_stored_and_said_even_where_the_bare_form_was_not_asked_for():
    workload = small("channel-linear")
    results = layerprof.measure(
        workload, variant=["einx", "jax-einx"], precision="fp32", mode="infer", effort="quick"
    )
    assert [row.overhead_over for row in results] == ["index", "jax-index"]
    assert all(row.overhead_low_us <= row.overhead_us <= row.overhead_high_us for row in results)
    assert "Overhead of einx over index: " in repr(results)


def test_what_cannot_be_seen_of_a_jax_step_is_null():
    row = rows_of(small("channel-linear"), variant="jax-index", breakdown=True)["jax-index"]
    assert row.status == "ok" and row.step_ms > 0 and not row.breakdown
    unseen = "peak_mib forward_peak_mib saved_mib reserved_mib forward_ms backward_ms"
    assert {getattr(row, name) for name in unseen.split()} == {None}


def test_a_wrong_jax_gradient_is_caught():
    def frozen_bias(x, weight, bias):
        return x @ weight.T + jax.lax.stop_gradient(bias)

    workload = small("channel-linear")
    workload.variants = {"index": workload.baseline, "frozen": Jitted(frozen_bias)}
    assert rows_of(workload, mode="infer")["frozen"].status == "ok"
    assert "gradient of input 2" in rows_of(workload)["frozen"].detail


def test_a_jax_step_converts_nothing_between_its_marks_and_has_ended_by_the_second(monkeypatch):
    case, events = Case(layer="", mode="infer", precision="fp32"), []
    workload = layerprof.Workload({"slow": Jitted(lambda x: x @ x @ x)}, torch.randn(512, 512))

    def logged(convert):
        return lambda value: events.append("convert") or convert(value)

    def mark():
        events.append("mark" if all(array.is_ready() for array in jax.live_arrays()) else "early")

    monkeypatch.setattr(torch, "from_dlpack", logged(torch.from_dlpack))
    monkeypatch.setattr(jax.dlpack, "from_dlpack", logged(jax.dlpack.from_dlpack))
    with set_up_bench(workload, [], case, device_for("cpu"), seed=0) as bench:
        workload.baseline(bench)(mark)
    assert events == ["convert", "mark", "mark", "convert"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [({"compile": True}, "takes no +compile"), ({"precision": "bf16-mixed"}, "no autocast")],
)
def test_jax_declines_what_only_torch_can_do(flags, reason):
    (row,) = rows_of(small("attention"), variant="jax-index", **flags).values()
    assert row.status == "unavailable" and reason in row.detail


@pytest.mark.parametrize(
    ("library", "lost"),
    [("einx", {"einx", "jax-einx"}), ("jax", {"jax-index", "jax-einx", "jax-native"})],
)
def test_a_missing_library_costs_only_its_rows(monkeypatch, library, lost):
    monkeypatch.setitem(sys.modules, library, None)
    rows = rows_of(small("layer-norm"), mode="infer")
    assert {name for name, row in rows.items() if row.status != "ok"} == lost
    assert all("layerprof[tensor-ops]" in rows[name].detail for name in lost)


def test_einx_compiles_whole_and_is_paired_with_the_compiled_index_form():
    (row,) = rows_of(small("channel-linear"), variant="einx+compile", mode="infer").values()
    assert (row.status, row.graph_breaks, row.overhead_over) == ("ok", 0, "index+compile")


@pytest.mark.gpu
def test_jax_leaves_the_card_its_memory():
    row = rows_of(small("attention", "cuda"), variant="jax-index")["jax-index"]
    assert row.status == "ok" and row.gpu_ms > 0
    assert jax.devices("cuda")[0].memory_stats()["pool_bytes"] < 2**31
