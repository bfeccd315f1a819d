import re
from pathlib import Path

import pytest

from layerprof.cli import run_command
from layerprof.spec.case import Case
from layerprof.spec.variants import BACKENDS, parse_variant
from layerprof.sweep import sanitizing
from layerprof.sweep.plugins import opening, use_plugins

PLUGIN = """
import os
import layerprof
from layerprof.backends.plain import attention_core

layerprof.register_backend("off", "attn", lambda *given: 1.1 * attention_core(*given))
layerprof.register_backend("dies", "attn", lambda *given: os.abort())
"""
# Stands in for compute-sanitizer: it runs the command, and sums up only if that ends by itself.
FAKE_TOOL = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do case $1 in --log-file=*) log=${1#*=};; esac; shift; done
[ "$PYTORCH_NO_CUDA_MEMORY_CACHING" = 1 ] && "$@" && echo "=== ERROR SUMMARY: 0 errors" > "$log"
"""
BAD_READ = """========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 2 bytes
=========     at _copy_kernel+0x190 in kernels.py:19
=========     by thread (73,0,0) in block (44,0,0)
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    yield tmp_path / "plugin.py"
    use_plugins(())


@pytest.fixture
def fake_tool(tmp_path, monkeypatch):
    tool = tmp_path / "bin" / "compute-sanitizer"
    tool.parent.mkdir()
    tool.write_text(FAKE_TOOL)
    tool.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return tool


def test_on_a_cpu_it_says_what_works_and_how_to_get_the_rest(capsys, monkeypatch):
    monkeypatch.setattr("layerprof.sweep.doctor.find_sanitizer", lambda: None)
    assert run_command(["doctor", "--device", "cpu", "--sanitize"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for expected in (
        "torch ok",
        "sdpa ok",
        "Not usable here: cueq-attn, cueq-mul,",
        "cueq unavailable: needs an NVIDIA GPU",
        "compute-sanitizer unavailable: it is not installed; it comes with the CUDA Toolkit",
    ):
        assert expected in text


def test_a_wrong_or_crashing_plugin_fails_the_examination(plugin, fake_tool, capsys):
    assert run_command(["doctor", "--device", "cpu", "--sanitize", "--plugin", str(plugin)]) == 1
    text = " ".join(capsys.readouterr().out.split())
    for expected in ("off inaccurate", "dies crashed", "sdpa ok", "it needs an NVIDIA GPU"):
        assert expected in text


def test_the_sanitized_variants_run_every_backend_once():
    run = [pair for variant in sanitizing.covering_variants() for pair in variant.backends]
    known = [(op, name) for op, named in BACKENDS.items() for name in named]
    assert sorted(run) == sorted(pair for pair in known if pair[1] != "best")  # an alias


def test_each_backend_runs_in_a_process_of_its_own_under_the_tool(plugin, fake_tool):
    use_plugins((plugin,))
    case = Case(layer="triangle-attention-core", source="builtin", seq=7)
    variants = [parse_variant("dies"), parse_variant("sdpa")]
    found = sanitizing.sanitize(str(fake_tool), opening("cpu", False), case, variants, 60)
    assert found["sdpa"] == (True, "no memory errors")
    assert not found["dies"].clean


@pytest.mark.parametrize(
    ("log", "failure", "expected"),
    [
        (BAD_READ + "=== ERROR SUMMARY: 9 errors", None, "Invalid .* read .* kernels.py:19$"),
        (BAD_READ, "CUDA error: unspecified launch failure", "Invalid .* read"),
        ("========= ERROR SUMMARY: 0 errors", "TypeError: no", "TypeError: no"),
        ("========= ERROR SUMMARY: 10 errors", None, "did not report a clean run"),
        ("", None, "did not report a clean run"),
    ],
)
def test_only_a_finished_step_with_a_summary_of_no_errors_is_clean(log, failure, expected):
    finding = sanitizing.read_log(log, failure)
    assert not finding.clean
    assert re.search(expected, finding.text)


@pytest.mark.gpu
@pytest.mark.parametrize("overrun", [0, 8])
def test_the_sanitizer_finds_a_read_past_the_end_that_changes_no_value(monkeypatch, overrun):
    if not (tool := sanitizing.find_sanitizer()):
        pytest.skip("needs compute-sanitizer")
    monkeypatch.setenv("PLANTED_OVERRUN", str(overrun))
    use_plugins((Path(__file__).parents[1] / "backends" / "triton_script.py",))
    case = Case(layer="triangle-attention-core", source="builtin", seq=9)
    try:
        request = opening("cuda:0", False)
        found = sanitizing.sanitize(tool, request, case, [parse_variant("mine")], 120)["mine"]
    finally:
        use_plugins(())
    assert found.clean == (not overrun), found.text
    assert ("Invalid __global__ read" in found.text) == bool(overrun), found.text
