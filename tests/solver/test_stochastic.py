import numpy as np
import pytest

import lpigd_dist as lpigd

INLINE = {"on": "inline", "vectorized": True}
X = np.random.default_rng(0).random((200, 1))
Y = 1 + 2 * X[:, 0] + np.random.default_rng(1).normal(0, 0.1, 200)


def line(x, theta):
    return theta[0] + theta[1] * (4 * x[:, 0] - 2)


def bowl(x, theta):
    return (1 + x) * (theta - np.hstack([x, x**2]))


def test_sgd_calls_one_row_a_step_and_decays_as_one_over_mu_t():
    calls = []

    def recorded(x, theta):
        calls.append((x.copy(), theta.copy()))
        return bowl(x, theta)

    result = lpigd.minimize(recorded, X, [3, 3], nodes="all", optimizer="sgd", step=0.5, mu=1, iterations=50, **INLINE)
    theta, taken = np.array([3.0, 3.0]), 0
    first = max(index for index, (_, at) in enumerate(calls) if np.array_equal(at, theta))
    for taken, (x, at) in enumerate(calls[first : first + 50], 1):
        assert len(x) == 1
        np.testing.assert_allclose(at, theta, atol=1e-12)
        theta = theta - bowl(x, theta)[0] / (2 + taken - 1)
    assert (taken, result.status) == (50, "budget")
    np.testing.assert_allclose(result.theta, theta, atol=1e-12)
    assert result.oracle_calls == sum(len(x) for x, _ in calls)


@pytest.mark.parametrize(("optimizer", "tolerance"), [("sgd", 3), ("minibatch", 2), ("svrg", 0.5)])
@pytest.mark.parametrize("kind", ["simulator", "gradient"])
def test_they_converge_with_measured_constants(kind, optimizer, tolerance):
    def solve(**options):
        if kind == "gradient":
            return lpigd.minimize(bowl, X, [3, 3], nodes="all", **options, **INLINE)
        return lpigd.fit(line, X, Y, [0, 0], nodes="all", **options, **INLINE)

    result, exact = solve(optimizer=optimizer, tolerance=tolerance), solve(tolerance=1e-4)
    shift = result.theta - exact.theta
    assert result.status == "converged"
    assert np.sqrt(shift @ np.linalg.solve(exact.covariance, shift)) < 1.1 * tolerance


def test_the_seed_decides_the_draws():
    options = {"optimizer": "minibatch", "batch": 4, "step": 0.5, "mu": 1, "iterations": 20, "nodes": "all", **INLINE}
    first, again, other = (lpigd.minimize(bowl, X, [3, 3], seed=seed, **options).theta for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()


def test_a_step_to_where_the_oracle_fails_is_shortened():
    def cliff(x, theta):
        return bowl(x, theta) * (np.nan if theta[0] < -0.5 else 1)

    result = lpigd.minimize(cliff, X, [3, 3], nodes="all", optimizer="sgd", step=1.5, mu=1, iterations=200, **INLINE)
    assert result.failed_calls > 0
    assert result.theta[0] == pytest.approx(0.55, abs=0.1)


def test_many_parameters_need_their_constants_given():
    with pytest.raises(lpigd.JobError, match="Give step and mu"):
        lpigd.minimize(lambda x, theta: theta - x, X, [0] * 300, optimizer="svrg", **INLINE)


@pytest.mark.parametrize("optimizer", ["sgd", "svrg"])
def test_diverging_steps_are_named(optimizer):
    with pytest.raises(lpigd.JobError, match="shorter step"):
        lpigd.minimize(bowl, X, [3, 3], optimizer=optimizer, step=5, mu=1e-4, **INLINE)
