import json
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from itertools import permutations
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import layerprof
from layerprof.backends.swapping import line_up
from layerprof.layers.building import build_workload
from layerprof.measuring.workload import Traits
from layerprof.spec.case import Case
from layerprof.spec.variants import Variant
from layerprof.sweep.planning import plan_jobs
from layerprof.sweep.request import Sweep

LINEAR = ["gla", "retention", "rwkv6", "rwkv7"]
FUNCTIONS = ["flash", *LINEAR]
needs_fla = pytest.mark.skipif(not find_spec("fla"), reason="needs flash-linear-attention")


def small(seq=12, precision="fp32", device="cpu", batch=2, heads=2, head_dim=8):
    options = {"heads": heads, "head_dim": head_dim}
    case = Case(
        layer="linear-attention", seq=seq, batch=batch, precision=precision, options=options
    )
    return build_workload(case, device)


def references_as_variants(workload):
    traits = {name: Traits(t.computes, t.cost) for name, t in workload.traits.items()}
    return replace(workload, variants=workload.reference, traits=traits)


def test_the_defaults_are_the_published_sizes_on_a_gpu():
    jobs = plan_jobs(Sweep.from_flags("linear-attention", {}), True, True, None)
    assert [job.case.seq for job in jobs] == [128, 256, 512, 1024, 2048, 4096, 8192, 16384]
    workload = build_workload(jobs[0].case)
    assert [variant.name for variant in jobs[0].variants] == list(workload.variants)
    q = workload.inputs_for(["flash"])[0]["q"]
    assert (q.shape, q.dtype) == ((8, 128, 64, 64), torch.bfloat16)


def test_on_a_cpu_flash_is_checked_and_the_others_say_why_not():
    flash, *others = layerprof.measure(small(), precision="fp32", effort="quick")
    assert flash.status == "ok" and flash.gradient_error < 1e-5
    assert {row.status for row in others} == {"unavailable"}
    assert all("needs an NVIDIA GPU" in row.detail for row in others)


def test_the_timed_inputs_have_full_length_and_are_only_those_that_are_read():
    workload, seen = small(seq=200, batch=3), set()
    flash = workload.variants["flash"]

    def watched(inputs):
        seen.add((*inputs["q"].shape[:2], "log_decay" in inputs))
        return flash(inputs)

    workload.variants = {**workload.variants, "flash": watched}
    layerprof.measure(workload, precision="fp32", mode="infer", effort="quick", no_check=True)
    assert seen == {(3, 200, False)}


def test_a_missing_library_costs_only_its_rows(monkeypatch):
    for module in ("fla", "fla.ops", "flash_attn"):
        monkeypatch.setitem(sys.modules, module, None)
    variants = [Variant(name) for name in ("flash", "flash-attn", "gla")]
    flash, flash_attn, gla = line_up(small(), variants, no_gpu=None)
    assert flash.function and flash.proofs
    assert "pip install flash-attn" in flash_attn.unavailable
    assert "layerprof[linear-attention]" in gla.unavailable


@needs_fla
def test_the_real_kernels_match_their_references_in_the_interpreter():
    script = Path(__file__).with_name("interpreted_fla.py")
    done = subprocess.run([sys.executable, script, *LINEAR], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == dict.fromkeys(LINEAR, "ok")


@pytest.mark.parametrize(("name", "impostor"), list(permutations(FUNCTIONS, 2)))
def test_no_function_passes_for_another(name, impostor):
    workload = references_as_variants(small(precision="bf16"))
    workload.variants, workload.inputs_for = {name: workload.reference[impostor]}, None
    (row,) = layerprof.measure(workload, precision="bf16", mode="infer", effort="quick")
    assert row.status == "inaccurate"


@pytest.mark.parametrize("name", LINEAR)
def test_the_check_catches_a_state_that_is_lost_between_chunks(name):
    workload = references_as_variants(small(seq=200, precision="bf16", batch=1))

    def forgetful(inputs):
        chunks = (
            {key: x[:, start : start + 64] if x.ndim == 4 else x for key, x in inputs.items()}
            for start in range(0, inputs["q"].shape[1], 64)
        )
        return torch.cat([workload.reference[name](chunk) for chunk in chunks], 1)

    workload.variants = {name: forgetful}
    (row,) = layerprof.measure(workload, precision="bf16", mode="infer", effort="quick")
    assert row.status == "inaccurate"


@given(st.sampled_from(FUNCTIONS), st.integers(2, 9), st.data())
def test_no_reference_sees_the_future(name, seq, data):
    workload, known = small(seq), data.draw(st.integers(1, seq - 1))
    (inputs,) = workload.inputs
    past = {key: x[:, :known] if x.ndim == 4 else x for key, x in inputs.items()}
    reference = workload.reference[name]
    torch.testing.assert_close(reference(inputs)[:, :known], reference(past))


def test_each_variant_has_its_own_cost_and_the_answer_says_that_they_differ():
    workload = references_as_variants(small())
    results = layerprof.measure(workload, precision="fp32", mode="infer", effort="quick")
    assert {row.status for row in results} == {"ok"}
    rows, values = {row.variant: row for row in results}, 2 * 12 * 2 * 8
    assert rows["flash"].flops == 4 * (12 * 13 / 2) * (2 * 2 * 8)
    assert rows["rwkv7"].flops == 2 * rows["gla"].flops == 8 * values * 8
    tensors_moved = [rows[name].bytes / (4 * values) for name in ("flash", "gla", "rwkv7")]
    assert tensors_moved == [4, 5, 7]
    assert "compute different functions" in repr(results)
    assert "compute different functions" not in repr(results[:2])  # both are softmax attention


@pytest.mark.gpu
def test_flash_is_proved_by_its_kernel_and_another_attention_is_a_fallback():
    workload = small(256, "bf16", "cuda", head_dim=64)
    (row,) = layerprof.measure(workload, variant="flash", precision="bf16", effort="quick")
    assert row.status == "ok" and row.kernels["flash"]
    workload.variants = workload.reference
    (row,) = layerprof.measure(workload, variant="flash", precision="bf16", effort="quick")
    assert row.status == "fallback"


@pytest.mark.gpu
@needs_fla
@pytest.mark.parametrize("name", LINEAR)
def test_the_kernels_are_right_on_a_gpu(name, monkeypatch):
    from triton.runtime.autotuner import Autotuner

    # Tuning compiles hundreds of forms of the kernels, which takes many minutes.
    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda *given: prune(*given)[:1])
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda _, key, configs, tune: tune())
    workload = small(256, "bf16", "cuda", heads=64, head_dim=64)
    (row,) = layerprof.measure(workload, variant=name, precision="bf16", effort="quick")
    assert row.status == "ok" and row.kernels[name]
