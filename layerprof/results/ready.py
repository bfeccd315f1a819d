"""What a worker reports about its machine once it has started."""

from dataclasses import dataclass

from layerprof.results.row import Environment


@dataclass(frozen=True)
class Ready:
    environment: Environment
    no_gpu: str | None  # why the device is not a GPU
    no_boltz: str | None  # why Boltz does not load, where that was asked
