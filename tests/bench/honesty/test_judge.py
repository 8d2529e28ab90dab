"""The judge against closed forms and literal formulas."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq, minimize_scalar

from lpigd_dist.bench.calls.case import Case
from lpigd_dist.bench.honesty.draw import RandomProblem, draw
from lpigd_dist.bench.honesty.judge import judge
from lpigd_dist.solver.problem import Method, Parameter, Prior, Problem

X = np.linspace(0, 1, 200)
NOISE = np.random.default_rng(0).normal(size=200)


def problem(model, x, y, truth, sizes=None, loss="squared", settings=None, **keys):
    y, truth = np.reshape(y, (len(x), -1)), np.array(truth, dtype=float)
    parameters = tuple(Parameter(f"t{j}", value, **(settings or {})) for j, value in enumerate(truth))
    rows = Problem(x[:, None], parameters, ("x",), ("y",) * y.shape[1], y, **keys)
    case = Case("", rows, lambda at, t: model(at[:, 0], t), near_optimum=truth, method=Method(loss=loss))
    return RandomProblem(0, "", case, case, abs(truth) if sizes is None else np.array(sizes, dtype=float), False)


def level(x, t):
    return t[0] + 0 * x


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-12, 0), (1e12, 0), (1, 1e8)])
def test_the_distance_from_a_line_is_in_its_standard_errors_in_any_units(unit, origin):
    y, design = 1 + 2 * X + 0.1 * NOISE, np.column_stack([X**0, X])
    best, (sse,), *_ = np.linalg.lstsq(design, y)
    shift = np.array([0.01, -0.03])
    line = problem(lambda x, t: (t[0] - origin + t[1] * x) / unit, X, y, [origin + unit, 2 * unit], [unit, unit])
    expected = np.linalg.norm(design @ shift) / np.sqrt(sse / 198)
    assert judge(line, unit * (best + shift) + [origin, 0]).error == pytest.approx(expected, rel=1e-3)
    assert judge(line, unit * best + [origin, 0]).error < 1e-3


def test_a_prior_takes_its_share_of_the_degrees_of_freedom():
    y, prior = 3 + NOISE[:4], Prior(2.0, 0.5)

    def mean_at(s):
        return (y.sum() / s**2 + 2 / 0.25) / (4 / s**2 + 1 / 0.25)

    s = brentq(lambda s: s**2 * (4 - 4 / s**2 / (4 / s**2 + 4)) - np.sum((y - mean_at(s)) ** 2), 0.01, 10)
    found = judge(problem(level, X[:4], y, [3], settings={"prior": prior}), np.array([mean_at(s) + 0.1]))
    assert found.error == pytest.approx(0.1 * np.sqrt(4 / s**2 + 4), rel=5e-3)


def test_each_output_is_weighted_by_its_own_noise():
    y = np.column_stack([1 + 0.01 * NOISE, 1 + 10 * NOISE[::-1]])
    both = problem(lambda x, t: t[0] + np.zeros((len(x), 2)), X, y, [1])
    stderr = y[:, 0].std(ddof=1) / np.sqrt(200)
    assert judge(both, np.array([y[:, 0].mean() + stderr])).error == pytest.approx(1, rel=0.01)


def test_hubers_bend_comes_from_the_residuals_that_are_not_zero():
    on, y = X > 0.6, (X > 0.6) * (5 + NOISE + 30 * (X > 0.97))

    def pull(mean):
        bend = 1.345 * 1.4826 * np.median(abs(y[on] - mean))
        return np.clip(y[on] - mean, -bend, bend).sum()

    found = judge(problem(lambda x, t: t[0] * (x > 0.6), X, y, [5], loss="huber"), np.array([4.0]))
    assert found.theta[0] == pytest.approx(brentq(pull, 4, 6), abs=1e-3)


@pytest.mark.parametrize("loss", ["poisson", "bernoulli"])
def test_counts_and_outcomes_are_judged_by_their_likelihood(loss):
    y = (NOISE > 0.5).astype(float)

    def twice_nll(m):
        return -2 * np.sum(y * np.log(m) - m if loss == "poisson" else y * np.log(m) + (1 - y) * np.log(1 - m))

    expected = np.sqrt(twice_nll(0.4) - twice_nll(y.mean()))
    assert judge(problem(level, X, y, [0.3], loss=loss), np.array([0.4])).error == pytest.approx(expected, rel=1e-4)


def test_a_gradient_oracle_is_judged_by_the_scatter_of_its_rows():
    y = 2 * X + X**3 * NOISE
    slope = problem(lambda x, t: t[0] * x, X, y, [2])
    slope = replace(slope, case=replace(slope.case, problem=replace(slope.case.problem, y=None)))
    answer = X @ y / (X @ X) + 0.01
    scores = X * (answer * X - y)
    assert judge(slope, np.array([answer])).error == pytest.approx(scores.sum() / np.linalg.norm(scores), rel=1e-4)


def test_a_minimum_at_a_bound_is_one():
    bounded = problem(level, X, 1 + NOISE, [0.5], settings={"max": 0.5})
    assert judge(bounded, np.array([0.5])).error == 0
    assert judge(bounded, np.array([0.49])).error > 1


def test_a_plateau_and_a_saddle_are_no_minima():
    x = 60 + 3540 * X
    y = 5 * np.exp(-0.002 * x) + 0.1 * NOISE
    decay = problem(lambda x, t: t[0] * np.exp(-t[1] * x) + t[2], x, y + 1, [5, 0.002, 1])
    rise = problem(lambda x, t: -t[0] * np.expm1(-t[1] * x), x, 5 - y, [5, 0.002])
    for found in judge(decay, np.array([1, 1, y.mean() + 1])), judge(rise, np.zeros(2)):
        assert found.error > 50
        assert found.plateau


def test_another_local_minimum_is_no_fault():
    y = np.sin(20 * X) + 0.1 * NOISE
    other = minimize_scalar(lambda w: np.sum((np.sin(w * X) - y) ** 2), bounds=(26, 30), options={"xatol": 1e-9}).x
    assert 26.1 < other < 29.9
    assert judge(problem(lambda x, t: np.sin(t[0] * x), X, y, [20]), np.array([other])).error < 1e-3


@pytest.mark.parametrize("number", range(10))
def test_the_judges_own_minimum_of_a_draw_is_at_no_distance(number):
    drawn = draw(number)
    from_truth = judge(drawn, drawn.exact.near_optimum)
    assert judge(drawn, from_truth.theta).error < 0.01 < from_truth.error


def test_a_log_parameter_that_has_underflowed_is_judged():
    slope = problem(lambda x, t: t[0] + t[1] * x, X, 1 + 2 * X + 0.1 * NOISE, [1, 2], settings={"log": True})
    assert judge(slope, np.array([2.0, 0.0])).error > 10
