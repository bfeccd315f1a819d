"""Pairformer blocks with planted errors, which the value check must catch.

layerprof scripts/planted.py:planted --seq 256 --mode train infer
"""

import copy

import torch

import layerprof
from layerprof.layers.building import build_workload
from layerprof.spec.case import Case

ERROR = 0.03


def _scale_output(_module, _inputs, output):
    return output * (1 + ERROR)


def _scale_gradient(_module, _inputs, output):
    return output + ERROR * (output - output.detach())


def planted(seq: int, device: torch.device, library: str = "boltz") -> layerprof.Workload:
    plain = build_workload(Case(layer="pairformer", source=library, seq=seq), device)
    variants = {"plain": plain.baseline, "copy": copy.deepcopy(plain.baseline)}
    for name, fault in {"wrong-value": _scale_output, "wrong-gradient": _scale_gradient}.items():
        variants[name] = copy.deepcopy(plain.baseline)
        variants[name].layers[0].tri_att_end.register_forward_hook(fault)
    return layerprof.Workload(variants, plain.inputs)
