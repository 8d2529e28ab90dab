import numpy as np
import pytest
from scipy.special import expit

import lpigd_dist as lpigd

INLINE = {"on": "inline", "vectorized": True}
X = np.random.default_rng(0).random((1500, 2))
CURVATURES = np.array([1.0, 30.0])


def bowl(x, theta):
    return CURVATURES * (theta - x)


def logistic(x, theta):
    features = np.column_stack([np.ones(len(x)), x[:, 0]])
    return (expit(features @ theta) - x[:, 1] * x[:, 0])[:, None] * features


def growth(x, theta):
    return theta[0] * np.exp(theta[1] * 1e-3 * x[:, 0]) + x[:, 1]


Y = growth(X, [2, 900]) + np.random.default_rng(1).normal(0, 0.1, len(X))


def path(result):
    return np.array([step.theta for step in result.history])


def test_nesterov_with_a_step_and_mu_is_the_textbook_recursion():
    result = lpigd.minimize(
        bowl, X, [3, 3], nodes="all", optimizer="nesterov", step=1 / 30, mu=1, iterations=9, **INLINE
    )
    last, ahead, momentum = None, [np.array([3.0, 3.0])], (30**0.5 - 1) / (30**0.5 + 1)
    for _ in range(9):
        end = ahead[-1] - bowl(X, ahead[-1]).mean(axis=0) / 30
        ahead.append(end + momentum * (end - (ahead[0] if last is None else last)))
        last = end
    np.testing.assert_allclose(path(result), ahead, atol=1e-12)


def test_momentum_and_measured_steps_both_beat_the_fixed_step():
    def steps(**options):
        result = lpigd.minimize(bowl, X, [3, 3], nodes="all", **options, **INLINE)
        assert result.status == "converged"
        return len(result.history)

    fixed = steps(optimizer="gd", step=1 / 30)
    assert steps(optimizer="nesterov", step=1 / 30) < fixed / 3
    assert steps(optimizer="gd") < fixed / 3


def test_a_simulators_step_is_on_the_mean_squared_residual():
    result = lpigd.fit(growth, X, Y, [1, 500], 0.5, nodes="all", optimizer="gd", step=0.01, iterations=1, **INLINE)
    slope = 2 * np.mean((growth(X, [1, 500]) - Y) / 0.5**2 * np.exp(0.5 * X[:, 0]))
    assert result.theta[0] == pytest.approx(1 - 0.01 * slope, rel=1e-4)


@pytest.mark.parametrize("nodes", ["adaptive", "grid", "all"])
@pytest.mark.parametrize("optimizer", ["gd", "nesterov"])
@pytest.mark.parametrize("kind", ["simulator", "gradient"])
def test_they_converge_on_any_nodes_with_nothing_given(kind, optimizer, nodes):
    def solve(**options):
        if kind == "gradient":
            return lpigd.minimize(logistic, X, [0, 0], **options, **INLINE)
        return lpigd.fit(growth, X, Y, [1, 500], **options, **INLINE)

    result, exact = solve(nodes=nodes, optimizer=optimizer), solve(nodes="all", tolerance=0.001)
    shift = result.theta - exact.theta
    assert result.status == "converged"
    assert shift @ np.linalg.solve(exact.covariance, shift) < 0.1**2


@pytest.mark.parametrize("step", [None, 1 / 30])
@pytest.mark.parametrize("optimizer", ["gd", "nesterov"])
def test_bounds_hold_at_every_call(optimizer, step):
    def guarded(x, theta):
        assert theta[0] >= 0.8
        return bowl(x, theta)

    parameters = {"a": {"start": 3, "min": 0.8}, "b": 3}
    result = lpigd.minimize(guarded, X, parameters, nodes="all", optimizer=optimizer, step=step, **INLINE)
    assert (result.status, list(result.at_bound), result.failed_calls) == ("converged", ["a"], 0)
    assert result.theta[1] == pytest.approx(X[:, 1].mean(), abs=1e-3)


def test_a_step_to_where_the_oracle_fails_is_shortened():
    def cliff(x, theta):
        return bowl(x, theta) * (np.nan if theta[1] < 0 else 1)

    result = lpigd.minimize(cliff, X[:30], [0.5, 3], nodes="all", optimizer="gd", step=0.05, **INLINE)
    assert result.status == "converged"
    assert result.failed_calls > 0


@pytest.mark.parametrize("optimizer", ["gd", "nesterov"])
def test_a_step_that_cannot_converge_is_named_with_one_that_can(optimizer):
    with pytest.raises(lpigd.JobError, match=r"step = 0.1 is too long.*Set step to 0.033"):
        lpigd.minimize(bowl, X, [3, 3], nodes="all", optimizer=optimizer, step=0.1, **INLINE)
