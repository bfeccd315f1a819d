"""Holds the main job to its targets on an H100, with Boltz and cuEquivariance installed.

python scripts/bench_pairformer.py [--save DIR] [SECTION...]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from targets import Targets

import layerprof

# (GPU ms, peak MiB) of Boltz 2.2.1 with cuEquivariance 0.14, measured without layerprof: kernel
# time from torch.profiler and the allocator's peak, on an H100 80GB HBM3, attention not chunked.
COLUMNS = [("torch", "train"), ("cueq", "train"), ("torch", "infer"), ("cueq", "infer")]
INDEPENDENT = {
    128: [(3.38, 396), (2.58, 301), (1.22, 65), (0.77, 65)],
    256: [(13.6, 1680), (8.73, 1171), (5.09, 369), (2.42, 257)],
    384: [(28.9, 4267), (17.7, 2619), (13.0, 1118), (5.32, 577)],
    512: [(56.4, 8858), (32.5, 4648), (26.0, 2500), (9.59, 1025)],
    768: [(169, 25673), (80.8, 10442), (79.2, 7928), (22.9, 2305)],
    1024: [(351, 55870), (161, 18553), (168, 18189), (43.2, 4097)],
}
# GPU ms of the same block compiled without graph breaks, on the bf16 multiplication route.
FASTEST_CUEQ = {
    (384, "infer"): 2.85,
    (768, "infer"): 13.4,
    (384, "train"): 10.6,
    (768, "train"): 53.7,
}
STANDARD = "torch cueq-attn cueq-mul cueq"
TUNED = "cueq-tuned+compile"
LAYERPROF = [sys.executable, "-m", "layerprof"]
targets = Targets()


def command(folder: Path, name: str, arguments: str) -> tuple[layerprof.Results, float]:
    out = folder / f"{name}.jsonl"
    began = time.perf_counter()
    subprocess.run(
        [*LAYERPROF, *arguments.split(), "--out", out, "--overwrite"], capture_output=True
    )
    return layerprof.load(out), time.perf_counter() - began


def warm_caches(_: Path) -> None:
    """Side by side, since compiling is bound by the host."""
    runs = [f"--variant cueq --seq {seq}" for seq in (128, 256, 384, 512, 768)]
    runs += [f"--variant {TUNED} --seq {seq} --mode {mode}" for seq, mode in FASTEST_CUEQ]
    commands = ([*LAYERPROF, "pairformer", *run.split(), "--effort", "quick"] for run in runs)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for process in [subprocess.Popen(words, **quiet) for words in commands]:
        process.wait()


def agreement(folder: Path) -> None:
    lengths = " ".join(map(str, INDEPENDENT))
    flags = f"--seq {lengths} --variant torch cueq --mode train infer --set chunk=none"
    rows, _ = command(folder, "agreement", f"pairformer {flags} --effort quick")
    for row in rows:
        gpu_ms, peak_mib = INDEPENDENT[row.seq][COLUMNS.index((row.variant, row.mode))]
        name = f"{row.variant} {row.mode} N={row.seq} ({row.status})"
        targets.near(f"{name} GPU ms", row.gpu_ms, gpu_ms, 0.03)
        targets.near(f"{name} peak MiB", row.peak_mib, peak_mib, 0.03)


def tuned(folder: Path) -> None:
    flags = f"pairformer --variant {TUNED}"
    rows, _ = command(folder, "tuned", f"{flags} --seq 384 768 --mode train infer")
    for row in rows:
        limit = FASTEST_CUEQ[row.seq, row.mode]
        targets.hold(
            row.status == "ok" and row.graph_breaks == 0 and row.gpu_ms <= 1.03 * limit,
            f"{row.variant} {row.mode} N={row.seq}: {row.gpu_ms or 0:.3g} GPU ms against {limit}, "
            f"{row.status}, {row.graph_breaks} breaks, error {row.error_ratio or 0:.2f}x plain",
        )


def standard(folder: Path) -> None:
    rows, seconds = command(folder, "standard", f"pairformer --variant {STANDARD}")
    right = sum(row.status == "ok" for row in rows)
    targets.hold(right == 20 and seconds <= 23, f"{right} of 20 cells ok in {seconds:.1f} s (23)")


def itself(_: Path) -> None:
    from layerprof.layers.building import build_workload
    from layerprof.spec.case import Case

    for seq in (128, 384):
        workload = build_workload(Case(layer="pairformer", source="boltz", seq=seq), "cuda")
        twice = ["cueq", "attn=cueq,mul=cueq"]  # one variant under its two names
        runs = [
            layerprof.measure(workload, variant=twice, seed=n, no_check=True) for n in range(10)
        ]
        ties = sum(second.tie for _, second in runs)
        times = [row.gpu_ms for run in runs for row in run]
        apart = max(abs(gpu_ms / median(times) - 1) for gpu_ms in times)
        targets.hold(ties >= 9, f"cueq against itself at N={seq}: {ties} ties in 10")
        targets.hold(apart <= 0.01, f"its 20 GPU times are within {apart:.2%} of their median")


def statuses(folder: Path) -> None:
    rows, _ = command(
        folder,
        "edges",
        "pairformer --seq 96 4096 --variant cueq torch --batch 1 2 --effort quick",
    )
    found = {(row.variant, row.seq, row.batch): row.status for row in rows}
    for key, expected in {
        ("cueq", 96, 1): "fallback",
        ("torch", 4096, 1): "oom",
        ("torch", 96, 2): "ok",  # measured after that
    }.items():
        targets.hold(found.get(key) == expected, f"{key} is {found.get(key)}")
    planted = Path(__file__).with_name("planted.py")
    rows, _ = command(
        folder, "planted", f"{planted}:planted --seq 128 384 --mode train infer --effort quick"
    )
    for row in rows:
        wrong = row.variant == "wrong-value" or (row.variant, row.mode) == (
            "wrong-gradient",
            "train",
        )
        targets.hold(
            row.status == ("inaccurate" if wrong else "ok"),
            f"{row.variant} {row.mode} N={row.seq}: {row.status} ({row.error_ratio:.2f}x plain)",
        )


def startup(_: Path) -> None:
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([*LAYERPROF, "--help"], capture_output=True, check=True)
        seconds.append(time.perf_counter() - began)
    targets.hold(median(seconds) < 0.4, f"--help answers in {median(seconds):.2f} s (0.4)")


SECTIONS = {
    run.__name__: run
    for run in (warm_caches, standard, agreement, tuned, statuses, startup, itself)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=" ".join(SECTIONS))
    parser.add_argument("--save", type=Path, help="keep the results files in this folder")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for section in given.sections or SECTIONS:
            SECTIONS[section](given.save or Path(scratch))
    targets.exit()
