"""Runs a Sweep as a Slurm job array, and merges the tasks' rows as they come.

All its state is in a folder beside the results file and in the name of the jobs, so a later run
can take over from one that was killed at any point.
"""

import hashlib
import io
import os
import re
import shutil
import sys
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec

from layerprof.report.formats import printable
from layerprof.results.row import Row
from layerprof.spec.case import Case
from layerprof.spec.errors import UsageError
from layerprof.sweep import slurm_queue
from layerprof.sweep.ledger import Ledger
from layerprof.sweep.plugins import opening
from layerprof.sweep.preview import plan_for_cluster
from layerprof.sweep.request import Sweep
from layerprof.sweep.sbatch import Cluster, ClusterError
from layerprof.sweep.slurm_task import Task, share_out

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_MOST_SILENCES = 10  # a busy controller times out now and then
# These would rename the jobs, or make submitit take a task for the job that submitted it.
_NOT_INHERITED = ("SBATCH_JOB_NAME", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def resources(cluster: Cluster, devices: Sequence[str], has_gpus: bool) -> dict[str, str | bool]:
    """The options of sbatch. `has_gpus` is whether Slurm manages any."""
    options: dict[str, str | bool] = {"time": "60"}
    if has_gpus and "cpu" not in devices:
        count = 1 + max((int(device.partition(":")[2]) for device in devices), default=0)
        if not any(name.startswith(("gres", "gpus")) for name in cluster.options):
            options["gres"] = f"gpu:{count}"
        if not any(name.startswith("cpus-per") for name in cluster.options):
            options["cpus-per-task"] = str(4 * count)  # on one core the host would set the pace
    return options | dict(cluster.options)


class _Array:
    def __init__(self, sweep: Sweep, ledger: Ledger) -> None:
        assert sweep.out
        self._sweep, self._ledger = sweep, ledger
        out = sweep.out.resolve()
        self.folder = out.with_name(f"{out.name}.slurm")
        if re.search(r"[%\\]", str(out)) or not str(out).isprintable():
            raise UsageError(
                f"Slurm reads %, \\ and line breaks in a path as its own: {str(out)!r}"
            )
        self.name = f"layerprof-{hashlib.sha256(bytes(out)).hexdigest()[:12]}"
        self._merged_bytes: dict[Path, int] = {}
        self.problems: list[str] = []

    def merge(self) -> None:
        for part in sorted(self.folder.glob("rows-*.jsonl")):
            start = self._merged_bytes.get(part, 0)
            with part.open("rb") as file:
                file.seek(start)
                whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
            try:
                rows = msgspec.json.Decoder(Row).decode_lines(whole_lines)
            except msgspec.DecodeError:  # NFS can show zeros where another node is still writing
                continue
            self._merged_bytes[part] = start + len(whole_lines)
            if not rows:
                continue
            if rows[0].environment and (difference := self._ledger.mismatch(rows[0].environment)):
                self.problems.append(
                    f"a task's rows were left out, since {difference} (--sbatch constraint=... or "
                    "gres=... can ask for one kind of node)"
                )
            else:
                self._ledger.record(rows)

    def wait(self) -> None:
        """Until no task is left in the queue."""
        began, shown, silences = time.monotonic(), "", 0
        while True:
            try:
                states, silences = slurm_queue.live_states(self.name), 0
            except ClusterError as error:
                if (silences := silences + 1) > _MOST_SILENCES:
                    raise ClusterError(
                        f"{error}; the jobs go on, and --resume finds them"
                    ) from None
                states = ["unknown"]
            self.merge()
            if not states:
                return
            tasks = ", ".join(f"{n} {state.lower()}" for state, n in Counter(states).items())
            if (news := f"{len(self._ledger.rows):,} rows saved; tasks: {tasks}") != shown:
                _say(shown := news)
            time.sleep(min(_LONGEST_PAUSE, _SHORTEST_PAUSE + (time.monotonic() - began) / 20))

    def take_over(self) -> None:
        """Deals with whatever an earlier run on this file left behind."""
        live = slurm_queue.live_states(self.name)
        parts = [part for part in self.folder.glob("rows-*.jsonl") if part.stat().st_size]
        if self._sweep.existing == "overwrite":
            slurm_queue.cancel(self.name)
            while slurm_queue.live_states(self.name):
                time.sleep(_SHORTEST_PAUSE)
        elif self._sweep.existing == "resume":
            if live:
                _say(f"Waiting for the tasks of an earlier run ({self.name}).")
            self.wait()
            self.problems.clear()  # those cases are submitted again
        elif live or parts:
            raise UsageError(
                f"an earlier run on {self._sweep.out} left tasks or rows behind; pass --resume to "
                "collect them or --overwrite to discard them"
            )
        shutil.rmtree(self.folder, ignore_errors=True)

    def _task(self, sweep: Sweep, cases: list[Case], rows: list[Row]) -> Task:
        series = {case.series for case in cases}
        # Any one row tells the task which card and libraries it must have.
        earlier = rows[-1:] + [row for row in rows if row.series in series]
        part = self.folder / f"rows-{uuid.uuid4().hex[:12]}.jsonl"
        return Task(sweep, cases, earlier, opening(None, wants_boltz=False), part)

    def submit(self, cases: list[Case], submitit: Any) -> list[Any]:
        sweep, cluster, rows = self._sweep, self._sweep.cluster, self._ledger.rows
        assert cluster
        has_gpus = slurm_queue.offers_gpus(cluster)
        if has_gpus and not sweep.devices:  # so that a node with a broken GPU does not time its CPU
            sweep = replace(sweep, devices=("cuda:0",))
        options = resources(cluster, sweep.devices, has_gpus)
        tasks = [self._task(sweep, share, rows) for share in share_out(cases, cluster.tasks)]
        try:
            executor = submitit.SlurmExecutor(self.folder)
            executor.update_parameters(
                job_name=self.name,
                wckey=None,
                stderr_to_stdout=True,
                use_srun=False,  # a step would get submitit's signal 90 s before the time limit
                additional_parameters={k.replace("-", "_"): v for k, v in options.items()},
            )
            with patch.dict(os.environ), redirect_stderr(io.StringIO()) as warnings:
                for name in _NOT_INHERITED:
                    os.environ.pop(name, None)
                jobs = executor.submit_array(tasks)
        except (RuntimeError, OSError) as error:
            shutil.rmtree(self.folder, ignore_errors=True)
            said = [line for line in str(error).splitlines() if line.strip()]
            raise ClusterError(f"cannot submit the jobs: {'; '.join(said[:3])}") from None
        sys.stderr.write(warnings.getvalue())
        number = jobs[0].job_id.partition("_")[0]
        _say(f"Submitted Slurm job {number}, tasks: {len(jobs)}. Its logs are in {self.folder}")
        return jobs


def _why_unfinished(job: Any) -> str | None:
    # Without sacct, submitit would wait for ever for the result of a task that was killed.
    if not job.paths.result_pickle.exists():
        return f"task {job.job_id} was cancelled, killed or out of time"
    return f"task {job.job_id} failed" if job.exception() else job.result()


def run_on_slurm(sweep: Sweep, ledger: Ledger) -> None:
    try:
        import submitit
    except ImportError:
        raise UsageError("--slurm needs submitit: pip install submitit") from None
    array = _Array(sweep, ledger)
    planned = plan_for_cluster(sweep)
    try:
        array.take_over()
        cases = [job.case for job in planned if ledger.lacking(job)]
        jobs = array.submit(cases, submitit) if cases else []
        ledger.record([])  # from here on, --resume must not find rows that were to be overwritten
        array.wait()
    except KeyboardInterrupt:
        with suppress(ClusterError):
            slurm_queue.cancel(array.name)
            _say("Cancelled the tasks.")
        array.merge()
        raise
    if problems := [*array.problems, *filter(None, map(_why_unfinished, jobs))]:
        raise ClusterError(
            f"the sweep is incomplete: {problems[0]}. The logs are in {array.folder}, and --resume "
            "submits what is missing"
        )
    shutil.rmtree(array.folder, ignore_errors=True)
