"""One entry of a config's `exclude`."""

from collections.abc import Mapping
from dataclasses import dataclass

from layerprof.spec.case import Case
from layerprof.spec.catalogue import find_layer
from layerprof.spec.errors import spelling
from layerprof.spec.values import Value
from layerprof.spec.variants import Variant


@dataclass(frozen=True)
class Exclusion:
    """Covers what has one of the listed values on every axis that it names."""

    place: str  # where it was written
    axes: Mapping[str, tuple[Value, ...]]  # by the field of a Case
    options: Mapping[str, Mapping[str, tuple[Value, ...]]]  # by layer; only layers that have them
    variants: frozenset[str]  # spellings; none stands for all

    def covers_case(self, case: Case) -> bool:
        if case.layer not in self.options:
            return False
        if any(getattr(case, name) not in values for name, values in self.axes.items()):
            return False
        options = find_layer(case.layer).with_defaults(case.options)
        return all(options.get(name) in values for name, values in self.options[case.layer].items())

    def covers_variant(self, variant: Variant) -> bool:
        return not self.variants or spelling(variant.name) in self.variants
