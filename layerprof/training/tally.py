"""One sampled step by path of calls, and its sums by module."""

from collections import defaultdict
from typing import NamedTuple

from layerprof.training.targets import Target
from layerprof.training.timeline import Owner, Path, Phase
from layerprof.training.totals import Cost, Totals


class Tally(NamedTuple):
    length: int | None
    calls: dict[Path, float]
    spent: dict[Owner, float]  # ms
    saved_bytes: dict[str, int] | None = None
    closed: frozenset[Target] = frozenset()  # blocks whose insides were not watched

    def totals(self) -> Totals:
        costs: dict[Target, list[float]] = defaultdict([0.0 for _ in Cost._fields].copy)
        for path, count in self.calls.items():
            costs[path[-1]][0] += count
        spent = self.spent.items()
        for (path, phase), ms in spent:
            for target in set(path):
                costs[target][1 + phase] += ms
            if path:
                costs[path[-1]][-1] += ms
        return Totals(
            self.length,
            step_ms=sum(self.spent.values()),
            outside_ms=sum(ms for (path, _), ms in spent if not path),
            recompute_ms=sum(ms for (_, phase), ms in spent if phase is Phase.RECOMPUTE),
            costs={target.name: Cost(*cost) for target, cost in costs.items()},
            saved_bytes=self.saved_bytes,
        )
