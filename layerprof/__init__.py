"""Time, memory and correctness of structure-prediction layers, kernel by kernel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.2"

# Names load on first use, so that the command line and saved results never pay for torch.
_HOMES = {
    "Results": "report.results",
    "UsageError": "spec.errors",
    "Workload": "measuring.workload",
    "accelerate": "training.accelerate",
    "load": "report.results",
    "measure": "training.measure",
    "randomize": "layers.synthetic",
    "register_backend": "spec.variants",
    "run": "sweep.api",
    "watch": "training.watch",
}
__all__ = [*_HOMES]

if TYPE_CHECKING:
    from layerprof.layers.synthetic import randomize as randomize
    from layerprof.measuring.workload import Workload as Workload
    from layerprof.report.results import Results as Results
    from layerprof.report.results import load as load
    from layerprof.spec.errors import UsageError as UsageError
    from layerprof.spec.variants import register_backend as register_backend
    from layerprof.sweep.api import run as run
    from layerprof.training.accelerate import accelerate as accelerate
    from layerprof.training.measure import measure as measure
    from layerprof.training.watch import watch as watch


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerprof' has no attribute {name!r}")
    return getattr(import_module(f"layerprof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
