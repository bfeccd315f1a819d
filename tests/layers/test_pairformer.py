import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import layerprof
from layerprof.backends import lean
from layerprof.backends.swapping import line_up
from layerprof.layers.building import build_workload
from layerprof.measuring.compiling import Compiled
from layerprof.spec.case import MASKS, Case
from layerprof.spec.variants import parse_variant

SMALL = {"c_z": 16, "c_s": 32, "single_heads": 2, "heads": 2, "head_dim": 8}


def workload(source, seq=7, device="cpu", options=SMALL, **axes):
    if source == "boltz":
        pytest.importorskip("boltz")
    case = Case(layer="pairformer", source=source, seq=seq, options=options, **axes)
    return build_workload(case, device)


def values(module, inputs, train):
    s, z, *masks = inputs
    s, z = s.clone().requires_grad_(), z.clone().requires_grad_()
    module.train(train).zero_grad()
    torch.manual_seed(1)
    outputs = module(s, z, *masks)
    real = [mask[..., None] for mask in masks]
    outputs = [output * mask for output, mask in zip(outputs, real, strict=True)]
    sum(output.sin().sum() for output in outputs).backward()
    weights = {name: weight.grad.clone() for name, weight in module.named_parameters()}
    return {"s": outputs[0], "z": outputs[1], "ds": s.grad, "dz": z.grad, **weights}


@settings(max_examples=20)
@given(
    seq=st.integers(1, 9),
    batch=st.integers(1, 2),
    mask=st.sampled_from(MASKS),
    train=st.booleans(),
    blocks=st.integers(1, 2),
    checkpoint=st.booleans(),
    chunk=st.sampled_from(["auto", "none", 2]),
)
def test_the_built_in_block_is_boltzs_dropout_included(seq, batch, mask, train, **options):
    theirs, ours = (
        workload(source, seq, batch=batch, mask=mask, options=SMALL | options)
        for source in ("boltz", "builtin")
    )
    torch.testing.assert_close(ours.baseline.state_dict(), theirs.baseline.state_dict())
    expected = values(theirs.baseline, theirs.inputs, train)
    torch.testing.assert_close(
        values(ours.baseline, ours.inputs, train), expected, rtol=1e-4, atol=1e-4
    )


def test_a_stack_is_boltzs_own_stack():
    ours = workload("boltz", options={"c_z": 16, "c_s": 32, "blocks": 2})
    from boltz.model.layers.pairformer import PairformerModule

    theirs = PairformerModule(32, 16, 2, v2=True)
    theirs.load_state_dict(ours.baseline.state_dict())
    for train in (True, False):
        found = values(ours.baseline, ours.inputs, train)
        torch.testing.assert_close(found, values(theirs, ours.inputs, train), rtol=0, atol=0)


def test_the_chunked_reference_is_the_same_function(monkeypatch):
    monkeypatch.setitem(lean._LOGITS_AT_ONCE, "cpu", 200)
    monkeypatch.setattr("layerprof.layers.assembly._RECOMPUTE_FROM", 0)
    built = workload("builtin", mask="holes", options=SMALL | {"blocks": 2})
    expected = values(built.baseline, built.inputs, True)
    torch.testing.assert_close(
        values(built.reference, built.inputs, True), expected, rtol=1e-4, atol=1e-4
    )


def test_random_weights_leave_only_the_one_gradient_that_is_zero_by_symmetry():
    built = workload("builtin")
    found = values(built.baseline, built.inputs, True)
    assert [name for name, value in found.items() if value.abs().max() < 1e-4] == [
        "layers.0.attention.proj_z.0.bias"
    ]


def test_analytic_flops_match_torchs_count():
    built = workload("builtin", batch=2, options=SMALL | {"blocks": 2})
    with FlopCounterMode(display=False) as counter:
        built.baseline(*built.inputs)
    assert built.flops == counter.get_total_flops()


@pytest.mark.parametrize("source", ["boltz", "builtin"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed", "bf16", "fp16", "fp32"])
def test_every_precision_runs_and_is_right(source, precision):
    built = workload(source, seq=12, precision=precision)
    (row,) = layerprof.measure(built, precision=precision, effort="quick")
    assert row.status == "ok"
    low, high = {"bf16": (2e-3, 0.1), "fp16": (2e-4, 2e-2), "fp32": (0, 1e-5)}[precision[:4]]
    assert low <= row.error < high


def test_checkpointing_and_chunking_cut_memory():
    def row(mode, **options):
        built = workload("builtin", seq=48, options=SMALL | options)
        return layerprof.measure(built, mode=mode, effort="quick", no_check=True)[0]

    assert row("train", blocks=3, checkpoint=True).saved_mib < row("train", blocks=3).saved_mib / 10
    assert row("infer", chunk=4, heads=8).peak_mib < row("infer", heads=8).peak_mib / 2


def test_a_variant_shares_the_weights_and_still_copies_and_pickles():
    built = workload("builtin")
    (contender,) = line_up(built, [parse_variant("sdpa")], "no GPU")
    swapped = contender.function
    assert set(swapped.parameters()) == set(built.baseline.parameters())
    assert "forward" not in vars(built.baseline.layers[0].tri_att_end)
    for clone in (copy.deepcopy(swapped), pickle.loads(pickle.dumps(swapped))):
        attention = clone.layers[0].tri_att_end
        assert attention.forward.args[0] is attention


def test_compiled_dropout_drops_whole_rows_at_the_stated_rate():
    from layerprof.backends.plain import Dropout

    z = torch.empty(50, 200, 200, 0)
    compiled = Compiled(lambda z: Dropout.drawn(0.25, z).scale(torch.float32))
    first, second = compiled(z), compiled(z)
    assert first.shape == (50, 200, 1, 1)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert first.mean() == pytest.approx(1, abs=0.03)
    assert not torch.equal(first, second)


def on_gpu(source, seq, variant, mode="train", options=None, **flags):
    built = workload(source, seq, "cuda", options or {}, mask=flags.pop("mask", "full"))
    return layerprof.measure(built, variant=variant, mode=mode, effort="quick", **flags)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("seq", [128, 512])
def test_both_sources_cost_the_same_on_a_gpu(mode, seq):
    variants = ["torch", "cueq", "cueq-tuned"]
    theirs, ours = (on_gpu(source, seq, variants, mode) for source in ("boltz", "builtin"))
    for expected, row in zip(theirs, ours, strict=True):
        assert row.status == expected.status
        assert row.gpu_ms == pytest.approx(expected.gpu_ms, rel=0.05)
        assert row.peak_mib == pytest.approx(expected.peak_mib, rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["padded", "holes"])
def test_cuequivariance_is_proved_to_run_and_is_right_under_masks(mask):
    rows = on_gpu("boltz", 256, ["torch", "cueq-attn", "cueq-mul", "cueq-tuned"], mask=mask)
    assert [row.status for row in rows] == ["ok"] * 4
    assert [len(row.kernels) for row in rows] == [0, 1, 1, 4]


@pytest.mark.gpu
def test_a_short_input_falls_back():
    (row,) = on_gpu("boltz", 96, "cueq")
    assert row.status == "fallback"
    assert "attention did not run" in row.detail
    assert "multiplication did not run" in row.detail


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["train", "infer"])
def test_a_graph_runs_the_same_kernels_and_pays_for_its_pool(mode):
    eager, graphed = on_gpu("boltz", 128, ["cueq", "cueq+graph"], mode)
    assert (eager.status, graphed.status) == ("ok", "ok")
    assert graphed.kernels == eager.kernels
    assert graphed.launches == pytest.approx(eager.launches, abs=4)
    assert graphed.peak_mib >= eager.peak_mib


@pytest.mark.gpu
def test_a_gpu_breakdown_adds_up_to_the_gpu_time(tmp_path):
    options = {"blocks": 2, "checkpoint": True}
    (row,) = on_gpu("boltz", 256, "cueq", options=options, breakdown=True, trace=tmp_path)
    parts = {part.name: part for part in row.breakdown}
    assert sum(part.total_ms for part in row.breakdown) == pytest.approx(row.gpu_ms, rel=0.03)
    assert "fmha" in parts["tri_att_end"].kernels[0].name
    assert all(part.recompute_ms > 0 for name, part in parts.items() if name != "(outside)")
    (snapshot,) = tmp_path.glob("*.memory.pickle")
    assert pickle.loads(snapshot.read_bytes())["device_traces"][0]
