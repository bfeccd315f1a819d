"""A Sweep: flags from the command line, a config file or `run`, checked and made uniform."""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any, Literal, TypeVar

from layerprof.report.export import RENDERERS
from layerprof.report.formats import FORMATS
from layerprof.spec.case import MASKS, MODES, PRECISIONS, SOURCES, Settings
from layerprof.spec.catalogue import LAYERS, check_together, find_layer
from layerprof.spec.errors import UsageError, choose, spelling, unknown
from layerprof.spec.settings import read_settings, text, user_path
from layerprof.spec.values import Value, literal, positive_number, switch, whole_number
from layerprof.spec.variants import Variant, parse_variants, with_registered
from layerprof.sweep.exclusion import Exclusion
from layerprof.sweep.flags import Flags
from layerprof.sweep.plugins import parse_plugin, use_plugins
from layerprof.sweep.sbatch import Cluster, sbatch_options

Item = TypeVar("Item")
FLAG_NAMES = tuple(field.name for field in fields(Flags))
MOST_CASES = 100_000
_NOT_PART_OF_A_RERUN = ("out", "resume", "overwrite", "format", "trace")
_WHERE_IT_RAN = ("slurm", "sbatch", "slurm_tasks")


def dashed(name: str) -> str:
    return f"--{spelling(name)}"


def items(value: object) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if several else [value]  # type: ignore[call-overload]


def axis(what: str, value: object, parse: Callable[[str, Any], Item]) -> tuple[Item, ...]:
    """One value or several, without repeats."""
    if not (given := items(value)):
        raise UsageError(f"{what} needs a value")
    return tuple(dict.fromkeys(parse(what, item) for item in given))


def one_of(valid: Iterable[str]) -> Callable[[str, Any], str]:
    return lambda what, value: choose(what, value, valid)


def parse_layer(what: str, value: object) -> str:
    if callable(value):
        raise UsageError(
            'run takes a layer\'s name or "FILE.py:FUNCTION"; layerprof.measure takes a module, a '
            "callable or a Workload"
        )
    name = text(what, value).strip()
    home, colon, function = name.rpartition(":")
    if not colon:
        if name.endswith(".py"):
            raise UsageError(f"name the function too, as in {name}:my_workload")
        return choose(what, name, LAYERS)
    is_module = all(part.isidentifier() for part in home.split("."))
    if not function.isidentifier() or not (is_module or home.endswith(".py")):
        raise UsageError(f"{name!r} is neither FILE.py:FUNCTION nor module:function")
    if home.endswith(".py") and not os.path.isfile(home):  # noqa: PTH113  it never raises
        raise UsageError(f"there is no file {home}")
    return name


def _device(what: str, value: object) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name := spelling(value)):
        raise unknown(what, value, ("cpu", "cuda", "cuda:0"))
    return "cuda:0" if name == "cuda" else name


def variant_text(what: str, value: object) -> str:
    """In a config file or in Python, a mix can also be a mapping."""
    if isinstance(value, Mapping):
        value = ",".join(f"{operation}={backend}" for operation, backend in value.items())
    return text(what, value)


def assignments(value: object) -> dict[str, list[Any]]:
    """`--set` as `KEY=VALUE[,VALUE...]` texts, as a mapping, or as a list of either."""
    pairs: list[tuple[object, object]] = []
    for item in items(value) or [""]:
        if isinstance(item, Mapping):
            pairs += item.items()
        elif isinstance(item, str) and "=" in item:
            key, _, values = item.partition("=")
            pairs.append((key, values.split(",")))
        else:
            raise UsageError(f"--set takes KEY=VALUE, not {item!r}")
    found: dict[str, list[Any]] = {}
    for name, given in pairs:
        if spelling(name) in map(spelling, found):
            raise UsageError(f"--set names {name} twice; write several values as {name}=A,B")
        found[str(name).strip()] = items(given)
    return found


def parse_options(
    layers: Iterable[str], given: Mapping[str, list[Any]]
) -> dict[str, dict[str, tuple[Value, ...]]]:
    """By layer. An option goes to those layers that have it, and some layer must."""
    parsed: dict[str, dict[str, tuple[Value, ...]]] = {layer: {} for layer in layers}
    known = {name: None for layer in parsed for name in find_layer(layer).options}
    for typed, values in given.items():
        for layer, options in parsed.items():
            if layer not in LAYERS:
                options[typed] = axis(f"--set {typed}", values, literal)
            for name, option in find_layer(layer).options.items():
                if spelling(name) == spelling(typed):
                    options[name] = axis(f"--set {name}", values, option.parse)
        if all(layer in LAYERS for layer in parsed):
            if typed == "weights" and typed not in known:
                raise UsageError(f"{next(iter(parsed))} has no weights to load")
            choose("option", typed, known)
    return parsed


@dataclass(frozen=True)
class Sweep:
    """An empty axis takes its default, which can depend on the layer and on the machine."""

    layers: tuple[str, ...]
    lengths: tuple[int, ...]
    variants: tuple[str, ...]
    modes: tuple[str, ...]
    precisions: tuple[str, ...]
    batches: tuple[int, ...]
    masks: tuple[str, ...]
    sources: tuple[str, ...]
    options: Mapping[str, Mapping[str, tuple[Value, ...]]]  # by layer
    devices: tuple[str, ...]
    compile: bool
    graph: bool
    settings: Settings
    timeout: float
    strict: bool
    out: Path | None
    existing: Literal["refuse", "resume", "overwrite"]
    format: str
    command: str
    cluster: Cluster | None
    exclusions: tuple[Exclusion, ...] = ()

    @classmethod
    def from_flags(cls, layer: object, flags: Mapping[str, Any]) -> "Sweep":
        """A flag that is None was not given."""
        flags = {choose("flag", name, FLAG_NAMES): value for name, value in flags.items()}
        flags = {name: value for name, value in flags.items() if value is not None}

        def values(name: str, parse: Callable[[str, Any], Item], *usual: Item) -> tuple[Item, ...]:
            return axis(dashed(name), flags[name], parse) if name in flags else usual

        def enabled(name: str) -> bool:
            return switch(dashed(name), flags.get(name, False))

        layers = axis("layer", layer, parse_layer)
        use_plugins(values("plugin", parse_plugin))
        if "variant" in flags:
            flags["variant"] = values("variant", variant_text)
        options = assignments(flags["set"]) if "set" in flags else {}
        weights = {"weights": list(values("weights", text))} if "weights" in flags else {}
        existing: list[Any] = [name for name in ("resume", "overwrite") if enabled(name)]
        if len(existing) > 1:
            raise UsageError("--resume and --overwrite contradict each other; choose one")
        if enabled("resume") and "out" not in flags:
            raise UsageError("--resume needs --out, the file to complete")
        if enabled("slurm") and "out" not in flags:
            raise UsageError("--slurm needs --out, a file that the cluster's nodes can reach")
        tasks = flags.get("slurm_tasks")
        cluster = Cluster(
            sbatch_options(flags.get("sbatch", [])),
            None if tasks is None else whole_number("--slurm-tasks", tasks, most=1000),
        )
        sweep = cls(
            layers=layers,
            lengths=tuple(sorted(values("seq", whole_number))),
            variants=values("variant", text),
            modes=values("mode", one_of(MODES), MODES[0]),
            precisions=values("precision", one_of(PRECISIONS)),
            batches=values("batch", whole_number),
            masks=values("mask", one_of(MASKS), MASKS[0]),
            sources=values("source", one_of(SOURCES)),
            options=parse_options(layers, assignments([options, weights])),
            devices=values("device", _device),
            compile=enabled("compile"),
            graph=enabled("cuda_graph"),
            settings=read_settings(flags),
            timeout=positive_number("--timeout", flags.get("timeout", 900)),
            strict=enabled("strict"),
            out=user_path("--out", flags["out"]) if "out" in flags else None,
            existing=existing[0] if existing else "refuse",
            format=choose("--format", flags.get("format", "table"), FORMATS),
            command="; ".join(
                shlex.join(["layerprof", name, *flag_words(flags)]) for name in layers
            ),
            cluster=cluster if enabled("slurm") else None,
        )
        sweep._check()
        return sweep

    def variants_of(self, layer: str, own: tuple[str, ...], swappable: bool) -> list[Variant]:
        texts = self.variants or with_registered(find_layer(layer).variants) or own
        return parse_variants(texts, own, swappable, compile=self.compile, graph=self.graph)

    def catalogue_variants(self, layer: str) -> list[Variant]:
        own = LAYERS[layer].own_variants
        return self.variants_of(layer, own, swappable=not own)

    def option_sets(self, layer: str) -> list[dict[str, Value]]:
        """Each combination of the layer's options, without those left at their default."""
        options = find_layer(layer).options.items()
        axes = {name: option.each for name, option in options if option.each}
        usual = {name: option.default for name, option in options if not option.each}
        axes |= self.options[layer]
        return [
            {k: v for k, v in zip(axes, chosen, strict=True) if k not in usual or v != usual[k]}
            for chosen in product(*axes.values())
        ]

    def _check(self) -> None:
        if "cpu" in self.devices and len(self.devices) > 1:
            raise UsageError("--device takes several GPUs, or the CPU alone")
        if self.out and self.out.suffix.lower() in RENDERERS:
            raise UsageError(
                f"--out saves results, as in run.jsonl; `layerprof report` makes a "
                f"{self.out.suffix} file from those"
            )
        count = 0
        for name in self.layers:
            layer = find_layer(name)
            axes = [
                self.lengths or layer.gpu_lengths,
                self.catalogue_variants(name) if name in LAYERS else self.variants,
                *(self.modes, self.precisions, self.batches, self.masks, self.sources),
                *self.options[name].values(),
            ]
            count += math.prod(len(values) or 1 for values in axes)
            for flag, given, valid in (
                ("--source", self.sources, layer.sources),
                ("--mask", self.masks, layer.masks),
            ):
                if unsupported := [value for value in given if value not in valid]:
                    raise UsageError(f"{name} has no {flag} {unsupported[0]}")
        if count > MOST_CASES:
            raise UsageError(f"that is {count:,} cases, and the limit is {MOST_CASES:,}")
        for name in self.layers:
            for options in self.option_sets(name) if name in LAYERS else ():
                check_together(LAYERS[name].with_defaults(options))


def flag_words(flags: Mapping[str, Any]) -> list[str]:
    """The flags of a command line that measures the same again."""
    words = []
    for name, value in flags.items():
        if name == "set":
            options = assignments(value)
            words += ["--set", *(f"{k}={','.join(map(str, v))}" for k, v in options.items())]
        elif name in _NOT_PART_OF_A_RERUN + _WHERE_IT_RAN:
            continue
        elif Flags.__annotations__[name] == bool | None:
            words += [dashed(name) + "=false" * (not switch(dashed(name), value))]
        else:
            words += [dashed(name), *map(str, items(value))]
    return words
