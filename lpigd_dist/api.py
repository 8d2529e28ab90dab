"""The one front door: a job file, or Python's arguments, become the same validated job, which is then run."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lpigd_dist.coordinator import run_job
from lpigd_dist.errors import JobError
from lpigd_dist.job.arrays import Arrays, name_arrays
from lpigd_dist.job.cells import Rows
from lpigd_dist.job.job import Job
from lpigd_dist.job.load import LAUNCH_KEYS, TABLE_OF, Tables, make_tables, parse, read_source
from lpigd_dist.job.priors import with_priors
from lpigd_dist.job.rows import check_codes, check_outputs, make_problem, observable_labels, read_file, without_missing
from lpigd_dist.job.schema import DataTable
from lpigd_dist.job.validation import listing
from lpigd_dist.report.result import Callback, Result
from lpigd_dist.streaming.parquet import TableReader
from lpigd_dist.streaming.table import StreamedJob

Location = str | os.PathLike[str]
Parameters = Mapping[str, Any] | Sequence[Any] | np.ndarray
Function = Callable[..., Any] | str

FILE_KEYS = ("file", "separator", "encoding", "header", "skip_lines", "sheet", "hidden_rows")


def fit(
    simulate: Function | None, x: Any, y: Any, parameters: Parameters | None, sigma: Any = None, **options: Any
) -> Result:
    """Fit `simulate(x, theta)` to the measurements `y`.

    x: (n,) or (n, d), an array or a pandas or polars frame.
    y: (n,) or (n, q), or the names of columns of `x`. NaN marks an output that was not measured.
        A complex column becomes two outputs, its real and imaginary parts.
    parameters: a dict shaped like a job's [parameters] table, or a sequence of starts.
    sigma: what residuals are divided by: a number, one for each output, (n,), (n, q), or names of columns.
    options: the keys of a job's [method], [run], [data] and [oracle] tables, and `run`'s own.
    """
    launch = _take_launch(options)
    return launch_job(make_job("simulate", simulate, x, y, parameters, options | {"sigma": sigma}), **launch)


def minimize(gradient: Function | None, x: Any, parameters: Parameters | None, **options: Any) -> Result:
    """Minimise the mean of a loss over the rows of `x`, where `gradient(x, theta)` is one row's gradient in theta.

    The arguments are as in `fit`.
    """
    launch = _take_launch(options)
    return launch_job(make_job("gradient", gradient, x, None, parameters, options), **launch)


def run(job: Location, **options: Any) -> Result:
    """Fit a job file. `options` take the place of its keys, and may also be:

    out: a folder for the journal, the result and the report. Without it nothing is written.
    callback: called with a `Step` after each iteration.
    start: an earlier `Result`, or its folder, whose values become the starts.
    fresh: set the journal in `out` aside rather than resume from it.
    progress: show progress on standard error.
    """
    launch = _take_launch(options)
    return launch_job(load_to_fit(job, **options), **launch)


def _take_launch(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options.pop(key) for key in LAUNCH_KEYS if key in options}


def launch_job(
    job: Job,
    out: Location | None = None,
    callback: Callback | None = None,
    start: Result | Location | None = None,
    fresh: bool = False,
    progress: bool = False,
) -> Result:
    if callback is not None and not callable(callback):
        raise JobError(f"callback is {callback!r}. Give a function of one argument.")
    if start is not None:
        job = _start_from(job, as_result(start))
    if all(parameter.fixed for parameter in job.problem.parameters):
        raise JobError("Every parameter is fixed, so there is nothing to fit. Remove fixed from at least one.")
    return run_job(job, out=None if out is None else Path(out), callback=callback, fresh=fresh, progress=progress)


def as_result(result: Result | Location) -> Result:
    if isinstance(result, str | os.PathLike):
        return Result.load(Path(result))
    if not isinstance(result, Result):
        raise JobError(f"{result!r} is no result of a fit. Give a Result, an output folder or its result.json.")
    return result


def _start_from(job: Job, earlier: Result) -> Job:
    """The job's free parameters start at their earlier values, by name and within today's bounds."""
    if not any(each.name in earlier.parameters for each in job.problem.parameters):
        raise JobError(f"The result to start from has none of this job's parameters: {listing(earlier.parameters)}.")
    parameters = []
    for each in job.problem.parameters:
        value = min(max(earlier.parameters.get(each.name, each.start), each.min), each.max)
        if each.log and not each.fixed and value <= 0:
            raise JobError(f"The result to start from has {each.name} = {value}, but log = true needs it positive.")
        parameters.append(each if each.fixed else replace(each, start=value))
    return replace(job, problem=replace(job.problem, parameters=tuple(parameters)))


def load(path: Location, **options: Any) -> Job:
    """A job file with its rows. It makes no call."""
    tables, file = _tables_and_file(path, options)
    return assemble(tables, lambda data: without_missing(read_file(file, data), data))


def load_to_fit(path: Location, **options: Any) -> Job:
    """As `load`, but of a long Parquet table it holds only a sample, and leaves the rest to be streamed."""
    tables, file = _tables_and_file(path, options)
    reader = TableReader(file, tables.method)
    job = assemble(tables, reader.read)
    return StreamedJob(**vars(job), table=reader.table) if reader.table else job


def _tables_and_file(path: Location, options: Mapping[str, Any]) -> tuple[Tables, Path]:
    tables = parse(read_source(path), options)
    if tables.data.file is None:
        raise JobError(f"{path}: [data] file is missing. Name the file of measurements.")
    return tables, tables.folder / tables.data.file


def make_job(
    key: str, function: Function | None, x: Any, y: Any, parameters: Parameters | None, options: Mapping[str, Any]
) -> Job:
    """The job of `fit` (`key` is "simulate") or `minimize` ("gradient")."""
    tables, arrays = python_tables(key, function, x, y, parameters, options)
    return assemble(tables, lambda data: without_missing(arrays.rows(data), data))


def python_tables(
    key: str, function: Function | None, x: Any, y: Any, parameters: Parameters | None, options: Mapping[str, Any]
) -> tuple[Tables, Arrays]:
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(x, str | os.PathLike):
        raise JobError(f"x is the name {str(x)!r}. Read the file into a frame first, or write a job file for `run`.")
    if not (function is None or callable(function) or isinstance(function, str)):
        raise JobError(f"The first argument must be the {key} function, not {type(function).__name__}.")
    for name in FILE_KEYS:
        if name in given:
            raise JobError(f"The option {name} applies only to a data file. Remove it.")
    entries = _parameter_table(parameters).values()
    per = [entry["per"] for entry in entries if isinstance(entry, Mapping) and isinstance(entry.get("per"), str)]
    arrays = name_arrays(x, y, {name: value for name, value in given.items() if TABLE_OF.get(name) == "data"}, per)
    return function_tables(key, function, parameters, given | arrays.keys), arrays


def function_tables(
    key: str, function: Function | None, parameters: Parameters | None, options: Mapping[str, Any]
) -> Tables:
    name = re.sub(r"\W", "", getattr(function, "__name__", key))
    return make_tables(name, Path.cwd(), {"parameters": _parameter_table(parameters)}, {**options, key: function})


def _parameter_table(parameters: Any) -> dict[str, Any]:
    if parameters is None:
        return {}
    if hasattr(parameters, "items"):
        return dict(parameters.items())
    starts = parameters if isinstance(parameters, list | tuple) else np.atleast_1d(parameters).tolist()
    return {f"theta{index}": start for index, start in enumerate(starts)}


def assemble(tables: Tables, read: Callable[[DataTable], Rows], measured: bool = True) -> Job:
    """Join a job's tables to its oracle and its rows. `measured` is false where the outputs may all be absent."""
    tables = replace(tables, data=tables.data.grouped_by(each.per for each in tables.parameters))
    if tables.oracle is None:
        job, rows = _on_servers(tables, read)
    else:
        # A fault in the oracle's table shows before a large file is read, unless the oracle needs the rows' labels.
        early = read(tables.data) if tables.data.observable else None
        tables = replace(tables, labels=observable_labels(early, tables.data)) if early else tables
        oracle, parameters = tables.build_oracle()
        rows = early or read(tables.data)
        job = Job(
            tables.name, make_problem(rows, tables.data, parameters), tables.method, oracle, timeout=tables.timeout
        )
    codes = check_codes(rows, tables.data, tables.method.loss, measured)
    gaps = check_outputs(rows, job.problem, tables.method.loss) if measured else ()
    problem, priors = (
        with_priors(job.problem, tables.prior_covariance, tables.folder) if measured else (job.problem, ())
    )
    warnings = (*rows.warnings, *codes, *gaps, *priors, *job.warnings)
    columns = tables.data.model_copy(update={"dates": rows.dates}).oracle_columns
    return replace(job, problem=problem, run=tables.run, warnings=warnings, source=tables.source, columns=columns)


def _on_servers(tables: Tables, read: Callable[[DataTable], Rows]) -> tuple[Job, Rows]:
    from lpigd_dist.service.remote import attach, describe

    served = describe(tables.run)
    kind = served.signature.kind
    theirs = {name: labels for name, labels in served.signature.categories.items() if name in tables.data.inputs}
    data = tables.data.model_copy(update={"categories": theirs | tables.data.categories})
    tables = replace(tables, data=data, parameters=tables.parameters or served.parameters)
    tables.check_kind(kind)
    rows = read(data)
    tables = replace(tables, labels=observable_labels(rows, data))
    problem = make_problem(rows, data, tables.parameters)
    # The servers enforce the timeout: this process's clock would count their queue as part of the call.
    oracle, problem, warnings = attach(served, tables.signature(kind), problem, tables.timeout)
    return Job(tables.name, problem, tables.method, oracle, warnings=tuple(warnings)), rows
