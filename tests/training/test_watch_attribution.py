"""Who is charged for what, against a clock that moves only when a layer says so."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerprof
from layerprof.training import turns
from layerprof.training.timeline import HostClock

ledger = Counter()  # (payer, column) -> ms
COLUMNS = ("forward_ms", "backward_ms", "recompute_ms")
both_kinds = pytest.mark.parametrize("reentrant", [True, False])


@pytest.fixture(autouse=True, scope="module")
def ledger_as_clock():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HostClock, "stamp", lambda self: ledger.total() / 1e3)
        yield


class Spend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, payer, ms):
        is_repeat = torch._C._current_graph_task_id() != -1
        ledger[payer, "recompute_ms" if is_repeat else "forward_ms"] += ms
        ctx.payer, ctx.ms = payer, ms
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        _ = ctx.saved_tensors
        ledger[ctx.payer, "backward_ms"] += 2 * ctx.ms
        return gradient, None, None


def spend(x, ms, payer=None):
    return Spend.apply(x, payer, ms)


class Layer(nn.Module):
    def __init__(self, ms):
        super().__init__()
        self.ms = ms

    def forward(self, x):
        return spend(spend(x, self.ms / 2, self), self.ms / 2, self)


class Model(nn.Module):
    def __init__(self, run, **children):
        super().__init__()
        self.run = run
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.run(self, x)


def block():
    def run(self, x):
        x = x + self.attention(x)
        return spend(x + self.mlp(x), 1, self)

    return Model(run, attention=Layer(10), mlp=Layer(4))


def stack(call=lambda block, x: block(x)):
    def run(self, x):
        for layer in self.blocks:
            x = call(layer, x)
        return x

    return Model(run, blocks=nn.ModuleList(block() for _ in range(3)))


def sample(length=3):
    return torch.ones(1, length, 2, requires_grad=True)


def watched(model, step=None, fold=True, **options):
    """Two steps: the first counts memory and searches every node, and the second is reported."""
    with layerprof.watch(model, **options) as profile:
        for _ in range(2):
            ledger["start", None] += 1
            step() if step else model(sample()).sum().backward()
            profile.step()
    return {row.module: row for row in profile.rows(fold)}


def costs(row):
    return pytest.approx((row.calls, row.forward_ms, row.backward_ms, row.recompute_ms), abs=1e-3)


def test_repeated_blocks_fold_and_unfold():
    rows = watched(stack())
    assert list(rows) == ["(model)", "blocks.*", "blocks.*.attention", "blocks.*.mlp", "(outside)"]
    assert costs(rows["blocks.*.attention"]) == (3, 30, 60, 0)
    assert costs(rows["blocks.*"]) == (3, 45, 90, 0)
    assert rows["blocks.*"].self_ms == pytest.approx(9)
    assert sum(row.self_ms for row in rows.values()) == pytest.approx(rows["(model)"].step_ms)
    assert costs(watched(stack(), fold=False)["blocks.1.mlp"]) == (1, 4, 8, 0)


@both_kinds
def test_recomputation_is_shown_apart(reentrant):
    rows = watched(stack(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant)))
    assert costs(rows["blocks.*.attention"]) == (3, 30, 60, 30)
    assert costs(rows["blocks.*"]) == (3, 45, 90, 45)
    assert costs(rows["(model)"]) == (1, 45, 90, 45)


def test_fairscale_checkpoints_as_in_boltz_1():
    fairscale = pytest.importorskip("fairscale.nn.checkpoint.checkpoint_activations")
    model = stack()
    for layer in model.blocks:
        fairscale.checkpoint_wrapper(layer)
    assert costs(watched(model)["blocks.*.mlp"]) == (3, 12, 24, 12)
    assert costs(watched(model, depth=1)["blocks.*"]) == (3, 45, 90, 45)


def test_a_checkpoint_of_an_unknown_kind():
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer, ctx.x = layer, x.detach().requires_grad_()
            return layer(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                return None, *torch.autograd.grad(ctx.layer(ctx.x), ctx.x, gradient)

    rows = watched(stack(Again.apply))
    assert costs(rows["blocks.*.mlp"]) == (3, 12, 24, 12)
    assert costs(rows["(model)"]) == (1, 45, 90, 45)


def test_recycling_adds_forward_time_only():
    def run(self, x):
        with torch.no_grad():
            recycled = self.trunk(self.trunk(x))
        return self.trunk(x + recycled)

    assert costs(watched(Model(run, trunk=Layer(10)))["trunk"]) == (3, 30, 20, 0)


def test_accumulated_micro_batches_add_up():
    model = stack()

    def step():
        for _ in range(4):
            spend(model(sample()), 5).sum().backward()

    rows = watched(model, step)
    assert costs(rows["blocks.*.mlp"]) == (12, 48, 96, 0)
    assert rows["(outside)"].total_ms == pytest.approx(4 * 15 + 1)


def test_a_shared_module_has_one_row_and_counts_for_each_caller():
    shared = Layer(10)
    once = Model(lambda self, x: self.shared(x), shared=shared)
    twice = Model(lambda self, x: self.shared(self.shared(x)), shared=shared)
    rows = watched(Model(lambda self, x: self.b(self.a(x)), a=once, b=twice), depth=2)
    assert costs(rows["a.shared"]) == (3, 30, 60, 0)
    assert costs(rows["a"]) == (1, 10, 20, 0)
    assert costs(rows["b"]) == (1, 20, 40, 0)


def test_a_view_that_the_next_module_edits_in_place():
    first = Model(lambda self, x: spend(x, 10).view(1, -1, 2))
    rows = watched(nn.Sequential(Layer(1), first, nn.ReLU(inplace=True), Layer(4)))
    assert costs(rows["1"]) == (1, 10, 20, 0)
    assert costs(rows["2"]) == (1, 0, 0, 0)


def test_a_loss_between_two_calls_is_outside_the_model():
    model = Model(None, a=Layer(10), b=Layer(4))

    def step():
        first = spend(model.a(sample()), 100).sum()
        (first + model.b(sample()).sum()).backward()

    rows = watched(model, step)
    assert costs(rows["b"]) == (1, 4, 8, 0)
    assert rows["(outside)"].total_ms == pytest.approx(301)


def test_nested_outputs_and_an_output_that_the_loss_ignores():
    @dataclass
    class Outputs:
        parts: dict

    model = Model(
        lambda self, x: Outputs({"a": [self.a(x)], "b": self.b(x)}), a=Layer(1), b=block()
    )
    rows = watched(model, lambda: model(x=sample()).parts["a"][0].sum().backward())
    assert costs(rows["a"]) == (1, 1, 2, 0)
    assert costs(rows["b"]) == (1, 15, 0, 0)


def test_a_step_goes_on_after_a_backward_that_raised():
    model = stack()

    def step():
        x = sample()
        x.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(x).sum().backward()
        model(sample()).sum().backward()

    assert costs(watched(model, step)["(model)"]) == (2, 90, 180, 0)


def test_filters_choose_modules():
    assert list(watched(stack(), depth=1)) == ["(model)", "blocks.*", "(outside)"]
    rows = watched(stack(), include="att*")
    assert list(rows) == ["blocks.*.attention"]
    assert costs(rows["blocks.*.attention"]) == (3, 30, 60, 0)
    assert costs(watched(stack(), include=["blocks.2.mlp"])["blocks.*.mlp"]) == (1, 4, 8, 0)


def test_steps_are_grouped_by_length_and_the_first_of_each_is_warm_up():
    model = Model(lambda self, x: spend(x, x.shape[1] * self.slowness))
    with layerprof.watch(model, every=1) as profile:
        for length, model.slowness in [(4, 99), (8, 99), (4, 1), (8, 1), (4, 2)]:
            model(sample(length))
            profile.step()
    rows = [row for row in profile.rows() if row.module == "(model)"]
    assert [(row.length, row.samples) for row in rows] == [(4, 2), (8, 1)]
    assert [row.forward_ms for row in rows] == pytest.approx([6, 8])


WAYS = {
    "plain": lambda self, child, x: child(x),
    "residual": lambda self, child, x: spend(x + child(x), 1, self),
    "side branch": lambda self, child, x: spend(x, 3, self) + child(x),
    "twice": lambda self, child, x: child(child(x)),
    "in place": lambda self, child, x: (child(x) + 1).view(1, -1, 2).mul_(2),
    "recycled": lambda self, child, x: child(x + torch.no_grad()(child)(x)),
    "dropped": lambda self, child, x: x + child(x).detach(),
    "reentrant": lambda self, child, x: checkpoint(child, x, use_reentrant=True),
    "non-reentrant": lambda self, child, x: checkpoint(child, x, use_reentrant=False),
    "function": lambda self, child, x: checkpoint(
        lambda x: spend(child(spend(x, 5, self)), 7, self), x, use_reentrant=False
    ),
}


def composed(parts):
    def run(self, x):
        for (way, _), child in zip(parts, self.children(), strict=True):
            x = WAYS[way](self, child, x)
        return x

    return Model(run, **{f"m{index}": child for index, (_, child) in enumerate(parts)})


models = st.recursive(
    st.integers(1, 9).map(Layer),
    lambda inner: st.lists(
        st.tuples(st.sampled_from(list(WAYS)), inner), min_size=1, max_size=3
    ).map(composed),
    max_leaves=8,
)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@given(models)
@example(composed([("reentrant", composed([("in place", Layer(1))]))]))
def test_any_model_is_charged_what_its_layers_spent(model):
    before = ledger.copy()
    rows = watched(model, depth=99)
    spent = ledger - before
    for name, module in model.named_modules():
        row = rows[name or "(model)"]
        for column in COLUMNS:
            expected = sum(spent[inner, column] for inner in module.modules()) / 2
            assert getattr(row, column) == pytest.approx(expected, abs=1e-3), (name, column)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@given(st.lists(st.tuples(st.sampled_from(list(WAYS)), models), min_size=4, max_size=5))
def test_blocks_that_take_turns_give_the_rows_of_whole_samples(blocks):
    def run(self, x):
        for (way, _), layer in zip(blocks, self.blocks, strict=True):
            x = WAYS[way](self, layer, x)
        return x

    model = Model(run, blocks=nn.ModuleList(composed([("plain", inner)]) for _, inner in blocks))

    def rows(take_turns):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(HostClock, "is_costly", take_turns)
            patch.setattr(turns, "FEWEST_SUB_LAYERS", 0)
            with layerprof.watch(model, every=1, depth=99) as profile:
                for _ in range(5):
                    spend(model(sample()), 5).sum().backward()
                    profile.step()
        return profile.rows(fold=False)

    for whole, joined in zip(rows(False), rows(True), strict=True):
        assert (whole.samples, joined.samples) == (4, 2)
        assert joined._replace(samples=4)._asdict() == pytest.approx(whole._asdict(), abs=1e-3)
