"""What `watch` costs, and whether its times are right, on a stack of real Boltz blocks.

    python scripts/bench_watch.py                        # a GPU with cuEquivariance
    python scripts/bench_watch.py --seq 8 --blocks 2     # a trial on a CPU, where nothing is judged

Exits 1 if a target is missed.
"""

import argparse
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import torch
from boltz.model.layers.pairformer import PairformerModule
from targets import Targets

import layerprof
from layerprof.measuring.nested import map_tensors, tensors_in
from layerprof.stats import paired_ratio
from layerprof.training.sampler import RECOUNT_EVERY
from layerprof.training.turns import MOST_TURNS

SAMPLED_STEP_COST, SCHEDULE_COST, SUM_ERROR, LAYER_ERROR = 0.05, 0.003, 0.03, 0.10
DEFAULT_EVERY = 50
GPU_BOUND = 0.95  # the share of a step for which kernels must be running
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
targets = Targets()


def judge(what, value, target, applies=True):
    finding = f"{what}: {value:+.2%} (target {target:.1%})"
    if applies and ON_GPU:
        targets.hold(abs(value) <= target, finding)
    else:
        print(f"  {finding}, not judged")


def synchronize(*_):
    if ON_GPU:
        torch.cuda.synchronize()


def wall_ms(work, times=1):
    synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    synchronize()
    return 1e3 * (time.perf_counter() - start) / times


def training_step(module, args, kwargs, autocast=True):
    """Forward and backward on copies of the inputs, with a random gradient for each output."""
    inputs = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), (args, kwargs))
    leaves, gradients = [*tensors_in(inputs), *module.parameters()], []

    def step():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            outputs = tensors_in(module(*inputs[0], **inputs[1]))
        if not gradients:
            gradients.extend(map(torch.randn_like, outputs))
        torch.autograd.backward(outputs, gradients)
        for leaf in leaves:
            leaf.grad = None

    return step


def stack_step(model, seq):
    s = torch.randn(1, seq, 384, device=DEVICE, requires_grad=True)
    z = torch.randn(1, seq, seq, 128, device=DEVICE, requires_grad=True)
    masks = torch.ones(1, seq, device=DEVICE), torch.ones(1, seq, seq, device=DEVICE)
    return training_step(model, (s, z, *masks), {"use_kernels": ON_GPU})


@contextmanager
def synchronising_hooks(model):
    """The usual recipe: wait for the device around each sub-layer, and as its backward starts."""

    def after(_module, _inputs, output):
        synchronize()
        output.register_hook(synchronize)

    with ExitStack() as hooks:
        for layer in (layer for block in model.layers for layer in block.children()):
            hooks.enter_context(layer.register_forward_pre_hook(synchronize))
            hooks.enter_context(layer.register_forward_hook(after))
        yield


@contextmanager
def one_step_of(sampler):
    sampler.begin_step()
    yield
    sampler.end_step()


def within(context, step):
    with context():
        step()


def report_cost(what, times, plain):
    ratio = paired_ratio(times, plain)
    interval = f"{ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}"
    print(f"  {what}: {median(times):.1f} ms, {ratio.value - 1:+.1%} ({interval})")
    return ratio.value - 1


def alternate(first, second, rounds):
    times = {first: [], second: []}
    for index in range(rounds):
        for arm in (first, second) if index % 2 else (second, first):
            times[arm].append(arm())
    return times[first], times[second]


def overhead(model, step, rounds):
    plain = partial(wall_ms, step)
    profile, reading = layerprof.watch(model, every=1), []
    sampler = profile.start()

    def sampled():
        ms = wall_ms(partial(within, partial(one_step_of, sampler), step))
        reading.append(wall_ms(partial(sampler.read, wait=True)))
        return ms + reading[-1]

    sampled()  # the first two are whole, and are timed below
    sampled()
    times, bare = alternate(sampled, plain, rounds)
    profile.stop()
    print(
        f"  plain step: {median(bare):.1f} ms, {rounds} rounds; reading: {median(reading):.1f} ms"
    )
    cost = report_cost("sampled step, with reading its events", times, bare)

    def first_sample():
        with layerprof.watch(model):
            return wall_ms(step)

    def second_sample():
        with layerprof.watch(model) as fresh:
            step()
            synchronize()
            fresh.step()
            return wall_ms(step)

    def hooked():
        return wall_ms(partial(within, partial(synchronising_hooks, model), step))

    few = max(rounds // 4, 2)
    counting = report_cost("sampled step that counts memory", *alternate(first_sample, plain, few))
    report_cost("first warm sample, of every block", *alternate(second_sample, plain, few))
    report_cost("hooks that synchronise", *alternate(hooked, plain, few))
    with layerprof.watch(model, every=10**6) as idle:
        idle_ms = wall_ms(idle.step, 10_000)
    print(f"  step() between samples: {1e3 * idle_ms:.1f} microseconds")
    # Far below the noise of a whole run, so it is put together from its measured parts.
    overall = (cost + counting / RECOUNT_EVERY) / DEFAULT_EVERY + idle_ms / median(bare)
    judge("cost of a sampled step", max(cost, 0), SAMPLED_STEP_COST)
    judge("cost of the default schedule", max(overall, 0), SCHEDULE_COST)
    return median(bare)


def alone_ms(step):
    """Queued behind a kernel that spins, so that the device never waits for the host."""
    step()
    if not ON_GPU:
        return wall_ms(step)
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(30_000_000)
        start.record()
        step()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return median(times)


def sub_layers_alone(model, step):
    """Each sub-layer of the last block, on the inputs that it gets there."""
    steps = {}

    def capture(name, module, args, kwargs):
        steps[name] = training_step(module, args, kwargs, torch.is_autocast_enabled(DEVICE))

    with ExitStack() as hooks:
        for name, layer in model.layers[-1].named_children():
            if any(True for _ in layer.children()):
                hook = layer.register_forward_pre_hook(partial(capture, name), with_kwargs=True)
                hooks.enter_context(hook)
        step()
    return {name: alone_ms(layer_step) for name, layer_step in steps.items()}


def accuracy(model, step):
    """Steps run back to back, as in training. Returns the errors, to be judged later."""
    with layerprof.watch(model, every=1) as profile:
        for _ in range(2 + MOST_TURNS):
            step()
            profile.step()
    print(profile)
    rows = {row.module: row for row in profile.rows()}
    step_ms = wall_ms(step, 4)
    parts_ms = sum(row.self_ms for name, row in rows.items() if name.startswith("layers."))
    errors = [(f"rows {parts_ms:.1f} ms, step {step_ms:.1f} ms", parts_ms / step_ms - 1, SUM_ERROR)]
    for name, alone in sub_layers_alone(model, step).items():
        row = rows[f"layers.*.{name}"]
        watched = row.total_ms / row.calls
        what = f"{name} {watched:.3f} ms, alone {alone:.3f} ms"
        errors.append((what, watched / alone - 1, LAYER_ERROR))
    return errors


def under_torch_profiler(step):
    """Returns the time of a profiled step, and of its kernels."""
    times = []
    for _ in range(2):
        with torch.profiler.profile() as trace:
            times.append(wall_ms(step))
    events = trace.profiler.kineto_results.events()
    on_device = [it for it in events if it.device_type() == torch.autograd.DeviceType.CUDA]
    return times[-1], sum(it.duration_ns() for it in on_device) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seq", type=int, nargs="+", default=[384, 576])
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=6, help="for the main comparison")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = PairformerModule(384, 128, options.blocks, v2=True).to(DEVICE)
    layerprof.randomize(model)
    print(torch.cuda.get_device_name() if ON_GPU else "CPU", "torch", torch.__version__)

    measured = []
    for seq in options.seq:
        print(f"\nN={seq}, {options.blocks} blocks")
        step = stack_step(model, seq)
        step()
        rounds = max(round(1e3 * options.seconds / (2 * wall_ms(step))), MOST_TURNS)
        measured.append((seq, step, overhead(model, step, rounds), accuracy(model, step)))
    # Last, because the profiler leaves CUPTI attached, which slows every later launch.
    for seq, step, plain_ms, errors in measured:
        profiled_ms, kernel_ms = under_torch_profiler(step)
        print(f"\nN={seq}: kernels run for {kernel_ms / plain_ms:.0%} of a plain step")
        print(f"  torch.profiler: {profiled_ms:.1f} ms, {profiled_ms / plain_ms - 1:+.1%}")
        for error in errors:
            judge(*error, applies=kernel_ms / plain_ms >= GPU_BOUND)
    targets.exit()


if __name__ == "__main__":
    main()
