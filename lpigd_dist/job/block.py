"""The wanted columns of a table, as its file holds them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lpigd_dist.calls import Indices

Mask = NDArray[np.bool_]

UNUSED_CELLS = 10_000  # this many from the top are enough to show the decimal mark


@dataclass(frozen=True)
class Block:
    # By the job's names. No series carries one, as polars would take a name such as ^t$ for a pattern.
    cells: dict[str, pl.Series]
    lines: Indices  # (rows,), what messages call each row
    stored: dict[str, pl.Series] = field(default_factory=dict)  # see `Column.stored`
    separator: str | None = ","  # None in a workbook; numbers outside any file are written as between commas
    unused: pl.Series | None = None  # some text cells of the other columns
    labels: pl.DataFrame | None = None  # see `summaries.find_labels`
    ragged: Mapping[int, int] = field(default_factory=dict)  # by line, its number of cells if that is not `width`
    width: int = 0
    hidden: Collection[int] = ()  # lines
    warnings: tuple[str, ...] = ()

    def filter(self, keep: Mask) -> "Block":
        if keep.all():
            return self
        cells, stored = ({name: each.filter(keep) for name, each in part.items()} for part in (self.cells, self.stored))
        return replace(self, cells=cells, stored=stored, lines=self.lines[keep])

    def among(self, lines: Collection[int]) -> Mask:
        return np.isin(self.lines, np.fromiter(lines, np.intp))


def label_positions(width: int) -> list[int]:
    """The columns in which people name a row of totals."""
    return sorted({0, min(1, width - 1), width - 1})


def blank_rows(columns: Sequence[pl.Series]) -> Mask:
    blank = np.ones(len(columns[0]), dtype=bool)
    for column in columns:
        if blank.any():  # the first column usually settles it
            blank &= ~column.str.contains(r"\S").fill_null(False).to_numpy()
    return blank
