"""The one sheet of a workbook that has the job's columns."""

import zipfile
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers import expat

import fastexcel
import numpy as np
import polars as pl

from lpigd_dist.errors import JobError
from lpigd_dist.job.block import UNUSED_CELLS, Block, blank_rows, label_positions
from lpigd_dist.job.column import blanked
from lpigd_dist.job.header import TITLE_LINES, Wanted, count_matches, locate
from lpigd_dist.job.markup import Markup, column_letters, read_markup
from lpigd_dist.job.schema import Dialect
from lpigd_dist.job.summaries import find_labels
from lpigd_dist.job.validation import listing, suggestion

DAMAGED = (fastexcel.FastExcelError, zipfile.BadZipFile, expat.ExpatError, ElementTree.ParseError)
# fastexcel holds every cell from A1 to a sheet's last row and column, at about 50 bytes each, and aborts the
# process if it cannot. So a sheet may span this many cells, and this many more for each that holds something.
SPAN, SPAN_PER_CELL = 10_000_000, 10


def read_workbook(path: Path, wanted: Wanted, dialect: Dialect) -> Block:
    content = path.read_bytes()  # fastexcel takes only a path in UTF-8
    try:
        markups = read_markup(content, dialect.sheet)
    except (LookupError, ValueError) as error:
        raise zipfile.BadZipFile(f"it is no whole workbook ({str(error)[:200]})") from None
    too_large = {
        name: f"The sheet {name!r} of {path} reaches to {column_letters(each.columns - 1)}{each.rows}, and is nearly "
        "all empty, which is past the limit for reading it. Delete the stray cells in that row and column."
        for name, each in markups.items()
        if each.rows * each.columns > SPAN + SPAN_PER_CELL * each.filled
    }
    if too_large and path.suffix.lower() == ".ods":  # fastexcel reads all its sheets at once
        raise JobError(next(iter(too_large.values())))
    book = fastexcel.read_excel(content)
    if dialect.sheet and dialect.sheet not in book.sheet_names:
        others = suggestion(dialect.sheet, book.sheet_names, "Its sheets are")
        raise JobError(f"{path} has no sheet {dialect.sheet!r}. {others}")
    names = [name for name in ([dialect.sheet] if dialect.sheet else book.sheet_names) if name not in too_large]
    name, line, header = _find_sheet(book, names, wanted, dialect, path, too_large)
    where = f"{path}, sheet {name!r}"
    positions = locate(wanted, header, where)
    return _read_rows(book, name, line, positions, markups.get(name, Markup()), dialect, where, too_large)


def _load(
    book: fastexcel.ExcelReader, name: str, dtype: "fastexcel.DType", rows: int | None = None
) -> tuple[pl.DataFrame, int]:
    """The sheet from its first row and its first used column, and that column's index."""
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, n_rows=rows, dtypes=dtype)
    return sheet.to_polars(), sheet.selected_columns[0].absolute_index if sheet.selected_columns else 0


def _find_sheet(
    book: fastexcel.ExcelReader,
    names: list[str],
    wanted: Wanted,
    dialect: Dialect,
    path: Path,
    too_large: dict[str, str],
) -> tuple[str, int, list[str]]:
    """The sheet's name, the number of its header's row, and the header."""
    tops = {name: _load(book, name, "string", TITLE_LINES)[0] for name in names}
    headers = {name: _find_header(top, wanted, dialect) for name, top in tops.items()}
    complete = [name for name, (score, _, _) in headers.items() if score == len(wanted.required)]
    if dialect.header and not complete:
        complete = [name for name, top in tops.items() if top.width == len(dialect.header)]
        headers = {name: (0, 0, list(dialect.header)) for name in complete}
    if len(complete) > 1:
        raise JobError(f"{path} has the job's columns in the sheets {listing(complete)}. Set sheet in [data] to one.")
    if too_large and not complete:
        raise JobError(next(iter(too_large.values())))
    if not headers:
        count = len(dialect.header)
        raise JobError(f"[data] header has {count} names, but no sheet of {path} has {count} columns. Name each one.")
    name = max(headers, key=lambda name: headers[name][0])
    return name, *headers[name][1:]


def _find_header(text: pl.DataFrame, wanted: Wanted, dialect: Dialect) -> tuple[int, int, list[str]]:
    """The most columns that a row names, the first such row's number, and its cells."""
    rows = enumerate(([cell or "" for cell in row] for row in text.iter_rows()), 1)
    scored = ((count_matches(wanted, row), n, row) for n, row in rows if any(row) and n not in dialect.skip_lines)
    return max(scored, key=lambda entry: entry[0], default=(-1, 0, []))


def _read_rows(
    book: fastexcel.ExcelReader,
    name: str,
    line: int,
    positions: dict[str, int],
    markup: Markup,
    dialect: Dialect,
    where: str,
    too_large: dict[str, str],
) -> Block:
    # Read as text, a number is rounded to 9 decimals. Read as a flag, a text cell is null and a number is not.
    text, offset = _load(book, name, "string")
    columns = text[line:].get_columns()
    is_text = [each.is_null() for each in _load(book, name, "boolean")[0][line:]]
    numbers = _load(book, name, "float")[0][line:].get_columns()
    lines = line + 1 + np.arange(len(columns[0]))
    for column, at in positions.items():
        rows = [row for row in markup.formulas.get(offset + at, ()) if row > line and row not in dialect.skip_lines]
        _refuse_uncalculated(numbers[at], columns[at], np.array(rows, np.intp) - line - 1, line, markup, where, column)
    hidden = np.zeros(line + 1 + len(lines), dtype=bool)
    for rows_hidden in markup.hidden:
        hidden[rows_hidden.start : rows_hidden.stop] = True
    others = [at for at in range(len(columns)) if at not in positions.values()][:UNUSED_CELLS]
    unused = [columns[at].filter(is_text[at]).head(UNUSED_CELLS // len(others)) for at in others]
    block = Block(
        {column: columns[at].alias("") for column, at in positions.items()},
        lines,
        stored={column: blanked(numbers[at], is_text[at]).alias("") for column, at in positions.items()},
        separator=None,
        unused=pl.concat(unused) if unused else None,
        labels=find_labels([columns[at] for at in label_positions(len(columns))], lines),
        hidden=np.flatnonzero(hidden).tolist(),
        warnings=tuple(too_large.values()),
    )
    return block.filter(~blank_rows(columns) & ~block.among(dialect.skip_lines))


def _refuse_uncalculated(
    numbers: pl.Series, text: pl.Series, rows: np.ndarray, line: int, markup: Markup, where: str, column: str
) -> None:
    """A library that writes a formula stores no value for it, or stores 0 and asks for a calculation."""
    inside = rows[rows < len(text)]
    lacking = [*inside[(text.gather(inside).fill_null("") == "").to_numpy()], *rows[rows >= len(text)]]
    if markup.stale and len(inside) and (numbers.gather(inside) == 0).fill_null(False).all():
        lacking = list(inside)
    if lacking:
        raise JobError(
            f"{where}, line {line + 1 + lacking[0]}, column {column!r} holds a formula that was never calculated. "
            "Open the workbook in a spreadsheet program, recalculate it and save it; or write values instead."
        )
