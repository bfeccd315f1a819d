"""Sampled steps, summed in constant memory, and the rows that are read from the sums."""

from collections.abc import Iterator
from functools import partial
from operator import add
from typing import NamedTuple

import msgspec

from layerprof.report.cells import grouped
from layerprof.results.row import MIB, OUTSIDE

MODEL = "(model)"


class Cost(NamedTuple):
    """Times include the module's children, except `self_ms`."""

    calls: float = 0.0
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    recompute_ms: float = 0.0
    self_ms: float = 0.0


_NO_COST = Cost()


def _summed(*costs: Cost) -> Cost:
    return Cost._make(map(sum, zip(*costs, strict=True)))


class Totals(msgspec.Struct):
    """One sampled step, or the sum of several of one length."""

    length: int | None
    step_ms: float
    outside_ms: float
    recompute_ms: float
    costs: dict[str, Cost]
    saved_bytes: dict[str, int] | None  # the most seen; None where memory was not counted
    samples: int = 1
    is_first: bool = True

    def add(self, sample: "Totals") -> None:
        if self.is_first:  # it may have held autotuning or compilation, so the second replaces it
            self.step_ms = self.outside_ms = self.recompute_ms = 0.0
            self.costs, self.samples, self.is_first = {}, 0, False
        self.samples += 1
        self.step_ms += sample.step_ms
        self.outside_ms += sample.outside_ms
        self.recompute_ms += sample.recompute_ms
        for name, cost in sample.costs.items():
            self.costs[name] = Cost._make(map(add, cost, self.costs.get(name, _NO_COST)))
        if sample.saved_bytes is not None:
            self.saved_bytes = most_of(self.saved_bytes, sample.saved_bytes)


def most_of(known: dict[str, int] | None, new: dict[str, int]) -> dict[str, int]:
    known = known or {}
    return known | {name: max(size, known.get(name, 0)) for name, size in new.items()}


class Label(NamedTuple):
    name: str
    folded: str
    is_leaf: bool
    compiled: bool


class ModuleRow(NamedTuple):
    """Means over the sampled steps of one length on one rank."""

    module: str
    calls: float | None
    forward_ms: float | None
    backward_ms: float | None
    recompute_ms: float | None
    total_ms: float
    self_ms: float
    share: float
    saved_mib: float | None
    leaf: bool
    compiled: bool
    length: int | None
    rank: int
    samples: int
    step_ms: float


class RankReport(msgspec.Struct):
    """Everything that one process saw."""

    rank: int = 0
    device: str = ""
    labels: list[Label] = []
    shows_outside: bool = True
    totals: list[Totals] = []
    notes: list[str] = []

    def add(self, sample: Totals) -> None:
        for totals in self.totals:
            if totals.length == sample.length:
                totals.add(sample)
                return
        self.totals.append(sample)
        self.totals.sort(key=lambda totals: totals.length or 0)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def rows(self, totals: Totals, fold: bool = True) -> Iterator[ModuleRow]:
        count, saved = totals.samples, totals.saved_bytes
        step_ms = totals.step_ms / count
        row = partial(
            ModuleRow, length=totals.length, rank=self.rank, samples=count, step_ms=step_ms
        )
        called = (label for label in self.labels if label.name in totals.costs)
        for name, twins in grouped(called, lambda it: it.folded if fold else it.name).items():
            summed = _summed(*(totals.costs[twin.name] for twin in twins))
            calls, forward, backward, recompute, own = (value / count for value in summed)
            total = forward + backward + recompute
            times = forward, backward, recompute, total, own, total / step_ms
            mib = None if saved is None else sum(saved.get(it.name, 0) for it in twins) / MIB
            kind = all(twin.is_leaf for twin in twins), any(twin.compiled for twin in twins)
            yield row(name, calls, *times, mib, *kind)
        if self.shows_outside:
            rest = totals.outside_ms / count
            unsplit = None, None, None, rest, rest, rest / step_ms
            yield row(OUTSIDE, None, *unsplit, saved_mib=None, leaf=False, compiled=False)
