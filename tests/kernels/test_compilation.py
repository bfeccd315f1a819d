import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "kernel_resources.py"


@pytest.mark.parametrize(
    ("capability", "sizes"),
    [("80", ["128,4,32"]), ("89", ["256,4,64"]), ("90", ["128,4,32", "64,2,16"])],
)
def test_kernels_fit_the_card_and_compile_once_for_all_lengths(capability, sizes):
    pytest.importorskip("triton")
    command = [sys.executable, SCRIPT, "--capability", capability, "--sizes", *sizes]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines()} == {f"sm_{capability}"}


def test_a_plan_keeps_its_kernels_loaded():
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("stand_in_driver.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "0"], done.stderr
