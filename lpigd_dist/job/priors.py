"""`prior_covariance`: a file, a frame or an array becomes a checked matrix over the job's parameters."""

import csv
import io
import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.job.arrays import Columns, columns_of
from lpigd_dist.job.delimited import SEPARATORS, opened, read_delimited
from lpigd_dist.job.files import UNREADABLE, read_parquet, reader_for
from lpigd_dist.job.validation import listing, shown, suggestion
from lpigd_dist.solver.problem import Parameter, Prior, Problem

KEY = "[method] prior_covariance"
ASYMMETRY = 1e-5  # Two mirrored correlations may differ by this much, which allows for six printed digits.


def with_priors(problem: Problem, given: Any, folder: Path) -> tuple[Problem, tuple[str, ...]]:
    """The problem with the covariance that the job gives, if it gives one, and warnings."""
    parameters, warnings = list(problem.parameters), []
    if given is not None:
        names, matrix, where = _read(given, folder, problem.parameters)
        place = {parameter.name: index for index, parameter in enumerate(parameters)}
        places, overruled = [place[name] for name in names], []
        covariance = np.zeros((len(parameters), len(parameters)))
        covariance[np.ix_(places, places)] = _checked(matrix, names, where)
        for index in places:
            old, sd = parameters[index], math.sqrt(covariance[index, index])
            if old.prior and math.isfinite(old.prior.sd) and not math.isclose(old.prior.sd, sd, rel_tol=ASYMMETRY):
                overruled.append(old.name)
            parameters[index] = replace(old, prior=Prior(old.prior.mean if old.prior else old.start, sd))
        if overruled:
            warnings.append(f"prior_covariance takes the place of the prior's sd of {listing(overruled)}.")
        problem = replace(problem, parameters=tuple(parameters), prior_covariance=covariance)
    for parameter in parameters:
        if parameter.prior and math.isinf(parameter.prior.sd):
            raise JobError(f"[parameters.{parameter.name}] prior.sd is missing. Add it, or name it in {KEY}.")
    return problem, tuple(warnings)


def _read(given: Any, folder: Path, parameters: tuple[Parameter, ...]) -> tuple[list[str], Array, str]:
    """The names, the matrix with its rows in their order, and what messages call it."""
    known = [parameter.name for parameter in parameters]
    if isinstance(given, str | os.PathLike):
        where, columns = f"{KEY} ({folder / given})", _file_columns(folder / given)
    elif hasattr(given, "items") or isinstance(given, pl.DataFrame | pl.LazyFrame):
        where, columns = KEY, columns_of(given, KEY, None)
        if hasattr(given, "iloc") and not any(isinstance(name, str) for name in given.columns):
            return _read(given.to_numpy(), folder, parameters)
        if hasattr(given, "iloc") and all(isinstance(name, str) for name in given.index):
            columns.insert(0, ("", list(given.index)))
    else:
        where, columns = KEY, _array_columns(given, parameters)
    rows = None
    if columns and (columns[0][0] not in known or set(map(_text, columns[0][1])) <= set(known)):
        first = list(map(_text, columns[0][1]))
        if len(first) == len(columns) - 1:  # The first column names the rows.
            rows, columns = first, columns[1:]
    names = [name for name, _ in columns]
    for name, count in Counter(names).items():
        if name not in known:
            advice = suggestion(name, known, "Its first line must name some of")
            raise JobError(f"{where} has the column {shown(name)}, which is no parameter. {advice}")
        if count > 1:
            raise JobError(f"{where} has {count} columns called {name!r}. Keep one.")
    if not names or any(len(cells) != len(names) for _, cells in columns):
        size = f"{len(columns[0][1]) if columns else 0} rows and {len(names)} columns"
        raise JobError(f"{where} has {size} of numbers. Give a square table, with one of each for a parameter.")
    if rows and sorted(rows) != sorted(names):
        raise JobError(f"{where} calls its rows {listing(rows)}, but its columns {listing(names)}. Name them alike.")
    matrix = np.column_stack([_numbers(name, cells, where) for name, cells in columns])
    return names, matrix[[rows.index(name) for name in names]] if rows else matrix, where


def _text(cell: object) -> str:
    return str(cell).strip()


def _file_columns(path: Path) -> Columns:
    if reader_for(path) not in (read_delimited, read_parquet):
        raise JobError(f"{KEY}: {path} is a workbook. Save its sheet as CSV.")
    try:
        if reader_for(path) is read_parquet:
            return columns_of(pl.read_parquet(path, glob=False), KEY, None)
        with opened(path, None) as stream:
            text = stream.read().strip("\n").removeprefix("# ")  # NumPy writes its header as a comment.
        separator = next((each for each in SEPARATORS if each in text.partition("\n")[0]), " ")
        text = text.replace(",", ".") if separator == ";" else text
        cut = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        lines = [line[: -1 if not line[-1].strip() else None] for line in cut if "".join(line).strip()]
    except UNREADABLE as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise JobError(f"{KEY}: cannot read {path}: {reason}. Paths are relative to the job file.") from None
    if len(lines) > 1 and len(lines[0]) == len(lines[1]) - 1:  # R's write.table puts no name over the rows' names.
        lines[0].insert(0, "")
    for number, line in enumerate(lines):
        if len(line) != len(lines[0]):
            raise JobError(f"{KEY} ({path}): row {number} has {len(line)} cells, not {len(lines[0])}. Fill in all.")
    return [(name.strip(), cells) for name, *cells in zip(*lines, strict=True)]


def _array_columns(given: Any, parameters: tuple[Parameter, ...]) -> Columns:
    """An array has no names, so it covers every parameter, or every one that is not fixed."""
    array = np.asarray(given, dtype=None if isinstance(given, np.ndarray) else object)
    for chosen in parameters, [parameter for parameter in parameters if not parameter.fixed]:
        if array.shape == (len(chosen), len(chosen)):
            return [(parameter.name, cells) for parameter, cells in zip(chosen, array.T, strict=True)]
    raise JobError(
        f"{KEY} has shape {array.shape}, but the job has {len(parameters)} parameters. Give a square array over all "
        "of them, or a file or a frame whose columns name some."
    )


def _numbers(name: str, cells: Any, where: str) -> Array:
    texts = pl.Series(list(map(_text, cells)), dtype=pl.String)
    numbers = texts.cast(pl.Float64, strict=False).to_numpy()
    if len(bad := np.flatnonzero(~np.isfinite(numbers))):
        cell = shown(texts[int(bad[0])])
        raise JobError(f"{where}, row {bad[0] + 1} of {name!r}: {cell} is not a finite number. Correct the cell.")
    return numbers


def _checked(matrix: Array, names: list[str], where: str) -> Array:
    """It is judged as correlations, so that the parameters' units do not matter."""
    variances = np.diag(matrix)
    if (variances <= 0).any():
        index = int(variances.argmin())
        raise JobError(
            f"{where} gives {names[index]!r} the variance {variances[index]:g}, which must be positive. "
            "To give it no prior, leave it out of a table with names."
        )
    correlations = matrix / np.sqrt(variances) / np.sqrt(variances)[:, None]
    i, j = divmod(int(np.abs(correlations - correlations.T).argmax()), len(names))
    if abs(correlations[i, j] - correlations[j, i]) > ASYMMETRY:
        raise JobError(
            f"{where} is not symmetric: it has both {matrix[i, j]:g} and {matrix[j, i]:g} for {names[i]!r} with "
            f"{names[j]!r}. Fill in both halves, with the rows in the columns' order."
        )
    eigenvalues = np.linalg.eigvalsh((correlations + correlations.T) / 2)
    if eigenvalues[0] <= len(names) * np.finfo(float).eps * eigenvalues[-1]:
        raise JobError(
            f"{where} is not positive definite: its correlations have the eigenvalue {eigenvalues[0]:.2g}. "
            "Write more digits, or add a little to the diagonal."
        )
    return (matrix + matrix.T) / 2
