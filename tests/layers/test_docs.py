import os
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import layerprof
from layerprof.backends.backend import Backend
from layerprof.layers.building import build_workload
from layerprof.spec.case import Case
from layerprof.spec.catalogue import LAYERS
from layerprof.spec.suites import SUITES
from layerprof.spec.variants import OPERATIONS, PRESETS

DOCS = Path(__file__).parents[2] / "docs"
EXTENDING, CATALOGUE = ((DOCS / name).read_text() for name in ("extending.md", "layers.md"))
COMMANDS = "".join(re.findall(r"```sh\n(.*?)```", EXTENDING, re.DOTALL)).splitlines()


@pytest.fixture
def examples(tmp_path):
    for source in re.findall(r"```python\n(.*?)```", EXTENDING, re.DOTALL):
        (tmp_path / re.match(r"# (\w+\.py)\n", source)[1]).write_text(source)
    return tmp_path


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_runs_and_its_variants_are_right(examples, command):
    program, *words = shlex.split(command)
    if program == "layerprof":
        words = ["-m", program, *words, "--effort=quick", "--device=cpu"]
    path = os.pathsep.join(filter(None, sys.path))
    done = subprocess.run(
        [sys.executable, *words],
        cwd=examples,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"(one-product|my-attn|my-mul|mine) .* ok$", done.stdout, re.MULTILINE)
    assert "unchecked" not in done.stdout


def test_the_new_catalogue_layer_runs_and_takes_weights(examples, monkeypatch):
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setitem(LAYERS, "pair-norm", None)  # so that it is removed afterwards
    runpy.run_path(examples / "entry.py")
    saved = layerprof.randomize(torch.nn.LayerNorm(128))
    torch.save(saved.state_dict(prefix="layers.0.transition_z.norm."), examples / "w.pt")
    options = {"weights": str(examples / "w.pt")}
    built = build_workload(Case(layer="pair-norm", source="builtin", seq=8, options=options))
    assert torch.equal(built.baseline.norm.weight, saved.weight)
    assert layerprof.measure(built, effort="quick")[0].status == "ok"


def test_the_pages_name_everything_that_there_is():
    options = [option for name in LAYERS.keys() - SUITES for option in LAYERS[name].options]
    for page, names in [
        (CATALOGUE, [*LAYERS, *options, *PRESETS, *OPERATIONS]),
        (
            EXTENDING,
            [field.name for kind in (layerprof.Workload, Backend) for field in fields(kind)],
        ),
    ]:
        assert [name for name in names if f"`{name}`" not in page] == []
