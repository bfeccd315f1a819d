"""What the manual tells people to type. Other tests run extending.md and usage.md in full."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import layerprof
from layerprof.layers.building import build_workload
from layerprof.spec.case import Case

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands_in(path):
    """On a line of their own, or in backticks with a flag or a file, and without a placeholder."""
    text = path.read_text()
    found = re.findall(r"^(?:#   )?layerprof ([^\n]*(?:--|\.yaml|\.jsonl)[^\n]*)$", text, re.M)
    found += re.findall(r"`layerprof ([^`]*(?:--|\.yaml|\.jsonl)[^`]*)`", text)
    return [line for line in found if not re.search(r"LAYER|FILE|my_kernels|gated\.py", line)]


@pytest.mark.parametrize(
    "command",
    dict.fromkeys(
        command
        for path in [*PAGES.values(), *EXAMPLES, *sorted(ROOT.glob("configs/*.yaml"))]
        for command in commands_in(path)
    ),
)
def test_each_command_is_accepted(front_end, command):
    for folder in ("configs", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    Path(".boltz").mkdir()
    Path(".boltz/boltz2_conf.ckpt").touch()
    words = shlex.split(command, comments=True)
    sample = Path("old.jsonl").rename("sample")
    for word in words if words[0] in ("report", "compare") else ():
        if word.endswith(".jsonl"):
            shutil.copy(sample, word)
    code, said = front_end(*words)
    assert code == 0, said


@pytest.mark.parametrize("config", [block for page in PAGES for block in blocks("yaml", page)])
def test_each_config_is_accepted(front_end, config):
    Path("s.yaml").write_text("layer: pairformer\n" * ("layer:" not in config) + config)
    code, said = front_end("sweep", "s.yaml")
    assert code == 0, said


@pytest.mark.parametrize("page", PAGES)
def test_each_link_and_file_that_a_page_names_exists(page):
    text = PAGES[page].read_text()
    named = re.findall(r"\b(?:configs|examples|layerprof|scripts|tests)/[\w/-]+\.(?:py|yaml)", text)
    assert [name for name in named if not (ROOT / name).exists()] == []
    for file, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize(
    ("page", "expected"),
    [("README.md", "new "), ("watch.md", "tri_att_start"), ("results.md", "")],
)
def test_the_first_python_of_a_page_runs(page, expected, tmp_path, monkeypatch, capsys):
    """With the names that it leaves to the reader, and a training step in place of `...`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/data/format-1.jsonl", "run.jsonl")
    results = layerprof.load("run.jsonl")
    for row in results:
        row.mode = "infer"
    results.save("run.jsonl")
    small = {"c_z": 16, "c_s": 32}
    built = build_workload(Case(layer="pairformer", source="builtin", seq=8, options=small))
    names = dict(zip(["s", "z", "mask", "pair_mask"], built.inputs, strict=True))
    names |= dict.fromkeys(["model", "block", "faster_block"], built.baseline)
    names |= {"loader": [built.inputs] * 2, "layerprof": layerprof}
    program = blocks("python", page)[0].replace("seq=[128, 256]", "seq=8, source='builtin'")
    exec(program.replace("...", "model(*batch)[1].sum().backward()"), names)
    assert expected in capsys.readouterr().out if expected else Path("infer.pdf").stat().st_size


@pytest.mark.parametrize(
    ("example", "library"), [("watch_boltz.py", "boltz"), ("openfold3_block.py", "openfold3")]
)
def test_each_example_prints_a_profile(example, library, capsys):
    pytest.importorskip(library)
    runpy.run_path(f"{ROOT}/examples/{example}", run_name="__main__")
    assert "The most time goes to" in capsys.readouterr().out
