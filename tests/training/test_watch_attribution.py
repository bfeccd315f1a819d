"""Who is charged for what, against a clock that moves only when a layer says so."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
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
    model = Model(None, a=Layer(10), b=Model(lambda self, x: self.inner(x), inner=Layer(4)))

    def step():
        first = spend(model.a(sample()), 100).sum()
        (first + model.b(sample()).sum()).backward()

    rows = watched(model, step, depth=2)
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
                for _ in range(2 + len(blocks)):
                    spend(model(sample()), 5).sum().backward()
                    profile.step()
        return profile.rows(fold=False)

    for whole, joined in zip(rows(False), rows(True), strict=True):
        assert (whole.samples, joined.samples) == (1 + len(blocks), 2)
        joined = joined._replace(samples=whole.samples)
        assert joined._asdict() == pytest.approx(whole._asdict(), abs=1e-3)


def test_a_deep_stack_opens_one_block_a_step_and_recounts_cost_no_turn(monkeypatch):
    def wide_block():
        return composed([("residual", Layer(1)) for _ in range(4)])

    stamps = Counter()
    monkeypatch.setattr(HostClock, "is_costly", True)
    monkeypatch.setattr(HostClock, "stamp", lambda _: stamps.update([step]) or ledger.total() / 1e3)
    model, step = nn.Sequential(*(wide_block() for _ in range(8))), 0
    with layerprof.watch(model, every=1) as profile:
        for step in range(36):  # noqa: B007
            model(sample()).sum().backward()
            profile.step()
    assert profile.rows()[0].samples == 1 + 2 + 4  # the first warm one, recounts, and rounds
    assert costs(profile.rows()[2]) == (8, 8, 16, 0)
    assert sum(stamps[step] for step in range(2, 10)) < 1.5 * stamps[1]  # a round, a whole one


class ChargeForSums(TorchDispatchMode):
    """Each sum of gradients takes as many ms as the last axis is long."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_backward = torch._C._current_graph_task_id() != -1
        if is_backward and function.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_):
            ledger["sums", None] += args[0].shape[-1]
        return function(*args, **kwargs or {})


class PairBiased(nn.Module):
    """As in Boltz's attention, z is read in the middle, and s is read twice."""

    def forward(self, s, z):
        query, key = spend(s, 1), spend(s, 2)
        return spend(query * spend(z, 4).mean() * key, 8)


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.transition, self.attention = Layer(10), PairBiased()

    def forward(self, s, z):
        z = z + self.transition(z)
        return s + self.attention(s, z), z


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("are_leaves", [True, False])
def test_adding_to_the_residual_stream_is_the_blocks_work(reentrant, are_leaves):
    def run(self, inputs):
        inputs = inputs if are_leaves else [2 * it for it in inputs]
        if reentrant is None:
            return self.trunk(*inputs)
        return checkpoint(self.trunk, *inputs, use_reentrant=reentrant)

    def step():
        outputs = model([torch.ones(3, width, requires_grad=True) for width in (100, 1000)])
        with ChargeForSums():
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

    rows = watched(model := Model(run, trunk=Trunk()), step, depth=2)
    assert rows["trunk.transition"].backward_ms == pytest.approx(20)
    assert rows["trunk.attention"].backward_ms == pytest.approx(30 + 100)  # it sums its own two
    assert rows["trunk"].backward_ms == pytest.approx(20 + 130 + 100 + 2 * 1000)


def test_boltz_attention_is_charged_the_sums_that_it_has_alone():
    boltz = pytest.importorskip("boltz.model.layers.pairformer")
    model = boltz.PairformerModule(16, 8, 2, 2, v2=True)

    def backward_of(module, *masks):
        s, z = (torch.ones(*shape, requires_grad=True) for shape in [(1, 3, 16), (1, 3, 3, 8)])
        outputs = module(s, z, *masks)
        with ChargeForSums():
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        model.zero_grad()

    mask, before = torch.ones(1, 3), ledger.total()
    backward_of(lambda s, z: [model.layers[0].attention(s, z, mask, k_in=s)])
    alone = ledger.total() - before
    rows = watched(model, lambda: backward_of(model, mask, torch.ones(1, 3, 3)))
    assert rows["layers.*.attention"].backward_ms == pytest.approx(2 * alone)
    assert alone == 3 * 16


def test_a_weight_matrix_accumulates_in_its_own_module():
    model = nn.Sequential(nn.Tanh(), nn.Conv1d(3, 3, 1, bias=False))

    def step():
        with ChargeForSums():
            model(sample()).sum().backward()

    assert watched(model, step)["1"].backward_ms == pytest.approx(1)


@pytest.mark.parametrize("spare_nodes", [0, 1])
def test_a_module_whose_graph_changes_between_calls(spare_nodes):
    def either(self, x):
        self.is_swapped = not self.is_swapped
        first = spend(x, 1)
        if self.is_swapped:
            return spend(first, 2) * first
        _ = [x * 2 for _ in range(spare_nodes)]
        return spend(first * first, 2)

    def step():
        with ChargeForSums():
            model(sample()).sum().backward()

    model = Model(lambda self, x: x + self.layer(x), layer=Model(either))
    model.layer.is_swapped = False
    rows = watched(model, step)
    assert rows["layer"].backward_ms == pytest.approx(6 + 2)
    assert rows["(model)"].backward_ms == pytest.approx(6 + 2 + 2)


def test_a_module_resumes_after_its_exit_when_a_branch_is_unused():
    def branches(self, inputs):
        return spend(inputs[0], 1), spend(inputs[0], 2), spend(inputs[1], 4)

    def run(self, x):
        first, _, last = self.layer([x, spend(x, 8)])
        return first * last

    rows = watched(Model(run, layer=Model(branches)))
    assert costs(rows["layer"]) == (1, 7, 10, 0)


def test_a_graph_from_before_the_step_is_outside_the_model():
    model, features = stack(), spend(sample(), 100)
    with layerprof.watch(model) as profile:
        model(features).sum().backward()
    assert profile.rows()[-1].total_ms == pytest.approx(200)
