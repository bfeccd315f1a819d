"""The modules and tensors that a callable uses, and changes to them that are always undone."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_DEEPEST = 5
_LARGEST_CONTAINER = 1000


def _reachable_from(value: Any) -> dict[str, Any]:
    if isinstance(value, partial):
        return {"": value.func, **_reachable_from(value.args), **value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__, "": value.__func__}
    if isinstance(value, FunctionType):
        try:
            variables = inspect.getclosurevars(value)
        except ValueError:  # a closure variable that is not bound yet
            return {}
        from_torch = value.__globals__.get("__name__", "").partition(".")[0] == "torch"
        used = {} if from_torch else variables.globals
        defaults = _reachable_from(value.__defaults__) | (value.__kwdefaults__ or {})
        return {**used, **variables.nonlocals, **defaults}
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {str(k): item for k, item in items} if len(value) <= _LARGEST_CONTAINER else {}
    if isinstance(value, type | ModuleType):
        return {}
    return dict(getattr(value, "__dict__", {}))


class Holdings:
    """A module holds itself. A function holds what it closes over, and the globals it names."""

    def __init__(self, *functions: Any) -> None:
        self.roots: list[tuple[str, nn.Module]] = []
        self.tensors: list[tuple[str, Tensor]] = []
        seen: dict[int, Any] = {}
        level = [("", function) for function in functions]
        for _ in range(_DEEPEST):
            deeper: list[tuple[str, Any]] = []
            for name, value in level:
                if id(value) in seen:
                    continue
                seen[id(value)] = value
                if isinstance(value, nn.Module):
                    self.roots.append((name, value))
                elif isinstance(value, Tensor):
                    self.tensors.append((name, value))
                else:
                    deeper.extend(_reachable_from(value).items())
            level = deeper

    @property
    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(module for _, root in self.roots for module in root.modules()))

    def trainable(self) -> dict[str, Tensor]:
        """Every leaf that receives a gradient, by name."""
        names: dict[Tensor, str] = {}
        for prefix, root in self.roots:
            for name, parameter in root.named_parameters(prefix if len(self.roots) > 1 else ""):
                names.setdefault(parameter, name.replace("_orig_mod.", ""))
        for name, tensor in self.tensors:
            names.setdefault(tensor, name)
        return {name: leaf for leaf, name in names.items() if leaf.requires_grad and leaf.is_leaf}

    @contextmanager
    def converted(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Puts converted stand-ins in the place of the weights and buffers.

        The originals keep their values, gradients and hooks, whatever is done to the stand-ins.
        """
        stand_ins: dict[Tensor, Tensor] = {}
        with ExitStack() as undo:
            for module in self.modules:
                tables: list[Any] = [module._parameters, module._buffers]
                for slots in tables:
                    undo.callback(slots.update, dict(slots))
                    for name, original in slots.items():
                        if original is None:
                            continue
                        if original not in stand_ins:
                            stand_ins[original] = _like(original, convert(original.detach()))
                        slots[name] = stand_ins[original]
            # A closure's own tensors have no slot to swap, so their contents are swapped.
            for _, tensor in self.tensors:
                if tensor.is_leaf:
                    undo.callback(_refill, tensor, tensor.data, tensor.grad)
                    _refill(tensor, convert(tensor.data), None)
            yield

    @contextmanager
    def training(self, enabled: bool) -> Iterator[None]:
        with _changed((module, "training", module.training) for module in self.modules):
            for _, root in self.roots:
                root.train(enabled)
            yield

    def dropout_rates(self) -> list[tuple[nn.Module, str]]:
        """The attributes that hold a dropout rate above zero."""
        return [
            (module, name)
            for module in self.modules
            for name, value in vars(module).items()
            if isinstance(value, float)
            and 0 < value < 1
            and ("drop" in name.lower() or "dropout" in type(module).__name__.lower())
        ]

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        with _changed((module, name, 0.0) for module, name in self.dropout_rates()):
            yield


def _like(original: Tensor, data: Tensor) -> Tensor:
    if isinstance(original, nn.Parameter):
        return nn.Parameter(data, original.requires_grad)
    return data


def _refill(tensor: Tensor, data: Tensor, gradient: Tensor | None) -> None:
    tensor.grad = None
    tensor.data = data
    tensor.grad = gradient


@contextmanager
def _changed(changes: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
