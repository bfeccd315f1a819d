"""The recipes of docs/boltz.md, on a real but tiny Boltz-2 and with the real kernels.

Triton's interpreter is chosen when Triton is imported, so this file also runs as a script, which
saves what it saw. Boltz's cache is built here, and so nothing is downloaded.
"""

import os
import pickle
import re
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import asdict, make_dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import pad
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

import layerprof

ROOT = Path(__file__).parents[2]
TOLERATED = 1.5  # times the unswitched model's own error
PEPTIDE = "GASA"
INPUT = """
sequences:
  - protein: {{id: A, sequence: {peptide}, msa: {folder}/msa.a3m}}
  - ligand: {{id: B, smiles: CCO}}
templates:
  - {{pdb: {folder}/template.pdb, chain_id: A, template_id: A1}}
properties:
  - affinity: {{binder: B}}
"""
STACK = {
    "num_blocks": 1, "num_heads": 2, "v2": True, "activation_checkpointing": True,
    "pairwise_head_width": 16, "pairwise_num_heads": 1,
}  # fmt: skip
MSA = {**STACK, "msa_s": 64, "msa_blocks": 1, "msa_dropout": 0.15, "z_dropout": 0.25}

PAIR_BLOCK = ["tri_mul_out", "tri_mul_in", "tri_att_start", "tri_att_end", "transition_z"]
BLOCK = [*PAIR_BLOCK, "attention", "transition_s"]
TEMPLATE = {f"template_module.pairformer.layers.0.{name}" for name in PAIR_BLOCK}
CONFIDENCE = {f"confidence_module.pairformer_stack.layers.0.{name}" for name in BLOCK}
FUSED = {
    *(f"pairformer_module.layers.0.{name}" for name in BLOCK),
    *(f"msa_module.layers.0.pairformer_layer.{name}" for name in PAIR_BLOCK),
    "msa_module.layers.0.msa_transition",
    "diffusion_conditioning.pairwise_conditioner.transitions.0",
    "structure_module.score_model.single_conditioner.transitions.0",
}


def tiny_boltz(**options):
    from boltz.main import Boltz2DiffusionParams, BoltzSteeringParams
    from boltz.model.models.boltz2 import Boltz2
    from omegaconf import OmegaConf

    encoder = {"atom_encoder_depth": 1, "atom_encoder_heads": 2}
    heads = {**STACK, "token_s": 32}
    training = {
        "recycling_steps": 0, "sampling_steps": 2, "diffusion_multiplicity": 1,
        "diffusion_samples": 1, "symmetry_correction": False, "confidence_loss_weight": 1,
        "diffusion_loss_weight": 1, "distogram_loss_weight": 1, "adam_beta_1": 0.9,
        "adam_beta_2": 0.95, "adam_eps": 1e-8, "base_lr": 1e-3, "max_lr": 1e-3,
        "weight_decay": 0, "lr_scheduler": None,
    }  # fmt: skip
    torch.manual_seed(0)
    model = Boltz2(
        atom_s=16, atom_z=8, token_s=32, token_z=64, num_bins=64, atom_feature_dim=388,
        training_args=OmegaConf.create(training), validation_args={}, diffusion_loss_args={},
        embedder_args=encoder, pairformer_args=STACK, msa_args=MSA, use_templates_v2=True,
        template_args={**STACK, "template_dim": 64, "template_blocks": 1},
        score_model_args={
            **encoder, "token_transformer_depth": 1, "token_transformer_heads": 2,
            "atom_decoder_depth": 1, "atom_decoder_heads": 2, "conditioning_transition_layers": 1,
        },
        diffusion_process_args=asdict(Boltz2DiffusionParams()),
        steering_args=asdict(BoltzSteeringParams(contact_guidance_update=False)),
        confidence_model_args={"pairformer_args": STACK, "confidence_args": {}}, alpha_pae=1,
        affinity_model_args={"pairformer_args": STACK, "transformer_args": heads}, **options,
    )  # fmt: skip
    return layerprof.randomize(model, seed=0)


def peptide(sequence):
    from rdkit import Chem
    from rdkit.Chem import AllChem

    molecule = Chem.AddHs(Chem.MolFromSequence(sequence))
    AllChem.EmbedMolecule(molecule, randomSeed=1)
    molecule = Chem.RemoveHs(molecule)
    for atom in molecule.GetAtoms():
        atom.SetProp("name", atom.GetPDBResidueInfo().GetName().strip())
    return molecule


def write_cache_and_input(folder):
    import pytorch_lightning
    from boltz.data import const
    from rdkit import Chem

    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    (folder / "mols").mkdir()
    (folder / "mols.tar").touch()
    for name in const.canonical_tokens:
        letter = const.prot_token_to_letter[name].replace("X", "A")
        (folder / f"mols/{name}.pkl").write_bytes(pickle.dumps(peptide(letter)))
    for name in ("conf", "aff"):
        model = tiny_boltz(use_templates=name == "conf", affinity_prediction=name == "aff")
        saved = {"state_dict": model.state_dict(), "hyper_parameters": dict(model.hparams)}
        saved["pytorch-lightning_version"] = pytorch_lightning.__version__
        torch.save(saved, folder / f"boltz2_{name}.ckpt")
    residues = " ".join(const.prot_letter_to_token[letter] for letter in PEPTIDE)
    atoms = Chem.MolToPDBBlock(peptide(PEPTIDE))
    (folder / "template.pdb").write_text(f"SEQRES   1 A {len(PEPTIDE):4}  {residues}\n{atoms}")
    (folder / "msa.a3m").write_text(f">query\n{PEPTIDE}\n>other\n{PEPTIDE[::-1]}\n")
    (folder / "input.yaml").write_text(INPUT.format(peptide=PEPTIDE, folder=folder))


def autocast_as_on_a_gpu(half):
    """Boltz turns off only CUDA's autocast. The interpreter's bf16 is wrong, so this is fp16."""
    original = torch.autocast.__init__

    def on_the_cpu(self, device_type, dtype=None, enabled=True, cache_enabled=None):
        original(self, "cpu", torch.float16, enabled and half, cache_enabled)

    return patch.object(torch.autocast, "__init__", on_the_cpu)


@contextmanager
def kernels_run_by(model):
    """The paths of the modules that run a fused operation."""
    from layerprof.kernels.operation import Operation

    paths = {part: path for path, part in model.named_modules()}
    found, entered, run = set(), [], Operation.__call__

    def counted(*arguments):
        found.add(paths[entered[-1]])  # a fused module calls no other
        return run(*arguments)

    with (
        register_module_forward_pre_hook(lambda module, _: entered.append(module)),
        patch.object(Operation, "__call__", counted),
    ):
        yield found


def predict(folder, command):
    """The runs share a folder, and so the ligand's conformer, which no seed fixes."""
    from boltz import main

    flags = "--override --seed 0 --accelerator cpu --num_workers 0 --sampling_steps 2"
    flags += " --sampling_steps_affinity 2 --diffusion_samples_affinity 1"
    words = ["predict", folder / "input.yaml", "--cache", folder, "--out_dir", folder]
    forward, seen = main.Boltz2.forward, {"inputs": [], "outputs": [], "fused": []}

    def recorded(model, batch, **options):
        with kernels_run_by(model) as paths:
            outputs = forward(model, batch, **options | {"recycling_steps": 0})
        for values, value in zip(seen.values(), (batch, outputs, paths), strict=True):
            values.append(value)
        return outputs

    def sized(sizes):
        return lambda **_: make_dataclass("Sizes", sizes)(**sizes)

    # The command fixes these sizes, and the affinity model's recycling, whatever it is given.
    with (
        patch.multiple(main, PairformerArgsV2=sized(STACK), MSAModuleArgs=sized(MSA)),
        patch.object(main.Boltz2, "forward", recorded),
        patch.object(sys, "argv", ["boltz", *map(str, words), *flags.split()]),
        pytest.raises(SystemExit, match=r"^0$"),
    ):
        command()
    seen["written"] = {path.name for path in folder.glob("*/predictions/input/*")}
    shutil.rmtree(folder / "boltz_results_input/predictions")
    return seen


def training_batch(features):
    """A prediction's features, with a structure to learn and one token of padding."""
    tokens = features["token_pad_mask"].shape[1]  # which is the size of no other axis
    batch = {
        name: pad(x, [end for size in reversed(x.shape) for end in (0, int(size == tokens))])
        for name, x in features.items()
        if torch.is_tensor(x)
    }
    return batch | {"coords": 3 * batch["ref_pos"][:, None]}


def train(model, batch, program):
    """One step of Boltz's own, with dropout, activation checkpointing and EMA."""
    from pytorch_lightning import Trainer

    gradients = {}
    model.validate_structure = False  # which Boltz reads, and never sets
    # Without symmetries to correct, Boltz looks for an axis of conformers that it has dropped.
    model.get_true_coordinates = lambda _, out, **options: type(model).get_true_coordinates(
        model, batch, out, **options
    )
    for part in model.modules():
        if hasattr(part, "inf"):
            part.inf = 1e4  # Boltz's own overflows in fp16, and padding then gives NaN
        for name, child in part.named_children():
            if isinstance(child, torch.nn.ReLU):  # whose gradient jumps when rounding flips a sign
                setattr(part, name, torch.nn.SiLU())

    def keep_gradients(optimizer):
        for name, part in model.named_children():
            if found := [w.grad.flatten() for w in part.parameters() if w.grad is not None]:
                gradients[name] = torch.cat(found)

    model.on_before_optimizer_step = keep_gradients
    trainer = Trainer(
        accelerator="cpu", precision="bf16-mixed", max_steps=1, limit_val_batches=0, logger=False,
        enable_checkpointing=False,
    )  # fmt: skip
    with torch.enable_grad(), kernels_run_by(model) as paths:
        exec(program, {"model": model, "trainer": trainer, "data": DataLoader([batch], None)})
    averaged = trainer.callbacks[-1].state_dict()["ema_weights"]
    return {"fused": paths, "gradients": gradients, "averaged": averaged}


def run_all(folder):
    from boltz.main import cli

    example = partial(runpy.run_path, f"{ROOT}/examples/boltz_predict.py", run_name="__main__")
    recipe = re.search(r"```python\n(.*?)```", (ROOT / "docs/boltz.md").read_text(), re.DOTALL)[1]
    as_usual = cli, "trainer.fit(model, data)"
    ways = {"exact": as_usual, "plain": as_usual, "fused": (example, recipe)}
    write_cache_and_input(folder)
    predictions, steps = {}, {}
    for name, (command, program) in ways.items():
        model = tiny_boltz(ema=True)
        del model.confidence_module.pairformer_stack.layers[:]  # as the trunk's, and slow here
        with autocast_as_on_a_gpu(half=name != "exact"):
            predictions[name] = predict(folder, command)
            steps[name] = train(model, training_batch(predictions["exact"]["inputs"][0]), program)
    torch.save({"predict": predictions, "train": steps}, folder / "seen.pt")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    pytest.importorskip("triton")
    pytest.importorskip("boltz")
    pytest.importorskip("rdkit")
    folder = tmp_path_factory.mktemp("boltz")
    settings = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, __file__, folder], env=os.environ | settings, check=True)
    return torch.load(folder / "seen.pt", weights_only=False)


def assert_as_accurate_as_plain(exact, plain, fused, names):
    for name in names:
        ours, theirs = ((found[name] - exact[name]).norm() for found in (fused, plain))
        assert ours <= TOLERATED * theirs, name
        assert theirs < 0.1 * exact[name].norm(), f"{name} is too rough to judge by"


def test_the_kernels_run_in_each_part_of_each_model(seen):
    assert seen["predict"]["fused"]["inputs"][0]["template_mask"].any()
    assert seen["predict"]["plain"]["fused"] == [set(), set()]
    assert seen["predict"]["fused"]["fused"] == [FUSED | CONFIDENCE | TEMPLATE, FUSED | CONFIDENCE]
    assert seen["train"]["fused"]["fused"] == FUSED


def test_the_command_writes_what_boltz_writes(seen):
    written = seen["predict"]["fused"]["written"]
    assert written == seen["predict"]["plain"]["written"]
    assert {"input_model_0.cif", "affinity_input.json"} <= written


@pytest.mark.parametrize("model", [0, 1], ids=["structure", "affinity"])
def test_predictions_match(seen, model):
    names = ["s", "z", "sample_atom_coords", "plddt_logits", "pae_logits"]
    assert_as_accurate_as_plain(*(run["outputs"][model] for run in seen["predict"].values()), names)


def test_the_affinity_matches(seen):
    """It is one number, whose error in the unswitched model can be near zero by chance."""
    exact, _, fused = (run["outputs"][1]["affinity_pred_value"] for run in seen["predict"].values())
    assert fused.item() == pytest.approx(exact.item(), rel=5e-3)


def test_gradients_match(seen):
    parts = {"input_embedder", *(path.partition(".")[0] for path in FUSED)}
    assert_as_accurate_as_plain(*(run["gradients"] for run in seen["train"].values()), parts)


def test_averaged_weights_keep_their_names(seen):
    assert list(seen["train"]["fused"]["averaged"]) == list(seen["train"]["plain"]["averaged"])


def made_up_features(tokens, real):
    rows, templates = (1, 6, tokens), (1, 2, tokens)
    mask = (torch.arange(tokens) < real).float()[None]
    return {
        "token_pad_mask": mask,
        "msa": torch.randint(33, rows),
        "msa_mask": mask.long().expand(rows),
        **{name: torch.rand(rows) for name in ("has_deletion", "deletion_value", "msa_paired")},
        "visibility_ids": torch.zeros(templates),
        "template_restype": torch.rand(*templates, 33),
        "template_frame_rot": torch.randn(*templates, 3, 3),
        **{f"template_{name}": 9 * torch.randn(*templates, 3) for name in ("frame_t", "ca", "cb")},
        **{f"template_mask{name}": mask.expand(templates) for name in ("", "_cb", "_frame")},
    }


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["template", "msa"])
def test_a_module_at_boltzs_sizes_in_bf16(part):
    """The whole model is not built, since importing it needs RDKit."""
    trunk = pytest.importorskip("boltz.model.modules.trunkv2")
    torch.manual_seed(0)
    tokens, real = 45, 39
    features = {name: x.cuda() for name, x in made_up_features(tokens, real).items()}
    z, s = torch.randn(1, tokens, tokens, 128).cuda(), torch.randn(1, tokens, 384).cuda()
    mask, d_out = features["token_pad_mask"], torch.randn_like(z[:, :real, :real])
    if part == "template":
        module, others = trunk.TemplateV2Module(128, 64, 2), (features, mask[..., None] * mask)
    else:
        module, others = trunk.MSAModule(64, 128, 384, 2, 0.15, 0.25), (s, features)
    layerprof.randomize(module, seed=0).cuda()

    def step(autocast):
        torch.manual_seed(0)
        with torch.autocast("cuda", torch.bfloat16, autocast):
            out = module(z.requires_grad_(), *others)[:, :real, :real].float()
        return {"out": out.detach(), "d_z": torch.autograd.grad(out, z, d_out)[0]}

    exact, plain = step(autocast=False), step(autocast=True)
    layerprof.accelerate(module)
    with kernels_run_by(module) as paths:
        fused = step(autocast=True)
    assert Counter(path.rpartition(".")[2] for path in paths) >= Counter(2 * PAIR_BLOCK)
    assert_as_accurate_as_plain(exact, plain, fused, exact)


if __name__ == "__main__":
    run_all(Path(sys.argv[1]))
