"""The file of fitted values and residuals, one line for each row."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from lpigd_dist.calls import Array
from lpigd_dist.files import replacing
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.solver.problem import FittedShards, Problem

# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
SUFFIXES = (".csv", ".parquet")
# A spreadsheet holds 1,048,576 lines. Beyond them a program reads the file, and Parquet is smaller and quicker.
MOST_CSV_ROWS = 1_048_575


def suffix_for(rows: int) -> str:
    return ".csv" if rows <= MOST_CSV_ROWS else ".parquet"


def write_fitted(
    path: Path, problem: Problem, fitted: Array, signature: Signature, more: Iterable[tuple[str, np.ndarray]] = ()
) -> None:
    """Write Parquet or CSV, as the suffix says. `signature` names the categories and the `along` column.

    `more` has further columns for the end.
    """
    as_csv = path.suffix != ".parquet"
    frame = _frame(problem, fitted, signature, more, as_text if as_csv else str)
    with replacing(path) as file:
        if as_csv:
            frame.write_csv(file)
        else:
            _write_parquet(frame.lazy(), file)


def write_fitted_shards(path: Path, sample: Problem, fitted: FittedShards, signature: Signature) -> None:
    """Parquet, with a few shards in memory at a time."""

    def frames(*_: object) -> Iterator[pl.DataFrame]:
        return (_frame(problem, values, signature, (), str) for problem, values in fitted.shards())

    schema = _frame(sample, fitted.sample, signature, (), str).schema
    with replacing(path) as file:
        _write_parquet(register_io_source(frames, schema=schema), file)


def _write_parquet(frame: pl.LazyFrame, file: BinaryIO) -> None:
    try:
        # Measured floats hardly compress, so the quickest codec is the best one.
        frame.sink_parquet(file, compression="lz4", statistics=False)
    except pl.exceptions.ComputeError as error:  # how Polars reports a full disk here
        raise OSError(str(error).rpartition("IO error: ")[2]) from None


def _frame(
    problem: Problem,
    fitted: Array,
    signature: Signature,
    more: Iterable[tuple[str, np.ndarray]],
    text: Callable[[str], str],
) -> pl.DataFrame:
    own = {each.column: each.labels for each in problem.groupings if each.column not in problem.inputs}
    labels = own | column_labels(signature)
    table: dict[str, pl.Series] = {}
    for name, values in chain(_columns(problem, fitted, signature), more):
        series = pl.Series(values, nan_to_null=True)
        header = text(name)
        if name in labels and header not in table:
            series = pl.Series([text(label) for label in labels[name]]).gather(values.astype(np.intp))
        while header in table:
            header += "_"
        table[header] = series
    return pl.DataFrame(table)


def measurements(problem: Problem) -> Array:
    """(n, q), with NaN in a censored cell: it holds a limit and no measurement, so it has no residual."""
    assert problem.y is not None
    return problem.y if problem.censored is None else np.where(problem.censored == 0, problem.y, np.nan)


def column_labels(signature: Signature) -> dict[str, tuple[str, ...]]:
    """For each column that holds indices, the labels that they stand for."""
    observed = {signature.along[-1]: tuple(signature.labels.values())} if signature.labels else {}
    return {**signature.categories, **observed}


def call_columns(problem: Problem, signature: Signature) -> list[tuple[str, Array]]:
    """The inputs, and then a trajectory's columns. A label is its index."""
    columns = list(zip(problem.inputs, problem.x.T, strict=True))
    if problem.along is not None:
        columns += zip(signature.along, problem.along.T, strict=True)
    if signature.labels:
        name, codes = columns.pop()
        indices = pl.Series(codes).replace_strict(list(signature.labels), range(len(signature.labels)))
        columns.append((name, indices.to_numpy().astype(float)))
    return columns


def _columns(problem: Problem, fitted: Array, signature: Signature) -> Iterator[tuple[str, np.ndarray]]:
    assert problem.y is not None
    yield from call_columns(problem, signature)
    measured = measurements(problem)
    for index, name in enumerate(problem.outputs):
        yield name, problem.y[:, index]
        yield f"{name}_fitted", fitted[:, index]
        yield f"{name}_residual", measured[:, index] - fitted[:, index]
        if problem.censored is not None and problem.censored[:, index].any():
            yield f"{name}_censored", problem.censored[:, index].astype(np.int8)
    for grouping in problem.groupings:
        if grouping.column not in (*problem.inputs, *signature.along):
            yield grouping.column, grouping.codes
    yield "row", np.arange(1, len(fitted) + 1) if problem.row_numbers is None else problem.row_numbers


def as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell
