"""The installed Boltz's own classes."""

import copy
from functools import cache
from typing import Any

from torch import Tensor, nn

from layerprof.backends.backend import require

_FIX = "pip install boltz==2.2.1 (it needs Python 3.12 or older)"


def boltz_module(name: str = "layers.pairformer") -> Any:
    return require(f"boltz.model.{name}", _FIX)


@cache
def _template(path: str, args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> nn.Module:
    module, _, name = path.rpartition(".")
    return getattr(boltz_module(module), name)(*args, **dict(keywords))


def build(path: str, *args: Any, **keywords: Any) -> nn.Module:
    """A new instance of `boltz.model.<path>`. It is a copy: initialising a block takes 0.4 s."""
    return copy.deepcopy(_template(path, args, tuple(keywords.items())))


def _cast_to_weights(norm: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(norm.weight.dtype)


def allow_half_weights(module: nn.Module) -> None:
    """Boltz turns some activations to fp32, which a LayerNorm with 16-bit weights refuses."""
    for part in module.modules():
        if isinstance(part, nn.LayerNorm) and part.weight is not None:
            part.register_forward_pre_hook(_cast_to_weights)
