"""The parent's handle on one worker process: start it, ask it, and leave nothing behind."""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from layerprof.results.row import Status
from layerprof.spec.errors import UsageError
from layerprof.spec.messages import Activity, Fault, Refusal

IN_WORKER = "LAYERPROF_WORKER"
# Imports can be slow on a cold network file system, and that is no fault of the step.
_IMPORT_PHASES, _IMPORT_SECONDS = ("starting", "loading libraries"), 600
_MOST_LOG_BYTES = 65_536


class WorkerLost(Exception):
    """The worker died or hung while at `activity`, and has been ended."""

    def __init__(self, status: Status, cause: str, activity: Activity) -> None:
        super().__init__(cause)
        self.status, self.activity = status, activity


class WorkerProcess:
    """A fresh interpreter, not a fork, so the caller's script and CUDA state play no part."""

    def __init__(self, timeout: float, launcher: Sequence[str] = ()) -> None:
        self._timeout = timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  closed in close()
        self._activity = Activity(None, "starting", 0)
        self.printed: list[tuple[str | None, str]] = []  # lines, by the variant then running
        self._connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        path = os.pathsep.join(filter(None, sys.path))
        self._process = subprocess.Popen(
            [*launcher, sys.executable, "-P", "-u", "-m", "layerprof.worker", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=(theirs.fileno(), lifeline),
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": path, IN_WORKER: "1"},
        )
        theirs.close()
        # If this process dies, even by kill -9, the pipe closes and the kernel sends SIGIO to the
        # worker's whole group, which ends it wherever it is stuck.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -self._process.pid)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        os.close(lifeline)

    def ask(self, request: object, on_activity: Callable[[Activity], None] = lambda _: None) -> Any:
        try:
            self._connection.send(request)
            while isinstance(answer := self._receive(), Activity):
                self._begin(answer)
                on_activity(answer)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._lost(Status.CRASHED, self._cause_of_death()) from None
        if isinstance(answer, Fault):
            raise self._lost(Status.CRASHED, answer.message)
        self._begin(Activity(None, "waiting", os.fstat(self._log.fileno()).st_size))
        if isinstance(answer, Refusal):
            raise UsageError(answer.message)
        return answer

    def _receive(self) -> object:
        importing = self._activity.phase in _IMPORT_PHASES
        seconds = max(self._timeout, _IMPORT_SECONDS) if importing else self._timeout
        deadline = time.monotonic() + seconds
        while not self._connection.poll(0.25):
            if self._process.poll() is not None:  # its children can hold the pipe open
                raise EOFError
            if time.monotonic() > deadline:
                cause = f"{self._activity.phase} took over {seconds:g} s (--timeout)"
                raise self._lost(Status.TIMEOUT, cause)
        return self._connection.recv()

    def _begin(self, activity: Activity) -> None:
        """Files what the worker printed during the activity that has just ended."""
        start = max(self._activity.log_position, activity.log_position - _MOST_LOG_BYTES)
        if activity.log_position > start:
            printed = os.pread(self._log.fileno(), activity.log_position - start, start)
            lines = printed.decode(errors="replace").splitlines()
            self.printed += [(self._activity.variant, line[:500]) for line in lines if line.strip()]
        self._activity = activity

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code is None or code >= 0:
            return f"the worker exited with code {code}"
        hint = ", as when the host runs out of memory" * (code == -signal.SIGKILL)
        return f"the worker was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def _lost(self, status: Status, cause: str) -> WorkerLost:
        self.kill()
        activity, before = self._activity, len(self.printed)
        self._begin(Activity(None, "ended", os.fstat(self._log.fileno()).st_size))
        if cause.startswith("the worker") and len(self.printed) > before:
            cause += f", after printing: {self.printed[-1][1].strip()[:200]}"
        return WorkerLost(status, cause, activity)

    def finish(self) -> None:
        """Lets the worker exit by itself, so that its launcher can write a last report."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._timeout)

    def kill(self) -> None:
        """Safe to call from another thread, to end an `ask` that is waiting."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()
        os.close(self._lifeline)
