import os
import pickle
from collections import defaultdict
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model

import layerprof
from layerprof.cli import run_command
from layerprof.layers.building import build_workload
from layerprof.layers.checkpoints import open_checkpoint
from layerprof.spec.case import Case
from layerprof.spec.catalogue import LAYERS
from layerprof.spec.errors import UsageError
from layerprof.sweep.request import Sweep

SMALL = {"c_z": 16, "c_s": 32, "c_m": 8, "msa_depth": 2, "c_token": 64, "token_heads": 4}
PAIRFORMER = "pairformer_module.layers.1"
MSA = "msa_module.layers.1"


def build(name, file=None, source="builtin", **options):
    options = {k: v for k, v in SMALL.items() if k in LAYERS[name].options} | options
    options |= {"weights": str(file)} if file else {}
    return build_workload(Case(layer=name, source=source, seq=4, options=options))


def block_state(name="pairformer"):
    return layerprof.randomize(build(name).baseline.layers[0], seed=7).state_dict()


@pytest.fixture(scope="module")
def boltz_checkpoint(tmp_path_factory):
    """Boltz-2's own modules under their own names, with what Lightning saves beside them."""
    pytest.importorskip("boltz")
    from boltz.model.layers.pairformer import PairformerModule
    from boltz.model.modules.diffusionv2 import AtomDiffusion
    from boltz.model.modules.trunkv2 import MSAModule
    from omegaconf import OmegaConf

    model = torch.nn.Module()
    model.confidence_module = torch.nn.Module()
    model.confidence_module.pairformer_module = PairformerModule(32, 16, 2, v2=True)
    model.pairformer_module = PairformerModule(32, 16, 3, v2=True)
    model.msa_module = MSAModule(8, 16, 32, 2, 0.0, 0.0)
    sizes = {"token_s": 32, "atom_s": 8, "token_transformer_depth": 2, "token_transformer_heads": 4}
    model.structure_module = AtomDiffusion(sizes)
    layerprof.randomize(model, seed=7)
    path = tmp_path_factory.mktemp("weights") / "boltz.ckpt"
    settings = OmegaConf.create({"num_blocks": 3, "rates": [0.1, {"a": None}]})
    extras = {"best": numpy.float64(0.5), "seen": {1, 2}, "by_name": defaultdict(list, a=[Path()])}
    hyper = {"pairformer_args": settings}
    torch.save({"state_dict": model.state_dict(), "hyper_parameters": hyper, **extras}, path)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    return path, model


@pytest.mark.parametrize(
    ("name", "inside", "home"),
    [
        ("pairformer", "layers.0", PAIRFORMER),
        ("pair-block", "layers.0", PAIRFORMER),
        ("triangle-multiplication", "", PAIRFORMER),
        ("triangle-attention", "", PAIRFORMER),
        ("transition", "", PAIRFORMER),
        ("attention-pair-bias", "", PAIRFORMER),
        ("msa-block", "layers.0", MSA),
        ("outer-product-mean", "", MSA),
        ("pair-weighted-averaging", "", MSA),
        ("diffusion-block", "layers.0", "structure_module.score_model.token_transformer.layers.1"),
    ],
)
def test_each_layer_takes_its_block_from_a_boltz_checkpoint(boltz_checkpoint, name, inside, home):
    path, model = boltz_checkpoint
    expected = model.get_submodule(home).state_dict()
    for source in LAYERS[name].sources:
        built = build(name, path, source, block=1)
        for module in (built.baseline, built.reference):
            loaded = module.get_submodule(inside).state_dict()
            assert loaded
            assert all(torch.equal(weight, expected[key]) for key, weight in loaded.items())


def test_a_stack_takes_consecutive_blocks(boltz_checkpoint):
    path, model = boltz_checkpoint
    stack = build("pairformer", path, block=1, blocks=2).baseline
    for ours, theirs in zip(stack.layers, model.pairformer_module.layers[1:], strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    with pytest.raises(UsageError, match="holds blocks 0 to 2, so it has no block 3"):
        build("pairformer", path, block=2, blocks=2)


def test_boltz_1_and_boltz_2_are_told_apart(boltz_checkpoint, tmp_path):
    with pytest.raises(UsageError, match=r"missing: .*norm_s\.weight.*unexpected: .*pre_norm_s"):
        build("pairformer-v1", boltz_checkpoint[0], "boltz")
    from boltz.model.modules.trunk import PairformerModule

    theirs = layerprof.randomize(PairformerModule(32, 16, 1, activation_checkpointing=True))
    torch.save(theirs.state_dict(prefix="pairformer_module._orig_mod."), tmp_path / "v1.pt")
    ours = build("pairformer-v1", tmp_path / "v1.pt", "boltz").baseline
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("file", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("prefix", ["", "layers.0.", "module.model.pairformer_module.layers.0."])
def test_a_state_dict_of_a_block_a_stack_or_a_model_loads(tmp_path, file, prefix):
    state = block_state()
    save = torch.save if file == "w.pt" else save_file
    save({prefix + key: weight for key, weight in state.items()}, tmp_path / file)
    loaded = build("pairformer", tmp_path / file).baseline.layers[0]
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)
    part = build("triangle-attention", tmp_path / file, node="ending").baseline.tri_att_end
    assert torch.equal(part.linear.weight, state["tri_att_end.linear.weight"])


def test_a_part_takes_a_state_dict_of_its_own(tmp_path):
    saved = layerprof.randomize(build("transition").baseline.transition_z, seed=7)
    torch.save(dict(saved.named_parameters()), tmp_path / "w.pt")
    loaded = build("transition", tmp_path / "w.pt").baseline.transition_z
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_weight_with_two_names_needs_only_one(boltz_checkpoint, tmp_path):
    saved = boltz_checkpoint[1].structure_module.score_model.token_transformer
    save_model(saved, tmp_path / "w.safetensors")
    loaded = build("diffusion-block", tmp_path / "w.safetensors", "boltz", blocks=2).baseline
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@given(
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    order=st.permutations(range(3)),
    start=st.integers(0, 3),
    step=st.integers(1, 3),
    protocol=st.integers(2, 5),
)
def test_any_view_is_read_as_saved(tmp_path_factory, dtype, order, start, step, protocol):
    tensor = torch.arange(120).view(4, 5, 6).to(dtype).permute(order)[start::step]
    path = tmp_path_factory.getbasetemp() / "view.pt"
    torch.save({"x": tensor, "step": 3}, path, pickle_protocol=protocol)
    with open_checkpoint(path) as readers:
        assert list(readers) == ["x"]
        torch.testing.assert_close(readers["x"](), tensor, rtol=0, atol=0)


class Payload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("route", ["method", "exec", "shell", "nested pickle"])
def test_pickled_code_is_not_run(tmp_path, route):
    proof, path = tmp_path / "it-ran", tmp_path / "w.ckpt"
    touch = Payload(Path.touch, proof)
    payload = {
        "method": touch,
        "exec": Payload(exec, f"open({str(proof)!r}, 'w').close()"),
        "shell": Payload(os.system, f"touch '{proof}'"),
        "nested pickle": Payload(pickle.loads, pickle.dumps(touch)),
    }[route]
    state = block_state()
    torch.save({"state_dict": state, "hyper_parameters": payload}, path)
    loaded = build("pairformer", path).baseline.layers[0]
    torch.testing.assert_close(loaded.state_dict(), state)
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(payload))
    with pytest.raises(UsageError, match="not a whole file from torch"):
        build("pairformer", tmp_path / "bare.pt")
    assert not proof.exists()
    torch.load(path, weights_only=False)
    assert proof.exists()  # so the payload was a live one


def test_a_mismatch_names_the_keys(tmp_path):
    state = block_state()
    state["tri_mul_in.extra"] = state.pop("tri_mul_in.p_in.weight")
    state["transition_z.fc3.weight"] = torch.zeros(2, 3)
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(UsageError) as caught:
        build("pair-block", tmp_path / "w.pt")
    assert str(caught.value).endswith(
        "missing: tri_mul_in.p_in.weight; unexpected: tri_mul_in.extra; "
        "other sizes (see --set): transition_z.fc3.weight is [2, 3], not [16, 64]"
    )


@pytest.mark.parametrize("damage", ["empty", "cut short", "no tensors", "w.safetensors"])
def test_a_file_that_cannot_be_read_is_bad_usage(tmp_path, damage):
    path = tmp_path / damage
    torch.save([1, 2] if damage == "no tensors" else block_state(), path)
    path.write_bytes(path.read_bytes()[: {"empty": 0, "cut short": -500}.get(damage)])
    with pytest.raises(UsageError, match="cannot use --weights"):
        build("pairformer", path)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("pairformer", {"weights": "nowhere.ckpt"}, "there is none at nowhere.ckpt"),
        ("pairformer", {"set": "block=3"}, "none is given"),
        ("triangle-attention-core", {"weights": __file__}, "has no weights"),
    ],
)
def test_bad_flags_are_refused_before_a_worker_starts(name, flags, message):
    with pytest.raises(UsageError, match=message):
        Sweep.from_flags(name, flags)


def test_the_command_line_records_the_weights_and_exits_2_on_a_mismatch(tmp_path, capsys):
    path, out = tmp_path / "a,b.pt", tmp_path / "rows.jsonl"
    torch.save({f"layers.2.{key}": weight for key, weight in block_state().items()}, path)
    command = f"transition --source builtin --seq 6 --effort quick --weights {path} --set block=2"
    assert run_command([*command.split(), "c_z=16", "--variant", "torch", "--out", str(out)]) == 0
    (row,) = layerprof.load(out)
    assert row.options == {"weights": str(path), "block": 2, "c_z": 16}
    capsys.readouterr()
    assert run_command(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "layers.2.transition_z.norm.weight is [16], not [128]" in line
