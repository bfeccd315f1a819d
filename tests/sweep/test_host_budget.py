import time

import pytest
import torch

from layerprof import Workload
from layerprof.backends.swapping import line_up
from layerprof.measuring.device import device_for
from layerprof.measuring.session import Session
from layerprof.results.row import Row, Status
from layerprof.spec.case import EFFORTS, Case, Settings
from layerprof.spec.messages import Job
from layerprof.spec.variants import Variant
from layerprof.sweep.host_budget import HostBudget


class Machine:
    """Steps whose time and memory grow as a Pairformer's do, from N^2 towards N^3."""

    def __init__(self, seconds_at_128, free_gib):
        self.scale, self.free_gib = seconds_at_128, free_gib
        self.now, self.most_gib, self.lengths = 0.0, 0.0, []

    def measure(self, job):
        n = job.case.seq / 128
        seconds, mib = self.scale * (n**2 + 3 * n**3) / 4, 200 * n**2 + 170 * n**3
        self.now += seconds * min(11, max(3, job.seconds // seconds))
        self.most_gib = max(self.most_gib, mib / 1024)
        self.lengths.append(job.case.seq)
        measured = {"step_ms": 1000 * seconds, "peak_mib": mib}
        return [Row.of(job.case, "torch", Status.OK, job.settings, **measured)]

    def run(self, *lengths, layer="pairformer"):
        budget = HostBudget(self.measure, lambda: self.now, lambda: self.free_gib * 2**30)
        jobs = (
            Job(Case(layer=layer, seq=n), (Variant("torch"),), "torch", Settings()) for n in lengths
        )
        return [budget.measure(job)[0] for job in jobs]


@pytest.mark.parametrize("seconds_at_128", [0.05, 0.4, 2, 8, 30])
@pytest.mark.parametrize("free_gib", [2, 8, 64])
@pytest.mark.parametrize("lengths", [(128, 256, 512), (512,), (100_000,)])
def test_any_machine_ends_in_time_and_within_its_memory(seconds_at_128, free_gib, lengths):
    machine = Machine(seconds_at_128, free_gib)
    rows = machine.run(*lengths)
    assert machine.now <= 1.25 * EFFORTS["normal"].cpu_seconds
    assert machine.most_gib < free_gib
    assert all(row.status == "ok" or row.detail.startswith("skipped") for row in rows)


def test_what_can_be_afforded_is_measured_and_the_rest_says_why():
    assert [row.status for row in Machine(0.4, 22).run(128, 256, 512)] == ["ok"] * 3
    assert [row.status for row in Machine(0.4, 8).run(128, 256, 512)] == ["ok", "ok", "oom"]
    assert "on this CPU" in Machine(8, 64).run(128, 512)[1].detail


def test_a_users_workload_runs_only_at_the_lengths_asked_for():
    machine = Machine(0.001, 64)
    machine.run(128, 512, layer="mine.py:block")
    assert machine.lengths == [128, 512]


def test_a_session_short_of_time_takes_fewer_samples_and_says_so():
    workload = Workload({"slow": lambda x: time.sleep(0.1) or x.sin()}, (torch.randn(64),))
    contenders = line_up(workload, [Variant("slow")], "no GPU")
    case = Case(layer="slow", mode="infer")
    (row,) = Session(
        workload, contenders, "slow", case, Settings(), device_for("cpu"), seconds=0.3
    ).run()
    assert (row.status, row.rounds, row.stopped_by) == ("unchecked", 1, "budget")
    assert "no time to check" in row.detail
    assert row.peak_mib is not None


def test_a_hopeless_length_is_refused_after_the_shortest_trials():
    machine = Machine(0.4, 22)
    assert machine.run(4096)[0].status == "oom"
    assert max(machine.lengths) <= 128


def test_a_variant_that_needs_a_gpu_says_so_at_a_skipped_length_too():
    machine = Machine(0.4, 2)

    def measure(job):
        reason = {"detail": "needs a GPU"}
        return [
            *machine.measure(job),
            Row.of(job.case, "cueq", Status.UNAVAILABLE, job.settings, **reason),
        ]

    job = Job(
        Case(layer="pairformer", seq=512), (Variant("torch"), Variant("cueq")), "torch", Settings()
    )
    plain, cueq = HostBudget(measure, lambda: machine.now, lambda: 2**31).measure(job)
    assert (plain.status, cueq.status, cueq.detail) == ("oom", "unavailable", "needs a GPU")
