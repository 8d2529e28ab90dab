"""A finished fit, opened again: its result, its job, and workers that answer through its journal."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from lpigd_dist.api import Location, as_result, assemble
from lpigd_dist.errors import JobError
from lpigd_dist.interruption import Interruption
from lpigd_dist.job.job import Job
from lpigd_dist.job.load import TABLE_OF, parse
from lpigd_dist.job.rows import read_file, without_missing
from lpigd_dist.job.schema import MethodTable, RunTable
from lpigd_dist.job.validation import validate
from lpigd_dist.journal.keys import fit_key
from lpigd_dist.oracles.protocol import former_fingerprint
from lpigd_dist.report import stored_job
from lpigd_dist.report.answer import Status
from lpigd_dist.report.progress import Progress, open_progress
from lpigd_dist.report.result import Result
from lpigd_dist.report.standing import Standing
from lpigd_dist.rounds import Rounds, Watcher, open_rounds
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.inference.error_model import ErrorModel, digests
from lpigd_dist.solver.problem import Problem
from lpigd_dist.workers.scheduler import BudgetSpent, Load

METHOD_OPTIONS = ("max_calls", "seed")
GRADIENT = "A gradient oracle gives no likelihood, so it has no {}. Use the result's intervals."


@dataclass(frozen=True)
class CallCost:
    oracle_calls: int
    replayed_calls: int
    rounds: int
    warnings: tuple[str, ...]
    stop: tuple[Status, str] | None  # why the work was cut short, if it was


@dataclass(frozen=True)
class Fitted:
    result: Result
    job: Job
    model: ErrorModel

    @classmethod
    def open(cls, given: Result | Location, what: str, options: Mapping[str, Any]) -> "Fitted":
        """`what` names the work in a refusal. `options` are keys of [run], `max_calls` and `seed`."""
        result, options = as_result(given), {key: value for key, value in options.items() if value is not None}
        for key in options:
            if key not in METHOD_OPTIONS and TABLE_OF.get(key) != "run":
                raise JobError(f"A {what} has no option {key!r}. It takes the keys of [run], max_calls and seed.")
        if not result.rmse and result.loss is None and result.status in ("converged", "stalled"):
            raise JobError(GRADIENT.format(what))
        if result.status not in ("converged", "stalled"):
            raise JobError(f"The fit's status is {result.status}. Run it to its end before a {what}.")
        job = _with_options(result.job, options) if result.job else _stored_job(result, options)
        if job.problem.groupings:
            raise JobError(f"A fit with parameters for each group has no {what}. Use the result's intervals.")
        if result.error_model is None:
            raise JobError(
                f"This result has no estimate of its noise, which a {what} needs. If an earlier release made it, run "
                "the fit again. Data without noise, or with no more measurements than parameters, has none."
            )
        if result.failed_rows:
            numbers = np.arange(len(job.problem.x)) if job.problem.row_numbers is None else job.problem.row_numbers
            job = replace(job, problem=job.problem.with_rows(~np.isin(numbers, result.failed_rows)))
        model = ErrorModel.from_dict(result.error_model)
        if digests(job.problem) != (model.measurements, model.conditions) or (
            job.method.loss,
            job.problem.transform,
        ) != (model.loss, model.transform):
            raise JobError(
                "The job's data or loss is not the one that was fitted: the file has changed, or the fit had options "
                "that the job file lacks. Fit again."
            )
        return cls(result, job, model)

    @property
    def problem(self) -> Problem:
        """With the parameters starting at the answer."""
        return self.job.problem.started_at(self.result.theta)

    @property
    def warnings(self) -> list[str]:
        return [f"The fit did not converge: its status is {self.result.status}."] * (self.result.status != "converged")

    def run(self, verb: str, work: Callable[[], Asking[Any]], progress: bool) -> CallCost:
        """Each `verb` has a budget of its own. `work` is asked for while the workers start."""
        key, stop, job = f"{verb} {fit_key(self.problem, self.job.method)}", None, self.job
        with answering(job, verb, self.result.folder, False, progress, job.method.max_calls, key) as rounds:
            try:
                rounds.drive(work())
            except BudgetSpent as spent:
                more = "Raise it and run again" + " (with an output folder, no call is made twice)" * (
                    not self.result.folder
                )
                stop = "budget", f"Stopped by max_calls = {job.method.max_calls:,}: {spent}. {more}."
            return CallCost(rounds.oracle_calls, rounds.replayed_calls, rounds.rounds, rounds.warnings, stop)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Shown(Watcher):
    rounds: Rounds
    standing: Standing
    display: Progress

    def tick(self, load: Load) -> None:
        self.rounds.count(self.standing)
        self.display.update()


@contextmanager
def answering(
    job: Job, verb: str, journal: Path | None, fresh: bool, progress: bool, max_calls: int | None = None, key: str = ""
) -> Iterator[Rounds]:
    standing = Standing(job, verb)
    with (
        Interruption() as interruption,
        open_progress(standing, progress) as display,
        open_rounds(job.oracle, job.run, job.timeout, journal, fresh, job.problem.parameters, max_calls, key) as rounds,
    ):
        interruption.listen()
        with interruption.delayed():  # The limit has to see SciPy's BLAS, which loads while the workers start.
            import scipy.linalg  # noqa: F401
        rounds.forget_failures()  # Their cause may have gone.
        rounds.watcher = _Shown(rounds, standing, display)
        # Threads would change the order of sums, and with it the calls that a resumed run asks for.
        with threadpool_limits(1, user_api="blas"):
            yield rounds


def _with_options(job: Job, options: Mapping[str, Any]) -> Job:
    keys = {key: value for key, value in options.items() if key in METHOD_OPTIONS}
    method = validate(MethodTable, keys, "The options").method()
    run = validate(RunTable, {key: options[key] for key in options.keys() - keys}, "The options").settings(Path.cwd())
    if "on" in options and run.on != job.run.on and "grpc" in (run.on[0][:4], job.run.on[0][:4]):
        raise JobError(
            "A fit's oracle cannot move to or from gRPC servers in one process. Leave `on` out, or fit there."
        )
    changed = {each.name: getattr(run, each.name) for each in fields(run) if each.name in options}
    return replace(
        job, run=replace(job.run, **changed), method=replace(job.method, **{key: getattr(method, key) for key in keys})
    )


def _stored_job(result: Result, options: Mapping[str, Any]) -> Job:
    if result.folder is None or not (result.folder / stored_job.FILE).exists():
        raise JobError(
            "This result does not say which oracle and data it is for. Give the folder of a job file's fit, or the "
            "Result that fit returns; with the same `out`, that fit only replays."
        )
    source, fingerprint = stored_job.read_job(result.folder)
    tables = parse(source, options)
    file = tables.folder / (tables.data.file or "")
    job = assemble(tables, lambda data: without_missing(read_file(file, data), data))
    if fingerprint not in (job.oracle.fingerprint(), former_fingerprint(job.oracle)):
        raise JobError(
            "This is not the oracle that was fitted. If the fit ran on gRPC servers, give the same --on. If the "
            "model has changed, fit again."
        )
    return job
