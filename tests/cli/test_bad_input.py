"""Whatever the flags, config or results file: an answer or one line, and never a traceback."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from layerprof.sweep.request import FLAG_NAMES, dashed

LONG, HOMELESS = "a" * 300, "~no-such-user/x.py"
WORDS = st.sampled_from(
    [
        *("", "-", "0", "8", "-1", "1e400", "nan", "²", "é", "a\nb", "=", "a=", ",", "+", ":", "."),
        *("true", "cpu", "torch+", "attn=", "blocks=1,2", "heads=0", "old.jsonl", "old.jsonl/x"),
        *("24GiB", "1e308%", "os:getcwd", LONG, f"{LONG}.py:f", HOMELESS, "x=" + "9" * 5000),
    ]
)
COMMANDS = {
    "pairformer": FLAG_NAMES,
    "os:getcwd": FLAG_NAMES,
    "fit pairformer": ["memory", "set", "device", "variant"],
    "doctor": ["device", "plugin"],
    "report old.jsonl": ["out", "format"],
    "compare old.jsonl old.jsonl": ["least_effect", "format"],
}
VALUES = st.recursive(
    WORDS | st.sampled_from([None, True, 3, "a\0b"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["seq", "variant", "set", "blocks"]), inner, max_size=2)
    ),
    max_leaves=3,
)
FIGURES = ["seq", "step_ms", "step_p80_ms", "gpu_ms", "launches", "peak_mib", "error", "speedup"]
NUMBERS = [None, 0, -1, 1e-320, 1e99, 1e308, 10**400]
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def assert_answered(code, said):
    assert code in (0, 1) or (code, said.count("\n")) == (2, 1)


@st.composite
def command_lines(draw):
    command = draw(st.sampled_from(sorted(COMMANDS)))
    flag = dashed(draw(st.sampled_from(COMMANDS[command])))
    return [*command.split(), flag, *draw(st.lists(WORDS, max_size=2))]


@in_one_folder
@given(command_lines())
@example([f"{LONG}.py:f"])
@example(["pairformer", "--out", HOMELESS])
@example(["pairformer", "--trace", HOMELESS])
@example(["doctor", "--plugin", HOMELESS])
@example(["os:getcwd", "--set", "x=" + "9" * 5000])
@example(["report", "old.jsonl", "--out", f"{LONG}.csv"])
def test_any_command_line(front_end, arguments):
    assert_answered(*front_end(*arguments))


@in_one_folder
@given(st.dictionaries(st.sampled_from(["layer", "exclude", *FLAG_NAMES]), VALUES, max_size=2))
@example({"out": "a\0b"})
def test_any_config(front_end, entries):
    Path("s.yaml").write_text(yaml.safe_dump({"layer": "pairformer", "seq": 8} | entries))
    assert_answered(*front_end("sweep", "s.yaml", "--dry-run"))


def test_an_escape_beyond_unicode(front_end):
    Path("s.yaml").write_text('layer: pairformer\nout: "C:\\Uffffffff"')
    assert front_end("sweep", "s.yaml") == (
        2,
        "layerprof: s.yaml: a \\U in double quotes names no character\n",
    )


def damage(changes):
    first, *others = Path("old.jsonl").read_text().splitlines()[:8]
    Path("new.jsonl").write_text("\n".join([json.dumps(json.loads(first) | changes), *others]))


@in_one_folder
@given(st.dictionaries(st.sampled_from(FIGURES), st.sampled_from(NUMBERS), max_size=2))
@example({"launches": 10**400})
def test_any_figures_in_a_results_file(front_end, changes):
    damage(changes)
    assert_answered(*front_end("report", "new.jsonl"))
    assert_answered(*front_end("compare", "old.jsonl", "new.jsonl"))


@pytest.mark.parametrize("changes", [{"step_ms": 1e-320}, {"peak_mib": 1e-320}, {"seq": 10**400}])
def test_figures_that_no_axis_can_hold(front_end, changes):
    damage(changes)
    assert_answered(*front_end("report", "new.jsonl", "--out", "new.svg"))
