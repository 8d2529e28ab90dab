"""The fitted model on other rows, interpolated from few calls as in a fit."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lpigd_dist.api import Function, Location, as_result, assemble, function_tables, python_tables
from lpigd_dist.calls import Array, Mask
from lpigd_dist.errors import JobError
from lpigd_dist.job.arrays import Arrays, name_arrays
from lpigd_dist.job.cells import Rows
from lpigd_dist.job.files import read_parquet, reader_for
from lpigd_dist.job.job import Job, Source
from lpigd_dist.job.load import LAUNCH_KEYS, TABLE_OF, Tables, parse, read_source
from lpigd_dist.job.rows import read_file, without_missing
from lpigd_dist.job.schema import DataTable, DateTable
from lpigd_dist.job.validation import listing
from lpigd_dist.oracles.protocol import former_fingerprint
from lpigd_dist.report import stored_job
from lpigd_dist.report.fitted import SUFFIXES, measurements, suffix_for, write_fitted
from lpigd_dist.report.result import Result, number
from lpigd_dist.text import aligned, counted, printable
from lpigd_dist.uncertainty import figures
from lpigd_dist.uncertainty.fitted import answering
from lpigd_dist.uncertainty.forecast import BANDS, BandForecast, extrapolated, forecast
from lpigd_dist.uncertainty.groups import typical_rows
from lpigd_dist.uncertainty.posteriors import draws_for

FORMAT = 1
ACCURACY = 0.01  # of the fit's rmse: too little to show in a plot, or in the errors' first three digits


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The model's outputs at each row, and its errors where rows have measurements."""

    values: Array  # (rows, outputs)
    residuals: Array  # measured less predicted; NaN where nothing was measured, or the cell is censored
    rmse: dict[str, float | None]
    bias: dict[str, float | None]  # the mean residual
    fit_rmse: dict[str, float | None]
    oracle_calls: int
    warnings: list[str]
    file: Path | None = None  # where the rows were written
    stderr: Array | None = (
        None  # of the model's value; this and the 95% bands are (rows, outputs), or None without bands
    )
    low: Array | None = None
    high: Array | None = None
    measurement_low: Array | None = None  # for a new measurement
    measurement_high: Array | None = None
    extrapolated: Mask | None = None  # (rows,): some input lies outside the range that was fitted
    typical: Mask | None = None  # (rows,), of a fit with groups: the row's group is new, and has the typical values
    bands_from: str | None = None  # "covariance" or "posterior"

    def to_json(self) -> str:
        names = "rmse", "bias", "fit_rmse", "oracle_calls", "warnings", "bands_from"
        return json.dumps(
            {"format": FORMAT, "rows": len(self.values)} | {name: getattr(self, name) for name in names},
            indent=2,
            allow_nan=False,
        )

    def __repr__(self) -> str:
        lines = [f"{counted(len(self.values), 'row')} predicted with {counted(self.oracle_calls, 'call')}"]
        lines[0] += f", with bands from the {self.bands_from}" if self.bands_from else ""
        if any(value is not None for value in self.rmse.values()):
            columns = self.rmse, self.bias, self.fit_rmse
            cells = [
                (name, *("-" if each[name] is None else f"{each[name]:.4g}" for each in columns)) for name in self.rmse
            ]
            lines += ["", *aligned([("output", "rmse", "bias", "fit rmse"), *cells], "<>>>", indent="  ")]
        return "\n".join(map(printable, [*lines, *(f"warning: {warning}" for warning in self.warnings)]))


def predict(
    result: Result | Location,
    x: Any,
    y: Any = None,
    *,
    simulate: Function | None = None,
    job: Location | None = None,
    accuracy: float | None = None,
    bands: bool = True,
    posterior: Any = None,
    out: Location | None = None,
    fresh: bool = False,
    progress: bool = False,
    **options: Any,
) -> Prediction:
    """The model of an earlier fit at the rows `x`: a data file, a frame or an array.

    result: a `Result`, or a fit's output folder. The folder of a job file's fit knows its oracle;
        otherwise give the function as `simulate`, or the job file as `job`.
    y: measurements to compare with, if they are not columns of `x`.
    accuracy: the allowed RMS interpolation error over the fit's rmse. 0 calls the oracle at each distinct row.
    bands: also give standard errors and 95% bands, for some more calls.
    posterior: draws to make the bands from: a `Posterior`, a (draws, parameters) array or a Parquet file. By default
        those in the fit's folder, if `sample` converged there. False takes the robust covariance in any case.
    out: a .csv or .parquet file to write, or a folder for predicted.csv. The calls are kept in a journal beside it.
    fresh, progress: as in `run`.
    options: keys of [data], [oracle] and [run].
    """
    accuracy = ACCURACY if accuracy is None else accuracy
    if not 0 <= accuracy < math.inf:
        raise JobError(f"accuracy is {accuracy}. Give a fraction of the fit's rmse, or 0 to call each row.")
    for key in options:
        if key in LAUNCH_KEYS or TABLE_OF.get(key) == "method":
            raise JobError(f"The option {key} applies only to a fit. Remove it; accuracy sets a prediction's cost.")
    if isinstance(x, str | os.PathLike):
        if y is not None:
            raise JobError("y applies only to arrays: a data file's measurements are its own columns. Remove it.")
        x = Path(x)
    fitted = as_result(result)
    if simulate is not None:
        prepared = _of_function(simulate, fitted, x, y, options)
    elif job is not None:
        prepared = _of_job_file(read_source(job), fitted, x, y, options)
    else:
        source, fingerprint = _stored_source(result)
        prepared = _of_job_file(source, fitted, x, y, options)
        if fingerprint not in (prepared.oracle.fingerprint(), former_fingerprint(prepared.oracle)):
            raise JobError(
                "This is not the oracle that was fitted. If the fit ran on gRPC servers, give the same --on. If the "
                f"model has changed, fit again, or to use the parameters anyway give --job {source.path} (job=...)."
            )
    file = None if out is None else _file_to_write(Path(out), x, len(prepared.problem.x))
    problem, signature = prepared.problem, prepared.oracle.signature
    draws, doubts = draws_for(fitted, posterior if bands else False)
    allowed = accuracy * np.array([fitted.rmse.get(name) or 0.0 for name in problem.outputs])
    with answering(prepared, "predicting", file and file.with_suffix(".journal"), fresh, progress) as rounds:
        found, calls = rounds.drive(forecast(problem, fitted, allowed, bands, draws)), rounds.oracle_calls
    outside, notes = extrapolated(problem, fitted, signature.along)
    typical, of_groups = typical_rows(problem, fitted)
    found = replace(found, warnings=[*notes, *of_groups, *doubts, *found.warnings])
    if file:
        more: list[tuple[str, np.ndarray]] = [
            (f"{output}_{name}", band[:, j])
            for j, output in enumerate(problem.outputs)
            for name, band in found.bands.items()
        ]
        more += [("typical", typical)] * bool(fitted.per)
        write_fitted(file, problem, found.values, signature, more + [("extrapolated", outside)] * bool(notes))
        if found.bands and file.parent.absolute() == fitted.folder:
            _show_bands(prepared, fitted, found, draws is not None)
    prediction = replace(
        _compared(prepared, fitted, found, outside, calls, file), typical=typical if fitted.per else None
    )
    return replace(prediction, bands_from=("covariance" if draws is None else "posterior") if found.bands else None)


def _file_to_write(out: Path, x: Any, rows: int) -> Path:
    if out.is_dir():
        out /= f"predicted{suffix_for(rows)}"
    if out.suffix not in SUFFIXES or not out.parent.is_dir():
        raise JobError(f"Cannot write predictions to {out}. Name a .csv or .parquet file in a folder that exists.")
    if isinstance(x, Path) and out.resolve() == x.resolve():
        raise JobError(f"{out} is the data file, which the predictions would replace. Name another file.")
    return out


def _stored_source(result: Result | Location) -> tuple[Source, str]:
    """The job file as it was fitted, and its oracle's fingerprint then."""
    folder = None if isinstance(result, Result) else Path(result) if Path(result).is_dir() else Path(result).parent
    if folder is None or not (folder / stored_job.FILE).exists():
        raise JobError(
            "This result does not say which oracle it is for. Name the job file (--job FILE, or job=...), "
            "or in Python pass the function as simulate=..."
        )
    return stored_job.read_job(folder)


def _of_job_file(source: Source, fitted: Result, x: Any, y: Any, options: Mapping[str, Any]) -> Job:
    tables = parse(source, options)
    # These keys of the job describe its own data file.
    unset = {key: DataTable.model_fields[key].default for key in ("separator", "skip_lines", "sheet")}
    if isinstance(x, Path) and reader_for(x) is read_parquet:
        unset["header"] = ()
    data = tables.data.model_copy(update={key: unset[key] for key in unset if options.get(key) is None})
    table = x if isinstance(x, Path) else name_arrays(x, y, {"inputs": data.inputs, "outputs": data.outputs})
    return _prepare(replace(tables, data=data), fitted, table)


def _of_function(simulate: Function, fitted: Result, x: Any, y: Any, options: Mapping[str, Any]) -> Job:
    keys = {key: value for key, value in fitted.columns.items() if key != "dates"} | dict(options)
    if isinstance(x, Path):
        return _prepare(function_tables("simulate", simulate, fitted.parameters, keys), fitted, x)
    tables, arrays = python_tables("simulate", simulate, x, y, fitted.parameters, keys)
    return _prepare(tables, fitted, arrays)


def _prepare(tables: Tables, fitted: Result, table: Path | Arrays) -> Job:
    """The job on the new rows, which need no outputs, no sigma, and no group but to tell trajectories apart."""
    if not tables.data.outputs:
        raise JobError("A gradient oracle has no outputs, so there is nothing to predict. Use the fit's parameters.")
    group = tables.data.group if tables.data.along and not tables.data.observable else None
    keys: dict[str, Any] = {
        "sigma": (),
        "transform": (),
        "group": group,
        "dates": _dates_as_fitted(tables.data, fitted),
    }
    if tables.data.missing_values is None and "missing_values" in fitted.columns:
        keys["missing_values"] = tuple(fitted.columns["missing_values"])
    given, sigma = tables.data.sigma, list[Array]()
    parameters = tuple(replace(each, per=fitted.per_column.get(each.name)) for each in tables.parameters)
    tables = replace(tables, data=tables.data.model_copy(update=keys), parameters=parameters)

    def convert(data: DataTable) -> Rows:
        return read_file(table, data, fitting=False) if isinstance(table, Path) else table.rows(data, fitting=False)

    def read(data: DataTable) -> Rows:
        try:
            rows = convert(data.model_copy(update={"sigma": given}))
        except JobError:  # Only a measurement's band needs the columns of sigma. Any other fault comes again.
            rows = convert(data)
        rows = without_missing(rows, data, needs_outputs=False)
        for each in given:
            column = rows.block.cells.get(each) if isinstance(each, str) else None
            values = (
                np.full(len(rows.block.lines), np.nan if isinstance(each, str) else each)
                if column is None
                else column.to_numpy()
            )
            sigma.append(np.where(values > 0, values, np.nan))
        return rows

    job = assemble(tables, read, measured=False)
    job = replace(job, problem=replace(job.problem, sigma=np.column_stack(sigma) if sigma else None))
    names = [parameter.name for parameter in job.problem.parameters]
    if set(names) != set(fitted.parameters):
        raise JobError(
            f"The job has the parameters {listing(names)}, but the result has {listing(fitted.parameters)}. "
            "Give the job that was fitted."
        )
    return job


def _dates_as_fitted(data: DataTable, fitted: Result) -> dict[str, DateTable]:
    """New dates count in the fit's unit from the fit's origin, also in a column that has another name now."""
    stored, dates = DataTable.model_validate(fitted.columns) if "dates" in fitted.columns else None, dict(data.dates)
    for key in ("inputs", "trajectory", "outputs"):
        before, now = getattr(stored, key, ()), getattr(data, key)
        for old, name in zip(before, before if set(before) == set(now) else now, strict=False):
            if stored and old in stored.dates:
                given = (
                    dates[name].model_dump(include={"format", "day_first"}, exclude_none=True) if name in dates else {}
                )
                dates[name] = stored.dates[old].model_copy(update=given)
    for name, table in dates.items():
        if table.since is None and name in data.numeric_columns:
            raise JobError(f"The fit had no dates in {name!r}, so it has no origin for them. Give since in dates.")
    return dates


def _show_bands(job: Job, fitted: Result, found: BandForecast, has_draws: bool) -> None:
    """Against the one input or the time that the rows differ in, or else against the predicted value."""
    problem, along = job.problem, job.oracle.signature.along[:1]
    across = (along[0], problem.along[:, 0]) if problem.along is not None else None
    if across is None and np.count_nonzero(varies := np.ptp(problem.x, axis=0)) == 1:
        across = problem.inputs[varies.argmax()], problem.x[:, varies.argmax()]
    varying = np.count_nonzero(np.ptp(problem.x, axis=0)) + sum(len(each.labels) > 1 for each in problem.groupings)
    varying += 0 if problem.along is None else np.count_nonzero(np.ptp(problem.along, axis=0))
    is_curve = bool(across and varying == 1 and np.ptp(across[1]) > 0 and not problem.categorical)
    columns = found.values, measurements(problem), *(found.bands[name] for name in BANDS[1:])
    outputs = {name: [each[:, j] for each in columns] for j, name in enumerate(problem.outputs)}
    figures.show_bands(fitted, across, outputs, "the posterior" if has_draws else "the covariance", is_curve)


def _compared(
    job: Job, fitted: Result, found: BandForecast, outside: Mask, calls: int, file: Path | None
) -> Prediction:
    problem, values = job.problem, found.values
    assert problem.y is not None
    fit_rmse = {name: fitted.rmse.get(name) for name in problem.outputs}
    residuals = measurements(problem) - values
    measured = {name: each[~np.isnan(each)] for name, each in zip(problem.outputs, residuals.T, strict=True)}
    rmse = {name: number(np.sqrt(np.mean(each**2))) if len(each) else None for name, each in measured.items()}
    bias = {name: number(each.mean()) if len(each) else None for name, each in measured.items()}
    warnings = list(job.warnings)
    if fitted.status != "converged":
        warnings.append(f"The fit did not converge: its status is {fitted.status}.")
    warnings += found.warnings
    bands: dict[str, Any] = found.bands
    return Prediction(values, residuals, rmse, bias, fit_rmse, calls, warnings, file, **bands, extrapolated=outside)
