"""The fitted model on other rows, interpolated from few calls as in a fit."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lpigd_dist.api import Function, Location, as_result, assemble, python_tables
from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.job.arrays import Arrays, name_arrays
from lpigd_dist.job.header import Wanted
from lpigd_dist.job.job import Job, Source
from lpigd_dist.job.load import Tables, parse, read_source
from lpigd_dist.job.rows import Rows, read_file, without_missing
from lpigd_dist.job.schema import DataTable
from lpigd_dist.job.validation import listing
from lpigd_dist.output.fitted import write_fitted
from lpigd_dist.output.folder import JOB_FILE, JOB_FORMAT, MOST_CSV_ROWS
from lpigd_dist.output.result import Result, number, read_stored
from lpigd_dist.output.summary import counted, printable
from lpigd_dist.rounds import open_rounds
from lpigd_dist.solver.predict import predict as predict_rows

FORMAT = 1
ACCURACY = 0.01  # of the fit's rmse: too little to show in a plot, or in the errors' first three digits


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The model's outputs at each row, and its errors where rows have measurements."""

    values: Array  # (rows, outputs)
    residuals: Array  # measured less predicted; NaN where nothing was measured
    rmse: dict[str, float | None]
    bias: dict[str, float | None]  # the mean residual
    fit_rmse: dict[str, float | None]
    oracle_calls: int
    warnings: list[str]
    job: Job = field(kw_only=True)

    @property
    def file_name(self) -> str:
        return "predicted.csv" if len(self.values) <= MOST_CSV_ROWS else "predicted.parquet"

    def write(self, path: Location) -> None:
        """Each row's inputs, measurements, predictions and residuals, as CSV or Parquet."""
        write_fitted(Path(path), self.job.problem, self.values, self.job.oracle.signature)

    def to_json(self) -> str:
        figures = {name: getattr(self, name) for name in ("rmse", "bias", "fit_rmse", "oracle_calls", "warnings")}
        return json.dumps({"format": FORMAT, "rows": len(self.values)} | figures, indent=2, allow_nan=False)

    def __repr__(self) -> str:
        width = max(map(len, ("output", *self.rmse)))
        lines = [f"{counted(len(self.values), 'row')} predicted with {counted(self.oracle_calls, 'call')}"]
        if any(value is not None for value in self.rmse.values()):
            lines += ["", f"  {'output':{width}}{'rmse':>12}{'bias':>12}{'fit rmse':>12}"]
            for name in self.rmse:
                figures = (self.rmse[name], self.bias[name], self.fit_rmse[name])
                cells = "".join(f"{'-' if figure is None else format(figure, '.4g'):>12}" for figure in figures)
                lines.append(f"  {name:{width}}{cells}")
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
    **options: Any,
) -> Prediction:
    """The model of an earlier fit at the rows `x`: a data file, a frame or an array.

    result: a `Result`, or a fit's output folder. The folder of a job file's fit knows its oracle;
        otherwise give the function as `simulate`, or the job file as `job`.
    y: measurements to compare with, if they are not columns of `x`.
    accuracy: the allowed RMS interpolation error over the fit's rmse. 0 calls the oracle at each distinct row.
    out: a .csv or .parquet file to write.
    options: keys of [data], [oracle] and [run].
    """
    accuracy = ACCURACY if accuracy is None else accuracy
    if not 0 <= accuracy < math.inf:
        raise JobError(f"accuracy is {accuracy}. Give a fraction of the fit's rmse, or 0 to call each row.")
    if out is not None:
        check_out(Path(out), x)
    fitted = as_result(result)
    if simulate is not None:
        prepared = _of_function(simulate, fitted, x, y, options)
    elif job is not None:
        prepared = _of_job_file(read_source(job), fitted, x, y, options)
    else:
        source, fingerprint = _stored_source(result)
        prepared = _of_job_file(source, fitted, x, y, options)
        if prepared.oracle.fingerprint() != fingerprint:
            raise JobError(
                "This is not the oracle that was fitted: it has changed since, or only one of the two is a server's. "
                f"Fit again, or to use the parameters anyway name the job: --job {source.path} (job=... in Python)."
            )
    prediction = _run(prepared, fitted, accuracy)
    if out is not None:
        prediction.write(out)
    return prediction


def check_out(out: Path, x: Any) -> None:
    if out.suffix not in (".csv", ".parquet") or not out.parent.is_dir():
        raise JobError(f"Cannot write predictions to {out}. Name a .csv or .parquet file in a folder that exists.")
    if isinstance(x, str | os.PathLike) and out.resolve() == Path(x).resolve():
        raise JobError(f"{out} is the data file, which the predictions would replace. Name another file.")


def _stored_source(result: Result | Location) -> tuple[Source, str]:
    """The job file as it was fitted, and its oracle's fingerprint then."""
    folder = None if isinstance(result, Result) else Path(result) if Path(result).is_dir() else Path(result).parent
    if folder is None or not (folder / JOB_FILE).exists():
        raise JobError(
            "This result does not say which oracle it is for. Name the job file (--job FILE, or job=...), "
            "or in Python pass the function as simulate=..."
        )
    stored = read_stored(folder / JOB_FILE, JOB_FORMAT)
    source = Source(Path(stored["path"]), stored["text"])
    if not source.path.parent.is_dir():
        raise JobError(f"The job of this fit was {source.path}, which has moved. Name it (--job FILE, or job=...).")
    return source, stored["fingerprint"]


def _of_job_file(source: Source, fitted: Result, x: Any, y: Any, options: Mapping[str, Any]) -> Job:
    tables = parse(source, options)
    # These keys of the job describe its own data file.
    unset = {key: DataTable.model_fields[key].default for key in ("separator", "skip_lines", "sheet")}
    data = tables.data.model_copy(update={key: unset[key] for key in unset if options.get(key) is None})
    if isinstance(x, str | os.PathLike):
        if y is not None:
            raise JobError("y applies only to arrays: a data file's measurements are its own columns. Remove it.")
        return _prepare(replace(tables, data=data), fitted, Path(x))
    arrays = name_arrays(x, y, {"inputs": data.inputs, "outputs": data.outputs})
    return _prepare(replace(tables, data=data), fitted, arrays)


def _of_function(simulate: Function, fitted: Result, x: Any, y: Any, options: Mapping[str, Any]) -> Job:
    keys = {"outputs": list(fitted.rmse)} | dict(options)
    tables, arrays = python_tables("simulate", simulate, x, y, fitted.parameters, keys)
    return _prepare(tables, fitted, arrays)


def _prepare(tables: Tables, fitted: Result, table: Path | Arrays) -> Job:
    """The job on the new rows, which need no outputs, no sigma, and no group but to tell trajectories apart."""
    if not tables.data.outputs:
        raise JobError("A gradient oracle has no outputs, so there is nothing to predict. Use the fit's parameters.")
    group = tables.data.group if tables.data.along else None
    tables = replace(tables, data=tables.data.model_copy(update={"sigma": (), "transform": (), "group": group}))

    def read(data: DataTable) -> Rows:
        wanted = Wanted(tuple(name for name in data.columns if name not in data.outputs), optional=data.outputs)
        rows = read_file(table, data, wanted) if isinstance(table, Path) else table.rows(data, wanted)
        return without_missing(rows, data, needs_outputs=False)

    job = assemble(tables, read, measured=False)
    names = [parameter.name for parameter in job.problem.parameters]
    if set(names) != set(fitted.parameters):
        raise JobError(
            f"The job has the parameters {listing(names)}, but the result has {listing(fitted.parameters)}. "
            "Give the job that was fitted."
        )
    return job


def _run(job: Job, fitted: Result, accuracy: float) -> Prediction:
    problem = job.problem
    assert problem.y is not None
    theta = np.array([fitted.parameters[parameter.name] for parameter in problem.parameters])
    fit_rmse = {name: fitted.rmse.get(name) for name in problem.outputs}
    allowed = accuracy * np.array([rmse or 0.0 for rmse in fit_rmse.values()])
    with open_rounds(job.oracle, job.run, timeout=job.timeout) as rounds:
        values = rounds.drive(predict_rows(problem, theta, allowed))
    residuals = problem.y - values
    measured = {name: each[~np.isnan(each)] for name, each in zip(problem.outputs, residuals.T, strict=True)}
    rmse = {name: number(np.sqrt(np.mean(each**2))) if len(each) else None for name, each in measured.items()}
    bias = {name: number(each.mean()) if len(each) else None for name, each in measured.items()}
    warnings = list(job.warnings)
    if fitted.status != "converged":
        warnings.append(f"The fit did not converge: its status is {fitted.status}.")
    return Prediction(values, residuals, rmse, bias, fit_rmse, rounds.oracle_calls, warnings, job=job)
