"""`watch` leaves a loop as it was, counts memory, and says what it saw."""

import copy
import gc
import pickle
import sys
import threading
import tracemalloc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerprof
from layerprof.training import recorder

MIB = 2**20
checkpointing = pytest.mark.parametrize("reentrant", [None, True, False])
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.relu = nn.ReLU(inplace=True)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.dropout(self.down(self.relu(self.up(x))))


class Stack(nn.Module):
    def __init__(self, reentrant=None, width=8, blocks=3):
        super().__init__()
        self.reentrant = reentrant
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))

    def forward(self, x):
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def sample(length=5, width=8, device="cpu"):
    return torch.randn(1, length, width, device=device, requires_grad=True)


def train(model, profile, steps=3, make_input=sample):
    for _ in range(steps):
        model(make_input()).sum().backward()
        profile.step()


def by_module(profile):
    return {row.module: row for row in profile.rows()}


def attributes(model):
    return [set(vars(module)) for module in model.modules()]


def history(build, loss_of, watching):
    torch.manual_seed(0)
    model, seen = build(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    with layerprof.watch(model, **watching) if watching else nullcontext() as profile:
        for _ in range(20):
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            optimizer.step()
            seen += [loss.detach(), torch.get_rng_state()]
            seen += [weight.grad.clone() for weight in model.parameters()]
            if profile:
                profile.step()
    return seen


def assert_training_is_identical(build, loss_of, **watching):
    plain, watched = history(build, loss_of, None), history(build, loss_of, watching)
    assert all(torch.equal(a, b) for a, b in zip(plain, watched, strict=True))


@checkpointing
def test_losses_gradients_and_random_state_are_bit_identical(reentrant):
    assert_training_is_identical(
        lambda: Stack(reentrant), lambda model: model(sample()).square().mean(), every=1
    )


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
@pytest.mark.parametrize(("checkpointed", "depth"), [(False, 9), (True, None)])
def test_boltz_trains_bit_identically(checkpointed, depth):
    boltz = pytest.importorskip("boltz.model.layers.pairformer")

    def build():
        model = boltz.PairformerModule(16, 8, 2, 2, v2=True, activation_checkpointing=checkpointed)
        for weight in model.parameters():
            nn.init.normal_(weight, std=0.2)
        return model

    def loss_of(model):
        z = torch.randn(1, 5, 5, 8, requires_grad=True)
        with torch.autocast("cpu"):
            s, z = model(sample(5, 16), z, torch.ones(1, 5), torch.ones(1, 5, 5))
        return s.square().mean() + z.square().mean()

    assert_training_is_identical(build, loss_of, every=1, depth=depth)


def peak_bytes(step):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as trace:
        step()
    events = [it for it in trace.profiler.kineto_results.events() if it.name() == "[memory]"]
    changes = [it.nbytes() for it in sorted(events, key=lambda it: it.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize("reentrant", [True, False])
def test_peak_memory_under_checkpointing_is_unchanged(reentrant):
    def step(model):
        dropped = model(sample(512)).detach()
        model(sample(512) + dropped).sum().backward()
        model.zero_grad()

    model = Stack(reentrant, blocks=8)
    plain = peak_bytes(lambda: step(model))
    with layerprof.watch(model) as profile:
        for _ in range(2):
            assert peak_bytes(lambda: step(model)) == plain
            profile.step()
    assert plain < 0.6 * peak_bytes(lambda: step(Stack(blocks=8)))


@devices
def test_kept_memory_counts_each_activation_once_and_no_weights(device):
    model = Stack().to(device).eval()
    with layerprof.watch(model) as profile:
        for _ in range(3):
            for _micro_batch in range(2):
                dropped = model(sample(64, device=device)).detach()
                model(dropped.requires_grad_()).sum().backward()
            profile.step()
    kept = {name: row.saved_mib * MIB for name, row in by_module(profile).items() if row.calls}
    narrow = 3 * 64 * 8 * 4
    assert kept["blocks.*.up"] == narrow
    assert kept["blocks.*.relu"] + kept["blocks.*.down"] == 4 * narrow
    assert kept["(model)"] == 5 * narrow


@devices
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_keeps_only_its_inputs(reentrant, device):
    model = Stack(reentrant).to(device)
    with layerprof.watch(model) as profile:
        train(model, profile, make_input=lambda: sample(64, device=device))
    rows = by_module(profile)
    assert rows["(model)"].saved_mib * MIB == 3 * 64 * 8 * 4
    assert rows["blocks.*"].saved_mib == 0
    up = rows["blocks.*.up"]
    assert up.calls == 3 and min(up.forward_ms, up.backward_ms, up.recompute_ms) > 0


def test_memory_does_not_grow_over_10_000_steps():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    x = sample()

    def held_after(steps):
        train(model, profile, steps, lambda: x)
        gc.collect()
        sys._clear_type_cache()  # it holds a varying few hundred names of attributes
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with layerprof.watch(model, every=1) as profile:
            early, late = held_after(200), held_after(10_000)
    finally:
        tracemalloc.stop()
    assert profile.rows()[0].samples == 10_199
    assert late - early < 10_000  # less than a byte a step


def test_nothing_is_attached_between_samples_or_afterwards():
    model = Stack()
    bare, attached = attributes(model), []
    with pytest.raises(KeyError), layerprof.watch(model, every=5) as profile:
        for step in range(11):
            attached += [step] * (attributes(model) != bare)
            train(model, profile, 1)
        raise KeyError("batch")
    assert attached == [0, 1, 6]
    assert attributes(model) == bare
    assert "stopped early: KeyError" in str(profile)


def test_a_finished_profile_holds_no_model_and_pickles():
    model = Stack()
    with layerprof.watch(model) as profile:
        train(model, profile)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert pickle.loads(pickle.dumps(profile)).rows() == profile.rows()


def test_a_module_that_pickles_itself_leaves_the_probe_out():
    model = nn.Sequential(nn.Linear(8, 8), nn.GRU(8, 8))
    with layerprof.watch(model):
        model(sample())[0].sum().backward()
        copied = pickle.loads(pickle.dumps(model))
    assert all(module._compiled_call_impl is None for module in copied.modules())


def test_copies_and_other_threads_are_not_watched():
    model = Stack()
    with layerprof.watch(model) as profile:
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin(sample())
        (thread := threading.Thread(target=model, args=[sample()])).start()
        thread.join()
        train(model, profile, 1)
    assert by_module(profile)["(model)"].calls == 1


def test_a_forward_set_on_the_instance_runs_and_stays():
    model, calls = Stack(), []
    with layerprof.watch(model) as profile:
        model.blocks[0].relu.forward = swapped = lambda x: calls.append(1) or x.relu()
        train(model, profile)
    assert len(calls) == 3 and model.blocks[0].relu.forward is swapped
    assert by_module(profile)["blocks.*.relu"].calls == 3


def test_an_error_from_editing_a_saved_tensor_is_not_hidden():
    model = nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True))
    with layerprof.watch(model), pytest.raises(RuntimeError, match="modified by an inplace"):
        model(sample()).sum().backward()


def _compile_wrapper(model, **options):
    compiled = torch.compile(model, **options)
    return compiled, compiled, "(model)"


def _compile_unseen(model, **options):
    return torch.compile(model, **options), model, "(model)"


def _compile_blocks(model, **options):
    model.blocks = nn.ModuleList(torch.compile(block, **options) for block in model.blocks)
    return model, model, "blocks.*"


def _compile_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model, model, "blocks.*"


def _compile_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model, model, "(model)"


def _compile_caller(model, **options):
    return torch.compile(lambda x: model(x) * 2, **options), model, None


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize(
    "compile_",
    [
        _compile_wrapper,
        _compile_unseen,
        _compile_blocks,
        _compile_in_place,
        _compile_forward,
        _compile_caller,
    ],
)
@pytest.mark.parametrize("breaks", [False, True])
def test_a_compiled_region_is_one_unit_and_is_not_recompiled(compile_, breaks):
    def graphs_and_rows(watching):
        torch.compiler.reset()
        graphs, model = [], Stack(blocks=2)
        if breaks:
            model.blocks[0].relu.forward = torch.compiler.disable(torch.relu)
        call, root, unit = compile_(model, backend=lambda graph, _: graphs.append(1) or graph)
        with layerprof.watch(root if watching else nn.Tanh(), every=2) as profile:
            train(call, profile, 5)
        return len(graphs), unit, by_module(profile)

    graphs, unit, rows = graphs_and_rows(watching=True)
    assert graphs == graphs_and_rows(watching=False)[0]
    assert not any(name.startswith("blocks.*.") for name in rows)
    if unit:
        assert rows[unit].compiled and rows[unit].leaf and rows[unit].backward_ms > 0


def test_without_step_the_block_is_one_step():
    model = Stack()
    with layerprof.watch(model) as profile:
        for _ in range(4):
            model(sample()).sum().backward()
    assert by_module(profile)["(model)"].calls == 4
    assert "step() was never called" in str(profile)


def test_a_step_that_never_ends_stops_recording(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_MARKS", 100)
    model = Stack()
    with layerprof.watch(model) as profile:
        for _ in range(50):
            model(sample()).sum().backward()
    assert by_module(profile)["(model)"].calls < 5
    assert "only its start counts" in str(profile)


def test_the_profile_prints_where_the_time_goes():
    model = Stack()
    with layerprof.watch(model, every=1) as profile:
        assert "No sampled step" in str(profile)
        assert profile.to_dataframe().empty
        train(model, profile)
        assert "N=5" in str(profile)
    assert str(profile).rpartition("MiB.\n")[2].startswith("The most time goes to")
    assert "blocks.2.up" in profile.to_text(fold=False)
    assert ">blocks.*.up</td>" in profile._repr_html_()
    assert {"module", "calls", "forward_ms", "backward_ms", "saved_mib"} < {*profile.to_dataframe()}


def test_many_lengths_and_modules_print_briefly():
    model = nn.Sequential(*(kind() for _ in range(25) for kind in (nn.Tanh, nn.ReLU)))
    with layerprof.watch(model, every=1) as profile:
        for length in range(1, 8):
            train(model, profile, 1, lambda length=length: sample(length))
    assert "3 more of the 7 lengths" in str(profile) and "12 smaller rows" in str(profile)
    assert len(profile.to_dataframe()) == 7 * 52


@pytest.mark.parametrize(
    ("inputs", "given", "length"),
    [
        (torch.ones(2, 7, 7, 4), None, 7),
        (torch.ones(2, 9, dtype=torch.long), None, 9),
        ({"atoms": torch.ones(1, 99, 3), "token_pad_mask": torch.ones(1, 6)}, None, 6),
        (torch.ones(3), None, None),
        (torch.ones(2, 7, 4), torch.tensor(384), 384),
    ],
)
def test_length(inputs, given, length):
    model = nn.Identity()
    with layerprof.watch(model) as profile:
        model(inputs)
        profile.step(given)
    assert profile.rows()[0].length == length


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.relu, {}, "takes a torch.nn.Module"),
        (Stack(), {"every": 0}, "every takes a whole number"),
        (Stack(), {"depth": 1.5}, "depth takes a whole number"),
        (Stack(), {"include": "dwon"}, "did you mean 'down'"),
        (Stack(), {"include": nn.Linear}, "include takes module names"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(layerprof.UsageError, match=message):
        layerprof.watch(model, **options)


def test_misuse():
    model = Stack()
    with pytest.raises(layerprof.UsageError, match="belongs inside"):
        layerprof.watch(model).step()
    with layerprof.watch(model) as profile, pytest.raises(layerprof.UsageError, match="already"):
        layerprof.watch(model.blocks[0]).start()
    with pytest.raises(layerprof.UsageError, match="used once"):
        profile.start()


@pytest.mark.gpu
@checkpointing
def test_watching_never_waits_for_the_gpu_and_keeps_its_peak(reentrant):
    model = Stack(reentrant).cuda()
    x = sample(4096, device="cuda")

    gc.collect()  # or an earlier test's model may be freed between the two peaks

    def peak_of(profile):
        torch.cuda.reset_peak_memory_stats()
        train(model, profile, 3, lambda: x)
        return torch.cuda.max_memory_allocated()

    with layerprof.watch(nn.Tanh()) as idle:
        _, plain = peak_of(idle), peak_of(idle)
    with layerprof.watch(model, every=1) as profile:
        torch.cuda._sleep(2_000_000_000)
        (blocker := torch.cuda.Event()).record()
        assert peak_of(profile) == plain
        assert not blocker.query()
    assert profile.rows()[0].samples == 2


@pytest.mark.gpu
def test_a_cuda_graph_can_be_captured_in_a_sampled_step():
    model, x = Stack().cuda().eval(), sample(device="cuda")
    with torch.no_grad(), layerprof.watch(model) as profile:
        expected = model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = model(x)
        graph.replay()
        profile.step()
    assert torch.allclose(replayed, expected) and profile.rows()[0].forward_ms > 0


def test_a_sequence_first_transformer_is_grouped_by_its_length():
    encoder = nn.TransformerEncoderLayer(8, 2, 16)
    with layerprof.watch(encoder, every=1) as profile:
        for length in (16, 32):
            encoder(torch.randn(length, 2, 8))
            profile.step()
    assert set(profile.to_dataframe().length) == {16, 32}
