"""Times `layerprof fit pairformer --memory 24GiB` as a whole command, on a GPU.

Exits 1 unless the four standard variants take at most 60 s together and 8 runs each, and each
limit is found to within 8 tokens. Further arguments go to `fit`, and lift the limit on time.
"""

import json
import subprocess
import sys
import time

LIMIT_S, MOST_RUNS, TOKENS = 60, 8, 8
STANDARD = "torch", "cueq-attn", "cueq-mul", "cueq"


def main() -> int:
    arguments = sys.argv[1:] or ["--memory", "24GiB", "--variant", *STANDARD]
    command = [sys.executable, "-m", "layerprof", "fit", "pairformer", *arguments, "--format=json"]
    began = time.perf_counter()
    limits = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds = time.perf_counter() - began
    misses = ["time"] * (seconds > LIMIT_S and not sys.argv[1:])
    for limit in limits:
        name = f"{limit['variant']} {limit['mode']}"
        ran, failed = limit["longest_ran"], limit["shortest_failed"]
        tried = (
            f"{t['seq']} ({t['tensors_mib']:,.0f} MiB)"
            if t["tensors_mib"]
            else f"{t['seq']} ({t['status']})"
            for t in limit["trials"]
        )
        print(f"{name}: {ran} ran and {failed} did not, after {', '.join(tried)}")
        found = limit["status"] == "ok" and failed and failed - ran <= TOKENS
        misses += [name] * (not found or limit["runs"] > MOST_RUNS)
    print(f"{seconds:.1f} s on {limits[0]['device']}.")
    print(f"Missed: {', '.join(misses)}." if misses else "All targets met.")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
