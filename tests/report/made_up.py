"""Made-up rows that resemble a Pairformer block's on an H100."""

import random
from statistics import median

from layerprof import Results
from layerprof.results.row import Environment, Part, Row, Samples, Status
from layerprof.results.speedup import record_speedup
from layerprof.stats import percentile

# Variant -> length -> step ms, GPU ms, peak MiB.
FIGURES = {
    "torch": {128: (18.7, 3.38, 396), 384: (29.5, 28.9, 4267), 768: (169, 169, 25673)},
    "cueq": {128: (24.2, 2.58, 301), 384: (23.6, 17.7, 2619), 768: (81.3, 80.8, 10442)},
}
HOST_BOUND, GPU_BOUND = 128, 384


def environment(torch="2.11.0", device="NVIDIA H100", **fields):
    return Environment(device=device, device_type="cuda", versions={"torch": torch}, **fields)


def row(seq=GPU_BOUND, variant="torch", *, step=1.0, gpu=1.0, times=None, seed=0, **fields):
    """`step` and `gpu` scale those times. `times` replaces the samples."""
    step_ms, gpu_ms, peak_mib = FIGURES.get(variant, FIGURES["cueq"])[seq or GPU_BOUND]
    noise = random.Random(f"{seq} {variant} {seed}")
    spread = 0.1 if gpu_ms < 0.8 * step_ms else 0.004
    times = times or [step * step_ms * noise.lognormvariate(0, spread) for _ in range(7)]
    defaults = {
        "layer": "pairformer",
        "source": "boltz",
        "status": Status.OK,
        "step_ms": median(times),
        "step_p20_ms": percentile(times, 20),
        "step_p80_ms": percentile(times, 80),
        "gpu_ms": gpu and gpu * gpu_ms * noise.uniform(0.995, 1.005),
        "launches": 425,
        "peak_mib": float(peak_mib),
        "error": 8e-3,
        "samples": Samples(rounds_id=f"{seq} {seed}", step_ms=times, forward_ms=times),
        "command": "layerprof pairformer --seq 128 384 768",
        "environment": environment(),
    }
    return Row(seq=seq, variant=variant, **defaults | fields)


def failed(seq=GPU_BOUND, variant="torch", status=Status.OOM, **fields):
    defaults = {"layer": "pairformer", "source": "boltz", "environment": environment()}
    return Row(seq=seq, variant=variant, status=status, **defaults | fields)


def run(variants=("torch", "cueq"), **fields):
    rows = []
    for seq in FIGURES["torch"]:
        case = [row(seq, variant, **fields) for variant in variants]
        for each in case:
            each.baseline = variants[0]
            record_speedup(each, case[0])
        rows += case
    return rows


def parts(*names):
    return [
        Part(name=name, forward_ms=1.0, backward_ms=2.0, share=1 / len(names)) for name in names
    ]


def saved(path, rows):
    Results(rows).save(path)
    return str(path)
