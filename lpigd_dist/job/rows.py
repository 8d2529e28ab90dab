"""From converted columns to the solver's arrays: what is missing, and what the method cannot take."""

from pathlib import Path

import numpy as np
import polars as pl

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.job.block import Mask
from lpigd_dist.job.cells import Rows, convert
from lpigd_dist.job.codes import find_code
from lpigd_dist.job.column import Origin
from lpigd_dist.job.files import read_block, read_parquet, reader_for
from lpigd_dist.job.header import wanted_by
from lpigd_dist.job.margins import without_margins
from lpigd_dist.job.schema import DataTable
from lpigd_dist.job.summaries import refuse_summaries
from lpigd_dist.oracles.observables import label_code
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.problem import Grouping, Parameter, Problem


def read_file(path: Path, data: DataTable, fitting: bool = True) -> Rows:
    """Unless it is for `fitting`, a file needs no outputs."""
    wanted = wanted_by(data, fitting)
    if reader_for(path) is read_parquet:
        return convert(read_block(path, wanted, data), data, Origin(str(path)), fitting)
    origin = Origin(str(path), "line")
    rows = convert(without_margins(read_block(path, wanted, data), data, origin.name), data, origin, fitting)
    if fitting or any(name in rows.block.cells for name in data.outputs):
        refuse_summaries(rows.block, data, origin.name)
    return rows


def without_missing(rows: Rows, data: DataTable, needs_outputs: bool = True) -> Rows:
    """Apply `missing` to the rows that a fit cannot use.

    A gap in one output spoils neither the row's other outputs nor a trajectory's signals, so such rows stay.
    """
    spoilt, place = spoilt_rows(rows, data, needs_outputs)
    return rows.filter(~spoilt, about_missing(int(spoilt.sum()), len(spoilt), place, data)) if place else rows


def spoilt_rows(rows: Rows, data: DataTable, needs_outputs: bool) -> tuple[Mask, str]:
    """The rows of no use, and the place of their first empty cell."""
    cells, lines = rows.block.cells, rows.block.lines
    if not any(column.null_count() for column in cells.values()):
        return np.zeros(len(lines), bool), ""
    gaps = _spoiling_gaps({name: column.is_null().to_numpy() for name, column in cells.items()}, data, needs_outputs)
    spoilt = np.any(list(gaps.values()), axis=0)
    if not spoilt.any():
        return spoilt, ""
    first = int(spoilt.argmax())
    return spoilt, rows.origin.at(lines[first], next(name for name in gaps if gaps[name][first]))


def about_missing(count: int, rows: int, place: str, data: DataTable) -> str:
    """The warning for so many spoilt rows, if the job can do without them."""
    if data.missing == "error":
        raise JobError(
            f"{place} is empty or not a number ({count:,} of {rows:,} rows have such a cell). "
            'Fill it in, or set missing = "drop" to leave those rows out.'
        )
    if count == rows:
        raise JobError(f"Every row has an empty cell, the first at {place}. Check the job's columns.")
    return f"Dropped {count:,} of {rows:,} rows for an empty cell, the first at {place}."


def _spoiling_gaps(empty: dict[str, Mask], data: DataTable, needs_outputs: bool) -> dict[str, Mask]:
    """For each column, the rows that are of no use because it is empty."""
    gaps = {name: empty[name] for name in (*data.inputs, *data.steps, *filter(None, [data.group]))}
    gaps |= {name: empty[name] for name in data.per if needs_outputs}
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
        along=_along(rows, data),
        observable=bool(data.observable),
        drops_failed_rows=data.failed_rows == "drop",
        row_numbers=rows.block.lines,
        censored=_censored(rows, data),
        groupings=tuple(_grouping(rows, data, name) for name in data.per),
        population=rows.population,
    )


def _grouping(rows: Rows, data: DataTable, column: str) -> Grouping:
    """The labels come in the order of their first rows. A row to predict may have none, which is the empty text."""
    cells = rows.block.cells.get(column, pl.Series([""] * len(rows.block.lines)))
    if column in data.categories:
        cells = pl.Series(data.categories[column]).gather(cells.cast(pl.Int64))
    elif cells.dtype.is_float():
        cells = (cells + 0.0).cast(pl.String).str.strip_suffix(".0")
    cells = cells.cast(pl.String).fill_null("")
    labels = cells.unique(maintain_order=True)
    return Grouping(column, tuple(labels), cells.cast(pl.Enum(labels)).to_physical().to_numpy().astype(np.intp))


def observable_labels(rows: Rows, data: DataTable) -> dict[float, str]:
    """The labels of a long table in their order, by their codes."""
    labels = rows.block.cells[data.observable].drop_nulls().unique().sort().to_list() if data.observable else []
    coded = {label_code(label): label for label in labels}
    if lost := set(labels) - set(coded.values()):
        raise JobError(f"{rows.origin.name}: the label {min(lost)!r} happens to share another's digest. Rename it.")
    return coded


def _along(rows: Rows, data: DataTable) -> Array | None:
    if not data.observable:
        return rows.array(data.trajectory) if data.along else None
    codes = {label: code for code, label in observable_labels(rows, data).items()}
    coded = rows.block.cells[data.observable].replace_strict(codes, return_dtype=pl.Float64)
    return np.column_stack([rows.array(data.trajectory), coded.to_numpy()])


def _censored(rows: Rows, data: DataTable) -> Array | None:
    if not any((sides != 0).any() for sides in rows.censored.values()):
        return None
    censored = np.zeros((len(rows.block.lines), len(data.outputs)))
    for name, sides in rows.censored.items():
        censored[:, data.outputs.index(name)] = sides.to_numpy()
    return censored


def check_codes(rows: Rows, data: DataTable, loss: str, fitting: bool) -> tuple[str, ...]:
    """Refuse a usual code for no value. Where it does little harm, or the job lists its codes, only warn."""
    warnings = []
    for name in data.numeric_columns if data.missing_values != () else ():
        if name in rows.block.cells and name not in data.dates:
            values = rows.block.cells[name].to_numpy()
            if found := find_code(values):
                row, low, high = found
                message = (
                    f"{rows.origin.at(rows.block.lines[row], name)}: {values[row]:.7g} is a usual code for no value, "
                    f"and the other values lie between {low:g} and {high:g}. If it is one, list it in [data]: "
                    f"missing_values = [{values[row]:.7g}]."
                )
                is_resisted = LOSSES[loss].scale_from == "median" and name in data.outputs
                if fitting and data.missing_values is None and not is_resisted:
                    raise JobError(f"{message} If it is a measurement, set missing_values = [].")
                warnings.append(message)
    return tuple(warnings)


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
    if problem.censored is not None and ((problem.censored != 0) | np.isnan(problem.y)).all():
        raise JobError(f"{rows.origin.name}: every measurement is censored. A fit needs some that are plain numbers.")
    warnings = []
    for index, name in enumerate(problem.outputs):
        y = problem.y[:, index]
        if problem.transform and problem.transform[index] == "log":
            rows.refuse(y <= 0, y, name, 'has no logarithm. Remove the row, or set this output\'s transform to "none".')
        if problem.transform and problem.transform[index] == "sqrt":
            rows.refuse(
                y < 0, y, name, 'has no square root. Remove the row, or set this output\'s transform to "none".'
            )
        if problem.censored is not None and loss != "squared":
            reason = f'is the limit of a censored measurement, which loss = "{loss}" cannot fit. Use loss = "squared".'
            rows.refuse(problem.censored[:, index] != 0, y, name, reason)
        low, high = LOSSES[loss].domain
        rows.refuse((y < low) | (y > high), y, name, LOSSES[loss].refusal)
        gaps = problem.rows - int(problem.population.measured[index] if problem.population else (~np.isnan(y)).sum())
        if gaps == problem.rows:
            raise JobError(f"{rows.origin.name}: column {name!r} is empty in every row. Remove it from outputs.")
        if gaps:
            warnings.append(f"{name!r} is empty in {gaps:,} of {problem.rows:,} rows; the rest of those rows is used.")
    return tuple(warnings)
