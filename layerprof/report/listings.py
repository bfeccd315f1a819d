"""Findings other than rows, in each `--format`."""

from dataclasses import dataclass
from typing import Any

import msgspec

from layerprof.report.formats import as_markdown, as_text, csv_text, printable
from layerprof.report.tables import Table


@dataclass(frozen=True)
class Listing:
    tables: list[Table]  # for people
    records: list[dict[str, Any]]  # for programs
    json_only: tuple[str, ...] = ()

    def printed(self, format: str) -> tuple[str, str]:
        """The text for stdout, and for stderr the sentences that it has no place for."""
        if format in ("table", "markdown"):
            return (as_text if format == "table" else as_markdown)(self.tables), ""
        said = dict.fromkeys(sentence for table in self.tables for sentence in table.sentences)
        aside = "\n".join(map(printable, said))
        if format == "json":
            return msgspec.json.encode(self.records).decode(), aside
        names = [name for first in self.records[:1] for name in first if name not in self.json_only]
        return csv_text([names, *([record[n] for n in names] for record in self.records)]), aside
