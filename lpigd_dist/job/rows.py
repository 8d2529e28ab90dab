"""From converted columns to the solver's arrays: what is missing, and what the method cannot take."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.job.cells import Origin, convert
from lpigd_dist.job.files import read_blocks, read_parquet, reader_for
from lpigd_dist.job.header import Block, Wanted
from lpigd_dist.job.schema import DataTable
from lpigd_dist.solver.problem import Parameter, Problem

Mask = NDArray[np.bool_]

ROWS_FOR_TOTAL = 8  # in fewer rows, such as 0, 1, 2, 3, the last is too often the others' sum by chance
TOTAL_ROUNDING = 1e-6  # a spreadsheet's sum is printed about this well


@dataclass(frozen=True)
class Rows:
    """The job's columns in the rows that are kept."""

    block: Block
    origin: Origin
    warnings: tuple[str, ...] = ()

    def array(self, names: tuple[str, ...]) -> Array:
        """(n, len(names)), NaN where a cell is empty."""
        array = np.empty((len(self.block.lines), len(names)))
        for index, name in enumerate(names):
            array[:, index] = self.block.cells[name].to_numpy() if name in self.block.cells else np.nan
        return array

    def refuse(self, bad: Mask, values: Array, name: str, reason: str) -> None:
        if bad.any():
            row = bad.argmax()
            raise JobError(f"{self.origin.at(self.block.lines[row], name)}: {values[row]:g} {reason}")


def read_file(path: Path, data: DataTable, wanted: Wanted) -> Rows:
    origin = Origin(str(path), "row" if reader_for(path) is read_parquet else "line")
    rows = Rows(convert(read_blocks(path, wanted, data), data, origin), origin)
    if origin.unit == "line":
        _refuse_sums(rows, data)
    return rows


def _refuse_sums(rows: Rows, data: DataTable) -> None:
    names = [name for name in (*data.inputs, *data.outputs) if name in rows.block.cells]
    columns = [rows.block.cells[name] for name in names if name not in data.categories]
    if len(rows.block.lines) < ROWS_FOR_TOTAL or len(columns) < 2:
        return
    line = rows.block.lines[-1]
    for word, summary in (("sums", pl.Series.sum), ("means", pl.Series.mean)):
        if all(cells[-1] and abs((summary(cells[:-1]) or 0) / cells[-1] - 1) < TOTAL_ROUNDING for cells in columns):
            raise JobError(
                f"{rows.origin.name}, line {line} holds the {word} of the lines above, so it is no measurement. "
                f"Leave it out with skip_lines = [{line}] in [data]; if it is one, move it up."
            )


def without_missing(rows: Rows, data: DataTable, needs_outputs: bool = True) -> Rows:
    """Apply `missing` to the rows that a fit cannot use.

    A gap in one output spoils neither the row's other outputs nor a trajectory's signals, so such rows stay.
    """
    cells, lines, origin = rows.block.cells, rows.block.lines, rows.origin
    if not any(column.null_count() for column in cells.values()):
        return rows
    gaps = _spoiling_gaps({name: column.is_null().to_numpy() for name, column in cells.items()}, data, needs_outputs)
    spoilt = np.any(list(gaps.values()), axis=0)
    if not spoilt.any():
        return rows
    first, count = int(spoilt.argmax()), int(spoilt.sum())
    place = origin.at(lines[first], next(name for name in gaps if gaps[name][first]))
    if data.missing == "error":
        raise JobError(
            f"{place} is empty or not a number ({count:,} of {len(lines):,} rows have such a cell). "
            'Fill it in, or set missing = "drop" to leave those rows out.'
        )
    if count == len(lines):
        raise JobError(f"Every row has an empty cell, the first at {place}. Check the job's columns.")
    warning = f"Dropped {count:,} of {len(lines):,} rows for an empty cell, the first at {place}."
    kept = {name: column.filter(~spoilt) for name, column in cells.items()}
    return Rows(Block(kept, lines[~spoilt]), origin, (*rows.warnings, warning))


def _spoiling_gaps(empty: dict[str, Mask], data: DataTable, needs_outputs: bool) -> dict[str, Mask]:
    """For each column, the rows that are of no use because it is empty."""
    gaps = {name: empty[name] for name in (*data.inputs, *data.trajectory, *filter(None, [data.group]))}
    if needs_outputs and data.outputs and not data.along:
        gaps[data.outputs[0]] = np.all([empty[name] for name in data.outputs], axis=0)
    for output, sigma in zip(data.outputs, _for_each_output(data.sigma, data), strict=False):
        if isinstance(sigma, str):
            gaps[sigma] = gaps.get(sigma, False) | (empty[sigma] & ~empty[output])
    return gaps


def _for_each_output(values: tuple, data: DataTable) -> tuple:
    return values * len(data.outputs) if len(values) == 1 else values


def make_problem(rows: Rows, data: DataTable, parameters: tuple[Parameter, ...]) -> Problem:
    y = rows.array(data.outputs) if data.outputs else None
    group = rows.block.cells[data.group].rank("dense").to_numpy().astype(np.intp) - 1 if data.group else None
    return Problem(
        x=rows.array(data.inputs),
        parameters=parameters,
        inputs=data.inputs,
        outputs=data.outputs,
        y=y,
        sigma=_sigma(rows, data, y) if y is not None and data.sigma else None,
        absolute_sigma=data.absolute_sigma,
        transform=_for_each_output(data.transform, data),
        categorical=tuple(index for index, name in enumerate(data.inputs) if name in data.categories),
        group=group,
        along=rows.array(data.trajectory) if data.along else None,
        row_numbers=rows.block.lines,
    )


def _sigma(rows: Rows, data: DataTable, y: Array) -> Array:
    sigma = np.ones((len(y) if data.sigma_columns else 1, y.shape[1]))
    for index, given in enumerate(_for_each_output(data.sigma, data)):
        if isinstance(given, str):
            values = np.where(np.isnan(y[:, index]), 1.0, rows.block.cells[given].to_numpy())
            rows.refuse(values <= 0, values, given, "cannot be a sigma, which is positive. Correct the cell.")
            sigma[:, index] = values
        else:
            sigma[:, index] = given
    return sigma


def check_outputs(rows: Rows, problem: Problem, loss: str) -> tuple[str, ...]:
    """Refuse measurements that the transform or the loss cannot take. Returns a warning for each output with gaps."""
    if problem.y is None:
        return ()
    warnings = []
    for index, name in enumerate(problem.outputs):
        y = problem.y[:, index]
        if problem.transform and problem.transform[index] == "log":
            rows.refuse(y <= 0, y, name, 'has no logarithm. Remove the row, or set this output\'s transform to "none".')
        if loss == "poisson":
            rows.refuse(
                y < 0, y, name, 'is negative, but loss = "poisson" fits counts. Correct it, or change the loss.'
            )
        if loss == "bernoulli":
            reason = 'is outside [0, 1], but loss = "bernoulli" fits outcomes of 0 or 1. Recode it, or change the loss.'
            rows.refuse((y < 0) | (y > 1), y, name, reason)
        gaps = int(np.isnan(y).sum())
        if gaps == len(y):
            raise JobError(f"{rows.origin.name}: column {name!r} is empty in every row. Remove it from outputs.")
        if gaps:
            warnings.append(f"{name!r} is empty in {gaps:,} of {len(y):,} rows; the rest of those rows is used.")
    return tuple(warnings)
