import json
import shlex
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from layerprof import UsageError
from layerprof.cli import run_command
from layerprof.sweep import preview
from layerprof.sweep.config import load_config
from layerprof.sweep.request import Sweep

CONFIGS = Path(__file__).parents[2] / "configs"
TIDY = """\
layer: pairformer
seq: [128]
precision: bf16-mixed
cuda-graph: true
effort: quick
set:
  c_z: [64, 128]
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder_without_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preview, "open_station", lambda *_: pytest.fail("it started a worker"))


def load(content, **flags):
    Path("s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(Path("s.yaml"), flags)


def cases(content, **flags):
    return preview.preview(load(content, **flags)).cases


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_loads(path):
    plan = preview.preview(load_config(path, {"device": "cuda"}))
    assert plan.cases
    assert not plan.idle_rules


def test_the_standard_config_is_the_20_cells():
    plan = preview.preview(load_config(CONFIGS / "pairformer.yaml", {}))
    assert [(case.seq, variant) for case, variant in plan.cases] == list(
        product((128, 256, 384, 512, 768), ("torch", "cueq-attn", "cueq-mul", "cueq"))
    )


@pytest.mark.parametrize(
    "typed",
    [
        TIDY,
        "\ufeff" + TIDY,
        TIDY.encode("utf-16"),
        TIDY.replace("\n", "\r\n"),
        "---\n# a comment\n" + TIDY.replace("\n", "  # why\n\n"),
        TIDY.replace("[128]", "128"),
        TIDY.replace("[128]", "'128'"),
        TIDY.replace("[128]", '\n  - "128"\n  - 128'),
        TIDY.replace("[64, 128]", "[64,128]"),
        TIDY.replace("bf16-mixed", "BF16_Mixed"),
        TIDY.replace("cuda-graph: true", "Cuda_Graph: 'Yes'"),
        TIDY.replace("quick", "[quick]"),
        TIDY.replace("\n  c_z: [64, 128]", " c_z=64,128"),
        TIDY.replace("c_z: [64, 128]", "- C-Z: ['64', 128]"),
        TIDY + "label: null\nexclude: []\n",
        json.dumps(yaml.safe_load(TIDY)),
    ],
)
def test_files_as_people_type_them_give_the_sweep_of_the_flags(typed):
    flags = {"seq": 128, "cuda_graph": True, "effort": "quick", "set": "c_z=64,128"}
    expected = Sweep.from_flags("pairformer", flags | {"out": "s.jsonl", "precision": "bf16-mixed"})
    assert replace(load(typed), command="") == replace(expected, command="")


def test_yaml_does_not_reinterpret_text():
    sweep = load("layer: pairformer\nlabel: no\nseq: 0100\nslurm: on\nsbatch: {time: 1:30:00}")
    assert (sweep.settings.label, sweep.lengths) == ("no", (100,))
    assert sweep.cluster.options == {"time": "1:30:00"}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("sqe: 128", "line 2: unknown key 'sqe'; did you mean 'seq'?"),
        ("seq: 1\nseq: 2", "line 3: the key 'seq' is repeated from line 2"),
        ("no-check: true\nno_check: true", "line 3: the key 'no_check' is repeated from line 2"),
        ("set:\n  c_z: 8\n  c_z: 16", "line 4: the key 'c_z' is repeated"),
        ("seq:\n\t- 128", "line 3: YAML allows no tab here"),
        ("seq:\t128", "line 2: YAML allows no tab here"),
        ("seq:\nmode: train", "line 2: seq needs a value"),
        ("seq:\xa08\nmode: train", "line 2 has a no-break space"),
        ("seq: []", "line 2: seq needs a value"),
        ("seq:\n  - 128\n  - big", "line 4: seq takes a whole number"),
        ("seq: 12.5", "line 2: seq takes a whole number"),
        ("seq: {a: 1}", "line 2: seq takes a whole number"),
        ("seq: [[128]]", "line 2: seq takes a whole number"),
        ("seq: 128, 256", "line 2: write several values in brackets, as in [128, 256]"),
        ("variant: torch cueq", "line 2: write several values in brackets, as in [torch, cueq]"),
        ("seq: [512, 1,024]", "line 2: write 1,024 without the comma"),
        ("seq: [128\nmode: train", "from line 2"),
        ("mode: trian", "line 2: unknown mode 'trian'; did you mean 'train'?"),
        ("variant:\n- torch\n- cuqe", "line 4: unknown variant 'cuqe'; did you mean 'cueq'?"),
        ("variant: [attn=sdpa,mul=cueq]", "line 2: attn=sdpa,mul=cueq could be one item or two"),
        ("compile: [false, true]", "line 2: compile takes one value; for both, write variant"),
        ("strict: perhaps", "line 2: strict takes true or false"),
        ("set:\n  heads: 2\n  blokcs: 2", "line 4: unknown option 'blokcs'; did you mean 'blocks'"),
        ("set:\n  dropout: 2", "line 3: set dropout takes a number from 0 to below 1"),
        ("sbatch:\n  array: 0-9", "line 3: sbatch cannot set array"),
        ("exclude: torch", "line 2: an entry of exclude names axes"),
        ("exclude:\n- {}", "line 3: an entry of exclude names axes"),
        ("exclude:\n- varient: torch", "line 3: unknown key 'varient'; did you mean 'variant'?"),
        ("exclude:\n- seq: 8\n  variant: troch", "line 4: unknown variant 'troch'"),
        ("exclude:\n- blocks: many", "line 3: set blocks takes a whole number"),
        ("seq: !!python/name:os.getcwd x", "line 2: a config holds plain values"),
        ("---\nseq: 8", "line 2: expected a single document"),
        ("label: a\0", "line 2: special characters are not allowed"),
        ("seq: &a [*a]", "line 2: with its aliases expanded"),
    ],
)
def test_a_mistake_is_one_line_with_its_place(lines, message, capsys):
    Path("s.yaml").write_text(f"layer: pairformer\n{lines}\n")
    assert run_command(["sweep", "s.yaml"]) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert said.startswith("layerprof: s.yaml, line ")
    assert message in said
    assert not Path("s.jsonl").exists()


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join(30 * [f'*a{n - 1}'])}]\n" for n in range(1, 7)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "s.yaml: expected keys with values"),
        ("layer:pairformer", "line 1: expected keys with values"),
        ("seq: 128", "s.yaml names no layer"),
        ("seq: 8\nlayer: pairfromer", "line 2: unknown layer 'pairfromer'; did you mean"),
        ("layer: pairformer\nlabel: é".encode("cp1252") + b"t", "line 2: .* save it as UTF-8"),
        ("layer: pairformer\nout: s.yaml", "s.yaml is the config"),
        ("#" * 200_000, "the limit for a config is 128 KiB"),
        (BOMB, "a config may hold 50,000 values"),
        ("seq: " + "[" * 5000, "nested 8 deep"),
        (
            f"layer: pairformer\nseq: {[*range(1, 300)]}\nbatch: {[*range(1, 100)]}",
            "s.yaml: that is [\\d,]+ cases, and the limit is 100,000",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_files_that_are_refused(content, message):
    with pytest.raises(UsageError, match=message):
        load(content)


@given(st.lists(st.sampled_from([*"[]{}:,-&*!?|'\"\n\t ", "seq", "set", "exclude", "8", ": "])))
def test_any_text_loads_or_gets_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.mktemp("any") / "s.yaml"
    path.write_text("layer: pairformer\n" + "".join(pieces))
    try:
        assert load_config(path, {}).layers == ("pairformer",)
    except UsageError as error:
        assert str(error).startswith(str(path))


def test_flags_override_the_file_and_options_one_by_one():
    flags = {"seq": ["8"], "cuda_graph": False, "set": ["C-Z=32", "heads=2"], "overwrite": True}
    sweep = load(TIDY + "  blocks: 3\nresume: true\n", **flags)
    assert (sweep.lengths, sweep.graph, sweep.existing) == ((8,), False, "overwrite")
    assert sweep.option_sets("pairformer") == [{"blocks": 3, "c_z": 32, "heads": 2}]
    assert sweep.settings.effort == "quick"


def test_the_stored_command_gives_the_same_cases(capsys):
    sweep = load(TIDY, seq=["8"], cuda_graph=False, variant=["torch"])
    assert run_command([*shlex.split(sweep.command)[1:], "--dry-run", "--format", "json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    found = [(case["seq"], case["variant"], case["options"]) for case in listed]
    assert found == [(8, "torch", {"c_z": 64}), (8, "torch", {})]


def test_a_bad_flag_is_not_blamed_on_a_line():
    with pytest.raises(UsageError, match=r"^s\.yaml with these flags: --seq takes"):
        load(TIDY, seq=["x"])


AXES = {"seq": [8, 16], "mode": ["train", "infer"], "variant": ["torch", "cueq"], "blocks": [1, 2]}
RULES = st.fixed_dictionaries(
    {}, optional={k: st.lists(st.sampled_from(v), min_size=1) for k, v in AXES.items()}
).filter(bool)


@given(rules=st.lists(RULES, max_size=3))
def test_the_sweep_is_the_product_less_exclude(tmp_path_factory, rules):
    path = tmp_path_factory.mktemp("rules") / "s.yaml"
    axes = {name: values for name, values in AXES.items() if name != "blocks"}
    written = axes | {"layer": "pairformer", "set": {"blocks": [1, 2]}, "exclude": rules}
    path.write_text(yaml.safe_dump(written))
    every = [dict(zip(AXES, values, strict=True)) for values in product(*AXES.values())]
    kept = [c for c in every if not any(all(c[k] in v for k, v in r.items()) for r in rules)]
    found = preview.preview(load_config(path, {})).cases
    assert sorted((c.seq, c.mode, name, c.options.get("blocks", 1)) for c, name in found) == sorted(
        tuple(case.values()) for case in kept
    )


def test_exclude_reads_variants_as_the_sweep_does():
    start = "layer: pairformer\nseq: 8\nvariant: [torch, torch+graph, 'attn=sdpa,mul=cueq']\n"
    left = cases(start + "exclude: {variant: [Torch, 'mul=cueq,attn=sdpa']}", compile=True)
    assert [variant for _, variant in left] == ["torch+compile+graph"]


def test_an_excluded_option_spares_layers_without_it():
    left = cases("layer: [pairformer, pair-block]\nseq: 8\nexclude: {set: {c_s: 384}}")
    assert {case.layer for case, _ in left} == {"pair-block"}


def test_a_dry_run_writes_nothing_and_names_an_idle_rule(capsys):
    load("layer: pairformer\nseq: [8, 16]\nvariant: torch\nexclude:\n- seq: 16\n- seq: 61\n")
    assert run_command(["sweep", "s.yaml", "--dry-run", "--format", "csv"]) == 0
    out, err = capsys.readouterr()
    assert [line.split(",")[4] for line in out.splitlines()] == ["seq", "8"]
    assert "1 case to measure, 1 excluded" in err
    assert "s.yaml, line 6: this entry of exclude matches no case" in err
    assert [path.name for path in Path().iterdir()] == ["s.yaml"]


def test_a_file_is_found_beside_the_config_and_then_in_the_current_folder():
    Path("bench").mkdir()
    for name in ("bench/both.py", "both.py", "here.py"):
        Path(name).touch()
    Path("bench/s.yaml").write_text("layer: [both.py:f, here.py:f]\nexclude: {layer: both.py:f}")
    sweep = load_config(Path("bench/s.yaml").absolute(), {})
    assert sweep.layers == ("bench/both.py:f", "here.py:f")
    assert sweep.exclusions[0].axes == {"layer": ("bench/both.py:f",)}
