"""Holds fused triangle attention to its targets on an H100, against its peers in the same run.

python scripts/bench_fused.py [core] [module] [--peer trifast] [--seq N...] [--mask ...]
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from targets import Targets

import layerprof
from layerprof.report.cells import grouped

LENGTHS = [256, 301, 384, 512, 700, 768, 1024]
# Times as fast, in GPU time: as a geometric mean for the core, and at every length for the module.
CORE = {("cueq-attn", "infer"): 2, ("cueq-attn", "train"): 3, ("trifast", "train"): 2}
MODULE_PEER, MODULE = "cueq-tuned+compile", 2
MOST_ERROR = 1.5  # times plain PyTorch's
targets = Targets()


def gains(layer, peers, options):
    """By (peer, mode, mask): how many times as fast `fused` is at each length."""
    rows = layerprof.run(
        layer,
        seq=options.seq,
        variant=[*peers, "fused"],
        mode=["infer", "train"],
        mask=options.mask,
        effort="quick",
        out=options.save and options.save / f"{layer}.jsonl",
        overwrite=True,
    )
    right = sum(row.status == "ok" for row in rows)
    targets.hold(right == len(rows), f"{layer}: {right} of {len(rows)} rows are ok")
    ours = {row.case_key: row for row in rows if row.variant == "fused"}
    worst = max(row.error_ratio or float("inf") for row in ours.values())
    targets.hold(
        worst <= MOST_ERROR, f"{layer}: error up to {worst:.2f} times plain ({MOST_ERROR})"
    )
    theirs = (row for row in rows if row.variant != "fused" and row.gpu_ms)
    return {
        key: [row.gpu_ms / ours[row.case_key].gpu_ms for row in alike]
        for key, alike in grouped(theirs, lambda row: (row.variant, row.mode, row.mask)).items()
    }


def hold(layer, key, ratios, summary, target):
    each = " ".join(f"{ratio:.2f}" for ratio in ratios)
    finding = f"{layer} against {' '.join(key)}: {summary(ratios):.2f}x ({target}); {each}"
    targets.hold(summary(ratios) >= target, finding)


def core(options):
    for key, ratios in gains("triangle-attention-core", options.peer, options).items():
        if key[:2] in CORE:
            hold("core", key, ratios, geometric_mean, CORE[key[:2]])


def module(options):
    for key, ratios in gains("triangle-attention", [MODULE_PEER], options).items():
        hold("module", key, ratios, min, MODULE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=["core", "module"])
    parser.add_argument("--seq", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--mask", nargs="+", default=["full", "padded"])
    parser.add_argument("--peer", nargs="+", default=["cueq-attn", "trifast"], help="for the core")
    parser.add_argument("--save", type=Path, help="keep the results files in this folder")
    given = parser.parse_args()
    for section in given.sections:
        {"core": core, "module": module}[section](given)
    targets.exit()
