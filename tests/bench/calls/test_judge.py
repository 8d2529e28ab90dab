from dataclasses import replace

import numpy as np
import pytest

from lpigd_dist.bench.calls.builders import simulator_case
from lpigd_dist.bench.calls.case import Case, Counter
from lpigd_dist.bench.calls.generated import GENERATED, generate
from lpigd_dist.bench.calls.judge import find_optimum
from lpigd_dist.calls import Calls
from lpigd_dist.solver.problem import Parameter, Problem


def line(x, theta):
    return theta[0] + theta[1] * x[:, 0]


def line_case(slope_min=-9):
    rng = np.random.default_rng(0)
    return simulator_case(rng, rng.random((2000, 1)), line, [(1, 0, -9, 9), (2, 3, slope_min, 9)], 0.1)


def normal_equations(case):
    best, covariance = np.polyfit(case.problem.x[:, 0], case.problem.y[:, 0], 1, cov=True)
    return best[::-1], np.linalg.cholesky(covariance[::-1, ::-1])


@pytest.mark.parametrize("noise", [0, 1e-6])
@pytest.mark.parametrize("distance", [0.01, 1, 30])
def test_the_error_is_the_distance_in_standard_errors_also_through_solver_noise(distance, noise):
    case = replace(line_case(), oracle=lambda x, theta: line(x, theta) + noise * np.sin(1e13 * line(x, theta)))
    best, root = normal_equations(case)
    error = find_optimum(case).error(case, best + distance * root @ [0.6, 0.8])
    assert error == pytest.approx(distance, rel=1e-3, abs=2e-3 if noise else 1e-5)


def test_a_minimum_on_a_kink_is_reached():
    def hinge(x, theta):
        return theta[0] + theta[1] * np.maximum(x[:, 0] - theta[2], 0)

    rng = np.random.default_rng(30)
    case = simulator_case(rng, rng.random((2000, 1)), hinge, [(1, 0, -9, 9), (3, 2, 0, 9), (0.6, 0.5, 0, 1)], 0.1)
    x, y = case.problem.x, case.problem.y[:, 0]
    corner = x[np.abs(x - find_optimum(case).z[2]).argmin(), 0]
    slope, level = np.polyfit(np.maximum(x[:, 0] - corner, 0), y, 1)
    assert find_optimum(case).error(case, np.array([level, slope, corner])) < 2e-3


def test_the_optimum_keeps_to_the_bounds():
    case = line_case(slope_min=2.1)
    x, y = case.problem.x[:, 0], case.problem.y[:, 0]
    assert find_optimum(case).error(case, np.array([np.mean(y - 2.1 * x), 2.1])) < 2e-3


def test_a_gradient_oracle_is_judged_by_the_sandwich_with_or_without_its_loss():
    x = np.random.default_rng(0).gamma(2, size=(3000, 2)) @ [[1, 0.5], [0, 2]]
    problem = Problem(x, (Parameter("a", 0.0), Parameter("b", 1.0, log=True)), ("u", "v"))
    away = x.mean(axis=0) + np.linalg.cholesky(np.cov(x.T) / len(x)) @ [0.3, 0.4]
    for loss in None, lambda rows, theta: ((theta - rows) ** 2).sum(axis=1) / 2:
        case = Case("mean", problem, lambda rows, theta: theta - rows, loss)
        assert find_optimum(case).error(case, away) == pytest.approx(0.5, rel=0.01)


def test_a_cached_optimum_serves_only_the_same_rows_and_model(tmp_path):
    case = line_case()
    for each in case, case, case.resampled(1), replace(case, oracle=lambda x, theta: 2 * line(x, theta)):
        assert find_optimum(each, tmp_path).error(each, each.start) == find_optimum(each).error(each, each.start)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_problem_follows_its_seed_and_starts_far_from_its_optimum(name):
    case = generate(name, 1)
    assert np.array_equal(case.problem.x, generate(name, 1).problem.x)
    drawn = "x" if case.problem.along is None else "y"
    assert not np.array_equal(getattr(case.problem, drawn), getattr(generate(name, 2).problem, drawn))
    assert case.problem.along is not None or 2000 <= len(case.problem.x) <= 20_000
    assert find_optimum(case).error(case, case.start) > 10


def test_the_twins_have_one_optimum():
    assert find_optimum(generate("surface_20")).z == pytest.approx(find_optimum(generate("surface_3")).z)


def test_the_counter_counts_every_call_and_fails_those_that_are_not_finite():
    counter = Counter(replace(line_case(), oracle=lambda x, theta: np.sqrt(line(x, theta))))
    replies = counter.answer(Calls(np.array([[4.0], [4.0], [9.0]]), np.array([[0, -1.0], [0, 1]]), np.array([1, 0, 1])))
    np.testing.assert_array_equal(replies.values[:, 0], [2, np.nan, 3])
    assert (counter.calls, counter.rounds, list(replies.failures)) == (3, 1, [1])
