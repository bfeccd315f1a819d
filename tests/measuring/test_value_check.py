import copy
import runpy
from collections import UserDict
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import layerprof
from layerprof import Workload

planted = runpy.run_path(Path(__file__).parents[2] / "scripts" / "planted.py")["planted"]


def statuses(target, *inputs, **flags):
    rows = layerprof.measure(target, *inputs, effort="quick", **flags)
    return {row.variant: row.status for row in rows}


def only_row(target, *inputs, **flags):
    return layerprof.measure(target, *inputs, effort="quick", **flags)[-1]


class Residual(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.inner = nn.Linear(64, 64)
        self.drop = nn.Dropout(dropout)
        self.outer = nn.Linear(64, 64)

    def forward(self, x):
        return x + self.outer(self.drop(self.inner(x).tanh()))


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(48, 64)


@pytest.mark.parametrize(("mode", "gradient"), [("train", "inaccurate"), ("infer", "ok")])
def test_three_percent_in_one_sub_layer_of_a_block_is_caught(mode, gradient):
    assert statuses(planted(16, "cpu", "builtin"), mode=mode) == {
        "plain": "ok",
        "copy": "ok",
        "wrong-value": "inaccurate",
        "wrong-gradient": gradient,
    }


def test_a_wrong_variant_is_never_named_fastest(x):
    def slow(x):
        return sum(x.sin() for _ in range(200)) / 200

    results = layerprof.measure({"right": slow, "wrong": torch.cos}, x, precision="fp32")
    assert results[1].status == "inaccurate"
    assert "right is fastest" in repr(results)


def test_the_update_is_judged_and_not_the_residual_stream(x):
    variants = {"right": lambda x: x + 1e-2 * x.sin(), "wrong": lambda x: x + 1.1e-2 * x.sin()}
    row = only_row(variants, x, mode="infer")
    assert row.status == "inaccurate"
    assert row.error == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_a_freshly_initialised_boltz_layer_is_unchecked_until_randomized(mode):
    pairformer = pytest.importorskip("boltz.model.layers.pairformer")
    layer = pairformer.PairformerLayer(32, 16, num_heads=2, v2=True)
    inputs = torch.randn(1, 8, 32), torch.randn(1, 8, 8, 16), torch.ones(1, 8), torch.ones(1, 8, 8)
    fresh = only_row(layer, *inputs, mode=mode)
    assert (fresh.status, fresh.error) == ("unchecked", None)
    assert "randomize" in fresh.detail
    assert only_row(layerprof.randomize(layer), *inputs, mode=mode).status == "ok"


def test_dropout_is_off_for_the_check_and_on_for_the_timing(x):
    module, rates = Residual(dropout=0.5), set()
    module.drop.register_forward_hook(lambda drop, *_: rates.add((drop.p, drop.training)))
    other = copy.deepcopy(module)
    other.register_forward_pre_hook(lambda *_: torch.rand(3).sum().item() and None)
    assert statuses({"a": module, "b": other}, x) == {"a": "ok", "b": "ok"}
    assert rates == {(0.0, True), (0.5, True)}
    assert module.drop.p == 0.5


def test_randomness_that_cannot_be_switched_off_is_not_called_wrong(x):
    def noisy(x):
        return x * torch.rand_like(x)

    def also_noisy(x):
        return x * (1 - torch.rand_like(x))

    assert statuses({"a": noisy, "b": also_noisy}, x)["b"] == "unchecked"


def test_a_forgotten_gradient_is_wrong(x):
    module = Residual()
    frozen = lambda x: x + module.outer(module.inner(x).tanh().detach())  # noqa: E731
    assert statuses({"a": module, "b": frozen}, x)["b"] == "inaccurate"


@pytest.mark.parametrize(
    ("wrong", "detail"),
    [
        (lambda x: x.sin()[1:], "has shape (47, 64)"),
        (lambda x: x.sin() / (x > -2), "not finite"),
        (lambda x: None, "missing"),
    ],
)
def test_malformed_outputs_are_named(x, wrong, detail):
    row = only_row({"a": torch.sin, "b": wrong}, x, mode="infer")
    assert row.status == "inaccurate"
    assert detail in row.detail


def test_masked_positions_may_hold_anything_and_are_counted(x):
    real = torch.arange(48) < 40
    variants = {"a": torch.sin, "b": lambda x: x.sin().masked_fill(~real[:, None], torch.nan)}
    row = only_row(Workload(variants, (x,), output_mask=real))
    assert (row.status, row.nonfinite) == ("ok", 8 * 64)


def test_each_variant_can_have_its_own_reference(x):
    variants = {"sin": torch.sin, "cos": torch.cos, "tan": torch.tanh}
    references = {"cos": lambda x: (x + torch.pi / 2).sin(), "tan": torch.tan}
    found = statuses(Workload(variants, (x,), reference=references))
    assert found == {"sin": "ok", "cos": "ok", "tan": "inaccurate"}


def test_different_weights_are_named_as_the_cause(x):
    assert (
        "weights are not the reference's" in only_row({"a": Residual(), "b": Residual()}, x).detail
    )


def test_a_reference_that_does_not_fit_leaves_the_row_measured(x):
    def too_large(x):
        raise torch.OutOfMemoryError

    row = only_row(Workload({"a": torch.sin}, (x,), reference=too_large))
    assert (row.status, row.detail) == ("unchecked", "the fp32 reference did not fit")
    assert row.step_ms > 0


def test_values_are_checked_after_compiling(x):
    module = Residual(dropout=0.5)

    def miscompiled(x):
        return module(x) * (1.05 if torch.compiler.is_compiling() else 1)

    variants = {"a": module, "b": miscompiled}
    found = statuses(variants, x, variant=["b", "a+compile", "b+compile"], precision="fp32")
    assert found == {"b": "ok", "a+compile": "ok", "b+compile": "inaccurate"}


def test_dicts_are_compared_by_key(x):
    variants = {
        "a": lambda x: {"u": x.sin(), "v": x.cos()},
        "reordered": lambda x: {"v": x.cos(), "u": x.sin()},
        "swapped": lambda x: {"v": x.sin(), "u": x.cos()},
    }
    _, reordered, swapped = layerprof.measure(variants, x, effort="quick")
    assert (reordered.status, swapped.status) == ("ok", "inaccurate")
    assert only_row(variants, x, mode="infer").worst_tensor in ("output u", "output v")


def test_weight_gradients_are_compared_whatever_the_weights_are_called(x):
    module = Residual()
    renamed, hooked = (nn.Sequential(copy.deepcopy(module)) for _ in range(2))
    hooked[0].inner.weight.register_hook(lambda gradient: 1.1 * gradient)
    packed = torch.stack([module.inner.weight, module.outer.weight]).detach().requires_grad_()
    biases = module.inner.bias, module.outer.bias

    def with_packed_weights(x):
        hidden = nn.functional.linear(x, packed[0], biases[0]).tanh()
        return x + nn.functional.linear(hidden, packed[1], biases[1])

    variants = {"a": module, "renamed": renamed, "hooked": hooked, "packed": with_packed_weights}
    variants["frozen"] = copy.deepcopy(module).requires_grad_(False)
    assert statuses(variants, x) == {
        "a": "ok",
        "renamed": "ok",
        "hooked": "inaccurate",
        "packed": "unchecked",
        "frozen": "inaccurate",
    }


@pytest.mark.parametrize("factor", [1.05, 2, 10])
def test_the_same_dropout_does_not_excuse_a_wrong_value(x, factor):
    def dropped(x):
        return nn.functional.dropout(x.sin(), 0.1)

    assert statuses({"a": dropped, "b": lambda x: factor * dropped(x)}, x)["b"] == "inaccurate"


def test_a_gradient_that_is_only_rounding_does_not_set_the_error(x):
    module = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))
    row = only_row(lambda x: module(x).square().mean(), x)
    assert row.status == "ok"
    assert row.error < 1


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_runs_beside_its_original(x):
    module = Residual()
    variants = {"plain": module, "script": torch.jit.script(module)}
    assert statuses(variants, x, precision="fp32") == {"plain": "ok", "script": "ok"}


class Joined(nn.Module):
    """A small update on a stream. Given a `factor`, the sub-layer adds the residual itself."""

    class Update(nn.Linear):
        def forward(self, x, factor=None):
            update = 0.1 * super().forward(x)
            return update if factor is None else x + factor * update

    def __init__(self, update, factor=None):
        super().__init__()
        self.update, self.factor = update, factor

    def forward(self, x):
        return x + self.update(x) if self.factor is None else self.update(x, self.factor)


def test_a_sub_layer_that_adds_its_residual_is_not_blamed_for_rounding_the_stream(x):
    update = layerprof.randomize(Joined.Update(64, 64), seed=1)
    variants = {"plain": Joined(update), "same": Joined(update, 1), "off": Joined(update, 1.03)}
    found = statuses(variants, x, mode="infer", precision="bf16")
    assert found == {"plain": "ok", "same": "ok", "off": "inaccurate"}


def test_a_variant_that_ignores_strides_is_caught():
    q = torch.randn(64, 192).chunk(3, -1)[0]
    variants = {"right": torch.sin, "wrong": lambda q: q.as_strided(q.shape, (64, 1)).sin()}
    assert statuses(variants, q) == {"right": "ok", "wrong": "inaccurate"}


def test_a_tensor_that_is_passed_twice_is_one_tensor_in_the_check(x):
    variants = {"right": torch.mul, "wrong": lambda q, k: q * k * (5 if q is k else 1)}
    assert statuses(variants, x, x)["wrong"] == "inaccurate"


def test_variants_that_share_an_output_buffer_are_still_compared(x):
    out = torch.empty_like(x)
    variants = {name: partial(torch.mul, other=n, out=out) for name, n in (("a", 2), ("b", 3))}
    assert statuses(variants, x, mode="infer") == {"a": "ok", "b": "inaccurate"}


def test_a_raw_write_to_an_input_does_not_reach_the_callers(x):
    def raw(x):
        x.numpy()[:] *= 1.01
        return x

    before = x.clone()
    only_row(raw, x, mode="infer")
    assert torch.equal(x, before)


GLOBAL_LAYER = nn.Linear(64, 64)


def test_a_module_named_in_an_inner_function_is_found(x):
    def right(x):
        return (lambda: GLOBAL_LAYER(x))()

    def frozen(x):
        return (lambda: x @ GLOBAL_LAYER.weight.detach().T + GLOBAL_LAYER.bias)()

    assert statuses({"right": right, "frozen": frozen}, x)["frozen"] == "inaccurate"


def test_tensors_in_a_mapping_of_the_users_own_get_gradients(x):
    layer = nn.Linear(64, 64)
    variants = {"right": lambda d: layer(d["x"]), "wrong": lambda d: layer(d["x"].detach())}
    assert statuses(variants, UserDict(x=x)) == {"right": "ok", "wrong": "inaccurate"}


def test_where_the_baseline_overflows_only_a_gross_error_is_called_wrong(x):
    def overflows(x):
        return x if not torch.is_autocast_enabled("cpu") else x * torch.inf

    variants = {"plain": lambda x: overflows(x.sin()), "near": lambda x: 1.02 * x.sin()}
    found = statuses(variants | {"far": torch.cos}, x, mode="infer")
    assert found == {"plain": "inaccurate", "near": "unchecked", "far": "inaccurate"}
