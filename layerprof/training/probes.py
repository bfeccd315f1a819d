"""Routes the calls of watched modules through a recorder, for one step at a time.

A probe sits where `Module.compile` puts its own wrapper. Unlike a forward hook there, it stays
outside compiled code, is left out of copies and pickles of the model, and does not switch off
the fast path of PyTorch's transformer layers. It never touches `forward`.
"""

import inspect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from torch.compiler import is_dynamo_compiling

from layerprof.training.inputs import arguments
from layerprof.training.recorder import Call, Recorder
from layerprof.training.targets import Target, is_compiled, is_compiled_function
from layerprof.training.torch_internals import (
    never_compiled,
    only_callees_compiled,
    under_dynamo,
)


class _Probe:
    def __init__(self, target: Target, probes: "Probes") -> None:
        self.target = target
        self._probes = probes
        self._attributes = vars(target.module)
        self._slot = "_compiled_call_impl"
        self._displaced: Callable[..., Any] | None = None
        self._inner: Callable[..., Any] = target.module._call_impl
        if is_compiled_function(step := self._attributes.get("training_step")):
            # Lightning compiles a model's step as a whole, and reads the step's signature.
            self._slot = "training_step"
            self.__wrapped__ = inspect.unwrap(step)  # type: ignore[arg-type]

    def attach(self) -> None:
        self._displaced = self._attributes.get(self._slot)
        self._inner = self._displaced or self.target.module._call_impl
        self._attributes[self._slot] = self

    def detach(self) -> None:
        if self._attributes.get(self._slot) is self:
            if self._displaced is None:
                del self._attributes[self._slot]
            else:
                self._attributes[self._slot] = self._displaced

    def __reduce__(self) -> tuple[Any, ...]:
        """For modules, such as Lightning's, that would otherwise copy or pickle it."""
        return itemgetter(0), ([self._displaced],)

    @only_callees_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._inner(*args, **kwargs)
        recorder, outputs = self._probes.recorder, None
        if recorder and recorder.is_in_closed_block:  # most calls of a deep stack
            return self._inner(*args, **kwargs)
        call = self._enter(recorder, args, kwargs, under_dynamo())
        try:
            outputs = self._inner(*args, **kwargs)
            return outputs
        finally:
            if recorder and call:
                recorder.leave(call, outputs)

    @never_compiled
    def _enter(
        self, recorder: Recorder | None, args: tuple, kwargs: dict, compiled: bool
    ) -> Call | None:
        if compiled and not self.target.compiled:  # by a wrapper that is not part of the model
            self._probes.treat_as_unit(self.target)
        return recorder.enter(self.target, arguments(args, kwargs)) if recorder else None


class Probes:
    def __init__(self, targets: Sequence[Target]) -> None:
        self.recorder: Recorder | None = None
        self._probes = [_Probe(target, self) for target in targets]

    def attach(self) -> None:
        for target in [probe.target for probe in self._probes if not probe.target.is_leaf]:
            if is_compiled(target.module):  # since the watch began
                self.treat_as_unit(target)
        for probe in self._probes:
            probe.attach()

    def detach(self) -> None:
        self.recorder = None
        for probe in self._probes:
            probe.detach()

    def treat_as_unit(self, unit: Target) -> None:
        unit.compiled = unit.is_leaf = True
        for probe in self._probes:
            if unit in probe.target.ancestors:
                probe.detach()
        self._probes = [probe for probe in self._probes if unit not in probe.target.ancestors]
