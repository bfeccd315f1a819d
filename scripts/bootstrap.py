"""Makes a virtual environment in .venv, the first time, and runs layerprof or its tests in it.

python3 scripts/bootstrap.py run [ARGUMENT...]    default: pairformer --seq 128 256 512
python3 scripts/bootstrap.py test [ARGUMENT...]   the arguments go to pytest
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / ".venv"
PYTHON = HOME / "bin" / "python"
MAIN_JOB = ["pairformer", "--seq", "128", "256", "512"]
# The versions that the figures in the docs and the tests in CI were taken with.
GPU_TORCH, CPU_TORCH = "torch==2.11.0", "torch==2.13.0"


def driver_cuda():
    """The newest major version of CUDA that the NVIDIA driver runs, or 0 without a card."""
    if not shutil.which("nvidia-smi"):
        return 0
    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True).stdout
    found = re.search(r"CUDA (?:\w+ )?Version: *(\d+)", report)
    return int(found[1]) if found else 0


def installations(cuda, for_tests):
    """Each is a command's arguments, and whether layerprof is of no use without it."""
    pip = ["-m", "pip", "install", "--quiet"]
    torch = GPU_TORCH if cuda >= 12 else CPU_TORCH

    def project(*extras):
        return [*pip, torch, "--editable", f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)]

    steps = []
    if cuda == 12:  # pip's torch is built for CUDA 13, and uv knows where the other builds are
        with_uv = ["-m", "uv", "pip", "install", "--python", str(PYTHON), "--torch-backend=cu126"]
        steps += [([*pip, "uv"], True), ([*with_uv, torch], True)]
    steps.append((project("dev") if for_tests else project(), True))
    if cuda >= 12:
        steps.append((project("cu12" if cuda == 12 else "cu13"), False))
    steps.append((project("boltz", "dev") if for_tests else project("boltz"), False))
    return steps


def prepare(for_tests):
    steps = installations(driver_cuda(), for_tests)
    recipe = (ROOT / "pyproject.toml").read_bytes() + repr(steps).encode()
    done = HOME / f"installed-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if done.exists():
        return
    print(f"Installing into {HOME}; this takes a few minutes, once.", file=sys.stderr)
    if not (HOME / "bin" / "pip").exists():
        venv.create(HOME, with_pip=True)
    for arguments, required in steps:
        if subprocess.run([PYTHON, *arguments], stdout=sys.stderr).returncode:
            if required:
                sys.exit("The installation failed; pip's message above says why.")
            print(f"Going on without {arguments[-1]}; delete {HOME} to retry.", file=sys.stderr)
    done.touch()


def main():
    action, *arguments = sys.argv[1:] or [None]
    if action not in ("run", "test"):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036  this file must run on whatever python3 is
        sys.exit("layerprof needs Python 3.11 or later.")
    prepare(for_tests=action == "test")
    os.environ["PATH"] = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
    if action == "run":
        os.execv(PYTHON, [PYTHON, "-m", "layerprof", *(arguments or MAIN_JOB)])
    os.chdir(ROOT)
    os.execv(PYTHON, [PYTHON, "-m", "pytest", *(arguments or ["-n", "2"])])


if __name__ == "__main__":
    main()
