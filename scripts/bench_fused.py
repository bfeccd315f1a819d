"""Holds the fused kernels to their targets on an H100, against their peers in the same run.

python scripts/bench_fused.py [SECTION...] [--seq N...] [--mask ...] [--save DIR]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

from targets import Targets

import layerprof
from layerprof.report.cells import grouped

LENGTHS = [256, 301, 384, 512, 700, 768, 1024]
TUNED = "cueq-tuned+compile"
# Times as fast, in GPU time, as a geometric mean over the lengths.
CORE = {("cueq-attn", "infer"): 2, ("cueq-attn", "train"): 3, ("trifast", "train"): 2}
MOST_ERROR = 1.5  # times plain PyTorch's
BIONEMO_MS = {384: 1.16, 768: 5.01}  # BioNeMo-IR 0.2.2 on the same model of card, in another run
targets = Targets()


def run(name, layer, options, peers=(), **flags):
    flags = {"seq": options.seq, "mode": ["infer", "train"], "effort": "quick"} | flags
    out = options.save and options.save / f"{name}.jsonl"
    rows = layerprof.run(layer, variant=[*peers, "fused"], out=out, overwrite=True, **flags)
    # cuEquivariance has no bf16 route for training at some lengths, and then takes its other one.
    fine = ["unchecked" if flags.get("no_check") else "ok"]
    odd = [r for r in rows if r.status not in fine + ["fallback"] * (r.variant == TUNED)]
    said = "".join(f"; {r.variant} {r.mode} N={r.seq}: {r.status}, {r.detail}" for r in odd)
    targets.hold(not odd, f"{name}: {len(rows) - len(odd)} of {len(rows)} rows as expected{said}")
    if not flags.get("no_check"):
        worst = max(row.error_ratio or float("inf") for row in rows if row.variant == "fused")
        targets.hold(worst <= MOST_ERROR, f"{name}: error to {worst:.2f}x plain ({MOST_ERROR})")
    return rows


def gains(rows, figure="gpu_ms"):
    """By (peer, mode, mask): the peer's figure over that of `fused`, at each length."""
    ours = {row.case_key: getattr(row, figure) for row in rows if row.variant == "fused"}
    theirs = (row for row in rows if row.variant != "fused" and getattr(row, figure))
    return {
        key: {row.seq: getattr(row, figure) / ours[row.case_key] for row in alike}
        for key, alike in grouped(theirs, lambda row: (row.variant, row.mode, row.mask)).items()
    }


def hold(name, key, ratios, target, summary=min):
    found, each = summary(ratios.values()), " ".join(f"{n}:{x:.2f}" for n, x in ratios.items())
    targets.hold(
        found >= target, f"{name} against {' '.join(key)}: {found:.2f}x ({target}); {each}"
    )


def core(options):
    rows = run(
        "core", "triangle-attention-core", options, ["cueq-attn", "trifast"], mask=options.mask
    )
    for key, ratios in gains(rows).items():
        hold("core", key, ratios, CORE.get(key[:2], 0), geometric_mean)


def module(options):
    rows = run("module", "triangle-attention", options, [TUNED], mask=options.mask)
    for key, ratios in gains(rows).items():
        hold("module", key, ratios, 2)


def sharp(options):
    """Errors with logits ten times larger."""
    file = Path(__file__).with_name("sharpened.py")
    run("sharp-core", f"{file}:core", options, mask=options.mask)
    run("sharp-module", f"{file}:module", options, mask=options.mask, set="node=starting,ending")


def block(options):
    """Values are checked by `memory`: here that would compile every peer a second time."""
    rows = run("block", "pairformer", options, [TUNED, "cueq"], no_check=True)
    for key, ratios in gains(rows).items():
        hold("block", key, ratios, 2 if key[0] == TUNED else 3)


def memory(options):
    for key, ratios in gains(run("memory", "pairformer", options, ["cueq"]), "peak_mib").items():
        hold("memory", key, {n: ratio for n, ratio in ratios.items() if n >= 384}, 2)


def launches(_):
    """The host's speed drifts, so this takes the median of several runs' paired speed-ups."""
    from layerprof.layers.building import build_workload
    from layerprof.spec.case import Case

    for mode, seq in product(("infer", "train"), (128, 256)):
        workload = build_workload(Case(layer="pairformer", source="boltz", seq=seq), "cuda")
        flags = {"variant": ["cueq", "fused"], "mode": mode, "no_check": True}
        runs = [layerprof.measure(workload, seed=n, **flags) for n in range(5)]
        theirs, ours = (median(row.step_ms for row in rows) for rows in zip(*runs, strict=True))
        gain = median(rows[1].speedup for rows in runs)
        finding = f"step time {mode} N={seq}: {gain:.2f}x cueq (3); {ours:.2f} and {theirs:.2f} ms"
        targets.hold(gain >= 3, finding)


def bf16(options):
    flags = {"seq": list(BIONEMO_MS), "mode": "infer", "precision": "bf16"}
    for row in run("bf16", "pairformer", options, **flags):
        limit = BIONEMO_MS[row.seq]
        targets.hold(row.gpu_ms < limit, f"bf16 at N={row.seq}: {row.gpu_ms:.3g} GPU ms ({limit})")


def first_call(_):
    with tempfile.TemporaryDirectory() as empty:
        flags = f"--seq 256 --variant fused --effort quick --no-check --out {empty}/first.jsonl"
        command = [sys.executable, "-m", "layerprof", "pairformer", *flags.split()]
        subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": empty}, capture_output=True)
        seconds = layerprof.load(f"{empty}/first.jsonl")[0].first_call_s
    targets.hold(seconds <= 20, f"a block's first training step, compiling: {seconds:.1f} s (20)")


SECTIONS = {f.__name__: f for f in (core, module, sharp, block, memory, bf16, first_call, launches)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=" ".join(SECTIONS))
    parser.add_argument("--seq", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--mask", nargs="+", default=["full", "padded"], help="for attention")
    parser.add_argument("--save", type=Path, help="keep the results files in this folder")
    given = parser.parse_args()
    for section in given.sections or SECTIONS:
        SECTIONS[section](given)
    targets.exit()
