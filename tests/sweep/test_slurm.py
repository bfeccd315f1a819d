"""Job arrays on a real one-node Slurm, which these tests start for themselves."""

import runpy
import signal
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprof
from layerprof.spec.case import Case
from layerprof.sweep.sbatch import Cluster, sbatch_options
from layerprof.sweep.slurm import resources
from layerprof.sweep.slurm_task import share_out
from tests.sweep.processes import EVERY_ROW, Folder, finish, wait_until

SCRIPT = Path(__file__).parents[2] / "scripts" / "local_slurm.py"


@pytest.fixture(scope="module")
def slurm():
    if not all(Path("/usr/sbin", daemon).exists() for daemon in ("slurmctld", "slurmd")):
        pytest.skip("needs Debian's slurmctld, slurmd and slurm-client")
    with runpy.run_path(str(SCRIPT))["local_slurm"]() as config:
        yield config


@pytest.fixture
def folder(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(slurm))
    with closing(Folder(tmp_path)) as made:
        yield made
    subprocess.run(["scancel", "--partition=main"], check=True)
    wait_until(lambda: not queue())


def queue(field="%i"):
    command = ["squeue", "--noheader", "--array", f"--format={field}"]
    return subprocess.check_output(command, text=True).splitlines()


def test_a_killed_task_is_reported_and_resume_submits_only_its_cases(folder):
    run, _ = folder.start_held(24, "--slurm", "--slurm-tasks", "2")  # N=8 and 24, and N=16
    wait_until(lambda: len(folder.rows()) == 4 and len(queue()) == 1)
    (task,) = queue()
    assert task.endswith("_0")  # of an array
    subprocess.run(["scancel", "--signal=KILL", task], check=True)
    done = finish(run)
    assert done.returncode == 1
    assert f"incomplete: task {task} was cancelled, killed or out of time" in done.stderr
    assert "N=16" in done.stdout
    assert folder.saved() == EVERY_ROW[:4]

    folder.release()
    done = folder.run("--slurm", "--resume")
    assert done.returncode == 0, done.stderr
    assert folder.is_complete()
    assert folder.built() == {24}
    assert len({row["samples"]["rounds_id"] for row in folder.rows()}) == 3  # one for each case
    assert not (folder.path / "run.jsonl.slurm").exists()


def test_resume_takes_over_from_a_killed_submitter(folder):
    run, _ = folder.start_held(8, "--slurm")
    run.kill()
    run.wait()
    refused = folder.run("--slurm")
    assert refused.returncode == 2
    assert "pass --resume to collect them" in refused.stderr

    again = folder.start("--slurm", "--resume")
    assert "Waiting for the tasks of an earlier run" in again.stderr.readline()
    folder.release()
    done = finish(again)
    assert done.returncode == 0
    assert "Submitted" not in done.stderr
    assert folder.is_complete()


def test_overwrite_discards_the_tasks_and_rows_of_an_earlier_run(folder):
    run, _ = folder.start_held(16, "--slurm", "--label", "old")
    run.kill()
    run.wait()
    assert folder.run("--slurm", "--overwrite", "--seq", "8", "24").returncode == 0
    assert [(row["seq"], row["label"]) for row in folder.rows()] == 2 * [(8, None)] + 2 * [
        (24, None)
    ]
    assert not queue()


def test_ctrl_c_cancels_the_tasks_and_users_text_stays_text(folder):
    text = 'it\'s "$(touch ran)"; `touch ran` #'
    folder.out = folder.path / f"{text}.jsonl"
    flags = ["--out", folder.out.name, "--label", f"{text}\ntouch ran"]
    run, _ = folder.start_held(16, "--slurm", *flags, "--sbatch", "time=1", f"comment={text}")
    assert queue("%l|%k") == [f"1:00|{text}"]
    run.send_signal(signal.SIGINT)
    assert finish(run).returncode == 130
    wait_until(lambda: not queue())
    assert folder.saved() == EVERY_ROW[:2]
    assert folder.rows()[0]["label"] == f"{text}\ntouch ran"
    assert not (folder.path / "ran").exists()


def test_a_workload_that_builds_only_on_a_node(folder, monkeypatch):
    monkeypatch.chdir(folder.path)
    rows = layerprof.run("scripted.py:needs_a_node", seq=8, out="run.jsonl", slurm=True)
    assert [(row.variant, row.status) for row in rows] == [("plain", "ok"), ("other", "ok")]


def test_rows_from_another_kind_of_node_are_refused(folder, monkeypatch):
    monkeypatch.chdir(folder.path)
    row = {"layer": "pairformer", "variant": "torch", "status": "ok", "format": 1}
    row["environment"] = {"device": "A100", "device_type": "cuda"}
    folder.out.write_text(before := f"{row}\n".replace("'", '"'))
    with pytest.raises(RuntimeError, match=r"incomplete: cannot resume .* the device was A100"):
        layerprof.run("pairformer", seq=8, source="builtin", out=folder.out, slurm=1, resume=1)
    assert folder.out.read_text() == before


def test_what_sbatch_refuses_is_one_line_and_costs_no_rows(folder):
    folder.out.write_text("precious")
    (folder.path / "run.yaml").write_text("layer: pairformer\nsbatch: {partition: absent}")
    done = folder.run("--slurm", "--overwrite")
    assert done.returncode == 1
    (said,) = done.stderr.splitlines()
    assert "invalid partition specified: absent" in said
    assert folder.out.read_text() == "precious"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sbatch": "comment=a\ntouch ran"}, "takes one line of text"),
        ({"sbatch": "a\ntouch ran=1"}, "takes long options"),
        ({"sbatch": "--job_name=x"}, "cannot set job-name"),
        ({"sbatch": ["time=1", {"Time": 2}]}, "names time twice"),
        ({"out": "a\ntouch ran\n.jsonl"}, "line breaks in a path"),
        ({"out": "100%j.jsonl"}, "line breaks in a path"),
        ({"out": None}, "--slurm needs --out"),
        ({}, "--slurm needs Slurm's sinfo"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_submitted(
    flags, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(layerprof.UsageError, match=message):
        layerprof.run("pairformer", slurm=True, **{"out": "run.jsonl"} | flags)


@pytest.mark.parametrize(
    ("asked", "devices", "has_gpus", "added"),
    [
        ([], ["cuda:0"], True, {"time": "60", "gres": "gpu:1", "cpus-per-task": "4"}),
        (["time=5"], ["cuda:0", "cuda:1"], True, {"gres": "gpu:2", "cpus-per-task": "8"}),
        (["gpus=h100:1", "cpus_per_gpu=2", "exclusive"], ["cuda:0"], True, {"time": "60"}),
        ([], ["cpu"], True, {"time": "60"}),
        ([], ["cuda:0"], False, {"time": "60"}),
    ],
)
def test_what_a_task_asks_for(asked, devices, has_gpus, added):
    options = sbatch_options(asked)
    assert resources(Cluster(options, None), devices, has_gpus) == added | options


@given(st.integers(1, 20), st.integers(1, 5), st.none() | st.integers(1, 40))
def test_each_case_goes_to_one_task_in_order_of_length(series, lengths, tasks):
    cases = [Case(layer="x", batch=b, seq=n) for b in range(series) for n in range(lengths)]
    shares = [[(c.batch, c.seq) for c in share] for share in share_out(cases, tasks)]
    assert sorted(case for share in shares for case in share) == [(c.batch, c.seq) for c in cases]
    assert all(share and share == sorted(share) for share in shares)
    assert len(shares) == (min(tasks, len(cases)) if tasks else min(series, 16))
    if len(shares) <= series:
        assert sum(len({batch for batch, _ in share}) for share in shares) == series
