import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_the_kernels_in_tritons_interpreter():
    pytest.importorskip("triton")
    pytest.importorskip("boltz")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "cases.py"]
    settings = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
