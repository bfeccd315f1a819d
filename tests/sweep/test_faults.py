import signal
import subprocess
import sys
from pathlib import Path

import pytest

import layerprof
from layerprof.results.row import exit_code
from tests.sweep.processes import has_ended, wait_until

FAULTY = Path(__file__).with_name("faulty.py")


def run(function, **flags):
    return layerprof.run(f"{FAULTY}:{function}", **{"effort": "quick", "device": "cpu", **flags})


def test_each_fault_becomes_its_rows_status_and_the_others_are_measured(capfd):
    results = run("faults", seq=4, timeout=8)
    rows = {row.variant: row for row in results}
    assert {name: row.status for name, row in rows.items()} == {
        "good": "ok",
        "raises": "error",
        "oom": "oom",
        "aborts": "crashed",
        "segfaults": "crashed",
        "hangs": "timeout",
        "chatty": "ok",
    }
    assert rows["raises"].detail == "ValueError: bad shape"
    assert "LLVM ERROR" in rows["aborts"].detail
    assert rows["chatty"].speedup > 0
    assert (rows["chatty"].warnings, rows["good"].warnings) == (["tuning kernel"], [])
    assert "tuning kernel" not in "".join(capfd.readouterr())
    assert exit_code(results) == 1


def test_one_worker_serves_every_case_also_after_an_exception(tmp_path):
    rows = run(
        "counts_workers", seq=[2, 3, 4], mode=["train", "infer"], set={"folder": str(tmp_path)}
    )
    assert [row.status for row in rows] == ["error", "ok", "ok"] * 2
    assert len(list(tmp_path.iterdir())) == 1


def test_a_crash_in_the_reference_costs_only_the_check_until_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def resumed():
        run("reference_aborts", seq=4, out="run.jsonl", resume=True)
        (row,) = layerprof.load("run.jsonl")
        return row

    row = resumed()
    assert (row.status, row.step_ms > 0) == ("unchecked", True)
    assert "reference failed" in row.detail
    Path("worse").touch()
    assert resumed() == row
    Path("worse").rename("cured")
    assert resumed().status == "ok"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_the_run_keeps_its_rows_and_leaves_no_process(tmp_path, ending):
    out, pids = tmp_path / "run.jsonl", tmp_path / "pids"
    flags = ["--seq", "1", "2", "--set", f"folder={tmp_path}", "--out", out, "--device", "cpu"]
    with subprocess.Popen(
        [sys.executable, "-m", "layerprof", f"{FAULTY}:stalls_at_two", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as parent:
        wait_until(pids.exists, seconds=60)
        parent.send_signal(ending)
        stdout, stderr = parent.communicate(timeout=60)
    wait_until(lambda: all(has_ended(int(pid)) for pid in pids.read_text().split()), seconds=60)
    assert [(row.seq, row.status) for row in layerprof.load(out)] == [(1, "ok")]
    if ending == signal.SIGINT:
        assert parent.returncode == 130
        assert "N=1: good takes" in stdout
        assert "Traceback" not in stderr


def test_a_script_with_no_main_guard_can_profile_its_own_function(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import layerprof\n"
        "def block(seq):\n"
        "    import torch\n"
        "    return layerprof.Workload({'a': torch.nn.Linear(8, 8)}, (torch.randn(seq, 8),))\n"
        "rows = layerprof.run(f'{__file__}:block', seq=8, effort='quick')\n"
        "print('statuses', *(row.status for row in rows))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout == "statuses ok\n"


@pytest.mark.gpu
def test_a_cuda_fault_and_a_failed_capture_cost_one_row_each():
    variants = ["good", "faults", "synchronises+graph", "good+graph"]
    rows = run("bad_address", seq=4, variant=variants, device="cuda", mode="infer")
    assert [row.status for row in rows] == ["ok", "crashed", "crashed", "ok"]
    assert "CUDA" in rows[1].detail
    assert "cannot be captured" in rows[2].detail


@pytest.mark.gpu
def test_one_variants_graph_does_not_make_another_look_too_large():
    variants = ["large", "large+graph"]
    rows = run("takes_over_half_the_card", seq=4, variant=variants, device="cuda", mode="infer")
    assert [row.status for row in rows] == ["ok", "ok"]
    assert rows[1].speedup > 0
