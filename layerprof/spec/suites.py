"""The catalogue's entries for workloads beyond proteins."""

from layerprof.spec.layer import Layer

SUITES: dict[str, Layer] = {}
