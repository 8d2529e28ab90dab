from dataclasses import replace

import numpy as np
import pytest

from lpigd_dist.job.job import Job
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.oracles.python import python_oracle
from lpigd_dist.report.standing import Standing
from lpigd_dist.solver.problem import Iteration, Method, Parameter, Problem, Solution
from lpigd_dist.workers.scheduler import Span


@pytest.fixture
def finished():
    """Makes the standing and the solution of a made-up fit; keywords replace fields of the solution."""

    def make(rows=200, inputs=("u", "v"), outputs=("y",), names=("a", "b"), name="plane", fixed=(), **fields):
        random = np.random.default_rng(0)
        x = random.random((rows, len(inputs)))
        fitted = np.tile(x.sum(axis=1, keepdims=True), len(outputs))
        y = fitted + 0.1 * random.normal(size=fitted.shape)
        problem = Problem(x, tuple(Parameter(each, 0.0, fixed=each in fixed) for each in names), inputs, outputs, y)
        oracle = python_oracle(np.dot, Signature("simulator", inputs, outputs, names))
        standing, ones = Standing(Job(name, problem, Method(), oracle)), np.ones(len(names))
        for error in (30.0, 2.0, 0.05):
            standing.rounds, standing.oracle_calls = standing.rounds + 1, standing.oracle_calls + 20
            standing.add_step(Iteration(ones, 0.01 * (1 + error), error, 10))
        standing.timeline.add(Span("worker-1", standing.began, standing.began + standing.seconds / 2, 60, "done"))
        solution = Solution(
            status="converged",
            message="within the tolerance",
            theta=1.23456 * ones,
            stderr=0.02 * ones,
            stderr_robust=0.021 * ones,
            covariance=4e-4 * (0.75 + 0.25 * np.eye(len(names))),
            at_bound=(),
            unidentified=(),
            loss=0.01,
            rmse=dict.fromkeys(outputs, 0.1),
            error_estimate=0.05,
            nodes=x[:10],
            fitted=fitted,
        )
        return standing, replace(solution, **fields)

    return make


@pytest.fixture
def result_of(finished):
    def make(**changes):
        standing, solution = finished(**changes)
        return standing.result(solution, solution.status, solution.message)

    return make
