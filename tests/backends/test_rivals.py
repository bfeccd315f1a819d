import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import layerprof
from layerprof.backends import plain, sdpa, trifast
from layerprof.backends.swapping import line_up
from layerprof.layers.building import build_workload
from layerprof.spec.case import Case
from layerprof.spec.errors import Unavailable, UsageError
from layerprof.spec.variants import parse_variant
from layerprof.sweep.request import Sweep


def core_inputs(batch, seq, heads, head_dim, seed):
    """Each row has a mask of its own, so that a transposed or inverted one shows."""
    torch.manual_seed(seed)
    q, k, v = (torch.randn(batch, seq, heads, seq, head_dim) for _ in range(3))
    features = [x.requires_grad_() for x in (q, k, v, torch.randn(batch, 1, heads, seq, seq))]
    return features, torch.rand(batch, seq, 1, 1, seq) < 0.6


def values(core, features, mask):
    output = core(*features, mask) * mask.any(-1, keepdim=True)
    return output, torch.autograd.grad(output.sin().sum(), features)


@given(
    st.integers(1, 2), st.integers(1, 7), st.integers(1, 3), st.integers(1, 9), st.integers(0, 99)
)
def test_sdpa_is_the_plain_core_under_any_mask(batch, seq, heads, head_dim, seed):
    features, mask = core_inputs(batch, seq, heads, head_dim, seed)
    expected = values(plain.attention_core, features, mask)
    torch.testing.assert_close(values(sdpa._core, features, mask), expected, rtol=1e-4, atol=1e-4)


def test_sdpa_gets_a_dense_mask_from_the_ending_node(monkeypatch):
    given = []
    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", lambda *x: given.extend(x) or x[0])
    features, _ = core_inputs(1, 5, 2, 4, seed=0)
    sdpa._core(*features, torch.ones(1, 5, 5).mT[:, :, None, None] != 0)
    assert given[3].is_contiguous()


@pytest.mark.parametrize("head_dim", [8, 24])
def test_trifast_refuses_a_head_width_that_it_cannot_compile(head_dim):
    features, mask = core_inputs(1, 2, 1, head_dim, seed=0)
    with pytest.raises(Unavailable, match="power of two"):
        trifast._core(*features, mask)


def test_trifast_is_called_in_its_own_layout_and_outside_the_compiler(monkeypatch):
    def as_documented(q, k, v, bias, left_out):  # [B, H, N, N, D], [B, H, N, N] and [B, N, N]
        assert not torch.compiler.is_compiling()
        logits = q @ k.mT * q.shape[-1] ** -0.5 + bias[:, :, None]
        return logits.masked_fill(left_out[:, None, :, None], -1e9).softmax(-1) @ v

    monkeypatch.setitem(sys.modules, "trifast", SimpleNamespace(triangle_attention=as_documented))
    features, mask = core_inputs(2, 5, 3, 16, seed=0)
    found = values(torch.compile(trifast._core, backend="eager"), features, mask)
    torch.testing.assert_close(found, values(plain.attention_core, features, mask))


def test_without_trifast_its_row_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "trifast", None)
    built = build_workload(Case(layer="triangle-attention-core", source="builtin", seq=4))
    (contender,) = line_up(built, [parse_variant("trifast")], no_gpu=None)
    assert contender.unavailable == "trifast is not installed; pip install trifast"


@pytest.mark.parametrize(
    "mix",
    ["mul=cueq,attn=trifast", " ATTN = trifast, mul=cueq", {"attn": "trifast", "mul": "cueq"}],
)
def test_a_mix_has_one_name_however_it_is_written(mix):
    sweep = Sweep.from_flags("pairformer", {"variant": ["torch", mix]})
    _, variant = sweep.catalogue_variants("pairformer")
    assert variant.name == "attn=trifast,mul=cueq"
    assert dict(variant.backends) == {"attn": "trifast", "mul": "cueq"}
    assert "{" not in sweep.command


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ("attn=trifst", "did you mean 'trifast'"),
        ("mul=trifast", "unknown mul backend"),
        ("atn=sdpa", "did you mean 'attn'"),
        ("attn=sdpa,attn=cueq", "names attn twice"),
    ],
)
def test_a_wrong_mix_is_refused(mix, message):
    with pytest.raises(UsageError, match=message):
        Sweep.from_flags("pairformer", {"variant": mix})


def on_gpu(layer, variants, mode, seq, **axes):
    built = build_workload(Case(layer=layer, source="builtin", seq=seq, **axes), "cuda")
    return layerprof.measure(built, variant=variants, mode=mode, effort="quick")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("mask", ["holes", "padded"])
@pytest.mark.parametrize("rival", ["sdpa", "trifast"])
def test_a_rival_is_proved_to_run_and_is_right_under_masks(rival, mask, mode):
    pytest.importorskip({"sdpa": "torch"}.get(rival, rival))
    for layer, options in [
        ("triangle-attention-core", {}),
        ("triangle-attention", {"node": "ending"}),
        ("pair-block", {}),
    ]:
        (row,) = on_gpu(layer, [rival], mode, 107, mask=mask, batch=2, options=options)
        assert row.status == "ok", row.detail
        (launched,) = row.kernels.values()
        assert launched


@pytest.mark.gpu
def test_sdpas_math_path_is_a_fallback():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        (row,) = on_gpu("triangle-attention-core", ["sdpa"], "train", 64)
    assert row.status == "fallback"


@pytest.mark.gpu
def test_a_mix_proves_both_of_its_libraries():
    pytest.importorskip("trifast")
    (row,) = on_gpu("pair-block", ["attn=trifast,mul=cueq"], "train", 107, mask="holes")
    assert row.status == "ok", row.detail
    assert sorted(row.kernels) == ["cuEquivariance multiplication", "trifast"]


@pytest.mark.gpu
def test_trifast_runs_inside_a_compiled_layer():
    pytest.importorskip("trifast")
    (row,) = on_gpu("triangle-attention", ["trifast+compile"], "train", 107, mask="holes")
    assert row.status == "ok", row.detail
