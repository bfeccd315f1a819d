"""What a backend is, and which modules it applies to."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn

from layerprof.measuring.contender import Proof
from layerprof.spec.errors import Unavailable, describe


def _has(module: nn.Module, *names: str) -> bool:
    return all(hasattr(module, name) for name in names)


def _is_named(module: nn.Module, word: str) -> bool:
    return any(word in kind.__name__ for kind in type(module).__mro__)


def is_outgoing(module: nn.Module) -> bool:
    """Boltz records a multiplication's direction only in the name of its class."""
    return _is_named(module, "Outgoing")


def _is_called_as_in_boltz(module: nn.Module) -> bool:
    """Protenix's triangle attention has Boltz's parameters, and other arguments."""
    _, *taken = inspect.signature(type(module).forward).parameters.values()
    positional = {p.name for p in taken if p.kind is p.POSITIONAL_OR_KEYWORD}
    return positional <= {"x", "mask", "chunk_size", "use_kernels"}


# Modules are known by Boltz's parameter names, which the built-in block shares.
PERFORMS: dict[str, Callable[[nn.Module], bool]] = {
    "attn": lambda m: (
        (_has(m, "mha", "layer_norm", "linear", "starting") and _is_called_as_in_boltz(m))
        or _has(m, "attention_core")
    ),
    "mul": lambda m: (
        _has(m, "norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
        and (is_outgoing(m) or _is_named(m, "Incoming"))
    ),
    "bias": lambda m: _has(m, "pre_norm_s", "attention") and hasattr(m.attention, "proj_z"),
    # Any MLP may have these names, so its class must say what it is.
    "transition": lambda m: (
        _has(m, "norm", "fc1", "fc2", "fc3") and "Transition" in type(m).__name__
    ),
}


@dataclass(frozen=True)
class Backend:
    """One library's way to run one operation."""

    install: Callable[[Any], None]  # switches one module that performs the operation
    proofs: tuple[Proof, ...] = ()
    load: Callable[[], object] = lambda: None  # raises Unavailable, with the cause and the fix
    needs_gpu: bool = True
    prepare_block: Callable[[Any], None] = lambda module: None  # is offered every module
    optional: bool = False  # where it does not load, its operation stays plain


def set_forward(module: nn.Module, forward: Callable[..., Any], **keywords: Any) -> None:
    """Overrides one instance's forward pass. It still deep-copies, pickles and compiles."""
    module.forward = partial(forward, module, **keywords)


def require(module: str, fix: str) -> Any:
    try:
        return import_module(module)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]
        cause = "is not installed" if missing else f"does not load ({describe(error)})"
        raise Unavailable(f"{module.partition('.')[0]} {cause}; {fix}") from error
