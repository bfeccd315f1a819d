"""What `run`, `measure` and `load` return."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, overload

import msgspec

from layerprof.report.formats import FORMATS, as_html
from layerprof.report.tables import tables
from layerprof.results.files import ResultsFile, read_rows
from layerprof.results.row import Row

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class Results(Sequence[Row]):
    """Rows that print as a table with its answer, in a terminal and in a notebook."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = list(rows)

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Results": ...
    def __getitem__(self, index: int | slice) -> "Row | Results":
        return Results(self.rows[index]) if isinstance(index, slice) else self.rows[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Results) and self.rows == other.rows

    def __repr__(self) -> str:
        return FORMATS["table"](self.rows) or "No results."

    def _repr_html_(self) -> str:
        return as_html(tables(self.rows))

    def to_dataframe(self) -> "pandas.DataFrame":
        """One line for each row. Samples, breakdown and environment are nested dicts and lists."""
        import pandas

        return pandas.DataFrame(msgspec.to_builtins(self.rows), columns=Row.__struct_fields__)

    def plot(self) -> "Figure":
        """Time, memory and speed-up against length, as a matplotlib figure."""
        from layerprof.report.charts import chart

        return chart(self.rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a results file, replacing any that is there."""
        with ResultsFile(path, "overwrite") as file:
            file.append(self.rows)


def load(path: str | os.PathLike[str]) -> Results:
    """Reads a results file."""
    return Results(read_rows(path))
