import csv
import io
import json

import pytest

from layerprof.cli import run_command
from layerprof.results.row import Conditions
from tests.report.made_up import HOST_BOUND, environment, failed, row, run, saved


@pytest.fixture
def compare(tmp_path, capsys):
    def compare(old, new, *flags):
        files = saved(tmp_path / "old.jsonl", old), saved(tmp_path / "new.jsonl", new)
        return run_command(["compare", *files, *flags]), *capsys.readouterr()

    return compare


def test_a_rerun_passes(compare):
    code, out, _ = compare(run(), run(seed=1))
    assert code == 0
    assert out.endswith("No regression in 6 cases, at a least effect of 5%. Time: 6 same.\n")
    assert "environments" not in out


def test_each_regression_is_named_with_its_cause(compare):
    old = [row(128), row(384, times=[30.0] * 5), row(768), row(768, "cueq")]
    new = [row(128, peak_mib=500.0), row(384, times=[33.0] * 5), failed(768, detail="too big")]
    code, out, _ = compare(old, new)
    assert code == 1
    assert "Regression in torch at N=128: peak MiB rose from 396 to 500." in out
    assert "Regression in torch at N=384: step ms rose from 30.0 to 33.0; GPU ms went from" in out
    assert "Regression in torch at N=768: was ok, is now oom (too big)." in out
    assert "Regression in cueq at N=768: missing from the new run." in out
    assert "4 regressions in 4 cases" in out


def test_only_what_differs_in_the_environments_is_listed(compare):
    changed = environment("2.12.0", variables={"CUEQ_TRITON_TUNING": "AOT"})
    _, out, _ = compare([row()], [row(environment=changed)])
    listed = out.partition("What differs in the environments")[2].split("\n\n")[0].splitlines()[3:]
    assert [line.split() for line in listed] == [
        ["torch", "2.11.0", "2.12.0"],
        ["CUEQ_TRITON_TUNING", "not", "set", "AOT"],
    ]


def test_a_much_slower_host_is_mentioned_without_an_alarm(compare):
    code, out, _ = compare([row(HOST_BOUND)], [row(HOST_BOUND, step=3)])
    assert code == 0
    assert "which its GPU work does not explain" in " ".join(out.split())


def test_less_gpu_time_is_not_faster_when_the_clock_triples(compare):
    code, out, _ = compare([row(HOST_BOUND)], [row(HOST_BOUND, step=3, gpu=0.9)])
    assert code == 0
    assert "1 cannot tell" in out and "does not explain" in " ".join(out.split())


def test_more_launches_are_no_regression_when_the_clock_and_gpu_time_fall(compare):
    code, out, _ = compare([row(HOST_BOUND)], [row(HOST_BOUND, step=0.5, gpu=0.6, launches=460)])
    assert code == 0 and "1 faster" in out


def test_a_run_that_measured_nothing_does_not_pass(compare):
    code, out, _ = compare([failed()], [failed()])
    assert code == 1 and "measured none" in out


def test_a_shared_card_is_offered_as_the_cause(compare):
    shared = Conditions(sm_mhz=1980, max_sm_mhz=1980, memory_mhz=2619, other_processes=1)
    code, out, _ = compare([row()], [row(step=1.2, conditions=shared)])
    assert code == 1
    assert "throttled or shared" in out


@pytest.mark.parametrize(
    ("new", "why"),
    [([row(source="builtin")], "they differ in source"), ([], "the new one holds no results")],
)
def test_no_case_in_common_says_why(compare, new, why):
    code, out, _ = compare([row()], new)
    assert code == 1
    assert f"no case in common: {why}." in out


@pytest.mark.parametrize(("typed", "expected"), [("20", 0), ("20%", 0), ("5", 1), ("0.5%", 1)])
def test_the_least_effect_is_a_percentage(compare, typed, expected):
    assert compare([row()], [row(step=1.1)], "--least-effect", typed)[0] == expected


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--least-effect=0.05", "write 5% or 0.05%"),
        ("--least-effect=-5", "above 0"),
        ("--least-effect=nan", "above 0"),
        ("--format=jsno", "did you mean 'json'"),
    ],
)
def test_bad_usage_gets_one_line(compare, flag, cause):
    code, out, err = compare([row()], [row()], flag)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_json_is_one_object_a_case_with_the_answer_on_stderr(compare):
    old, new = row(times=[30.0] * 5, peak_mib=0.0), row(times=[33.0] * 5)
    code, out, err = compare([old, row(768)], [new], "--format", "json")
    slower, vanished = json.loads(out)
    assert (code, slower["time"], slower["time_judged_by"]) == (1, "slower", "step_ms")
    assert slower["time_ratio"] == pytest.approx(1.1)
    assert (slower["memory"], slower["memory_ratio"]) == ("more", None)
    assert (vanished["regression"], vanished["status_new"], vanished["time"]) == (True, None, None)
    assert "2 regressions" in err


def test_names_stay_text(compare):
    rows = [row(None, "=1+1"), row(None, "<script>|\x1b[2J")]
    lines = csv.DictReader(io.StringIO(compare(rows, rows, "--format", "csv")[1]))
    assert next(lines)["variant"] == "'=1+1"
    assert r"\<script\>\|" in compare(rows, rows, "--format", "markdown")[1]
    assert "\x1b" not in compare(rows, rows)[1]
