"""Turns variants into contenders: copies of a module that share its weights and run backends."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from layerprof.backends.backend import PERFORMS, Backend, is_outgoing, set_forward
from layerprof.backends.plain import use_core
from layerprof.measuring.contender import Contender, Proof
from layerprof.measuring.step import Foreign
from layerprof.measuring.sublayers import SubLayer
from layerprof.measuring.workload import Workload
from layerprof.spec.errors import Unavailable
from layerprof.spec.variants import BACKENDS, OPERATIONS, UserBackend, Variant

PROOFS = "_layerprof_owes"  # by operation; kept on a switched module, so that its copies have them


def _multiply_with(
    module: Any,
    x: Tensor,
    mask: Tensor,
    use_kernels: bool = False,
    *,
    kernel: Callable[..., Tensor],
) -> Tensor:
    return kernel(module, x, mask, is_outgoing(module))


def find_backend(operation: str, name: str) -> Backend:
    entry = BACKENDS[operation][name]
    if not isinstance(entry, UserBackend):
        return resolve_name(entry)
    install = (
        partial(use_core, entry.function)
        if operation == "attn"
        else partial(set_forward, forward=_multiply_with, kernel=entry.function)
    )
    absent = f"no kernel's name matches {entry.kernels!r}"
    proofs = (Proof(name, entry.kernels, absent),) if entry.kernels else ()
    return Backend(install, proofs, needs_gpu=False)


def _detach_forward(path: str, part: nn.Module, copies: dict[int, Any]) -> None:
    """`deepcopy` keeps functions and weak references, which would go on calling the original."""
    forward = vars(part).get("forward")
    if isinstance(forward, FunctionType) and operations_in(part):
        raise Unavailable(
            f"the forward pass of {path or type(part).__name__} was replaced by a function, which "
            "cannot be copied; use a subclass, or functools.partial with the module as an argument"
        )
    if isinstance(forward, partial):  # as in FairScale's checkpoints
        arguments = [
            weakref.ref(copies.get(id(item()), item())) if isinstance(item, weakref.ref) else item
            for item in forward.args
        ]
        part.forward = partial(forward.func, *arguments, **forward.keywords)


def twin(module: nn.Module, backends: Mapping[str, Backend]) -> nn.Module:
    """A copy with the same weights, not copies of them, whose operations run on `backends`."""
    shared: dict[int, Any] = {id(t): t for t in chain(module.parameters(), module.buffers())}
    copied = copy.deepcopy(module, shared)
    for path, part in copied.named_modules():
        _detach_forward(path, part, shared)
    install(copied, backends)
    return copied


def install(module: nn.Module, backends: Mapping[str, Backend]) -> None:
    for operation, backend in backends.items():
        for part in module.modules():
            backend.prepare_block(part)
            if PERFORMS[operation](part):
                backend.install(part)
                vars(part)[PROOFS] = {**vars(part).get(PROOFS, {}), operation: backend.proofs}


def proofs_in(model: nn.Module) -> tuple[Proof, ...]:
    """What shows that each module that was switched runs its kernels."""
    owed: dict[str, Proof] = {}
    for path, module in model.named_modules():
        for proof in chain.from_iterable(vars(module).get(PROOFS, {}).values()):
            layers = *owed.get(proof.subject, proof).layers, SubLayer(path, path, module)
            owed[proof.subject] = replace(proof, layers=layers)
    return tuple(owed.values())


def load_backends(variant: Variant, module: object, no_gpu: str | None) -> dict[str, Backend]:
    """The variant's backends for the operations that `module` has. Raises Unavailable."""
    present, backends = operations_in(module), {}
    for operation, name in variant.backends:
        if operation not in present:
            continue
        backend = find_backend(operation, name)
        try:
            if no_gpu and backend.needs_gpu:
                raise Unavailable(no_gpu)
            backend.load()
        except Unavailable:
            if not backend.optional:
                raise
        else:
            backends[operation] = backend
    needed = [op for op, name in variant.backends if not find_backend(op, name).optional]
    if needed and not backends.keys() & needed:
        wanted = " or ".join(OPERATIONS[operation] for operation in needed)
        raise Unavailable(f"this layer has no {wanted} to replace")
    return backends


def operations_in(function: object) -> list[str]:
    modules = list(function.modules()) if isinstance(function, nn.Module) else []
    return [operation for operation, performs in PERFORMS.items() if any(map(performs, modules))]


def _own_contender(workload: Workload, variant: Variant, no_gpu: str | None) -> Contender:
    function, traits = workload.variants[variant.base], workload.traits_of(variant.base)
    if no_gpu and traits.needs_gpu:
        raise Unavailable(no_gpu)
    if isinstance(function, Foreign) and (variant.compile or variant.graph):
        raise Unavailable(f"{variant.base} runs outside PyTorch, and takes no +compile or +graph")
    traits.load()
    return Contender(variant, function, proofs=() if no_gpu else traits.proofs)


def _contender(workload: Workload, variant: Variant, no_gpu: str | None) -> Contender:
    if no_gpu and variant.graph:
        raise Unavailable(no_gpu)
    if variant.base in workload.variants:
        return _own_contender(workload, variant, no_gpu)
    baseline = workload.baseline
    if not variant.backends:
        if not operations_in(baseline):
            raise Unavailable("the workload has no such variant at this length")
        return Contender(variant, baseline)
    backends = load_backends(variant, baseline, no_gpu)
    assert isinstance(baseline, nn.Module)
    switched = twin(baseline, backends)
    return Contender(variant, switched, proofs=() if no_gpu else proofs_in(switched))


def line_up(
    workload: Workload,
    variants: Sequence[Variant],
    no_gpu: str | None,
    companions: Iterable[Variant] = (),
) -> list[Contender]:
    """`no_gpu` says why the device is not a GPU. `companions` are timed but get no row.

    A compiled variant brings its eager form as a companion, to tell when compiling pays, and
    one whose overhead is measured brings its bare form.
    """
    wanted = [other for v in variants for other in (v.uncompiled, workload.bare_form(v)) if other]
    brought = [other for other in dict.fromkeys(wanted) if other not in variants]
    unreported, contenders = {*companions, *brought}, []
    for variant in [*variants, *brought]:
        try:
            contender = _contender(workload, variant, no_gpu)
        except Unavailable as error:
            contender = Contender(variant, None, str(error))
        contender.companion = variant in unreported
        contenders.append(contender)
    return contenders
