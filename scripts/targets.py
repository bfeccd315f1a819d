"""Prints each figure of a benchmark beside its target, and remembers the misses."""

import sys


class Targets:
    def __init__(self) -> None:
        self.missed = 0

    def hold(self, met: bool, finding: str) -> None:
        self.missed += not met
        print(f"{'ok  ' if met else 'MISS'} {finding}", flush=True)

    def near(self, name: str, value: float | None, expected: float, tolerance: float) -> None:
        off = float("inf") if value is None else value / expected - 1
        self.hold(
            abs(off) <= tolerance, f"{name}: {value or 0:.5g} against {expected:.5g} ({off:+.1%})"
        )

    def exit(self) -> None:
        print(f"{self.missed} targets missed")
        sys.exit(int(bool(self.missed)))
