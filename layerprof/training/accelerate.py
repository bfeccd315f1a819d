"""`layerprof.accelerate`: switches a live model's operations to a variant's backends, in place."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from layerprof.backends.backend import PERFORMS
from layerprof.backends.swapping import PROOFS, install, load_backends, operations_in, twin
from layerprof.report.cells import listing
from layerprof.spec.errors import Unavailable, UsageError
from layerprof.spec.variants import OPERATIONS, PLAIN, parse_variant

_SWITCHED = ("forward", "adds_residual", "attention_core", PROOFS)
_FOUND = "_before_layerprof"  # what those held; kept on the module, so that its copies have it


@dataclass(frozen=True)
class Changes:
    """What `accelerate` did. It prints as a sentence."""

    modules: dict[str, tuple[str, str]]  # path -> (operation, backend)

    def __repr__(self) -> str:
        counts = Counter(self.modules.values())
        said = [f"{n} x {OPERATIONS[op]} to {name}" for (op, name), n in counts.items()]
        return f"Switched {listing(said)}." if said else "Nothing needed switching."


def _switchable(module: nn.Module) -> dict[str, object]:
    return {name: vars(module)[name] for name in _SWITCHED if name in vars(module)}


def _restore(model: nn.Module) -> list[nn.Module]:
    restored = [module for module in model.modules() if _FOUND in vars(module)]
    for module in restored:
        attributes = vars(module)
        for name in _SWITCHED:
            attributes.pop(name, None)
        attributes.update(attributes.pop(_FOUND))
    return restored


def is_switched(model: nn.Module) -> bool:
    return any(_FOUND in vars(module) for module in model.modules())


def unswitched(model: nn.Module) -> nn.Module:
    """A plain copy that shares the model's weights."""
    _restore(plain := twin(model, {}))
    return plain


def accelerate(model: nn.Module, variant: str = "fused") -> Changes:
    """Runs every matching module of a Boltz model, or of the built-in block, on `variant`.

    `"torch"` restores the model. Parameters, `state_dict` keys and optimizers are untouched, and
    the model still deep-copies and pickles. If it raises `UsageError`, nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    chosen = parse_variant(variant)
    if chosen.compile or chosen.graph:
        raise UsageError("accelerate only switches kernels; call torch.compile on the model after")
    if not operations_in(model):
        raise UsageError(f"{type(model).__name__} has no module with Boltz's parameter names")
    no_gpu = None if torch.cuda.is_available() else "it needs an NVIDIA GPU"
    try:
        backends = load_backends(chosen, model, no_gpu) if chosen.backends else {}
    except Unavailable as error:
        raise UsageError(f"cannot switch to {chosen.name}: {error}") from error
    restored = set(_restore(model))
    before = {module: _switchable(module) for module in model.modules()}
    install(model, backends)
    for module, found in before.items():
        if _switchable(module) != found:
            vars(module)[_FOUND] = found
    names = dict(chosen.backends)
    return Changes(
        {
            path: (operation, names[operation] if operation in backends else PLAIN)
            for path, module in model.named_modules()
            for operation, performs in PERFORMS.items()
            if performs(module) and (operation in backends or module in restored)
        }
    )
