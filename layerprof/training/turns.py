"""In a deep stack the blocks take turns to be watched inside, so that a sampled step costs less.

Three such steps of one length make one sample: each block from the step in which it was open, and
the mean of the three for everything else.
"""

from collections import defaultdict
from collections.abc import Sequence

from layerprof.training.tally import Tally
from layerprof.training.targets import Target
from layerprof.training.timeline import Path

TURNS = 3
FEWEST_SUB_LAYERS = 32  # with fewer, a whole sample is cheap enough


class Turns:
    def __init__(self, targets: Sequence[Target]) -> None:
        repeated = {t for t in targets if t.folded.endswith("*") and not t.is_leaf}
        # The first stays open: finding where backward ends would mean searching all of it.
        blocks = [t for t in targets if t in repeated and repeated.isdisjoint(t.ancestors)][1:]
        inside = sum(not repeated.isdisjoint(target.ancestors) for target in targets)
        is_deep = len(blocks) >= TURNS and inside >= FEWEST_SUB_LAYERS
        self._blocks = frozenset(blocks if is_deep else ())
        self._closed = [self._blocks.difference(blocks[turn::TURNS]) for turn in range(TURNS)]
        self._waiting: dict[int | None, dict[frozenset[Target], Tally]] = defaultdict(dict)

    def closed_on(self, turn: int) -> frozenset[Target]:
        return self._closed[turn % TURNS]

    def completed_by(self, tally: Tally) -> Tally | None:
        """A whole sample, or None while some of its turns are still to come."""
        if not tally.closed:
            return tally
        self._waiting[tally.length][tally.closed] = tally
        if len(self._waiting[tally.length]) < TURNS:
            return None
        whole = Tally(tally.length, defaultdict(float), defaultdict(float))
        for part in self._waiting.pop(tally.length).values():
            for path, count in part.calls.items():
                whole.calls[path] += self._share(count, path, part.closed)
            for owner, ms in part.spent.items():
                whole.spent[owner] += self._share(ms, owner[0], part.closed)
        return whole

    def _share(self, amount: float, path: Path, closed: frozenset[Target]) -> float:
        block = next(filter(self._blocks.__contains__, path), None)
        return amount / TURNS if block is None else amount * (block not in closed)
