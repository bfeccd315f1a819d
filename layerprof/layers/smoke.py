"""The smallest workload that shows whether torch.compile and CUDA graphs work."""

import torch
from torch import Tensor

from layerprof.measuring.workload import Workload


def _gate(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def gate(seq: int) -> Workload:
    return Workload({"torch": _gate}, (torch.randn(seq, seq),))
