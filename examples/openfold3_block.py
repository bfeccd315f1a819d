"""OpenFold3's Pairformer block, as a Workload and under `watch`. Needs `pip install openfold3`.

layerprof examples/openfold3_block.py:pairformer --seq 32 64 --mode train infer --breakdown
python examples/openfold3_block.py
"""

from functools import partial

import torch
from openfold3.core.model.latent.pairformer import PairFormerStack
from openfold3.projects.of3_all_atom.config.model_config import model_config

import layerprof

SIZES = dict(model_config.architecture.pairformer)


def pairformer(seq, blocks=1):
    stack = layerprof.randomize(PairFormerStack(**SIZES | {"no_blocks": blocks}))
    s, z = torch.randn(1, seq, SIZES["c_s"]), torch.randn(1, seq, seq, SIZES["c_z"])
    return layerprof.Workload(
        # OpenFold3 picks its kernels by keyword, so each choice is a partial.
        variants={"plain": stack, "low-memory": partial(stack, use_lma=True)},
        inputs=(s, z, torch.ones(1, seq), torch.ones(1, seq, seq)),
    )


if __name__ == "__main__":
    workload = pairformer(32, blocks=2)
    model = workload.variants["plain"]
    with layerprof.watch(model, every=1) as profile:
        for _ in range(4):
            s, z = model(*workload.inputs)
            (s.square().mean() + z.square().mean()).backward()
            profile.step()
    print(profile)
