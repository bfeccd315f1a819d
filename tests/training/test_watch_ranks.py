"""Two real processes under torchrun, with inputs of different lengths."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("watch_two_ranks.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *on_loopback, script, folder], check=True, timeout=180)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_every_rank_is_reported_and_the_slowest_is_named(seen):
    for rank in seen:
        assert rank["both"]["lengths"] == [[0, 8], [1, 16]]
        assert rank["both"]["slowest"] == 1
        assert "Rank 1 is the slowest" in rank["both"]["text"]


def test_a_rank_that_raises_reports_and_waits_for_nobody(seen):
    assert "Rank 1 stopped early: KeyError" in seen[0]["one raises"]["text"]
    assert seen[1]["one raises"]["lengths"] == [[1, 16]]


@pytest.mark.parametrize("case", ["one is stuck", "one watches"])
def test_a_rank_that_never_reports_blocks_nobody(seen, case):
    assert seen[0][case]["lengths"] == [[0, 8]]
    assert "No report came from rank 1." in seen[0][case]["text"]
