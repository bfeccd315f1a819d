import copy
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import layerprof


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 8))


def state_of(module):
    return {
        "weights": [tensor.tolist() for tensor in module.state_dict().values()],
        "objects": [id(tensor) for tensor in (*module.parameters(), *module.buffers())],
        "gradients": [None if p.grad is None else p.grad.tolist() for p in module.parameters()],
        "training": [part.training for part in module.modules()],
        "hooks": [len(part._forward_hooks) for part in module.modules()],
        "random": (torch.get_rng_state().tolist(), random.getstate()),
        "matmul": (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
    }


@pytest.fixture
def used():
    """A model in the middle of training, with one part frozen in eval mode."""
    module = model()
    module(torch.randn(16, 8)).sum().backward()
    module[2].eval()
    torch.set_float32_matmul_precision("medium")
    yield module
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16"])
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x), lambda m: m.forward])
def test_the_caller_gets_everything_back(used, wrap, mode, precision):
    x = torch.randn(16, 8)
    before = state_of(used)
    (row,) = layerprof.measure(wrap(used), x, mode=mode, precision=precision, effort="quick")
    assert row.status == "ok"
    assert state_of(used) == before
    assert (x.grad, x.requires_grad) == (None, False)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_also_after_an_exception_and_a_change_of_weights(used, error):
    calls = []

    def failing(x):
        calls.append(random.random())
        used[0].weight.data.add_(1)
        if len(calls) == 6:
            raise error
        return used(x)

    x = torch.randn(16, 8)
    before = state_of(used)
    with pytest.raises(error):
        layerprof.measure(failing, x)
    assert state_of(used) == before


def test_training_is_bit_identical_around_a_call():
    def train(interrupt):
        module, losses = model(), []
        optimizer = torch.optim.Adam(module.parameters())
        for step in range(20):
            x = torch.randn(16, 8)
            loss = module(x).square().mean()
            if interrupt and step % 7 == 3:  # between forward and backward, the worst moment
                layerprof.measure(module, x, effort="quick", breakdown=True)
            loss.backward()
            losses.append(loss.item())
            optimizer.step()
            if step < 19:
                optimizer.zero_grad()
        state = state_of(module)
        return losses, state["weights"], state["gradients"], state["random"][0]

    assert train(interrupt=True) == train(interrupt=False)


def test_nested_inputs_outputs_and_keywords():
    @dataclass(frozen=True)
    class Pair:
        left: torch.Tensor
        right: dict

    def function(pair, *, scale, mode):
        assert mode == "mine"
        return {"sum": [Pair(pair.left * pair.right["x"], {"y": pair.left.sin() * scale})], "n": 3}

    def wrong(pair, *, scale, mode):
        return function(pair, scale=scale + 1, mode=mode)

    pair = Pair(torch.randn(64), {"x": torch.randn(64), "name": "text"})
    rows = layerprof.measure({"a": function, "b": wrong}, pair, scale=2, kwargs={"mode": "mine"})
    assert [row.status for row in rows] == ["ok", "inaccurate"]


def test_side_by_side_an_exception_costs_one_row():
    good, bad = layerprof.measure({"good": torch.sin, "bad": lambda x: 1 / 0}, torch.randn(64))
    assert (good.status, bad.status) == ("ok", "error")
    assert bad.detail == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize(
    "ambient", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_do_not_leak_in(ambient):
    module = model()
    with ambient():
        (row,) = layerprof.measure(module, torch.randn(16, 8), precision="fp32", effort="quick")
    assert (row.status, row.error) == ("ok", 0)
    assert row.backward_ms > 0


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_running_profiler_is_left_whole(warmup):
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=2, repeat=1)
    with torch.profiler.profile(schedule=schedule) as profiler:
        torch.ones(3).cumsum(0)
        (row,) = layerprof.measure(model(), torch.randn(16, 8), effort="quick")
        profiler.step()
        torch.ones(3).cumprod(0)
    names = {event.name for event in profiler.events()}
    assert "aten::cumprod" in names
    assert ("aten::cumsum" in names) == (not warmup)
    assert row.step_ms > 0
    assert row.peak_mib is None
    assert "another profiler" in row.notes[0]


def test_results_print_and_save(tmp_path):
    module = model()
    results = layerprof.measure({"<old>": module, "new": copy.deepcopy(module)}, torch.randn(16, 8))
    assert max(map(len, repr(results).splitlines())) <= 100
    assert "&lt;old&gt;" in results._repr_html_()
    assert list(results.to_dataframe().variant) == ["<old>", "new"]
    results.save(tmp_path / "run.jsonl")
    assert layerprof.load(tmp_path / "run.jsonl") == results


@pytest.mark.gpu
def test_on_a_gpu_the_peak_is_exact_and_the_allocators_counter_is_left_alone():
    module, x = model().cuda(), torch.randn(100_000, 8, device="cuda", requires_grad=True)
    gradient = torch.randn_like(x)
    module(x).backward(gradient)
    module.zero_grad()
    x.grad = None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = module(x)
    output.backward(gradient)
    expected = (torch.cuda.max_memory_allocated() - before) / 2**20
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    counter, random_state = torch.cuda.max_memory_allocated(), torch.cuda.get_rng_state()
    (row,) = layerprof.measure(module, x, precision="fp32")
    assert row.peak_mib == pytest.approx(expected, rel=0.03)
    assert torch.cuda.max_memory_allocated() == counter
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@pytest.mark.gpu
def test_a_profiler_started_afterwards_still_sees_kernels():
    x = torch.randn(64, device="cuda")
    for _ in range(3):
        assert layerprof.measure(torch.sin, x, mode="infer")[0].launches == 1
        with torch.profiler.profile() as profiler:
            x.cos()
        assert any("cos_kernel" in event.name for event in profiler.events())


def test_modules_are_found_among_the_arguments_and_in_python_modules(used, monkeypatch):
    x = torch.randn(16, 8)
    monkeypatch.setattr(copy, "net", used, raising=False)
    before = state_of(used)
    layerprof.measure(lambda module, x: module(x), used, x, effort="quick")
    layerprof.measure(lambda x: copy.net(x), x, effort="quick")
    assert state_of(used) == before


def test_a_step_with_an_optimizer_and_a_cache_leaves_neither_changed(used):
    optimizer = torch.optim.SGD(used.parameters(), lr=1)

    def step(x):
        optimizer.step()
        optimizer.zero_grad()
        used.cache = x.detach()
        return used(x)

    x = torch.randn(16, 8)
    before = state_of(used)
    layerprof.measure(step, x, effort="quick")
    assert state_of(used) == before
    assert not hasattr(used, "cache")
