import runpy
from pathlib import Path

import pytest

BOOTSTRAP = runpy.run_path(Path(__file__).parents[1] / "scripts" / "bootstrap.py")


@pytest.mark.parametrize(
    ("banner", "extras"),
    [
        ("| NVIDIA-SMI 580.1  Driver Version: 580.1  CUDA Version: 13.0 |", ["cu13", "boltz"]),
        ("| NVIDIA-SMI 550.5  Driver Version: 550.5  CUDA Version: 12.4 |", ["cu12", "boltz"]),
        ("NVIDIA-SMI has failed because it couldn't communicate with the driver.", ["boltz"]),
    ],
)
def test_the_wheels_match_the_driver(banner, extras, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "{banner}"\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    steps = BOOTSTRAP["installations"](BOOTSTRAP["driver_cuda"](), for_tests=False)
    optional = [arguments[-1] for arguments, required in steps if not required]
    assert [project.partition("[")[2].rstrip("]") for project in optional] == extras
