"""What the catalogue says of a layer, before any of its code is loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from layerprof.spec.case import MASKS, PRECISIONS, SOURCES
from layerprof.spec.values import Value


@dataclass(frozen=True)
class Option:
    default: Value
    parse: Callable[[str, object], Value]
    summary: str
    each: tuple[Value, ...] = ()  # if any, all are measured unless --set chooses


@dataclass(frozen=True)
class Layer:
    summary: str
    factory: str  # module:function, called with seq and whichever axes and options it names
    options: Mapping[str, Option] = field(default_factory=dict)
    sources: tuple[str, ...] = SOURCES  # the first that loads is the default
    variants: tuple[str, ...] = ("torch", "cueq-attn", "cueq-mul", "cueq", "fused")  # the defaults
    own_variants: tuple[str, ...] = ()  # where the workload brings its own, and takes no backends
    masks: tuple[str, ...] = MASKS
    batch: int = 1
    precision: str = PRECISIONS[0]
    gpu_lengths: tuple[int, ...] = (128, 256, 384, 512, 768)
    cpu_lengths: tuple[int, ...] = (64, 128)

    def with_defaults(self, options: Mapping[str, Value]) -> dict[str, Value]:
        return {name: option.default for name, option in self.options.items()} | dict(options)
