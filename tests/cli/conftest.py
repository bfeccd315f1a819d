import shutil
from pathlib import Path

import pytest

from layerprof.cli import run_command
from layerprof.sweep import slurm_queue
from layerprof.sweep.process import WorkerProcess

SAVED_RUN = Path(__file__).parents[1] / "data" / "format-1.jsonl"


class Accepted(BaseException):
    """The command got as far as a worker, or Slurm."""


def _accept(*_, **__):
    raise Accepted


@pytest.fixture
def front_end(tmp_path, monkeypatch, capsys):
    """Runs a command beside `old.jsonl` until it would measure. Gives its code and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(WorkerProcess, "__init__", _accept)
    monkeypatch.setattr(slurm_queue, "_ask", _accept)
    shutil.copy(SAVED_RUN, "old.jsonl")

    def run(*arguments):
        try:
            code = run_command(list(arguments))
        except Accepted:
            code = 0
        return code, capsys.readouterr().err

    return run
