"""Real runs that are cut short, and then completed."""

import os
import resource
import signal
from contextlib import closing

import pytest

import layerprof
from tests.sweep.processes import EVERY_ROW, Folder, finish, has_ended, wait_until


@pytest.fixture
def folder(tmp_path):
    with closing(Folder(tmp_path)) as made:
        yield made


def resume(folder):
    """The lengths that it measured."""
    before = folder.out.read_bytes().splitlines(keepends=True)[:2]
    folder.release()
    done = folder.run("--resume")
    assert done.returncode == 0, done.stderr
    assert "The rows are in run.jsonl" in done.stderr
    assert folder.is_complete()
    assert folder.out.read_bytes().startswith(b"".join(before))
    return folder.built()


def test_ctrl_c_shows_and_keeps_the_finished_rows(folder):
    run, worker = folder.start_held(24)
    run.send_signal(signal.SIGINT)
    done = finish(run)
    assert done.returncode == 130
    assert "N=16" in done.stdout
    assert "--resume measures the rest" in done.stderr
    assert has_ended(worker)
    assert folder.saved() == EVERY_ROW[:4]
    assert resume(folder) == {24}


def test_ctrl_c_before_a_row_is_overwritten_says_that_the_old_run_remains(folder):
    folder.run("--label", "old")
    before = folder.out.read_bytes()
    run, _ = folder.start_held(8, "--overwrite")
    run.send_signal(signal.SIGINT)
    assert "holds the earlier run" in finish(run).stderr
    assert folder.out.read_bytes() == before


def test_resumed_rows_take_the_files_label(folder):
    folder.run("--label", "mine", "--seq", "16")
    folder.run("--resume")
    assert [row.label for row in layerprof.load(folder.out)] == ["mine"] * len(EVERY_ROW)


def test_a_report_is_not_a_results_file():
    with pytest.raises(layerprof.UsageError, match="layerprof report"):
        layerprof.run("pairformer", out="run.HTML")


def test_a_second_run_is_refused_until_the_first_is_killed(folder):
    run, worker = folder.start_held(24)
    for flags in ([], ["--resume"], ["--overwrite"]):
        second = folder.run(*flags)
        assert second.returncode == 2
        assert second.stderr == "layerprof: another run is writing run.jsonl\n"
    run.kill()
    wait_until(lambda: has_ended(worker))
    assert "pass --resume" in folder.run().stderr
    folder.out.write_bytes(folder.out.read_bytes()[:-100])  # as if killed inside a write
    assert resume(folder) == {16, 24}
    # The row that was cut off got its speed-up from a baseline timed again beside it.
    assert all(row["speedup"] for row in folder.rows())


def test_a_killed_worker_costs_one_row_which_resume_replaces(folder):
    run, worker = folder.start_held(16)
    os.kill(worker, signal.SIGKILL)
    folder.release()
    assert finish(run).returncode == 1
    failed = [(r["seq"], r["variant"], r["status"]) for r in folder.rows() if r["status"] != "ok"]
    assert failed == [(16, "plain", "crashed")]
    assert resume(folder) == {16}


def test_a_full_disk_keeps_what_was_written(folder):
    run, _ = folder.start_held(24)
    room = folder.out.stat().st_size + 100
    resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (room, room))
    folder.release()
    done = finish(run)
    assert done.returncode == 1
    assert "cannot write run.jsonl" in done.stderr.splitlines()[-1]
    assert "N=24" in done.stdout  # measured, so shown although it could not be saved
    assert folder.saved() == EVERY_ROW[:4]
    assert resume(folder) == {24}


def test_rows_of_another_torch_are_not_completed(folder):
    assert folder.run("--seq", "8").returncode == 0
    older = folder.out.read_text().replace('"torch":"', '"torch":"1.')
    folder.out.write_text(older)
    done = folder.run("--resume")
    assert done.returncode == 2
    assert "cannot resume run.jsonl: torch was 1." in done.stderr
    assert folder.out.read_text() == older
