import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "kernel_resources.py"


def test_kernels_fit_three_generations_of_cards_and_compile_once_for_all_lengths():
    pytest.importorskip("triton")
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"sm_80", "sm_89", "sm_90"}
