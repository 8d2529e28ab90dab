"""A long Parquet table as shards, each of which is read again in every pass by whoever works on it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from lpigd_dist.errors import JobError
from lpigd_dist.job.block import Block
from lpigd_dist.job.cells import Rows, about_where, convert
from lpigd_dist.job.column import Origin
from lpigd_dist.job.files import joined_parts, parquet_files, read_parquet, reader_for, reading, scanned
from lpigd_dist.job.header import wanted_by
from lpigd_dist.job.rows import about_missing, make_problem, read_file, spoilt_rows, without_missing
from lpigd_dist.job.schema import DataTable
from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.streaming import table
from lpigd_dist.streaming.table import NeedsEveryRow, Table, can_stream, joined

FEWEST_ROWS = 2**22  # Fewer take little memory, and are quicker to read once.
NUMBER = re.compile(r"[-+−]?[\d.,\s'’]*\d[\d.,\s'’]*([eEdD][-+]?\d+)?\s*")


@dataclass(frozen=True)
class ParquetShard:
    path: Path  # This is the table's file or folder.
    data: DataTable
    pieces: tuple[tuple[Path, int, int], ...]  # Each is a file, and the start and the length of some rows in it.
    first_row: int
    checksum: int = 0

    def read(self) -> Problem:
        from lpigd_dist.streaming.survey import checksum

        problem = make_problem(self.rows()[0], self.data, ())
        if checksum(problem) != self.checksum:
            raise JobError(f"{self.pieces[0][0]} has changed during the fit. Run it again once the table is complete.")
        return problem

    def rows(self) -> tuple[Rows, int, str]:
        """The rows of use; how many more `where` keeps that have an empty cell; and the first such cell."""
        wanted, parts = wanted_by(self.data, True), []
        with reading(self.path):
            for file, start, length in self.pieces:
                with scanned(file, file != self.path, wanted) as frame:
                    parts.append(frame.slice(start, length).collect())
        block = joined_parts(parts, wanted, self.first_row)
        _refuse_text(block, self.data)
        rows = convert(block, self.data, Origin(str(self.path)), is_shard=True)
        spoilt, place = spoilt_rows(rows, self.data, True)
        return replace(rows, block=rows.block.filter(~spoilt)), int(spoilt.sum()), place


def _refuse_text(block: Block, data: DataTable) -> None:
    """Only all the cells together show which decimal mark numbers have, if they are stored as text."""
    for name, cells in block.cells.items():
        if cells.dtype in (pl.String, pl.Categorical, pl.Enum) and (
            name in data.numeric_columns
            or (name in data.where_columns and any(map(NUMBER.fullmatch, cells.drop_nulls().unique())))
        ):
            raise NeedsEveryRow(f"the column {name!r} holds numbers as text")


class TableReader:
    """It reads a job's rows, or only a sample of them if the rest can be streamed from `table`."""

    def __init__(self, path: Path, method: Method) -> None:
        self._path, self._method = path, method
        self.table: Table | None = None

    def read(self, data: DataTable) -> Rows:
        shards = list(self._shards(data)) if self._suits(data) else []
        if (count := sum(length for shard in shards for *_, length in shard.pieces)) > FEWEST_ROWS:
            try:
                return self._surveyed(shards, count, data)
            except NeedsEveryRow:
                pass
        return without_missing(read_file(self._path, data), data)

    def _suits(self, data: DataTable) -> bool:
        unusual = data.along, data.group, data.per, data.dates, data.sheet, data.skip_lines, data.header
        is_plain = bool(data.outputs) and not any(unusual) and data.failed_rows != "drop"
        return is_plain and can_stream(self._method) and self._path.exists() and reader_for(self._path) is read_parquet

    def _shards(self, data: DataTable) -> Iterator[ParquetShard]:
        """Long files are cut, and short ones are joined."""
        pieces: list[tuple[Path, int, int]] = []
        first = end = 1
        with reading(self._path):
            for file in parquet_files(self._path):
                with scanned(file, file != self._path, wanted_by(data, True)) as frame:
                    count = frame.select(pl.len()).collect().item()
                size = -(-count // -(-count // table.SHARD_ROWS)) if count else 1
                for start in range(0, count, size):
                    length = min(size, count - start)
                    if end - first + length > table.SHARD_ROWS:
                        yield ParquetShard(self._path, data, tuple(pieces), first)
                        pieces, first = [], end
                    pieces.append((file, start, length))
                    end += length
        if pieces:
            yield ParquetShard(self._path, data, tuple(pieces), first)

    def _surveyed(self, shards: list[ParquetShard], count: int, data: DataTable) -> Rows:
        from lpigd_dist.streaming.survey import Survey, checksum

        survey, origin = Survey(self._method.seed), Origin(str(self._path))
        undecided, spoilt, place = 0, 0, ""
        for shard in shards:
            rows, lost, first_lost = shard.rows()
            undecided, spoilt, place = undecided + rows.undecided, spoilt + lost, place or first_lost
            if len(rows.block.lines):
                problem = make_problem(rows, data, ())
                survey.add(replace(shard, checksum=(summed := checksum(problem))), problem, summed)
        warnings = about_where(survey.rows + spoilt, undecided, count, origin, True)
        warnings += [about_missing(spoilt, survey.rows + spoilt, place, data)] if spoilt else []
        found = survey.table()
        if survey.rows <= FEWEST_ROWS:
            return _as_rows(joined([shard.read() for shard in found.shards]), data, origin, warnings)
        self.table = found
        return _as_rows(found.sample, data, origin, warnings)


def _as_rows(problem: Problem, data: DataTable, origin: Origin, warnings: list[str]) -> Rows:
    """The checks of a job's data work on these."""
    assert problem.y is not None and problem.row_numbers is not None
    columns = dict(zip((*data.inputs, *data.outputs), (*problem.x.T, *problem.y.T), strict=True))
    for index, name in enumerate(data.sigma * (len(data.outputs) if len(data.sigma) == 1 else 1)):
        if isinstance(name, str) and problem.sigma is not None:
            columns[name] = np.where(np.isnan(problem.y[:, index]), columns.get(name, np.nan), problem.sigma[:, index])
    cells = {name: pl.Series(values, nan_to_null=True) for name, values in columns.items()}
    return Rows(Block(cells, problem.row_numbers), origin, tuple(warnings), population=problem.population)
