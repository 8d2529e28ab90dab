"""Columns of a table in a solver's output, whose other columns may hold dates or text."""

import csv
import re
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.oracles.output_file import OutputFile
from lpigd_dist.oracles.printed_numbers import is_number, required_number, with_decimal_points
from lpigd_dist.oracles.protocol import CallFailed

Column = int | str  # from 1, or a name in the header

# A row starts with a number or a date, or with the stars that Fortran prints for a number that does not fit.
_NUMBERS_FIRST = r"(?i)^[ \t]*\"?(?:[+-]?(?:\.?\d|(?:nan|inf|infinity)\b)|\*+[ \t,;]+[+-]?\.?\d).*"
_ANY_LINE = r"^.*\S.*"
_ANY_BREAK = re.compile(r"\s*[,;]\s*|\s+")
_WORD = re.compile(r"\"[^\"]*\"|\S+")
_WORD_WITH_UNIT = re.compile(r"(?:\"[^\"]*\"|\S+)(?: (?:\[[^\]]*\]|\([^)]*\)))?")
_DATE = re.compile(r"\d{1,4}-\d\d?-\d{1,4}|\d\d?\.\d\d?\.\d{4}|\d{4}\.\d\d?\.\d\d?")
_CLOCK = re.compile(r"\d\d?:\d\d.*")
# Fields of fixed width run together when they are full, which shifts every later column.
_RUN_TOGETHER = re.compile(r"[-+.\d*][-+.\dedEDqQ*]*[\d*.]|\*")


@dataclass(slots=True)
class _Row:
    cells: list[str]
    separator: str
    is_text: list[bool]  # for each cell

    @property
    def run_together(self) -> list[int]:
        """The places of cells that may hold several numbers."""
        if self.separator != " " or True not in self.is_text:
            return []
        texts = compress(enumerate(self.cells), self.is_text)
        return [i for i, cell in texts if _RUN_TOGETHER.fullmatch(cell) and not _DATE.fullmatch(cell)]

    @property
    def layout(self) -> tuple[object, ...]:
        """What all rows share. Between spaces it is also where the text is, since a sentence has spaces too."""
        return tuple(self.is_text) if self.separator == " " else (self.separator, len(self.cells))


def read_columns(file: OutputFile, columns: Sequence[Column] | None, last_only: bool) -> Array:
    """(rows, columns), or every column for None."""
    names = [column for column in columns or () if isinstance(column, str)]
    rows = _rows_with_numbers_first(file, last_only)
    first = next(rows, None)
    header = _header(file, names, first) if first and names else None
    if columns and (first is None or (names and header is None)):
        first, rows, header = _rows_with_text_first(file, columns, names, first)
    if first is None:
        raise CallFailed("invalid", f"There is no line of numbers in {file.title}.")
    places = _places(columns, header) if columns else [i for i, cell in enumerate(first.cells) if cell]
    rows = _alike(chain([first], rows), file.title)
    values = array("d")
    for row in deque(rows, maxlen=1) if last_only else rows:
        values.extend(_values(row, places, file.title))
    return np.array(values).reshape(-1, len(places))


def _rows_with_numbers_first(file: OutputFile, last_only: bool) -> Iterator[_Row]:
    lines: Iterable[str] = (match[0] for match in file.matches(_NUMBERS_FIRST))
    if not last_only:
        return map(_split, lines)
    rows = [_split(line) for line in deque(lines, maxlen=2)]
    # A last line with text in it may be a remark such as "3 warnings", so it has to look like the one before.
    return iter(rows if rows and any(compress(rows[-1].cells, rows[-1].is_text)) else rows[-1:])


def _rows_with_text_first(
    file: OutputFile, columns: Sequence[Column], names: list[str], other: _Row | None
) -> tuple[_Row | None, Iterator[_Row], list[str] | None]:
    """The first row, the later ones and the header. Only a header or a separator tells such rows from a log."""
    lines = (match[0] for match in file.matches(_ANY_LINE))
    heading = None
    for line in lines:
        if names and all(name in line for name in names):
            heading = line
        elif heading or (not names and any(mark in line.strip() for mark in ",;\t")):
            first = _split(line)
            header = _fitting(heading, names, first) if heading else None
            places = _places(columns, header) if header or not names else None
            if places and _has_numbers(first, places):
                rows = map(_split, lines)
                return (
                    first,
                    (row for row in rows if len(row.cells) == len(first.cells) or _has_numbers(row, places)),
                    header,
                )
    if other:
        raise CallFailed(
            "invalid",
            f"No header of {len(other.cells)} names in {file.title} has {', '.join(map(repr, names))}. "
            "Give the column's number.",
        )
    return None, iter(()), None


def _has_numbers(row: _Row, places: list[int]) -> bool:
    return max(places) < len(row.cells) and not any(row.is_text[place] for place in places)


def _split(line: str) -> _Row:
    line = with_decimal_points(line).strip()
    unquoted = re.sub(r'"[^"]*"', "", line) if '"' in line else line
    separator = ";" if ";" in unquoted else "\t" if "\t" in unquoted else "," if "," in unquoted else " "
    # Numbers alone may be parted in several ways at once, as in "1 2, 3;".
    cells = line.split() if separator == " " else _ANY_BREAK.split(line)
    if all(map(is_number, filter(None, cells))):
        return _Row(cells, separator, [not cell for cell in cells])
    cells = _cells(line, separator)
    return _Row(cells, separator, [not is_number(cell) for cell in cells])


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        cells = _WORD.findall(line)
    elif separator == "\t":
        cells = re.split(r"\s*\t\s*", line)  # several tabs only line the columns up
    elif '"' not in line:
        cells = line.split(separator)
    else:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip().strip("\"'") for cell in cells]


def _header(file: OutputFile, names: list[str], row: _Row) -> list[str] | None:
    """The last line that has these names, and a name for each of the row's cells."""
    headings = (match[0] for match in file.matches(f"^.*{re.escape(names[0])}.*"))
    return next(iter(deque(filter(None, (_fitting(line, names, row) for line in headings)), maxlen=1)), None)


def _fitting(line: str, names: list[str], row: _Row) -> list[str] | None:
    line = line.lstrip("#%! \t").rstrip()
    splits = [_cells(line, mark) for mark in ";\t," if mark in line]
    for words in re.split(r"\s{2,}", line), _WORD_WITH_UNIT.findall(line), _WORD.findall(line):
        splits.append([word.strip("\"'") for word in words])
    clocks = [i for i, cell in enumerate(row.cells) if i and row.separator == " " and _CLOCK.fullmatch(cell)]
    for header in splits:
        if len(clocks) == 1 and len(header) == len(row.cells) - 1:  # one name stands over a date and its time
            header.insert(clocks[0], "")
        # A separator may end the rows and not the header, or the reverse.
        longer, shared = max(header, row.cells, key=len), min(len(header), len(row.cells))
        if not any(longer[shared:]) and all(name in header for name in names):
            return header
    return None


def _places(columns: Sequence[Column], header: list[str] | None) -> list[int]:
    return [column - 1 if isinstance(column, int) else (header or []).index(column) for column in columns]


def _alike(rows: Iterable[_Row], title: str) -> Iterator[_Row]:
    """Rows whose numbers have run together may be shorter. `_values` reads them only as far as is safe."""
    layout = None
    for row in rows:
        if not row.run_together:
            layout = layout or row.layout
            if row.layout != layout:
                raise CallFailed(
                    "invalid",
                    f"The lines of the table in {title} differ in length or in kind, as at "
                    f"{row.separator.join(row.cells)[:200]!r}. Use a `pattern` to pick some.",
                )
        yield row


def _values(row: _Row, places: list[int], title: str) -> list[float]:
    where, last = f"The table in {title}", max(places)
    for place in row.run_together:
        if place <= last:
            required_number(row.cells[place], where)
    if last >= len(row.cells):
        raise CallFailed("invalid", f"{where} has {len(row.cells)} columns, so there is no column {last + 1}.")
    return [required_number(row.cells[place], where) for place in places]
