"""Turns variants into contenders: copies of a module that share its weights and run backends."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pkgutil import resolve_name
from typing import Any

from torch import Tensor, nn

from layerprof.backends.backend import PERFORMS, Backend, set_forward
from layerprof.backends.plain import is_outgoing, use_core
from layerprof.measuring.contender import Contender, Proof
from layerprof.measuring.step import Foreign
from layerprof.measuring.workload import Workload
from layerprof.spec.errors import Unavailable
from layerprof.spec.variants import BACKENDS, OPERATIONS, UserBackend, Variant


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


def twin(module: nn.Module, backends: Mapping[str, Backend]) -> nn.Module:
    """A copy with the same weights, not copies of them, whose operations run on `backends`."""
    shared: dict[int, Any] = {id(t): t for t in chain(module.parameters(), module.buffers())}
    copied = copy.deepcopy(module, shared)
    for operation, backend in backends.items():
        for part in filter(PERFORMS[operation], copied.modules()):
            backend.install(part)
    return copied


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
    present = operations_in(baseline)
    if not variant.backends:
        if not present:
            raise Unavailable("the workload has no such variant at this length")
        return Contender(variant, baseline)
    backends = {op: find_backend(op, name) for op, name in variant.backends if op in present}
    if not backends or not isinstance(baseline, nn.Module):
        wanted = " or ".join(OPERATIONS[operation] for operation, _ in variant.backends)
        raise Unavailable(f"this layer has no {wanted} to replace")
    for backend in backends.values():
        if no_gpu and backend.needs_gpu:
            raise Unavailable(no_gpu)
        backend.load()
    proofs = () if no_gpu else tuple(chain(*(backend.proofs for backend in backends.values())))
    return Contender(variant, twin(baseline, backends), proofs=proofs)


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
