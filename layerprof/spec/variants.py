"""A variant says which backend runs each operation, and whether the step is compiled or graphed."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from layerprof.spec.errors import UsageError, choose, spelling, unknown

PLAIN = "torch"
OPERATIONS = {
    "attn": "triangle attention",
    "mul": "triangle multiplication",
    "bias": "pair-bias attention",
    "transition": "transition",
}


@dataclass(frozen=True)
class UserBackend:
    function: Callable[..., Any]
    kernels: str | None


# Operation -> backend name -> where its Backend is defined. They load only when they are used.
BACKENDS: dict[str, dict[str, str | UserBackend]] = {
    "attn": {
        "cueq": "layerprof.backends.cueq:ATTENTION",
        "cueq-tuned": "layerprof.backends.cueq:TUNED_ATTENTION",
        "fused": "layerprof.backends.fused:ATTENTION",
        "sdpa": "layerprof.backends.sdpa:ATTENTION",
        "trifast": "layerprof.backends.trifast:ATTENTION",
    },
    "mul": {
        "cueq": "layerprof.backends.cueq:MULTIPLICATION",
        "cueq-tuned": "layerprof.backends.cueq:TUNED_MULTIPLICATION",
        "best": "layerprof.backends.cueq:BEST_MULTIPLICATION",
        "fused": "layerprof.backends.fused:MULTIPLICATION",
    },
    "bias": {
        "cueq-tuned": "layerprof.backends.cueq:TUNED_PAIR_BIAS",
        "best": "layerprof.backends.cueq:BEST_PAIR_BIAS",
        "fused": "layerprof.backends.fused:PAIR_BIAS",
    },
    "transition": {"fused": "layerprof.backends.fused:TRANSITION"},
}


@dataclass(frozen=True)
class Preset:
    summary: str
    backends: dict[str, str]
    whole_block: bool = False  # it switches whatever a layer has, and so says nothing of the layer


PRESETS = {
    PLAIN: Preset("plain PyTorch", {}),
    "cueq-attn": Preset("cuEquivariance triangle attention, as Boltz calls it", {"attn": "cueq"}),
    "cueq-mul": Preset("cuEquivariance multiplication, as Boltz calls it", {"mul": "cueq"}),
    "cueq": Preset("both, as Boltz runs with use_kernels=True", {"attn": "cueq", "mul": "cueq"}),
    "cueq-tuned": Preset(
        "cuEquivariance at its fastest: bf16 multiplication, pair-bias attention, no graph breaks",
        dict.fromkeys(("attn", "mul", "bias"), "cueq-tuned"),
        whole_block=True,
    ),
    "sdpa": Preset("triangle attention through scaled_dot_product_attention", {"attn": "sdpa"}),
    "trifast": Preset("triangle attention through trifast", {"attn": "trifast"}),
    "fused": Preset(
        "layerprof's own Triton kernels", dict.fromkeys(OPERATIONS, "fused"), whole_block=True
    ),
}
MODIFIERS = ("compile", "graph")


@dataclass(frozen=True)
class Variant:
    base: str
    backends: tuple[tuple[str, str], ...] = ()  # (operation, backend); none for a workload's own
    compile: bool = False
    graph: bool = False

    @property
    def name(self) -> str:
        return self.base + "+compile" * self.compile + "+graph" * self.graph

    @property
    def uncompiled(self) -> "Variant":
        return replace(self, compile=False)


def _parse_mix(text: str) -> Variant:
    backends: dict[str, str] = {}
    for assignment in text.split(","):
        typed_operation, _, backend = assignment.partition("=")
        operation = choose("operation", typed_operation, OPERATIONS)
        if operation in backends:
            raise UsageError(f"variant {text!r} names {operation} twice")
        backends[operation] = choose(f"{operation} backend", backend, [PLAIN, *BACKENDS[operation]])
    chosen = [(operation, backends[operation]) for operation in OPERATIONS if operation in backends]
    name = ",".join(f"{operation}={backend}" for operation, backend in chosen)
    return Variant(name, tuple(pair for pair in chosen if pair[1] != PLAIN))


def parse_variant(text: str, own: Collection[str] = (), swappable: bool = True) -> Variant:
    """`own` are the workload's own variants. Backends apply only where it is `swappable`."""
    if text in own:
        return Variant(text)
    head, *tail = text.split("+")
    modifiers = {choose("modifier", modifier, MODIFIERS) for modifier in tail}
    if swappable and "=" in head and head not in own:
        variant = _parse_mix(head)
    else:
        name = choose("variant", head, [*own, *(PRESETS if swappable else ())])
        variant = Variant(name, () if name in own else tuple(PRESETS[name].backends.items()))
    return replace(variant, compile="compile" in modifiers, graph="graph" in modifiers)


def parse_variants(
    texts: Iterable[str], own: Collection[str], swappable: bool, *, compile: bool, graph: bool
) -> list[Variant]:
    """Distinct variants in the order given, with `--compile` and `--cuda-graph` applied."""
    parsed = [parse_variant(text, own, swappable) for text in texts]
    changed = (replace(v, compile=v.compile or compile, graph=v.graph or graph) for v in parsed)
    return list(dict.fromkeys(changed))


def register_backend(
    name: str, operation: str, function: Callable[..., Any], *, kernels: str | None = None
) -> None:
    """Adds a kernel for one operation, as the variant `name` and for mixes such as `attn=name`.

    For `attn`, `function(q, k, v, bias, mask)` returns the attention's output. q, k and v are
    [B, N, H, N, D] and not scaled, bias is [B, 1, H, N, N], and mask is [B, N, 1, 1, N], true
    where a key counts. For `mul`, `function(module, z, mask, outgoing)` returns the update.

    `kernels` is a regular expression. On a GPU, a row is `fallback` unless it matches the name of
    a kernel that was launched.
    """
    operation = spelling(operation)
    if operation not in ("attn", "mul"):
        raise unknown("operation", operation, ("attn", "mul"))
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise UsageError(f"a backend's name has letters, digits, '.', '_' and '-', unlike {name!r}")
    if name in PRESETS and name not in {taken for _, taken in user_backends()}:
        raise UsageError(f"{name!r} is one of layerprof's own variants; choose another name")
    if not callable(function):
        raise UsageError(f"the backend {name!r} needs a function, not {function!r}")
    try:
        re.compile(kernels or "")
    except (re.error, TypeError):
        raise UsageError(f"kernels takes a regular expression, unlike {kernels!r}") from None
    set_backend(name, operation, UserBackend(function, kernels))


def set_backend(name: str, operation: str, backend: UserBackend | None) -> None:
    """None removes it. The variant `name` runs every operation that has a backend so named."""
    if backend:
        BACKENDS[operation][name] = backend
    else:
        del BACKENDS[operation][name]
    if backends := {known: name for known, taken in user_backends() if taken == name}:
        PRESETS[name] = Preset("registered with register_backend", backends)
    else:
        del PRESETS[name]


def operations_switched(defaults: Iterable[str]) -> set[str]:
    """By a layer's default variants."""
    presets = (PRESETS[name] for name in defaults if name in PRESETS)
    return {op for preset in presets if not preset.whole_block for op in preset.backends}


def with_registered(defaults: tuple[str, ...]) -> tuple[str, ...]:
    """A layer's default variants, and the registered ones for the operations that those switch."""
    switched = operations_switched(defaults)
    return *defaults, *(name for operation, name in user_backends() if operation in switched)


def user_backends() -> dict[tuple[str, str], UserBackend]:
    return {
        (operation, name): backend
        for operation, named in BACKENDS.items()
        for name, backend in named.items()
        if isinstance(backend, UserBackend)
    }
