"""How jobs are shared out, skipped and tried again, with stand-ins for the workers."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprof
from layerprof.cli import run_command
from layerprof.results.ready import Ready
from layerprof.results.row import Environment, Row, Status
from layerprof.sweep import running


class Cards:
    """Stands in for the machine. `outcome` gives the status of a variant at a length."""

    def __init__(self):
        self.names, self.versions = {}, {"torch": "2.11", "python": "3.12.1"}
        self.outcome = lambda seq, variant: Status.OK
        self.asked, self.stations = [], []

    def open(self, sweep, device):
        self.stations.append(StandIn(self, device))
        return self.stations[-1]

    def timed(self):
        return [(job.case.seq, v.name) for _, job in self.asked for v in job.variants]


class StandIn:
    def __init__(self, cards, device):
        self.cards, self.device, self.describe, self.closed = cards, device, None, False
        name = cards.names.get(device, "H100")
        found = Environment(device=name, device_type="cuda", versions=dict(cards.versions))
        self.ready = Ready(found, no_gpu=None, no_boltz="absent")

    def measure(self, job):
        self.cards.asked.append((self.device, job))
        statuses = {name: self.cards.outcome(job.case.seq, name) for name in job.reported}
        timed = (Status.OK, Status.INACCURATE)
        return [
            Row.of(job.case, name, status, job.settings, step_ms=1.0 if status in timed else None)
            for name, status in statuses.items()
        ]

    def stop(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closed = True


@pytest.fixture
def cards(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "open_station", (made := Cards()).open)
    return made


def run(**flags):
    usual = {"seq": [8, 16], "variant": ["torch", "cueq"], "out": "run.jsonl", "resume": True}
    return layerprof.run("pairformer", **usual | flags)


def saved():
    return sorted((row.seq, row.variant, row.status) for row in layerprof.load("run.jsonl"))


def test_devices_work_at_once_and_each_case_stays_on_one(cards):
    together = threading.Barrier(3, timeout=60)
    cards.outcome = lambda seq, variant: together.wait() * 0 or Status.OK
    run(seq=range(8, 56, 8), device=["cuda", "cuda:0", "cuda:1", "cuda:2"])
    assert sorted(device for device, _ in cards.asked) == sorted(2 * ["cuda:0", "cuda:1", "cuda:2"])
    assert all(job.reported == ["torch", "cueq"] for _, job in cards.asked)
    assert saved() == [(n, v, "ok") for n in range(8, 56, 8) for v in ("cueq", "torch")]


def test_a_slow_case_does_not_hold_up_the_other_device(cards):
    last_began = threading.Event()

    def outcome(seq, variant):
        if seq == 40:
            last_began.set()
        assert seq != 8 or last_began.wait(60)
        return Status.OK

    cards.outcome = outcome
    run(seq=[8, 16, 24, 32, 40], device=["cuda:0", "cuda:1"])
    devices = {job.case.seq: device for device, job in cards.asked}
    assert {devices[seq] for seq in (16, 24, 32, 40)} == {"cuda:0", "cuda:1"} - {devices[8]}


def test_a_failing_device_ends_the_run_and_every_worker(cards):
    def outcome(seq, variant):
        raise layerprof.UsageError("no such option")

    cards.outcome = outcome
    with pytest.raises(layerprof.UsageError, match="no such option"):
        run(device=["cuda:0", "cuda:1"])
    assert [station.closed for station in cards.stations] == [True, True]


def test_different_cards_do_not_share_a_run(cards):
    cards.names["cuda:1"] = "A100"
    with pytest.raises(layerprof.UsageError, match=r"different cards \(A100 and H100\)"):
        run(device=["cuda:0", "cuda:1"])
    assert not cards.asked


@given(
    limits=st.fixed_dictionaries({"torch": st.integers(0, 9), "cueq": st.integers(0, 9)}),
    lengths=st.lists(st.integers(1, 9), min_size=1, unique=True),
)
def test_no_length_is_tried_past_the_first_that_did_not_fit(limits, lengths):
    cards = Cards()
    cards.outcome = lambda seq, variant: Status.OK if seq <= limits[variant] else Status.OOM
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "open_station", cards.open)
        rows = run(seq=lengths, mode=["train", "infer"], out=None, resume=None)
    assert len(rows) == 4 * len(lengths)
    assert all((row.status == "ok") == (row.seq <= limits[row.variant]) for row in rows)
    for variant, limit in limits.items():
        too_long = [seq for seq, name in cards.timed() if name == variant and seq > limit]
        assert too_long == 2 * sorted(seq for seq in lengths if seq > limit)[:1]  # once a mode


def test_resume_remembers_what_did_not_fit(cards):
    cards.outcome = lambda seq, variant: Status.OOM if variant == "torch" else Status.OK
    run(seq=16)
    cards.asked.clear()
    rows = run(seq=[8, 16, 24])
    assert cards.timed() == [(8, "torch"), (8, "cueq"), (24, "cueq")]
    assert rows[-2].detail == "not tried, since it did not fit at N=8"


@pytest.mark.parametrize("status", ["unavailable", "error", "crashed", "timeout"])
def test_resume_tries_again_what_can_be_mended(cards, tmp_path, status):
    cards.outcome = lambda *row: Status(status) if row == (16, "cueq") else Status.OK
    run()
    first = (tmp_path / "run.jsonl").read_bytes()
    cards.asked.clear()
    run()
    assert cards.timed() == [(16, "cueq")]
    assert (tmp_path / "run.jsonl").read_bytes() == first

    cards.outcome = lambda *_: Status.OK
    cards.versions["cuequivariance-torch"] = "0.14"
    run()
    assert cards.timed()[-2:] == [(16, "torch"), (16, "cueq")]
    assert saved() == [(n, v, "ok") for n in (8, 16) for v in ("cueq", "torch")]
    assert [path.name for path in tmp_path.iterdir()] == ["run.jsonl"]


@pytest.mark.parametrize("status", ["ok", "oom", "inaccurate"])
def test_resume_keeps_findings(cards, status):
    cards.outcome = lambda *_: Status(status)
    first = run()
    cards.asked.clear()
    assert run() == first
    assert not cards.asked


def test_resume_cuts_off_a_torn_line_even_if_nothing_is_missing(cards, tmp_path):
    first = run()
    with (tmp_path / "run.jsonl").open("a") as file:
        file.write('{"layer":"pairf')
    run()
    assert layerprof.load("run.jsonl") == first


@pytest.mark.parametrize(
    ("names", "versions", "flags", "message"),
    [
        ({None: "A100"}, {}, {}, "the device was H100 and is now A100"),
        ({}, {"torch": "2.12"}, {}, "torch was 2.11 and is now 2.12"),
        ({}, {"python": "3.13.1"}, {}, "python was 3.12 and is now 3.13"),
        ({}, {}, {"cold": True}, "measured without --cold"),
    ],
)
def test_resume_refuses_to_mix(cards, names, versions, flags, message):
    first = run(seq=8)
    cards.names, cards.versions = names, cards.versions | versions
    with pytest.raises(layerprof.UsageError, match=message):
        run(**flags)
    assert layerprof.load("run.jsonl") == first


def test_a_sweep_saves_under_its_name_and_a_dry_run_counts_what_is_done(cards, tmp_path, capsys):
    (tmp_path / "look.yaml").write_text(
        "layer: pairformer\nsource: builtin\nseq: [8, 16]\nvariant: [torch, cueq]\n"
        "exclude: {variant: torch, seq: 16}\n"
    )
    assert run_command(["sweep", "look.yaml"]) == 0
    assert "The rows are in look.jsonl" in capsys.readouterr().err
    rows = [(row.seq, row.variant, row.baseline) for row in layerprof.load("look.jsonl")]
    assert rows == [(8, "torch", "torch"), (8, "cueq", "torch"), (16, "cueq", "torch")]
    assert run_command(["sweep", "look.yaml"]) == 2
    assert run_command(["sweep", "look.yaml", "--dry-run"]) == 0
    assert "That file exists" in capsys.readouterr().out
    assert run_command(["sweep", "look.yaml", "--resume", "--dry-run", "--seq", "8", "24"]) == 0
    assert "2 cases to measure, 2 done already" in capsys.readouterr().out


def test_a_sweep_that_excludes_everything_is_refused(cards, tmp_path, capsys):
    (tmp_path / "none.yaml").write_text("layer: pairformer\nexclude: {mode: train}\n")
    assert run_command(["sweep", "none.yaml"]) == 2
    assert "none.yaml, line 2: exclude leaves no case" in capsys.readouterr().err
