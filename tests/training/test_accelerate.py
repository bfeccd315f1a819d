import copy
import pickle
from contextlib import suppress
from functools import partial

import pytest
import torch

import layerprof
from layerprof.backends.backend import is_outgoing
from layerprof.backends.plain import attention_core
from layerprof.backends.swapping import proofs_in
from layerprof.layers.building import build_workload
from layerprof.spec.case import Case
from layerprof.spec.variants import set_backend

pairformer = pytest.importorskip("boltz.model.layers.pairformer")


@pytest.fixture
def stack():
    return layerprof.randomize(pairformer.PairformerModule(32, 64, 2, num_heads=2, v2=True)).eval()


def outputs(model):
    torch.manual_seed(0)
    masks = torch.ones(1, 5), torch.ones(1, 5, 5)
    return model(torch.randn(1, 5, 32), torch.randn(1, 5, 5, 64), *masks)


def attributes(model):
    return [set(vars(module)) for module in model.modules()]


def test_it_switches_in_place_says_so_and_restores(stack):
    expected, before = outputs(stack), attributes(stack)
    weights = dict(stack.named_parameters())
    changes = layerprof.accelerate(stack, "sdpa")
    assert repr(changes) == "Switched 4 x triangle attention to sdpa."
    assert changes.modules["layers.1.tri_att_end"] == ("attn", "sdpa")
    with torch.profiler.profile() as profiler:
        torch.testing.assert_close(outputs(stack), expected, rtol=1e-4, atol=1e-4)
    assert sum(e.name == "aten::scaled_dot_product_attention" for e in profiler.events()) == 4
    assert list(stack.state_dict()) == list(weights)
    assert all(weight is weights[name] for name, weight in stack.named_parameters())
    assert repr(layerprof.accelerate(stack, "torch")) == "Switched 4 x triangle attention to torch."
    assert attributes(stack) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stands_alone_and_can_be_restored(stack, clone, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # it will take the plain path
    expected, before = outputs(stack), attributes(stack)
    layerprof.accelerate(stack, "attn=fused")
    copied = clone(stack)
    layerprof.randomize(stack)
    torch.testing.assert_close(outputs(copied), expected, rtol=1e-4, atol=1e-4)
    layerprof.accelerate(copied, "torch")
    assert attributes(copied) == before


def measured(model, mask=None, **flags):
    mask = torch.ones(1, 5) if mask is None else mask
    inputs = torch.randn(1, 5, 32), torch.randn(1, 5, 5, 64), mask, mask[..., None] * mask[:, None]
    rows = layerprof.measure(model, *inputs, mode="infer", effort="quick", **flags)
    return {row.variant: row.status for row in rows}


@pytest.mark.parametrize("in_fairscale", [False, True])
def test_measure_holds_a_switched_model_to_the_plain_one(stack, in_fairscale):
    if in_fairscale:
        pytest.importorskip("fairscale.nn.checkpoint").checkpoint_wrapper(stack.layers[0])
        del stack.layers[1]
    layerprof.register_backend("off", "attn", lambda *given: 1.5 * attention_core(*given))
    try:
        layerprof.accelerate(stack, "off")
    finally:
        set_backend("off", "attn", None)
    switched = outputs(stack)
    assert measured(stack) == {"accelerated": "inaccurate"}
    assert measured(stack, variant=["torch", "sdpa"]) == {"torch": "ok", "sdpa": "ok"}
    torch.testing.assert_close(outputs(stack), switched)


def test_the_modules_that_were_switched_owe_a_proof(stack):
    layerprof.accelerate(stack.layers[1], "sdpa")
    (proof,) = proofs_in(stack)
    assert {layer.path for layer in proof.layers} == {
        "layers.1.tri_att_start",
        "layers.1.tri_att_end",
    }


def test_measure_leaves_padding_out_of_the_check(stack):
    padded = torch.tensor([[1.0, 1, 1, 0, 0]])
    assert measured(stack, padded, variant=["torch", "sdpa"]) == {"torch": "ok", "sdpa": "ok"}


def test_a_forward_pass_that_cannot_be_copied_is_not_passed_off_as_switched(stack):
    original = stack.layers[0].forward
    stack.layers[0].forward = lambda *given: original(*given)
    assert measured(stack, variant=["torch", "sdpa"]) == {"torch": "ok", "sdpa": "unavailable"}


def test_a_subclass_keeps_its_direction_and_another_signature_is_left_alone(stack):
    block = stack.layers[0]
    assert is_outgoing(type("Renamed", (type(block.tri_mul_out),), {})(64))

    class Protenix(type(block.tri_att_start)):
        def forward(self, x, mask=None, chunk_size=None, triangle_attention="torch"): ...

    block.tri_att_start.__class__ = Protenix
    assert list(layerprof.accelerate(block, "sdpa").modules) == ["tri_att_end"]


def test_an_operation_that_is_not_switched_still_follows_use_kernels(stack, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    layerprof.accelerate(stack, "transition=fused")
    told = []
    stack.layers[0].tri_mul_out.register_forward_pre_hook(lambda _, given: told.append(given[2]))
    with suppress(ImportError):  # Boltz then imports cuEquivariance
        outputs(partial(stack, use_kernels=True))
    assert told == [True]


def test_it_reaches_the_pair_block_inside_an_msa_block():
    workload = build_workload(Case(layer="msa-block", source="boltz", seq=4))
    assert len(layerprof.accelerate(workload.baseline, "sdpa").modules) == 2


@pytest.mark.parametrize(
    ("variant", "cause"),
    [("fuzed", "did you mean 'fused'"), ("sdpa+compile", "torch.compile"), ("cueq", "NVIDIA GPU")],
)
def test_a_refusal_changes_nothing(stack, variant, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    layerprof.accelerate(stack, "sdpa")
    before = attributes(stack)
    with pytest.raises(layerprof.UsageError, match=cause):
        layerprof.accelerate(stack, variant)
    assert attributes(stack) == before


def test_where_fused_cannot_run_a_module_keeps_boltzs_own_kernels(stack, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    layerprof.accelerate(stack)
    called = []
    monkeypatch.setattr(
        "boltz.model.layers.triangular_mult.kernel_triangular_mult",
        lambda x, **_: called.append("mul") or x,
    )
    monkeypatch.setattr(
        "boltz.model.layers.triangular_attention.primitives.kernel_triangular_attn",
        lambda q, *_, **__: called.append("attn") or q,
    )
    outputs(stack)
    assert not called
    outputs(partial(stack, use_kernels=True))
    assert called == ["mul", "mul", "attn", "attn"] * 2


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_a_block_in_fairscales_checkpoint_is_still_recomputed(stack, wrapped_first, monkeypatch):
    wrap = pytest.importorskip("fairscale.nn.checkpoint").checkpoint_wrapper
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    block, calls = stack.layers[0].train(), []
    steps = [wrap, layerprof.accelerate]
    for step in steps if wrapped_first else steps[::-1]:
        step(block)
    monkeypatch.undo()
    block.transition_z.register_forward_hook(lambda *_: calls.append(None))
    sum(output.sum() for output in outputs(block)).backward()
    assert len(calls) == 2


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, x):
        return 2 * self.base(x)


def biased(layer):
    return torch.nn.Linear(layer.in_features, layer.out_features)


class Subclassed(torch.nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, bias=False)

    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("change", [Adapted, Subclassed, biased])
def test_fused_leaves_alone_a_layer_that_is_more_than_its_weight(stack, change, monkeypatch):
    pytest.importorskip("triton")
    block = stack.layers[0]
    del stack.layers[1]
    for part in block.children():
        for name in {"p_in", "linear", "fc1", "proj_k"} & dict(part.named_children()).keys():
            setattr(part, name, change(getattr(part, name)))
    assert_takes_the_plain_path(stack, monkeypatch)


def test_fused_leaves_alone_a_norm_without_a_bias(stack, monkeypatch):
    pytest.importorskip("triton")
    for part in stack.modules():
        if type(part).__name__ == "LayerNorm":
            part.bias = None
    assert_takes_the_plain_path(stack, monkeypatch)


def assert_takes_the_plain_path(stack, monkeypatch):
    """A kernel would raise, since this is a CPU."""
    with torch.autocast("cpu", torch.bfloat16):
        expected = outputs(stack)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        layerprof.accelerate(stack)
    monkeypatch.setattr("layerprof.backends.fused_modules._can_launch", lambda _: True)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(outputs(stack), expected, rtol=0.05, atol=0.05)


def test_another_mlp_with_the_same_names_is_not_a_transition():
    mlp = torch.nn.ModuleDict(
        {name: torch.nn.Linear(8, 8) for name in ("norm", "fc1", "fc2", "fc3")}
    )
    with pytest.raises(layerprof.UsageError, match="no module with Boltz's parameter names"):
        layerprof.accelerate(mlp)
