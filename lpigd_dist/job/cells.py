"""Cells as numbers, categories or labels. An empty cell becomes null; any other that does not fit is an error."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import polars as pl

from lpigd_dist.calls import Indices
from lpigd_dist.errors import JobError
from lpigd_dist.job.header import Block, fold
from lpigd_dist.job.schema import DataTable
from lpigd_dist.job.validation import suggestion

EMPTY = ("", "na", "n/a", "#n/a", "nan", "null")  # what R, pandas, Excel and databases write for no value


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

    def first(self, bad: pl.Series) -> int | None:
        found = bad.arg_true()
        return found[0] if len(found) else None

    def refuse(self, row: int, reason: str) -> NoReturn:
        raise JobError(f"{self.origin.at(self.lines[row], self.name)}: {self.cells[row]!r} {reason}")


def convert(blocks: Iterable[Block], data: DataTable, origin: Origin) -> Block:
    """All the rows: floats, with a category as its index, and text in a column that is only the `group`."""
    frames, lines = [], []
    places = {name: str(place) for place, name in enumerate(data.columns)}
    for block in blocks:
        columns = (Column(name, cells, block.lines, origin) for name, cells in block.cells.items())
        frames.append(pl.DataFrame({places[column.name]: _convert(column, data) for column in columns}))
        lines.append(block.lines)
    if not sum(map(len, lines)):
        raise JobError(f"{origin.name} has no rows. Give at least one measurement.")
    whole = pl.concat(frames, how="diagonal_relaxed", rechunk=False)
    return Block({name: whole[place] for name, place in places.items() if place in whole}, np.concatenate(lines))


def _convert(column: Column, data: DataTable) -> pl.Series:
    name, dtype = column.name, column.cells.dtype
    if dtype.is_nested() or dtype in (pl.Object, pl.Binary):
        raise JobError(f"{column.origin.name}: column {name!r} holds {dtype}. Give one number or label a row.")
    if name in data.categories:
        return _categories(column, data.categories[name])
    if name not in (*data.inputs, *data.trajectory, *data.outputs, *data.sigma_columns):
        return _labels(column.cells)
    if dtype.is_temporal():
        raise JobError(f"{column.origin.name}: column {name!r} holds {dtype}. Convert it to numbers, such as seconds.")
    numbers = column.cells.cast(pl.Float64) if dtype.is_numeric() or dtype == pl.Boolean else _parse(column, data)
    if (row := column.first(numbers.is_infinite())) is not None:
        column.refuse(row, "is not a finite number. Correct the cell, or empty it.")
    return numbers.fill_nan(None)


def _parse(column: Column, data: DataTable) -> pl.Series:
    text = column.cells.cast(pl.String)
    if data.decimal == ",":  # the marks change places, so that a thousands point is refused
        text = text.str.replace_many([",", "."], [".", ","])
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    text = text.str.strip_chars().str.to_lowercase()
    numbers = text.str.replace_many(["−", "d"], ["-", "e"]).cast(pl.Float64, strict=False)  # Fortran's 1.0D+03
    if (row := column.first(numbers.is_null() & ~text.is_in(EMPTY))) is not None:
        column.refuse(row, f"is not a number. {_advice(column, row, numbers, data)}")
    return numbers


def _advice(column: Column, row: int, numbers: pl.Series, data: DataTable) -> str:
    cell, line = str(column.cells[row]).strip(), column.lines[row]
    if data.decimal == "." and re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", cell):
        return 'If the comma is the decimal mark, set decimal = "," in [data]; if it marks thousands, remove it.'
    if re.fullmatch(r"[-+]?\d+([\s.,']\d+)+", cell):
        return (
            f'Write it with no mark between thousands, and with "{data.decimal}" (decimal in [data]) before decimals.'
        )
    if numbers.null_count() == len(numbers) and column.name in data.inputs and not re.search(r"\d", cell):
        return (
            f"If the column holds labels, list them in [data]: categories = {{ {column.name} = [...] }}. "
            "If the oracle does not take it, name the inputs without it."
        )
    if column.origin.unit == "line":
        return f"Correct the cell, or if the line is no measurement, set skip_lines = [{line}] in [data]."
    return "Correct the cell."


def _labels(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_numeric():
        return cells.fill_nan(None) if cells.dtype.is_float() else cells
    return cells.cast(pl.String).str.strip_chars().str.normalize("NFC").replace("", None)


def _categories(column: Column, labels: tuple[str, ...]) -> pl.Series:
    cells = _labels(column.cells).cast(pl.String)
    indices = {cell: _index(cell, labels) for cell in cells.drop_nulls().unique()}
    unknown = [cell for cell, index in indices.items() if index is None and cell.lower() not in EMPTY]
    if unknown and (row := column.first(cells.is_in(unknown))) is not None:
        nearest = suggestion(cells[row], labels, "They are")
        column.refuse(row, f"is not among its categories in [data]. {nearest} Correct the cell, or add it there.")
    return cells.replace_strict(indices, default=None, return_dtype=pl.Float64)


def _index(cell: str, labels: tuple[str, ...]) -> int | None:
    """The label that the cell is; or the only one that it is but for case and spacing, or as a number."""
    if cell in labels:
        return labels.index(cell)
    found = [index for index, label in enumerate(labels) if _loosely(label) == _loosely(cell)]
    return found[0] if len(found) == 1 else None


def _loosely(label: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", fold(label))
