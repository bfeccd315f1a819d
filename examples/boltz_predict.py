"""Boltz's own command line, with Boltz-2's structure and affinity models on the fused kernels.

pip install ".[boltz]"
python examples/boltz_predict.py predict input.yaml --out_dir predictions
"""

from boltz.main import cli
from boltz.model.models.boltz2 import Boltz2

import layerprof

# Lightning calls this for each model, in each device's process.
Boltz2.on_predict_start = lambda model: model.print(layerprof.accelerate(model))

if __name__ == "__main__":
    cli()
