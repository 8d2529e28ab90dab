"""Finds a command's outputs in what it printed or wrote."""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.oracles.protocol import CallFailed

# Fortran writes 1.0D+03, and drops the letter when the exponent has three digits: 1.0+100.
_NUMBER = re.compile(
    r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[edq]([+-]?\d+)|(?<=\d)([+-]\d{3}))?|[+-]?(?:nan|inf|infinity)", re.I
)
# A table's lines start with a number, or with the stars that Fortran prints for one that does not fit.
_TABLE_LINE = re.compile(r"(?im)^[ \t]*(?:[+-]?(?:\.?\d|(?:nan|inf|infinity)\b)|\*+[ \t,;]+[+-]?\.?\d).*")
_CELL_BREAK = re.compile(r"\s*[,;]\s*|\s+")
_WORD = re.compile(r"[^\s,;=:()\[\]]+")
# A printed time may fall short of the last row's by this share of it: six digits' rounding.
PRINTED_TIME_ROUNDING = 1e-5


@dataclass(frozen=True)
class Reader:
    """Where one output is: a pattern's matches, a table's column, or else the number on the last line."""

    file: str | None = None  # None: standard output
    pattern: str | None = None
    column: int | str | None = None  # from 1, or a name in the header
    along: int | str | None = None  # the column that holds the solver's own times

    @property
    def source(self) -> str:
        return self.file or "standard output"


def read_outputs(
    outputs: tuple[str, ...], readers: Mapping[str, Reader], text_of: Callable[[str | None], str], times: Array | None
) -> Array:
    """(q,), or (k, q) for a trajectory at `times`. Outputs without a reader are on standard output, in order."""
    found = {name: _read(name, reader, text_of(reader.file), times) for name, reader in readers.items()}
    if rest := [name for name in outputs if name not in readers]:
        found.update(zip(rest, _plain(rest, text_of(None), "standard output", times), strict=True))
    return np.array([found[name] for name in outputs]).T


def number(text: str) -> float | None:
    match = _NUMBER.fullmatch(text.strip())
    if match is None:
        return None
    return float(f"{match[1]}e{match[2] or match[3] or 0}" if match[1] else match[0])


def _read(name: str, reader: Reader, text: str, times: Array | None) -> float | Array:
    if reader.pattern is not None:
        return _matches(name, reader, text, times)
    if reader.column is None:
        return _plain([name], text, reader.source, times)[0]
    table = _table(text, reader.source, last_only=times is None)
    values = _column(table, reader.column, text, reader.source)
    if times is None:
        return values[-1]
    if reader.along is None:
        return _one_for_each_row(values, times, reader.source)
    return _interpolated(times, _column(table, reader.along, text, reader.source), values, reader.source)


def _matches(name: str, reader: Reader, text: str, times: Array | None) -> float | Array:
    found = re.findall(reader.pattern or "", text, re.MULTILINE)
    if not found:
        raise CallFailed("invalid", f"The pattern '{reader.pattern}' for {name} matches nothing in {reader.source}.")
    where = f"The pattern for {name} in {reader.source}"
    if times is None:
        return _cell(found[-1], where)
    return _one_for_each_row(np.array([_cell(cell, where) for cell in found]), times, reader.source)


def _plain(names: list[str], text: str, source: str, times: Array | None) -> Array:
    """One number, or one column, for each name."""
    advice = f"but the job needs {len(names)} ({', '.join(names)}). Use `read` to say where each output is."
    if times is not None:
        table = _one_for_each_row(_table(text, source, last_only=False), times, source)
        if table.shape[1] != len(names):
            raise CallFailed("invalid", f"The table in {source} has {table.shape[1]} columns, {advice}")
        return table.T
    line = text.rstrip().rpartition("\n")[2]
    numbers = [value for value in map(number, _WORD.findall(line)) if value is not None]
    if len(numbers) != len(names):
        raise CallFailed("invalid", f"The last line of {source}, {line[:200]!r}, has {len(numbers)} numbers, {advice}")
    return np.array(numbers)


def _cell(text: str, where: str) -> float:
    value = number(text)
    if value is None:
        raise CallFailed("invalid", f"{where} has {reprlib.repr(text)}, which is not a number.")
    return value


def _cells(line: str) -> list[str]:
    return _CELL_BREAK.split(line.strip().rstrip(",;"))


def _table(text: str, source: str, last_only: bool) -> Array:
    lines = _TABLE_LINE.findall(text)
    if not lines:
        raise CallFailed("invalid", f"There is no line of numbers in {source}.")
    rows = [[_cell(cell, f"The table in {source}") for cell in _cells(line)] for line in lines[-last_only:]]
    if len(set(map(len, rows))) > 1:
        raise CallFailed("invalid", f"The lines of numbers in {source} differ in length. Use a `pattern` to pick some.")
    return np.array(rows)


def _column(table: Array, column: int | str, text: str, source: str) -> Array:
    width = table.shape[1]
    if isinstance(column, int):
        if column > width:
            raise CallFailed("invalid", f"The table in {source} has {width} columns, so there is no column {column}.")
        return table[:, column - 1]
    for line in text.splitlines():
        if column in line:
            header = [cell.strip("\"'") for cell in _cells(line.lstrip("#%! \t"))]
            if column in header and len(header) == width:
                return table[:, header.index(column)]
    raise CallFailed("invalid", f"No header of {width} names in {source} has {column!r}. Give the column's number.")


def _one_for_each_row(values: Array, times: Array, source: str) -> Array:
    if len(values) != len(times):
        raise CallFailed(
            "invalid",
            f"There are {len(values)} values in {source} for a trajectory of {len(times)} rows. "
            "If the solver picks its own steps, name their column with `along` in `read`.",
        )
    return values


def _interpolated(times: Array, steps: Array, values: Array, source: str) -> Array:
    if not (np.diff(steps) >= 0).all():
        raise CallFailed("invalid", f"The `along` column of {source} is not in rising order.")
    slack = PRINTED_TIME_ROUNDING * min(np.abs(times).max(), 100 * np.ptp(times) or np.inf)
    if times.min() < steps[0] - slack or times.max() > steps[-1] + slack:
        raise CallFailed(
            "invalid",
            f"The table in {source} runs from {steps[0]:g} to {steps[-1]:g}, "
            f"but the trajectory from {times.min():g} to {times.max():g}. Did the solver stop early?",
        )
    return np.interp(times, steps, values)
