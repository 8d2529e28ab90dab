"""The formats of data files, each read as blocks of the wanted columns."""

import csv
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl

from lpigd_dist.errors import JobError
from lpigd_dist.job.delimited import read_delimited
from lpigd_dist.job.header import TITLE_LINES, Block, Wanted, count_matches, locate, pick
from lpigd_dist.job.schema import Dialect
from lpigd_dist.job.validation import listing, suggestion

Reader = Callable[[Path, Wanted, Dialect], Iterator[Block]]

UNREADABLE = (OSError, EOFError, UnicodeError, csv.Error, zlib.error, pl.exceptions.PolarsError)


def read_parquet(path: Path, wanted: Wanted, dialect: Dialect) -> Iterator[Block]:
    """A folder's files are read in the order of their names; `name=value` subfolders give columns."""
    files = sorted(file for file in path.rglob("*") if _is_part(file.relative_to(path))) if path.is_dir() else [path]
    if not files:
        raise JobError(f"{path} is a folder with no .parquet files. Name a data file, or a folder of Parquet files.")
    rows = 0
    for file in files:
        with file.open("rb") as opened:
            source = _part_path(file) if path.is_dir() else opened
            frame = pl.scan_parquet(source, glob=False, hive_partitioning=path.is_dir())
            positions = locate(wanted, frame.collect_schema().names(), str(file))
            cells = frame.select(pl.nth(position).alias(str(position)) for position in positions.values()).collect()
        yield Block(dict(zip(positions, cells, strict=True)), rows + 1 + np.arange(len(cells)))
        rows += len(cells)


def _part_path(file: Path) -> Path:
    """Polars reads the subfolders' columns from a part's path, and takes only a path in UTF-8."""
    try:
        str(file).encode()
    except UnicodeEncodeError:
        raise JobError(f"The path {file} is not UTF-8, as those in a Parquet folder must be. Rename it.") from None
    return file


def _is_part(file: Path) -> bool:
    """Writers keep their metadata and unfinished parts under names that start with _ or a dot."""
    return FORMATS.get(file.suffix.lower()) is read_parquet and not any(part[0] in "._" for part in file.parts)


def read_workbook(path: Path, wanted: Wanted, dialect: Dialect) -> Iterator[Block]:
    book = fastexcel.read_excel(path.read_bytes())  # it takes only a path in UTF-8
    if dialect.sheet and dialect.sheet not in book.sheet_names:
        others = suggestion(dialect.sheet, book.sheet_names, "Its sheets are")
        raise JobError(f"{path} has no sheet {dialect.sheet!r}. {others}")
    names = [dialect.sheet] if dialect.sheet else book.sheet_names
    sheets = {name: _load_sheet(book, name, "string") for name in names}
    headers = {name: _find_header(text, wanted, dialect) for name, text in sheets.items()}
    complete = [name for name, (score, _, _) in headers.items() if score == len(wanted.required)]
    if len(complete) > 1:
        raise JobError(f"{path} has the job's columns in the sheets {listing(complete)}. Set sheet in [data] to one.")
    name = max(names, key=lambda name: headers[name][0])
    _, line, header = headers[name]
    positions = locate(wanted, header, f"{path}, sheet {name!r}")
    cells = _with_exact_numbers(book, name, sheets[name], positions.values(), dialect.decimal)[line:]
    yield pick(cells, line + 1 + np.arange(len(cells)), positions, dialect.skip_lines, str(path))


def _load_sheet(book: fastexcel.ExcelReader, name: str, dtype: "fastexcel.DType") -> pl.DataFrame:
    return book.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype).to_polars()


def _find_header(text: pl.DataFrame, wanted: Wanted, dialect: Dialect) -> tuple[int, int, list[str]]:
    """The most columns that a row names, the first such row's number, and its cells."""
    rows = enumerate(([cell or "" for cell in row] for row in text.head(TITLE_LINES).iter_rows()), 1)
    scored = ((count_matches(wanted, row), n, row) for n, row in rows if any(row) and n not in dialect.skip_lines)
    return max(scored, key=lambda entry: entry[0], default=(-1, 0, []))


def _with_exact_numbers(
    book: fastexcel.ExcelReader, name: str, sheet: pl.DataFrame, positions: Iterable[int], decimal: str
) -> pl.DataFrame:
    """Number cells with every digit and the job's decimal mark. Text cells, such as 007 or 1.200, stay as they are."""
    # Read as text, a number is rounded to 9 decimals. Read as a flag, a text cell is null and a number is not.
    numbers = _load_sheet(book, name, "float")
    flags = numbers if decimal == "." else _load_sheet(book, name, "boolean")
    for position in positions:
        text, number, flag = (frame.to_series(position) for frame in (sheet, numbers, flags))
        rounded = text.cast(pl.Float64, strict=False)
        digits = pl.when(rounded != number).then(number.cast(pl.String)).otherwise(text)
        marked = pl.when(rounded.is_not_null() & flag.is_not_null()).then(digits.str.replace(r"\.", decimal))
        sheet = sheet.with_columns(marked.otherwise(text).alias(text.name))
    return sheet


FORMATS: dict[str, Reader] = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".xls": read_workbook,
    ".ods": read_workbook,
}


def reader_for(path: Path) -> Reader:
    return read_parquet if path.is_dir() else FORMATS.get(path.suffix.lower(), read_delimited)


def read_blocks(path: Path, wanted: Wanted, dialect: Dialect) -> Iterator[Block]:
    if not path.exists():
        raise JobError(f"There is no data file {path}. In a job file, paths are relative to the job file's folder.")
    reader = reader_for(path)
    if dialect.sheet and reader is not read_workbook:
        raise JobError(f"[data] sheet applies only to a workbook, which {path} is not. Remove it.")
    if dialect.skip_lines and reader is read_parquet:
        raise JobError(f"[data] skip_lines does not apply to Parquet, which {path} is. Remove it.")
    try:
        yield from reader(path, wanted, dialect)
    except (*UNREADABLE, fastexcel.FastExcelError) as error:
        reason = str(error).partition("\n")[0]
        raise JobError(f"Cannot read {path}: {reason}. Check that it is whole, and what its name says.") from None
