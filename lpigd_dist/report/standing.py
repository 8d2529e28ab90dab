"""How a running fit stands: what the progress display, the report and the result are all made from."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.job.job import Job
from lpigd_dist.report.answer import Status
from lpigd_dist.report.groups import result_fields
from lpigd_dist.report.result import Result, Step, number
from lpigd_dist.report.timeline import Timeline
from lpigd_dist.report.usage import Usage
from lpigd_dist.solver.inference.error_model import SimulatorSolution
from lpigd_dist.solver.problem import Iteration, Solution


@dataclass
class Standing:
    job: Job
    verb: str = "fitting"  # or what is done after a fit, which has no iterations
    began: float = field(default_factory=time.monotonic)
    rounds: int = 0
    oracle_calls: int = 0
    replayed_calls: int = 0
    failed_calls: int = 0
    calls_left: int | None = None  # under max_calls
    usage: Usage = field(default_factory=Usage)
    history: list[Step] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)

    def __post_init__(self) -> None:
        self._names = tuple(parameter.name for parameter in self.job.problem.parameters)

    @property
    def is_fit(self) -> bool:
        return self.verb == "fitting"

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def tolerance(self) -> float | None:
        """What the error estimate must fall below, unless the job's goal is in another unit."""
        return self.job.method.tolerance if self.job.method.epsilon is None else None

    @property
    def most_seconds_left(self) -> float | None:
        """Until `max_calls` or `iterations` ends the fit. When it will converge cannot be told from its past."""
        limits: list[float] = [] if self.calls_left is None else [self.calls_left]
        steps, iterations = self.history[:], self.job.method.iterations
        if iterations is not None and len(steps) > 1:
            each = (steps[-1].calls - steps[0].calls) / (len(steps) - 1)
            limits.append(each * max(iterations + 1 - len(steps), 0))  # the first step is the start
        return self.usage.seconds_for(min(limits)) if limits else None

    def add_step(self, iteration: Iteration) -> Step:
        step = Step(
            names=self._names,
            theta=iteration.theta.copy(),
            loss=number(iteration.loss),
            error_estimate=number(iteration.error_estimate),
            nodes=int(iteration.nodes),
            rounds=self.rounds,
            calls=self.oracle_calls + self.replayed_calls,
            seconds=self.seconds,
        )
        self.history.append(step)
        return step

    def result(self, solution: Solution, status: Status, message: str, warnings: tuple[str, ...] = ()) -> Result:
        covariance = solution.covariance
        return Result(
            status=status,
            message=message,
            parameters=dict(zip(self._names, solution.theta.tolist(), strict=True)),
            stderr=dict(zip(self._names, _numbers(solution.stderr), strict=True)),
            covariance=None if covariance is None else _numbers(covariance),
            at_bound=list(solution.at_bound),
            stderr_robust=dict(zip(self._names, _numbers(solution.stderr_robust), strict=True)),
            unidentified=list(solution.unidentified),
            rmse={name: number(value) for name, value in solution.rmse.items()},
            warnings=[*self.job.warnings, *warnings, *solution.warnings],
            loss=number(solution.loss),
            error_estimate=number(solution.error_estimate),
            rows=self.job.problem.rows - len(solution.failed_rows),
            failed_rows=list(solution.failed_rows),
            nodes=len(solution.nodes),
            rounds=self.rounds,
            oracle_calls=self.oracle_calls,
            replayed_calls=self.replayed_calls,
            failed_calls=self.failed_calls,
            seconds=round(self.seconds, 3),
            columns=self.job.columns,
            fixed=[parameter.name for parameter in self.job.problem.parameters if parameter.fixed],
            intervals=self._intervals(solution.intervals),
            node_inputs=solution.nodes,
            history=tuple(self.history),
            fitted=solution.fitted,
            job=None if self.job.problem.population else self.job,  # what follows a fit needs all the rows
            **_likelihood(solution),
            **result_fields(self.job.problem, solution.per),
        )

    def _intervals(self, ends: Array | None) -> dict[str, list[float | None] | None]:
        if ends is None:
            return dict.fromkeys(self._names)
        pairs = zip(self._names, ends, strict=True)
        return {name: None if np.isnan(pair).all() else _numbers(pair) for name, pair in pairs}


def _likelihood(solution: Solution) -> dict[str, Any]:
    if not isinstance(solution, SimulatorSolution):
        return {}
    names, model = ("log_likelihood", "log_likelihood_error", "aic", "bic"), solution.error_model
    return {name: number(getattr(solution, name)) for name in names} | {"error_model": model and model.to_dict()}


def _numbers(array: Array) -> list:
    """Nested lists of floats, with None for what is not finite."""
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
