"""Runs each protein layer of the catalogue with every backend that applies, and prints statuses.

    python scripts/check_catalogue.py [--jobs N] [--layer NAME...] [flags of layerprof]

By default that is N=256, with holes in the mask, in both modes and from each source. It exits 1 if
a row is wrong or fails. Layers run side by side, so their times mean nothing and are not shown.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed

from layerprof.results.row import FAILURES
from layerprof.spec.catalogue import LAYERS
from layerprof.spec.layer import Layer
from layerprof.spec.suites import SUITES
from layerprof.spec.variants import PLAIN, PRESETS, operations_switched

FORMS = {
    "direction": "outgoing,incoming",
    "node": "starting,ending",
    "track": "pair,single",
}
MIX = "attn=trifast,mul=cueq"


def variants_for(layer: Layer) -> list[str]:
    """The defaults, and every other variant for the operations that those switch."""
    switched = operations_switched(layer.variants)
    others = [name for name, preset in PRESETS.items() if set(preset.backends) <= switched]
    tuned = ["cueq-tuned"] * bool(switched)
    mixed = [MIX] * (switched >= {"attn", "mul"})
    return list(dict.fromkeys([PLAIN, *layer.variants, *others, *tuned, *mixed]))


def check(name: str, flags: list[str]) -> tuple[str, bool]:
    layer = LAYERS[name]
    usual = {
        "--seq": ["256"],
        "--mask": ["holes"],
        "--mode": ["train", "infer"],
        "--source": layer.sources,
        "--variant": variants_for(layer),
        "--set": [f"{key}={values}" for key, values in FORMS.items() if key in layer.options],
    }
    words = [
        w for flag, given in usual.items() if given and flag not in flags for w in (flag, *given)
    ]
    command = [sys.executable, "-m", "layerprof", name, "--effort=quick", "--format=json"]
    done = subprocess.run([*command, *words, *flags], capture_output=True, text=True)
    if not done.stdout:
        return f"{name}: {done.stderr.strip()}", False
    rows, alike = json.loads(done.stdout), defaultdict(list)
    for row in rows:
        alike[row["variant"], row["status"]].append(row)
    lines = []
    for (variant, status), found in alike.items():
        worst = max(found, key=lambda row: row["error_ratio"] or 0)
        error = (
            f"error up to {worst['error_ratio']:.2f} times plain" if worst["error_ratio"] else ""
        )
        said = worst["detail"] or error
        lines.append(f"{name:24} {variant:22} {len(found):2} {status:12} {said}")
    return "\n".join(lines), not any(row["status"] in FAILURES for row in rows)


def main() -> int:
    names = [name for name in LAYERS if name not in SUITES]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--layer", nargs="+", choices=names, default=names)
    own, flags = parser.parse_known_args()
    failed = False
    with ThreadPoolExecutor(own.jobs) as threads:
        checks = [threads.submit(check, name, flags) for name in own.layer]
        for finished in as_completed(checks):
            text, passed = finished.result()
            print(text, flush=True)
            failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
