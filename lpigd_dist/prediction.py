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
from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.interruption import Interruption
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
from lpigd_dist.report.progress import Progress, open_progress
from lpigd_dist.report.result import Result, number
from lpigd_dist.report.standing import Standing
from lpigd_dist.rounds import Rounds, Watcher, open_rounds
from lpigd_dist.text import aligned, counted, printable
from lpigd_dist.workers.scheduler import Load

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

    def to_json(self) -> str:
        figures = {name: getattr(self, name) for name in ("rmse", "bias", "fit_rmse", "oracle_calls", "warnings")}
        return json.dumps({"format": FORMAT, "rows": len(self.values)} | figures, indent=2, allow_nan=False)

    def __repr__(self) -> str:
        lines = [f"{counted(len(self.values), 'row')} predicted with {counted(self.oracle_calls, 'call')}"]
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
    values, calls = _run(prepared, fitted, accuracy, file and file.with_suffix(".journal"), fresh, progress)
    if file:
        write_fitted(file, prepared.problem, values, prepared.oracle.signature)
    return _compared(prepared, fitted, values, calls, file)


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
    tables = replace(tables, data=tables.data.model_copy(update=keys))

    def read(data: DataTable) -> Rows:
        rows = read_file(table, data, fitting=False) if isinstance(table, Path) else table.rows(data, fitting=False)
        return without_missing(rows, data, needs_outputs=False)

    job = assemble(tables, read, measured=False)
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


@dataclass(frozen=True)
class _Shown(Watcher):
    rounds: Rounds
    standing: Standing
    display: Progress

    def tick(self, load: Load) -> None:
        self.rounds.count(self.standing)
        self.display.update()


def _run(
    job: Job, fitted: Result, accuracy: float, journal: Path | None, fresh: bool, progress: bool
) -> tuple[Array, int]:
    """The (rows, outputs) values, and the calls that they cost."""
    theta = np.array([fitted.parameters[parameter.name] for parameter in job.problem.parameters])
    allowed = accuracy * np.array([fitted.rmse.get(name) or 0.0 for name in job.problem.outputs])
    standing = Standing(job, is_fit=False)
    with (
        Interruption() as interruption,
        open_progress(standing, progress) as display,
        open_rounds(job.oracle, job.run, job.timeout, journal, fresh, job.problem.parameters) as rounds,
    ):
        interruption.listen()
        from lpigd_dist.solver.inference.predict import predict as predict_rows  # with SciPy, while the workers start

        rounds.forget_failures()  # with no step to shorten, they would only end this run too
        rounds.watcher = _Shown(rounds, standing, display)
        return rounds.drive(predict_rows(job.problem, theta, allowed, fitted.node_inputs)), rounds.oracle_calls


def _compared(job: Job, fitted: Result, values: Array, calls: int, file: Path | None) -> Prediction:
    problem = job.problem
    assert problem.y is not None
    fit_rmse = {name: fitted.rmse.get(name) for name in problem.outputs}
    residuals = measurements(problem) - values
    measured = {name: each[~np.isnan(each)] for name, each in zip(problem.outputs, residuals.T, strict=True)}
    rmse = {name: number(np.sqrt(np.mean(each**2))) if len(each) else None for name, each in measured.items()}
    bias = {name: number(each.mean()) if len(each) else None for name, each in measured.items()}
    warnings = list(job.warnings)
    if fitted.status != "converged":
        warnings.append(f"The fit did not converge: its status is {fitted.status}.")
    return Prediction(values, residuals, rmse, bias, fit_rmse, calls, warnings, file)
