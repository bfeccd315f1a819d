import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprof
from layerprof.cli import run_command
from layerprof.report.formats import FORMATS
from layerprof.spec.errors import UsageError
from layerprof.spec.variants import PRESETS, parse_variant
from layerprof.sweep.request import FLAG_NAMES, Sweep

MAIN_JOB = "pairformer --seq 16 8 --device cpu --effort quick --set c_z=16 c_s=32"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    out = tmp_path_factory.mktemp("job") / "run.jsonl"
    command = [sys.executable, "-m", "layerprof", *MAIN_JOB.split(), "--out", out]
    done = subprocess.run([*command, "--label", "=1+1 <b>|"], capture_output=True, text=True)
    return done, layerprof.load(out)


def test_without_a_gpu_torch_is_measured_and_one_line_explains_the_rest(job):
    done, rows = job
    assert done.returncode == 0
    assert [(row.seq, row.status) for row in rows] == [
        (seq, status) for seq in (8, 16) for status in ["ok"] + 4 * ["unavailable"]
    ]
    assert rows[0].peak_mib >= rows[0].forward_peak_mib >= rows[0].saved_mib > 0
    assert rows[0].environment.versions["torch"]
    assert done.stdout.count("needs an NVIDIA GPU") == 1
    assert "N=16: torch takes" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert "Warning" not in done.stderr


def test_every_format_holds_the_rows_and_keeps_text_as_text(job):
    _, rows = job
    as_json = json.loads(FORMATS["json"](rows))
    assert as_json[0]["samples"]["step_ms"]
    assert as_json[1]["step_ms"] is None
    lines = list(csv.DictReader(io.StringIO(FORMATS["csv"](rows))))
    assert [line["variant"] for line in lines] == [row.variant for row in rows]
    assert (lines[0]["label"], lines[1]["step_ms"]) == ("'=1+1 <b>|", "")
    assert r"\<b\>\|" in FORMATS["markdown"](rows)


def test_the_stored_command_asks_for_the_same_run(job):
    assert job[1][0].command.startswith("layerprof pairformer --seq 16 8 --set c_z=16 c_s=32")


def test_strict_fails_on_what_is_unavailable():
    assert run_command([*MAIN_JOB.split(), "--source", "builtin", "--strict"]) == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("pairfromer", "did you mean 'pairformer'"),
        ("docter", "did you mean 'doctor'"),
        ("pairformer --sqe 8", "did you mean '--seq'"),
        ("pairformer --seq", "--seq needs a value"),
        ("pairformer --seq 0", "--seq takes a whole number"),
        ("pairformer --seq -8", "not '-8'"),
        ("pairformer --seq 12.5", "not '12.5'"),
        ("pairformer --seq 99999999999", "to 1,000,000"),
        ("pairformer --variant cueq-atn", "did you mean 'cueq-attn'"),
        ("pairformer --variant cueq+compiled", "did you mean 'compile'"),
        ("pairformer --variant attn=trifats", "did you mean 'trifast'"),
        ("pairformer --variant atn=cueq", "did you mean 'attn'"),
        ("pairformer --precision bf16-mix", "did you mean 'bf16-mixed'"),
        ("pairformer --mode inference", "did you mean 'infer'"),
        ("pairformer --set blokcs=2", "did you mean 'blocks'"),
        ("pairformer --set blocks", "KEY=VALUE"),
        ("pairformer --set blocks=1 blocks=2", "twice"),
        ("pairformer --set dropout=1", "from 0 to below 1"),
        ("pairformer --set c_s=100", "try 96"),
        ("pairformer --device gpu:x", "unknown --device"),
        ("pairformer --timeout nan", "above 0"),
        ("pairformer --resume", "needs --out"),
        ("missing.py:block", "no file missing.py"),
        (f"{__file__}", "name the function"),
    ],
)
def test_bad_usage_exits_2_with_one_line(arguments, expected, capsys, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")  # at once: no worker is started
    assert run_command(arguments.split()) == 2
    stdout, stderr = capsys.readouterr()
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert expected in stderr


def test_an_existing_file_is_not_touched(tmp_path, capsys):
    (out := tmp_path / "run.jsonl").write_text("mine")
    assert run_command(["pairformer", "--out", str(out)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert out.read_text() == "mine"


@pytest.mark.parametrize("arguments", ["--help", "list", "pairformer --seq 0"])
def test_the_front_end_never_imports_torch(arguments):
    program = (
        "import sys; from layerprof.cli import run_command; run_command(sys.argv[1:]);"
        "sys.exit(bool({'torch', 'pandas', 'matplotlib'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program, *arguments.split()], check=True)


def test_python_keywords_and_flags_build_the_same_sweep():
    typed = {"seq": ["256", "128"], "precision": ["BF16_Mixed"], "set": ["Blocks=2,4"]}
    given = {"seq": range(128, 257, 128), "precision": "bf16-mixed", "set": {"blocks": [2, 4]}}
    first, second = (vars(Sweep.from_flags("pairformer", flags)) for flags in (typed, given))
    assert first | {"command": ""} == second | {"command": ""}


@given(st.sampled_from(sorted(PRESETS)), st.lists(st.sampled_from(["+compile", "+GRAPH"])))
def test_a_variants_name_parses_back_to_it(base, modifiers):
    variant = parse_variant(base.upper() + "".join(modifiers))
    assert parse_variant(variant.name) == variant
    assert (variant.base, variant.graph) == (base, "+GRAPH" in modifiers)


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(FLAG_NAMES), junk, min_size=1, max_size=2))
def test_any_flags_give_a_sweep_or_one_line(flags):
    try:
        assert Sweep.from_flags("pairformer", flags).layers == ("pairformer",)
    except UsageError as error:
        assert "\n" not in str(error)


def test_a_reader_that_leaves_early_causes_no_traceback():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "layerprof", "list"]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_python_in_the_usage_page_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "usage.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("baseline") == 4
