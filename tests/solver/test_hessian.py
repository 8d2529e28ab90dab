"""Gradient oracles, whose Hessian gives the standard errors and steers."""

from dataclasses import replace

import numpy as np
import pytest

from lpigd_dist.bench.calls.case import Case, Counter, solve
from lpigd_dist.solver.problem import Method, Parameter, Problem


def features(x):
    return np.column_stack([np.ones(len(x)), x[:, 0]])


def gradient(x, theta):
    """Of a Poisson regression. The last input is the count."""
    return (np.exp(features(x) @ theta) - x[:, 1])[:, None] * features(x)


def counts(n, start=(0.0, 0.0), most=np.inf):
    rng = np.random.default_rng(0)
    u = rng.uniform(-1, 1, n)
    x = np.column_stack([u, rng.poisson(np.exp(0.3 + 0.8 * u))])
    parameters = Parameter("level", start[0]), Parameter("slope", start[1], max=most)
    return Case("", Problem(x, parameters, ("u", "count")), gradient)


def distance_and_stderr(case, theta, free=slice(None)):
    x = case.problem.x
    rows, design = gradient(x, theta)[:, free], features(x)[:, free]
    scatter, total = rows.T @ rows, rows.sum(axis=0)
    bread = np.linalg.inv(design.T * np.exp(features(x) @ theta) @ design)
    return np.sqrt(total @ np.linalg.solve(scatter, total)), np.sqrt(np.diag(bread @ scatter @ bread))


@pytest.mark.parametrize("width", [2, 64])
@pytest.mark.parametrize("n", [5000, 250_000], ids=["all rows", "a sample first"])
def test_the_answer_and_its_errors_are_right_at_any_width(n, width):
    case = counts(n, start=(0.29, 0.79))
    found = solve(Counter(case), Method(), width)
    distance, stderr = distance_and_stderr(case, found.theta)
    assert (found.status, distance < 0.25) == ("converged", True)
    assert found.stderr == pytest.approx(stderr, rel=0.05)


def test_the_last_step_takes_no_call():
    counter = Counter(counts(5000))
    found = solve(counter, Method(), 2)
    stepped, called = (distance_and_stderr(counter.case, theta)[0] for theta in (found.theta, counter.path[-1][1]))
    assert stepped < called / 2


def test_the_last_step_keeps_to_a_bound():
    case = counts(5000, most=0.7)
    found = solve(Counter(case), Method(), 2)
    assert (found.status, found.theta[1]) == ("converged", 0.7)
    assert distance_and_stderr(case, found.theta, slice(1))[0] < 0.25


def test_many_workers_take_no_hessians_for_gradient_descent():
    thetas = set()

    def recorded(x, theta):
        thetas.add(tuple(theta))
        return gradient(x, theta)

    solve(Counter(replace(counts(500), oracle=recorded)), Method(optimizer="gd", step=0.3, iterations=20), 64)
    assert 20 < len(thetas) < 30
