"""Triangle attention with logits ten times the usual size, where a softmax is least forgiving.

layerprof scripts/sharpened.py:module --seq 384 --variant torch fused --set node=starting,ending
"""

import torch

import layerprof
from layerprof.layers.building import build_workload
from layerprof.spec.case import Case

TIMES = 10


@torch.no_grad()
def module(seq: int, device: torch.device, mask: str, node: str = "starting") -> layerprof.Workload:
    options = {"node": node}
    case = Case(layer="triangle-attention", source="boltz", seq=seq, mask=mask, options=options)
    workload = build_workload(case, device)
    (attention,) = workload.baseline.children()  # the reference shares its weights
    attention.mha.linear_q.weight *= TIMES
    attention.linear.weight *= TIMES
    return workload


def core(seq: int, device: torch.device, mask: str) -> layerprof.Workload:
    case = Case(layer="triangle-attention-core", source="boltz", seq=seq, mask=mask)
    workload = build_workload(case, device)
    q, _, _, bias, _ = workload.inputs
    q *= TIMES
    bias *= TIMES
    return workload
