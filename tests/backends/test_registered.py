import json
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import layerprof
from layerprof.backends import plain
from layerprof.backends.backend import is_outgoing
from layerprof.cli import run_command
from layerprof.layers.building import build_workload
from layerprof.spec.case import Case
from layerprof.spec.errors import UsageError
from layerprof.sweep.plugins import opening
from layerprof.sweep.request import Sweep

SCRIPT = Path(__file__).with_name("triton_script.py")
SMALL = {"c_z": 16, "heads": 2, "head_dim": 8}
PLUGIN = """
import layerprof
from layerprof.backends.plain import attention_core
from neighbour import FACTOR

print("chatter")
layerprof.register_backend("right", "attn", lambda *given: attention_core(*given))
layerprof.register_backend("wrong", "attn", lambda *given: FACTOR * attention_core(*given))
"""
# As a notebook runs a cell: in __main__, with its source in linecache and in no file.
NOTEBOOK = """
import linecache, sys
source = open(sys.argv[1]).read()
linecache.cache["/cells/1.py"] = len(source), None, source.splitlines(True), "/cells/1.py"
exec(compile(source, "/cells/1.py", "exec"))
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "neighbour.py").write_text("FACTOR = 1.05")
    (tmp_path / "kernels.py").write_text(PLUGIN)
    return tmp_path / "kernels.py"


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | variables
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def names(layer="triangle-attention", **flags):
    return [v.name for v in Sweep.from_flags(layer, flags).catalogue_variants(layer)]


def test_backends_are_checked_and_a_wrong_one_is_never_the_best():
    def multiply(module, z, mask, outgoing):
        assert outgoing == is_outgoing(module)
        return plain.triangle_multiplication(module, z, mask)

    def ignores_the_mask(q, k, v, bias, mask):
        return plain.attention_core(q, k, v, bias, torch.ones_like(mask))

    def forgets_a_gradient(q, k, v, bias, mask):
        return plain.attention_core(q, k, v, bias.detach(), mask)

    layerprof.register_backend("mine", "mul", multiply)
    layerprof.register_backend("unmasked", "attn", ignores_the_mask)
    layerprof.register_backend("forgetful", "attn", forgets_a_gradient)
    case = Case(layer="pair-block", source="builtin", seq=9, mask="holes", options=SMALL)
    variants = ["torch", "mine", "attn=sdpa,mul=mine", "unmasked", "forgetful"]
    rows = layerprof.measure(build_workload(case), variant=variants, effort="quick")
    assert [row.status for row in rows] == ["ok"] * 3 + ["inaccurate"] * 2
    assert all(row.speedup for row in rows[:3])
    answer = next(line for line in str(rows).splitlines() if "fastest" in line)
    assert "unmasked" not in answer.partition("fastest")[0]


def test_a_backend_joins_the_defaults_of_layers_that_have_its_operation():
    layerprof.register_backend("mine", "mul", print)
    assert names("triangle-multiplication")[-1] == names("pairformer")[-1] == "mine"
    assert "mine" not in names("triangle-attention") + names("pairformer", variant="torch")


@pytest.mark.parametrize(
    ("arguments", "kernels", "message"),
    [
        (("cueq", "attn", print), None, "one of layerprof's own"),
        (("a+b", "attn", print), None, "has letters, digits"),
        (("mine", "atn", print), None, "did you mean 'attn'"),
        (("mine", "attn", None), None, "needs a function"),
        (("mine", "attn", print), "(", "regular expression"),
    ],
)
def test_a_bad_registration_is_refused(arguments, kernels, message):
    with pytest.raises(UsageError, match=message):
        layerprof.register_backend(*arguments, kernels=kernels)


def test_a_backend_that_cannot_be_sent_says_what_to_do():
    lock = threading.Lock()
    layerprof.register_backend("mine", "attn", lambda *_: lock)
    with pytest.raises(UsageError, match="pass that file as plugin"):
        layerprof.run("triangle-attention")


def test_a_plugin_is_ranked_on_the_command_line(plugin, capsys):
    command = "triangle-attention-core --source builtin --seq 9 --effort quick --format json"
    assert run_command([*command.split(), "--device", "cpu", "--plugin", str(plugin)]) == 1
    rows = {row["variant"]: row for row in json.loads(capsys.readouterr().out)}
    assert [rows[name]["status"] for name in ("sdpa", "right", "wrong")] == [
        "ok",
        "ok",
        "inaccurate",
    ]
    assert rows["right"]["speedup"]
    assert f"--plugin {plugin}" in rows["right"]["command"]


def test_a_config_names_a_plugin_and_mixes(plugin, tmp_path):
    config, out = tmp_path / "sweep.yaml", tmp_path / "rows.jsonl"
    config.write_text(
        "layer: pair-block\nsource: builtin\nseq: 6\neffort: quick\nset: {c_z: 8}\n"
        "plugin: kernels.py\nvariant:\n  - attn=sdpa,mul=torch\n  - {attn: right}\n"
    )
    assert run_command(["sweep", str(config), "--device", "cpu", "--out", str(out)]) == 0
    found = [(row.variant, row.status) for row in layerprof.load(out)]
    assert found == [("attn=sdpa,mul=torch", "ok"), ("attn=right", "ok")]


def test_a_plugin_lasts_for_its_own_run_and_is_read_again_once_edited(plugin):
    assert names(plugin=plugin)[-2:] == ["right", "wrong"]
    assert opening(None, False).user_backends == b""  # the worker imports it
    assert "right" not in names()
    assert "right" in names(plugin=plugin)
    plugin.write_text(PLUGIN.replace('"right"', '"improved"'))
    assert names(plugin=plugin)[-2:] == ["improved", "wrong"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "takes a Python file"),
        ("x = 1", "does not call layerprof.register_backend"),
        ("def broken(", "cannot import --plugin .*SyntaxError"),
        (PLUGIN + "raise SystemExit(3)", "cannot import --plugin .*SystemExit"),
    ],
)
def test_a_bad_plugin_is_bad_usage_and_leaves_nothing_registered(plugin, source, message):
    plugin.write_text(source) if source else plugin.unlink()
    with pytest.raises(UsageError, match=message):
        names(plugin=plugin)
    assert "right" not in names()


def test_a_script_with_its_own_run_serves_as_a_plugin():
    pytest.importorskip("triton")
    assert names(plugin=SCRIPT)[-1] == "mine"


def test_a_script_without_a_main_guard_runs_its_triton_kernel():
    pytest.importorskip("triton")
    assert python(SCRIPT, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="") == ["ok", "ok"]


def test_a_notebooks_kernel_arrives_in_a_form_that_compiles(tmp_path):
    """Triton's interpreter has kernels of another class, so the real ones are compiled here."""
    pytest.importorskip("triton")
    cell, parcel = tmp_path / "cell", tmp_path / "parcel"
    cell.write_text(
        SCRIPT.read_text().partition("results =")[0]
        + "from layerprof.sweep.plugins import opening\n"
        + f"open({str(parcel)!r}, 'wb').write(opening(None, False).user_backends)"
    )
    python("-c", NOTEBOOK, cell)
    import triton
    from triton.backends.compiler import GPUTarget

    function = pickle.loads(parcel.read_bytes())["attn", "mine"].function
    kernel = function.__globals__["Copy"].forward.__globals__["_copy_kernel"].fn
    assert kernel.do_not_specialize == ["count"]
    types = dict(zip(kernel.arg_names, ["*fp32", "*fp32", "i32", "i32", "constexpr"], strict=True))
    source = triton.compiler.ASTSource(kernel, types, {"BLOCK": 128})
    assert "st.global" in triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("how", [(), ("-c", NOTEBOOK)], ids=["script", "notebook"])
def test_a_users_triton_kernel_is_proved_to_run(how):
    assert python(*how, SCRIPT) == ["ok", "ok", "_copy_kernel"]
