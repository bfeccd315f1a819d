"""The installed Boltz's own classes."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from layerprof.backends.backend import require, set_forward

_FIX = "pip install boltz==2.2.1 (it needs Python 3.12 or older)"


def boltz_module(name: str = "layers.pairformer") -> Any:
    return require(f"boltz.model.{name}", _FIX)


def build(path: str, *args: Any, **keywords: Any) -> nn.Module:
    """A new instance of `boltz.model.<path>`, whose weights are yet to be given values."""
    module, _, name = path.rpartition(".")
    # Boltz draws its initial weights through SciPy, which takes 0.4 s a block.
    initialize = boltz_module("layers.initialize")
    with patch.object(initialize, "trunc_normal_init_", lambda *_, **__: None):
        return getattr(boltz_module(module), name)(*args, **keywords)


def _cast_to_weights(norm: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(norm.weight.dtype)


def for_weights(half: bool, module: nn.Module, glue: Callable[..., Any] | None = None) -> nn.Module:
    """Lets a module run with 16-bit weights, if they are `half`.

    Boltz turns some activations to fp32, which a LayerNorm with such weights refuses. Its blocks
    also promote their streams to fp32, so `glue` then joins the sub-layers, which are kept.
    """
    if not half:
        return module
    if glue:
        set_forward(module, glue)
    for part in module.modules():
        if isinstance(part, nn.LayerNorm) and part.weight is not None:
            part.register_forward_pre_hook(_cast_to_weights)
    return module
