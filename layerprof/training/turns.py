"""In a deep stack the blocks take turns to be watched inside, so that a sampled step costs less.

A round of such steps of one length makes one sample: each block from the step in which it was open,
the time between blocks from one of the steps, and the mean of the round for everything else.
"""

from collections import defaultdict
from collections.abc import Sequence

from layerprof.training.tally import Tally
from layerprof.training.targets import Target
from layerprof.training.timeline import Path

MOST_TURNS = 8
FEWEST_BLOCKS, FEWEST_SUB_LAYERS = 4, 32  # with fewer, a whole sample is cheap enough


class Turns:
    def __init__(self, targets: Sequence[Target]) -> None:
        repeated = {t for t in targets if t.folded.endswith("*") and not t.is_leaf}
        blocks = [t for t in targets if t in repeated and repeated.isdisjoint(t.ancestors)]
        inside = sum(not repeated.isdisjoint(target.ancestors) for target in targets)
        is_deep = len(blocks) >= FEWEST_BLOCKS and inside >= FEWEST_SUB_LAYERS
        self._blocks = frozenset(blocks if is_deep else ())
        self._holders = frozenset(block.ancestors[-1] for block in self._blocks)
        self._turns = turns = min(len(blocks), MOST_TURNS) if is_deep else 1
        self._closed = [self._blocks.difference(blocks[turn::turns]) for turn in range(turns)]
        self._waiting: dict[int | None, dict[frozenset[Target], Tally]] = defaultdict(dict)

    def closed_and_untimed(self, turn: int) -> tuple[frozenset[Target], frozenset[Target]]:
        """With their holder untimed, a run of closed blocks needs no stamp."""
        closed = self._closed[turn % self._turns]
        return closed, (closed | self._holders if turn % self._turns else closed)

    def completed_by(self, tally: Tally) -> Tally | None:
        """A whole sample, or None while some of its turns are still to come."""
        if not tally.closed:
            return tally
        self._waiting[tally.length][tally.closed] = tally
        if len(self._waiting[tally.length]) < self._turns:
            return None
        whole = Tally(tally.length, defaultdict(float), defaultdict(float))
        for part in self._waiting.pop(tally.length).values():
            for path, count in part.calls.items():
                whole.calls[path] += self._share(count, path, part.closed)
            for owner, ms in part.spent.items():
                whole.spent[owner] += self._share(ms, owner[0], part.closed)
        return whole

    def _share(self, amount: float, path: Path, closed: frozenset[Target]) -> float:
        if block := next(filter(self._blocks.__contains__, path), None):
            return amount * (block not in closed)
        if path and path[-1] in self._holders:
            return amount * (closed == self._closed[0])
        return amount / self._turns
