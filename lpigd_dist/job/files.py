"""The formats of data files, each read as one block of the wanted columns."""

import csv
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl

from lpigd_dist.errors import JobError
from lpigd_dist.job.block import Block
from lpigd_dist.job.delimited import read_delimited
from lpigd_dist.job.header import Wanted, locate
from lpigd_dist.job.schema import Dialect
from lpigd_dist.job.workbook import DAMAGED, read_workbook

Reader = Callable[[Path, Wanted, Dialect], Block]

UNREADABLE = (OSError, EOFError, UnicodeError, csv.Error, zlib.error, pl.exceptions.PolarsError)
# These keep deleted and replaced rows in their Parquet files, and say in a log which files still count.
TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def read_parquet(path: Path, wanted: Wanted, dialect: Dialect) -> Block:
    parts = []
    for file in parquet_files(path):
        with scanned(file, path.is_dir(), wanted) as frame:
            parts.append(frame.collect())
    return joined_parts(parts, wanted, 1)


def parquet_files(path: Path) -> list[Path]:
    """A folder's files are read in the order of their names."""
    files = sorted(file for file in path.rglob("*") if _is_part(file.relative_to(path))) if path.is_dir() else [path]
    if not files:
        raise JobError(f"{path} is a folder with no .parquet files. Name a data file, or a folder of Parquet files.")
    if path.is_dir():
        _refuse_logged_table(path, files)
    return files


@contextmanager
def scanned(file: Path, in_folder: bool, wanted: Wanted) -> Iterator[pl.LazyFrame]:
    """The wanted columns, for `joined_parts`. In a folder, `name=value` subfolders give columns."""
    with file.open("rb") as opened:
        frame = pl.scan_parquet(_part_path(file) if in_folder else opened, glob=False, hive_partitioning=in_folder)
        positions, places = locate(wanted, frame.collect_schema().names(), str(file)), _places(wanted)
        yield frame.select(pl.nth(at).alias(places[name]) for name, at in positions.items())


def joined_parts(parts: list[pl.DataFrame], wanted: Wanted, first_row: int) -> Block:
    whole = pl.concat(parts, how="diagonal_relaxed", rechunk=False)
    cells = {name: whole[place] for name, place in _places(wanted).items() if place in whole}
    return Block(cells, first_row + np.arange(len(whole)))


def _places(wanted: Wanted) -> dict[str, str]:
    return {name: str(place) for place, name in enumerate((*wanted.required, *wanted.optional, *wanted.conditions))}


def _refuse_logged_table(path: Path, files: list[Path]) -> None:
    """The folder may be the table, hold it, or be one of its partitions."""
    top = path.resolve()
    for folder in sorted({parent for file in files for parent in (top / file.relative_to(path)).parents}):
        for log, kind in TABLE_LOGS.items():
            if any(folder.glob(log)):
                raise JobError(
                    f"{folder} is a table of {kind}, whose Parquet files still hold deleted rows. Export its current "
                    "rows to one Parquet file, and name that as file in [data]."
                )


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


def read_block(path: Path, wanted: Wanted, dialect: Dialect) -> Block:
    if not path.exists():
        raise JobError(f"There is no data file {path}. In a job file, paths are relative to the job file's folder.")
    reader = reader_for(path)
    if dialect.sheet and reader is not read_workbook:
        raise JobError(f"[data] sheet applies only to a workbook, which {path} is not. Remove it.")
    for key in ("skip_lines", "header"):
        if getattr(dialect, key) and reader is read_parquet:
            raise JobError(f"[data] {key} does not apply to Parquet, which {path} is. Remove it.")
    with reading(path):
        return reader(path, wanted, dialect)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*UNREADABLE, *DAMAGED) as error:
        reason = str(error).partition("\n")[0]
        raise JobError(f"Cannot read {path}: {reason}. Check that it is whole, and what its name says.") from None
