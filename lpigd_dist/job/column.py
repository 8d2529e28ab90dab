"""One column as the file holds it, and how messages point at its cells."""

from dataclasses import dataclass
from typing import NoReturn

import polars as pl

from lpigd_dist.calls import Indices
from lpigd_dist.errors import JobError
from lpigd_dist.job.validation import shown

EMPTY = ("", ".", "na", "n/a", "#n/a", "nan", "nat", "null")  # what SAS, R, pandas, Excel and databases write


@dataclass(frozen=True)
class Origin:
    """How messages point at a cell."""

    name: str
    unit: str = "row"  # or "line", in text files and sheets

    def at(self, line: int, column: str) -> str:
        return f"{self.name}, {self.unit} {line}, column {column!r}"


@dataclass(frozen=True)
class Column:
    name: str
    cells: pl.Series
    lines: Indices
    origin: Origin
    stored: pl.Series | None = None  # in a column of text, the cells that are stored as numbers; null elsewhere

    def text(self, codes: tuple[float | str, ...] | None) -> pl.Series:
        """The cells trimmed and in lower case, with null for those that are empty or among the `codes`."""
        text = self.cells.cast(pl.String).str.strip_chars().str.to_lowercase()
        empty = [*EMPTY, *(str(code).strip().lower().removesuffix(".0") for code in codes or ())]
        return blanked(text, text.is_in(empty))

    def place(self, row: int) -> str:
        return f"{self.origin.at(self.lines[row], self.name)}: {shown(self.cells[row])}"

    def refuse(self, row: int, reason: str) -> NoReturn:
        raise JobError(f"{self.place(row)} {reason}")

    def remedy(self, row: int) -> str:
        """What to do about a cell that cannot be read."""
        advice = "Correct the cell, or if it means no value, add it to missing_values in [data]."
        if self.origin.unit == "line":
            advice += f" If the line is no measurement, set skip_lines = [{self.lines[row]}]."
        return advice


def first(found: pl.Series) -> int | None:
    rows = found.arg_true()
    return rows[0] if len(rows) else None


def blanked(cells: pl.Series, where: pl.Series) -> pl.Series:
    return cells.set(where.fill_null(False), None) if where.any() else cells
