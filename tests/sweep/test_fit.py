import json
import math
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerprof import UsageError
from layerprof.cli import run_command
from layerprof.report.limits import exit_code, limits_listing
from layerprof.results.limit import Limit, bracket
from layerprof.results.ready import Ready
from layerprof.results.row import GIB, MIB, Environment
from layerprof.spec.case import Case
from layerprof.spec.messages import Trial
from layerprof.sweep.fitting import choose_cap, parse_memory
from layerprof.sweep.search import GPU_WASTE, search
from layerprof.worker.fitting import reserved_with_refused

SQUARE = f"{Path(__file__).with_name('scripted.py')}:square"
CARD = Environment(device="H100", device_type="cuda", memory_mib=81_000)
# MiB of weights, and MiB for a length, shaped like Pairformer's.
CURVES = {
    "plain training": (90, lambda n: 0.019 * n**2 + 3.3e-5 * n**3),
    "fused training": (90, lambda n: 0.019 * n**2),
    "chunked past 384": (60, lambda n: 0.0044 * n**2 + 1.2e-5 * n**3 * (n <= 384)),
    "checkpointed stack": (1200, lambda n: 0.044 * n**2 + 3.3e-5 * n**3),
    "whole stack": (1200, lambda n: 0.67 * n**2 + 1e-3 * n**3),
}


def card(curve, room_mib, waste=0.0, breaks_at=math.inf):
    weights, growth = curve

    def run(seq):
        need, sizes = weights + growth(seq), {"context": 600 * MIB, "room": int(room_mib * MIB)}
        if seq >= breaks_at:
            return Trial(seq, "crashed", "illegal memory access")
        if need > room_mib * (1 - waste):
            return Trial(seq, "oom", "it does not fit in memory", **sizes)
        return Trial(seq, "ok", None, int(need * MIB), weights * MIB, **sizes)

    return run


def ends(trials):
    return tuple(trial and trial.seq for trial in bracket(trials))


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
@given(gib=st.floats(4, 24), waste=st.floats(0, 0.15))
def test_eight_runs_find_the_limit_to_eight_tokens(curve, gib, waste):
    trials = search(card(curve, 1024 * gib, waste), 512, GPU_WASTE)
    ran, failed = ends(trials)
    assert len(trials) <= 8
    assert failed - ran == 8


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
@given(gib=st.floats(4, 24), waste=st.floats(0, 0.15), spare=st.floats(1, 1.3))
def test_an_allocator_that_says_little_does_not_mislead(curve, gib, waste, spare):
    """It takes more than it needs while it can, and fails on a small request, as in a stack."""

    def run(seq):
        trial = card(curve, 1024 * gib, waste)(seq)
        if not trial.peak:
            return replace(trial, reserved=trial.room + 20 * MIB)
        taken = int(spare * trial.peak / (1 - waste))
        return replace(trial, reserved=taken if taken < trial.room else None)

    ran, failed = ends(search(run, 512, GPU_WASTE))
    assert failed - ran == 8


def random_step(rng):
    """Pairs of a tensor and its size in units, which is None where it is freed."""
    events, live = [], []
    for tensor in range(60):
        events.append((tensor, rng.choice([1, 1, 2, 2, 4, 8])))
        live.append(tensor)
        while live and rng.random() < 0.35:
            events.append((live.pop(-rng.randint(1, min(4, len(live)))), None))
    return events + [(tensor, None) for tensor in live]


def caching_allocator(events, unit, room):
    """PyTorch's pool of large blocks: best fit, split, merge, and empty the cache when short."""

    def run(seq):
        segments, peak, reserved, ran_short = [], 0, 0, False  # each a list of [size, tensor]

        def total(only_used=False):
            return sum(size for s in segments for size, by in s if by is not None or not only_used)

        for tensor, units in events:
            if units is None:
                segment, at = next(
                    (s, at) for s in segments for at, block in enumerate(s) if block[1] == tensor
                )
                segment[at][1] = None
                for left in (at, at - 1):
                    if 0 <= left < len(segment) - 1 and segment[left][1] is segment[left + 1][1]:
                        segment[left][0] += segment.pop(left + 1)[0]
                continue
            size = units * unit(seq)
            free = [(b, s) for s in segments for b in s if b[1] is None and b[0] >= size]
            if not free:
                request = math.ceil(size / (2 * MIB)) * 2 * MIB
                if total() + request > room:
                    ran_short = True
                    segments = [s for s in segments if any(by is not None for _, by in s)]
                if total() + request > room:
                    return Trial(seq, "oom", room=room, reserved=total() + request)
                segments.append([[request, None]])
                free = [(segments[-1][0], segments[-1])]
            block, segment = min(free, key=lambda pair: pair[0][0])
            block[1] = tensor
            if block[0] - size > MIB:
                segment.insert(segment.index(block) + 1, [block[0] - size, None])
                block[0] = size
            peak, reserved = max(peak, total(only_used=True)), max(reserved, total())
        return Trial(seq, "ok", None, peak, room=room, reserved=None if ran_short else reserved)

    return run


@pytest.mark.parametrize("unit", [lambda n: 10 * n**2, lambda n: 30_000 * n], ids=["N^2", "N"])
def test_what_the_allocator_reserved_closes_ranges_that_tensors_alone_leave_open(unit):
    rng, informed, blind = random.Random(0), 0, 0
    for _ in range(30):
        run = caching_allocator(2 * random_step(rng), unit, rng.randint(24, 79) * GIB)
        ran, failed = ends(search(run, 512, GPU_WASTE))
        informed += failed - ran > 8
        ran, failed = ends(
            search(lambda n, run=run: replace(run(n), reserved=None), 512, GPU_WASTE)
        )
        blind += failed - ran > 8
    assert 4 * informed < blind


@pytest.mark.parametrize(
    ("message", "reserved"),
    [
        ("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has", 23 * GIB // 2),
        ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has", 10 * GIB + 20 * MIB),
        ("CUBLAS_STATUS_ALLOC_FAILED", None),
    ],
)
def test_a_refused_request_counts_as_reserved(message, reserved):
    device = SimpleNamespace(reserved=lambda: 10 * GIB)
    assert reserved_with_refused(RuntimeError(message), device) == reserved


sizes_by_run = st.dictionaries(st.integers(1, 8), st.integers(1, 2**41))


@given(sizes_by_run, sizes_by_run, st.integers(1, 5000))
def test_whatever_the_runs_say_none_is_repeated_and_the_answer_holds(peaks, reserved, start):
    seen = []

    def run(seq):
        seen.append(seq)
        peak = peaks.get(len(seen))
        return Trial(
            seq, "ok" if peak else "oom", None, peak, 2**20, 0, 2**40, reserved.get(len(seen))
        )

    trials = search(run, start, GPU_WASTE)
    ran, failed = ends(trials)
    assert len(set(seen)) == len(seen) <= 8
    assert all(seq % 8 == 0 and 8 <= seq <= 1_000_000 for seq in seen)
    assert (ran or 0) < (failed or math.inf)


def answer(**runs):
    limits = [
        Limit(Case(layer="pairformer"), name, 24 * GIB, CARD, search(run, 512, GPU_WASTE))
        for name, run in runs.items()
    ]
    text, _ = limits_listing(limits).printed("table")
    return " ".join(text.split()), exit_code(limits, strict=False), exit_code(limits, strict=True)


def test_the_answer_in_words():
    text, code, strict_code = answer(
        torch=card(CURVES["plain training"], 23_976),
        cueq=card(CURVES["fused training"], 23_976),
        trifast=lambda seq: Trial(seq, "unavailable", "trifast is not installed"),
        huge=card((30_000, lambda n: n), 23_976),
    )
    assert "In 24 GiB, N=1120 fits with cueq, 1.52x the 736 of torch." in text
    assert "trifast 1 unavailable" in text
    assert "huge: not even N=8 fits." in text
    assert "includes 600 MiB for the CUDA context" in text
    assert "not the whole model" in text
    assert "Another process" not in text
    assert (code, strict_code) == (0, 1)


def test_a_limit_that_is_not_memory_is_named_and_fails():
    text, code, _ = answer(cueq=card(CURVES["fused training"], 23_976, breaks_at=700))
    assert "cueq: crashed at N=704: illegal memory access." in text
    assert code == 1


def test_a_search_that_runs_out_says_how_far_it_came():
    text, _, _ = answer(linear=card((60, lambda n: n / 2), 23_976, waste=0.2))
    assert "linear: 8 runs left the limit between N=" in text


def test_a_workload_that_always_raises_is_given_up():
    assert len(search(lambda seq: Trial(seq, "error", "oops"), 512, GPU_WASTE)) == 2


@pytest.mark.parametrize(
    ("typed", "size"),
    [("24GiB", 24 * GIB), (" 24 gib", 24 * GIB), ("24G", 24 * GIB), ("24GB", 24 * 10**9),
     ("1.5MiB", 3 * MIB // 2)],
)  # fmt: skip
def test_sizes(typed, size):
    assert parse_memory(typed) == size


@pytest.mark.parametrize("typed", ["24", "0GiB", "-1GiB", "GiB", "24,5GB", "nanGiB", ""])
def test_what_is_no_size(typed):
    with pytest.raises(UsageError, match="such as 24GiB"):
        parse_memory(typed)


def test_the_cap_is_at_most_this_card():
    gpu, cpu = Ready(CARD, None, None), Ready(CARD, "needs an NVIDIA GPU", None)
    assert choose_cap(24 * GIB, gpu, False) == 24 * GIB
    assert choose_cap(None, gpu, False) == choose_cap(80 * GIB, gpu, False) == 81_000 * MIB
    with pytest.raises(UsageError, match=r"H100 has 79\.1 GiB"):
        choose_cap(141 * GIB, gpu, False)
    for asked, chose_cpu in ((GIB, False), (None, True)):
        with pytest.raises(UsageError, match="pass --device cpu and --memory"):
            choose_cap(asked, cpu, chose_cpu)


def fit(capsys, *arguments):
    assert run_command(["fit", *arguments, "--format", "json"]) == 0
    out, err = capsys.readouterr()
    assert "not the whole model" in err
    return json.loads(out)


def test_real_runs_on_a_cpu_find_a_limit_that_is_known_exactly(capsys):
    flags = ["--device", "cpu", "--memory", "1MiB", "--precision", "fp32"]
    infer, train = fit(capsys, SQUARE, *flags, "--mode", "infer", "train")
    assert (infer["longest_ran"], infer["shortest_failed"]) == (360, 368)  # sqrt(2**20 / 8) = 362
    assert infer["tensors_mib"] * MIB == 8 * 360**2
    # Training also holds the gradients of the input and the output.
    assert (train["longest_ran"], train["shortest_failed"]) == (256, 264)


@pytest.mark.gpu
def test_the_cap_on_a_gpu_allows_for_the_context(capsys):
    (found,) = fit(capsys, SQUARE, "--memory", "2GiB", "--mode", "infer", "--precision", "fp32")
    room = (found["memory_mib"] - found["context_mib"]) * MIB
    assert 100 < found["context_mib"] < 1500
    assert 0.85 * room < 8 * found["longest_ran"] ** 2 < room
    assert 8 * found["shortest_failed"] ** 2 > 0.85 * room
