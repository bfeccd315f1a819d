"""The modules and tensors that a callable uses, and changes to them that are always undone."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from layerprof.spec.errors import UsageError

_DEEPEST = 5
_LARGEST_CONTAINER = 1000


def _names_in(code: CodeType) -> list[str]:
    """With those of its inner functions, such as the lambda that a checkpoint takes."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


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
        names, known = _names_in(value.__code__), value.__globals__
        used = {} if from_torch else {name: known[name] for name in names if name in known}
        # Such as `models.net`, where `models` is a Python module.
        homes = [vars(home) for home in used.values() if isinstance(home, ModuleType)]
        members = {name: home[name] for home in homes for name in names if name in home}
        used = {**used, **{k: v for k, v in members.items() if isinstance(v, nn.Module)}}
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

    def weights(self) -> dict[str, Tensor]:
        """Every parameter, and every leaf of a closure's own, by name."""
        names: dict[Tensor, str] = {}
        for prefix, root in self.roots:
            for name, parameter in root.named_parameters(prefix if len(self.roots) > 1 else ""):
                names.setdefault(parameter, name.replace("_orig_mod.", ""))
        for name, tensor in self.tensors:
            names.setdefault(tensor, name)
        return {name: leaf for leaf, name in names.items() if leaf.is_leaf}

    def trainable(self) -> dict[str, Tensor]:
        return {name: leaf for name, leaf in self.weights().items() if leaf.requires_grad}

    @contextmanager
    def converted(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Puts converted stand-ins in the place of the weights and buffers.

        The originals keep their values and gradients, whatever is done to the stand-ins, and
        whatever a module has cached in the meantime is dropped.
        """
        stand_ins: dict[Tensor, Tensor] = {}
        with ExitStack() as undo:
            for module in self.modules:
                tables: list[Any] = [module._parameters, module._buffers]
                for slots in (vars(module), *tables):
                    undo.callback(_put_back, slots, dict(slots.items()))
                for slots in tables:
                    for name, original in slots.items():
                        if original is None:
                            continue
                        if original not in stand_ins:
                            stand_ins[original] = _stand_in(original, convert)
                            if original.is_leaf:  # out of reach of an optimizer in the step
                                undo.callback(setattr, original, "grad", original.grad)
                                original.grad = None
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


def _stand_in(original: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    if nn.parameter.is_lazy(original):
        raise UsageError("a lazy module has no weights yet; call it once first")
    data = convert(original.detach())
    if not isinstance(original, nn.Parameter) and not original.requires_grad:
        return data
    stand_in = nn.Parameter(data, original.requires_grad)
    for hook in (original._backward_hooks or {}).values() if original.requires_grad else ():
        stand_in.register_hook(hook)
    return stand_in


def _put_back(slots: Any, originals: dict[str, Any]) -> None:
    """Item by item, which is all that the tables of a TorchScript module allow."""
    for name in set(slots.keys()) - originals.keys():
        del slots[name]
    for name, original in originals.items():
        slots[name] = original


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
