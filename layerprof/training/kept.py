"""Memory that autograd keeps for backward, counted without keeping any of it alive."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from layerprof.training.timeline import Path
from layerprof.training.totals import most_of


class KeptMemory:
    """Each storage counts once, for the first module that saves it. Weights do not count."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.most_bytes: dict[str, int] = {}
        self._device = device
        self._weights = WeakSet(self._storages(chain(model.parameters(), model.buffers())))
        self._savers: WeakKeyDictionary[torch.UntypedStorage, Path] = WeakKeyDictionary()

    def _storages(self, tensors: Iterable[torch.Tensor]) -> Iterable[torch.UntypedStorage]:
        for tensor in tensors:
            try:
                if not nn.parameter.is_lazy(tensor) and tensor.device == self._device:
                    yield tensor.untyped_storage()
            except RuntimeError:  # sparse, or wrapped by torch.func
                continue

    def add(self, tensors: Iterable[torch.Tensor], path: Path) -> None:
        for storage in self._storages(tensors):
            if storage not in self._weights:
                self._savers.setdefault(storage, path)

    def tally(self) -> None:
        """Counts what is still alive. Micro-batches are not held together, so the most stands."""
        held: Counter[str] = Counter()
        for storage, path in self._savers.items():
            for target in set(path):
                held[target.name] += storage.nbytes()
        self._savers.clear()
        self.most_bytes = most_of(self.most_bytes, held)
