"""What `--dry-run` prints."""

from dataclasses import dataclass

from msgspec.structs import asdict

from layerprof.report.listings import Listing
from layerprof.report.tables import Table
from layerprof.spec.case import Case

_TEXT = frozenset({"layer", "source", "mode", "precision", "mask", "options", "variant"})


@dataclass(frozen=True)
class Plan:
    cases: list[tuple[Case, str]]  # each with a variant
    excluded: int
    done: int
    idle_rules: list[str]  # where each was written
    out: str
    out_is_taken: bool

    def _sentences(self) -> list[str]:
        count = len(self.cases)
        others = f", {self.excluded:,} excluded" * bool(self.excluded)
        others += f", {self.done:,} done already" * bool(self.done)
        return [
            f"{count:,} case{'s' * (count != 1)} to measure{others}. The rows go to {self.out}.",
            *["That file exists, so the run needs --resume or --overwrite."] * self.out_is_taken,
            *(f"{place}: this entry of exclude matches no case." for place in self.idle_rules),
        ]

    def listing(self) -> Listing:
        records = [asdict(case) | {"variant": variant} for case, variant in self.cases]
        cells = [
            {name: str(value) for name, value in record.items()}
            | {"options": " ".join(f"{k}={v}" for k, v in case.options.items())}
            for record, (case, _) in zip(records, self.cases, strict=True)
        ]
        table = Table.of("Cases", cells or [{}], self._sentences(), _TEXT)
        return Listing([table], records)
