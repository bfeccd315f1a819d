import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerprof import UsageError
from layerprof.cli import run_command
from layerprof.report.limits import GIB, MIB, Limit, bracket, exit_code, limits_listing
from layerprof.results.ready import Ready
from layerprof.results.row import Environment
from layerprof.spec.case import Case
from layerprof.spec.messages import Trial
from layerprof.sweep.fitting import choose_cap, parse_memory
from layerprof.sweep.search import GPU_WASTE, search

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


@given(st.dictionaries(st.integers(1, 8), st.integers(1, 2**40)), st.integers(1, 5000))
def test_whatever_the_runs_say_none_is_repeated_and_the_answer_holds(peaks, start):
    seen = []

    def run(seq):
        seen.append(seq)
        peak = peaks.get(len(seen))
        return Trial(seq, "ok" if peak else "oom", None, peak, 2**20, 0, 2**40)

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
