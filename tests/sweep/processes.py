"""Runs `layerprof sweep` on the scripted workload as a real process."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

CONFIG = """\
layer: scripted.py:workload
seq: [8, 16, 24]
mode: infer
precision: fp32
device: cpu
effort: quick
"""
EVERY_ROW = [(seq, variant) for seq in (8, 16, 24) for variant in ("other", "plain")]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Folder:
    def __init__(self, path):
        self.path, self.out, self._started = path, path / "run.jsonl", []
        shutil.copy(Path(__file__).with_name("scripted.py"), path)
        (path / "run.yaml").write_text(CONFIG)

    def start(self, *flags, **how):
        command = [sys.executable, "-m", "layerprof", "sweep", "run.yaml", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._started.append(subprocess.Popen(command, cwd=self.path, **pipes, **how))
        return self._started[-1]

    def run(self, *flags, **how):
        return finish(self.start(*flags, **how))

    def start_held(self, seq, *flags):
        """The run, once its worker is waiting inside a step at `seq`, and that worker's ID."""
        (self.path / f"hold-{seq}").touch()
        process, held = self.start(*flags), self.path / f"held-{seq}"
        wait_until(lambda: held.exists() or process.poll() is not None)
        assert held.exists(), process.communicate()
        return process, int(held.read_text())

    def release(self):
        """Also forgets which lengths have been built."""
        for file in [self.path / "built", *self.path.glob("hold-*")]:
            file.unlink(missing_ok=True)

    def built(self):
        """Planning builds the first length, to name the variants."""
        return {int(seq) for seq in (self.path / "built").read_text().split()} - {8}

    def rows(self):
        return [json.loads(line) for line in self.out.read_text().splitlines()]

    def saved(self):
        return sorted((row["seq"], row["variant"]) for row in self.rows() if row["status"] == "ok")

    def is_complete(self):
        return self.saved() == EVERY_ROW and len(self.rows()) == len(EVERY_ROW)

    def close(self):
        self.release()
        for process in self._started:
            with process:
                process.kill()


def finish(process):
    stdout, stderr = process.communicate(timeout=180)
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
