"""A config file and the flags that override it, as a Sweep. Each error names its line."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerprof.spec.case import MASKS, MODES, PRECISIONS, SOURCES
from layerprof.spec.catalogue import LAYERS, find_layer
from layerprof.spec.errors import UsageError, choose, spelling
from layerprof.spec.values import whole_number
from layerprof.spec.variants import parse_variants
from layerprof.sweep.exclusion import Exclusion
from layerprof.sweep.flags import Flags
from layerprof.sweep.request import (
    FLAG_NAMES,
    Sweep,
    assignments,
    axis,
    flag_words,
    one_of,
    parse_layer,
    parse_options,
    variant_text,
)
from layerprof.sweep.sbatch import sbatch_options
from layerprof.sweep.yaml_tree import Node, read_tree

_KEYS = ("layer", "exclude", *FLAG_NAMES)
_SEVERAL = {name for name, kind in Flags.__annotations__.items() if kind == list[str] | None}
_SEVERAL |= {"layer", "exclude"}
_FILES_TO_READ = ("layer", "plugin", "weights")
_MODIFIERS = {"compile": "compile", "cuda_graph": "graph"}
_MERGED_BY_KEY: dict[str, Callable[[Any], dict[str, Any]]] = {
    "set": assignments,
    "sbatch": sbatch_options,
}
_AXES: dict[str, Callable[[str, Any], Any]] = {
    "layer": parse_layer,
    "seq": whole_number,
    "batch": whole_number,
    "mode": one_of(MODES),
    "precision": one_of(PRECISIONS),
    "mask": one_of(MASKS),
    "source": one_of(SOURCES),
}


def _as_keys(error: UsageError) -> str:
    return re.sub(r"^(unknown )?--", r"\1", str(error))


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise node.error(_as_keys(error)) from None


def _beside(folder: Path, node: Node) -> Node:
    """A relative file is looked for beside the config, and then in the current folder."""
    if isinstance(node.value, list):
        return replace(node, value=[_beside(folder, item) for item in node.value])
    if not isinstance(node.value, str) or spelling(node.value) in LAYERS:
        return node
    name, suffix, function = node.value.strip().partition(".py:")
    file = os.path.expanduser(name + suffix.removesuffix(":"))  # noqa: PTH111  it cannot raise
    if not os.path.isabs(file) and os.path.isfile(folder / file):  # noqa: PTH113, PTH117
        file = os.path.relpath((folder / file).resolve())
    return replace(node, value=f"{file}:{function}" if suffix else file)


def _entries(mapping: Node, keys: tuple[str, ...], folder: Path) -> dict[str, Node]:
    if not isinstance(mapping.value, dict):
        raise mapping.error(
            "expected keys with values, as in 'layer: pairformer', with a space after the colon"
        )
    entries = {}
    for typed, node in mapping.value.items():
        with _blaming(node):
            key = choose("key", typed, keys)
        entries[key] = _beside(folder, node) if key in _FILES_TO_READ else node
    return entries


def _value(key: str, node: Node) -> Any:
    if key in (*_AXES, "variant", "device") and key != "layer" and isinstance(node.value, str):
        words = re.split(r"[ ,]+", node.value.strip())
        if len(words) > 1 and "=" not in node.value and node.value.count(" "):
            raise node.error(f"write several values in brackets, as in [{', '.join(words)}]")
    if key in _SEVERAL:
        return node.plain()
    if len(node.items()) != 1:
        both = f"; for both, write variant: [torch, torch+{_MODIFIERS.get(key)}]"
        raise node.error(f"{key} takes one value" + both * (key in _MODIFIERS))
    return node.items()[0].plain()


def _overridden(entries: Mapping[str, Node], flags: Mapping[str, Any]) -> dict[str, Any]:
    merged = {key: _value(key, node) for key, node in entries.items() if node.value is not None}
    if flags.get("resume") or flags.get("overwrite"):
        merged |= {"resume": False, "overwrite": False}
    for key, value in flags.items():
        if key in merged and (parse := _MERGED_BY_KEY.get(key)):
            with _blaming(entries[key]):
                written = parse(merged[key])
            given = parse(value)
            taken = set(map(spelling, given))
            value = {k: v for k, v in written.items() if spelling(k) not in taken} | given
        merged[key] = value
    return merged


def _pieces(node: Node) -> Iterator[tuple[Node, Any]]:
    """Each item of a value with its own line, and then the whole."""
    for item in node.items():
        if isinstance(item.value, dict):
            yield from ((part, {key: part.plain()}) for key, part in item.value.items())
        else:
            yield item, item.plain()
    yield node, node.plain()


def _culprit(
    error: UsageError, entries: Mapping[str, Node], context: dict[str, Any]
) -> Node | None:
    """The piece of the file that gives this error with nothing but `context`."""

    def fails_alike(key: str, value: Any) -> bool:
        try:
            alone = context | {key: value}
            Sweep.from_flags(alone.pop("layer"), alone)
        except UsageError as other:
            return str(other) == str(error)
        return False

    # An error in the context comes back with every key.
    for key in sorted(entries, key=lambda key: (key != "layer", key != "plugin")):
        if fails_alike(key, _value(key, entries[key])):
            pieces = _pieces(entries[key])
            return next((node for node, value in pieces if fails_alike(key, value)), entries[key])
    return None


def _variant_names(sweep: Sweep, node: Node) -> frozenset[str]:
    texts = axis("variant", node.plain(), variant_text)
    own = [name for layer in sweep.layers for name in find_layer(layer).own_variants]
    if any(layer not in LAYERS for layer in sweep.layers):  # only its worker knows their names
        own += [typed.partition("+")[0] for typed in texts if "=" not in typed]
    found = parse_variants(texts, own, True, compile=sweep.compile, graph=sweep.graph)
    return frozenset(spelling(variant.name) for variant in found)


def _exclusion(rule: Node, sweep: Sweep, folder: Path) -> Exclusion:
    if not isinstance(rule.value, dict) or not rule.value:
        raise rule.error("an entry of exclude names axes, as in {variant: torch, seq: 2048}")
    named = {*(n for layer in sweep.layers for n in find_layer(layer).options)}
    named |= {name for options in sweep.options.values() for name in options}
    axes, variants = {}, frozenset[str]()
    options: dict[str, Any] = {layer: {} for layer in sweep.layers}
    for key, node in _entries(rule, (*_AXES, "variant", "set", *sorted(named)), folder).items():
        with _blaming(node):
            if key in _AXES:
                axes[key] = axis(key, node.plain(), _AXES[key])
            elif key == "variant":
                variants = _variant_names(sweep, node)
            else:
                given = assignments(node.plain() if key == "set" else {key: node.plain()})
                options = {
                    layer: options[layer] | found
                    for layer, found in parse_options(sweep.layers, given).items()
                    if layer in options and len(found) == len(given)
                }
    return Exclusion(rule.place, axes, options, variants)


def load_config(path: Path, flags: Mapping[str, Any]) -> Sweep:
    """`flags` holds only those that were given."""
    entries = _entries(read_tree(path), _KEYS, path.parent)
    rules = entries.pop("exclude", None)
    merged = {"out": f"{path.stem}.jsonl"} | _overridden(entries, flags)
    if (layer := merged.pop("layer", None)) is None:
        raise UsageError(f"{path} names no layer; add a line such as 'layer: pairformer'")
    try:
        sweep = Sweep.from_flags(layer, merged)
    except UsageError as error:
        context = {"layer": layer, "out": "-", "plugin": merged.get("plugin")}
        in_force = {k: n for k, n in entries.items() if k not in flags or k in _MERGED_BY_KEY}
        if node := _culprit(error, in_force, context):
            raise node.error(_as_keys(error)) from None
        raise UsageError(f"{path}{' with these flags' * bool(flags)}: {error}") from None
    if sweep.out and os.path.realpath(sweep.out) == os.path.realpath(path):
        raise UsageError(f"{path} is the config; give --out another name")
    written = rules.items() if rules and rules.value is not None else []
    return replace(
        sweep,
        exclusions=tuple(_exclusion(rule, sweep, path.parent) for rule in written),
        command=shlex.join(["layerprof", "sweep", str(path), *flag_words(flags)]),
    )
