"""Cells as numbers, categories or labels. An empty cell becomes null; any other that does not fit is an error."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.job.block import Block, Mask
from lpigd_dist.job.column import EMPTY, Column, Origin, blanked, first
from lpigd_dist.job.dates import are_dates, read_dates
from lpigd_dist.job.header import fold_label
from lpigd_dist.job.numbers import NumberReader, censoring, find_mark, written
from lpigd_dist.job.schema import DataTable, DateTable
from lpigd_dist.job.validation import suggestion
from lpigd_dist.job.where import kept_rows
from lpigd_dist.solver.problem import Population


@dataclass(frozen=True)
class Rows:
    """The job's columns in the rows that are kept: floats, with a category as its index and other labels as text."""

    block: Block
    origin: Origin
    warnings: tuple[str, ...] = ()
    censored: dict[str, pl.Series] = field(default_factory=dict)  # see `Problem.censored`
    dates: dict[str, DateTable] = field(default_factory=dict)  # with the origins that were found
    undecided: int = 0  # `where` left out this many rows for an empty cell
    population: Population | None = None  # see `Problem.population`

    def array(self, names: tuple[str, ...]) -> Array:
        """(n, len(names)), NaN where a cell is empty."""
        array = np.empty((len(self.block.lines), len(names)))
        for index, name in enumerate(names):
            array[:, index] = self.block.cells[name].to_numpy() if name in self.block.cells else np.nan
        return array

    def filter(self, keep: Mask, warning: str) -> "Rows":
        censored = {name: sides.filter(keep) for name, sides in self.censored.items()}
        return replace(self, block=self.block.filter(keep), censored=censored, warnings=(*self.warnings, warning))

    def refuse(self, bad: Mask, values: Array, name: str, reason: str) -> None:
        if bad.any():
            row = bad.argmax()
            raise JobError(f"{self.origin.at(self.block.lines[row], name)}: {values[row]:g} {reason}")


def convert(block: Block, data: DataTable, origin: Origin, fitting: bool = True, is_shard: bool = False) -> Rows:
    """The rows that `where` keeps, which in a shard may be none. A decimal mark or a date's origin comes from all."""
    if not len(block.lines):
        raise JobError(f"{origin.name} has no rows. Give at least one measurement.")
    columns = _columns(block, origin)
    numbers = _number_reader(block, columns, data)
    dates = {
        name: read_dates(columns[name], table, data.missing_values)
        for name, table in data.dates.items()
        if name in columns
    }
    keep, warnings, undecided = np.ones(len(block.lines), dtype=bool), list(block.warnings), 0
    if data.where and (fitting or set(data.where_columns) <= set(columns)):
        if absent := [name for name in data.where_columns if name not in columns]:
            raise JobError(
                f"[data] where names {absent[0]!r}, which is no column of {origin.name}. "
                "Put text in 'single quotes', and a name with spaces in \"double quotes\"."
            )
        named = {name: columns[name] for name in data.where_columns}
        keep, undecided = kept_rows(data.where, named, dates, numbers, len(keep))
        warnings += [] if is_shard else about_where(int(keep.sum()), undecided, len(keep), origin, fitting)
    keep = _without_hidden(block, keep, data, origin)
    block, dates = block.filter(keep), {name: each.filter(keep) for name, each in dates.items()}
    cells, censored = {}, {}
    for name, column in _columns(block, origin).items():
        if name in dates and name in data.numeric_columns:
            cells[name] = dates[name].numbers(column)
        elif name in data.categories:
            cells[name] = _categories(column, data)
        elif name in data.numeric_columns:
            cells[name] = _numbers(column, numbers, data)
            if name in data.outputs and (sides := censoring(column)) is not None:
                censored[name] = sides * cells[name].is_not_null()
        elif name == data.observable:
            cells[name] = _labels(column).cast(pl.String)
        elif name in (data.group, *data.per):
            cells[name] = _labels(column)
    found = {name: each.table for name, each in dates.items() if name in cells}
    converted = Block(cells, block.lines, labels=block.labels)
    return Rows(converted, origin, (*warnings, *numbers.warnings.values()), censored, found, undecided)


def _columns(block: Block, origin: Origin) -> dict[str, Column]:
    for name, cells in block.cells.items():
        if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary):
            raise JobError(f"{origin.name}: column {name!r} holds {cells.dtype}. Give one number or label a row.")
    return {
        name: Column(name, cells.alias(""), block.lines, origin, block.stored.get(name))
        for name, cells in block.cells.items()
    }


def _number_reader(block: Block, columns: dict[str, Column], data: DataTable) -> NumberReader:
    names = [name for name in (*data.numeric_columns, *data.where_columns) if name not in data.dates]
    texts = (written(columns[name]) for name in names if name in columns and columns[name].cells.dtype == pl.String)
    mark = data.decimal or find_mark(texts, block.unused)
    return NumberReader(mark, block.separator, data.missing_values, stated=data.decimal is not None)


def about_where(kept: int, undecided: int, rows: int, origin: Origin, fitting: bool) -> list[str]:
    advice = "" if fitting else ' To keep every row, give where = "true".'
    if not kept:
        raise JobError(f"[data] where keeps none of the {rows:,} rows of {origin.name}. Correct it.{advice}")
    if not fitting and kept < rows:
        return [f"The job's where left out {rows - kept:,} of {rows:,} rows.{advice}"]
    return [f"where left out {undecided:,} of {rows:,} rows for an empty cell."] if undecided else []


def _without_hidden(block: Block, keep: Mask, data: DataTable, origin: Origin) -> Mask:
    hidden = block.among(block.hidden) & keep
    if data.hidden_rows == "keep" or not hidden.any():
        return keep
    if data.hidden_rows == "error" or (hidden == keep).all():
        raise JobError(
            f"{origin.name}, line {block.lines[hidden.argmax()]} is hidden or filtered out ({hidden.sum():,} of "
            f'{keep.sum():,} rows are). Set hidden_rows = "drop" in [data] to leave such rows out, or "keep".'
        )
    return keep & ~hidden


def _numbers(column: Column, reader: NumberReader, data: DataTable) -> pl.Series:
    if column.cells.dtype.is_temporal():
        raise JobError(f"{column.origin.name}: column {column.name!r} holds dates or times. {_about_dates(column)}")
    numbers, unreadable = reader.read(column, limits=column.name in data.outputs)
    if (row := first(unreadable)) is not None:
        column.refuse(row, f"is not a number. {_advice(column, row, numbers, reader, data)}")
    if (row := first(numbers.is_infinite())) is not None:
        column.refuse(row, "is not a finite number. Correct the cell, or empty it.")
    return numbers


def _about_dates(column: Column) -> str:
    key = column.name if re.fullmatch(r"[A-Za-z0-9_-]+", column.name) else f'"{column.name}"'
    return f'To count dates or times from the earliest, set dates = {{ {key} = "days" }} in [data], or another unit.'


def _advice(column: Column, row: int, numbers: pl.Series, reader: NumberReader, data: DataTable) -> str:
    cell = str(column.cells[row]).strip()[:100]
    if are_dates(pl.Series([cell]))[0]:
        if numbers.count():
            return f"It is a date or time among numbers, perhaps made so by a spreadsheet. {column.remedy(row)}"
        return _about_dates(column)
    if re.fullmatch(r"[-+]?[\d\s']*[.,\s'][\d\s.,']*\d([eE][-+]?\d+)?", cell):
        source = "decimal in [data]" if reader.stated else "other cells"
        return f'A file has one decimal mark, which by {source} is "{reader.mark or "."}". Correct the cell.'
    if re.match(r"[<>≤≥]=?\s*[-+.\d]", cell) and column.name not in data.outputs:
        return f"Only an output can be censored. {column.remedy(row)}"
    if not numbers.count() and column.name in data.inputs and not re.search(r"\d", cell):
        return (
            f"If the column holds labels, list them in [data]: categories = {{ {column.name} = [...] }}. "
            "If the oracle does not take it, name the inputs without it."
        )
    return column.remedy(row)


def _labels(column: Column) -> pl.Series:
    cells = column.cells
    if cells.dtype.is_numeric():
        return cells.fill_nan(None) if cells.dtype.is_float() else cells
    cells = cells.cast(pl.String)
    if column.stored is not None:  # a workbook's text of a number has only 9 decimals
        rounded = cells.cast(pl.Float64, strict=False) != column.stored
        cells = blanked(cells, rounded).fill_null(column.stored.cast(pl.String))
    return cells.str.strip_chars().str.normalize("NFC").replace("", None)


def _categories(column: Column, data: DataTable) -> pl.Series:
    """A cell is the label that it equals; or the only one that it is but for case and spacing, or as a number."""
    labels, cells = data.categories[column.name], _labels(column).cast(pl.String)
    exact, loose = {label: index for index, label in enumerate(labels)}, defaultdict(list)
    for label, index in exact.items():
        loose[fold_label(label)].append(index)
    only = {spelling: found[0] for spelling, found in loose.items() if len(found) == 1}
    indices = {
        cell: exact[cell] if cell in exact else only.get(fold_label(cell)) for cell in cells.drop_nulls().unique()
    }
    empty = {fold_label(str(code)) for code in (*EMPTY, *(data.missing_values or ()))}
    unknown = [cell for cell, index in indices.items() if index is None and fold_label(cell) not in empty]
    if unknown and (row := first(cells.is_in(unknown))) is not None:
        advice = f"{suggestion(cells[row], labels, 'They are')} Correct the cell, or add it there."
        if "\\x" in cells[row]:
            advice = 'The file is in another encoding. Set it there, such as encoding = "cp1252".'
        column.refuse(row, f"is not among its categories in [data]. {advice}")
    return cells.replace_strict(indices, default=None, return_dtype=pl.Float64)
