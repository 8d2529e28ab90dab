import re
import zlib

import numpy as np
import pytest

import lpigd_dist as lpigd
from tests.acceptance.reference import (
    PARAMETERS,
    PROMISE,
    TRUTH,
    Recorder,
    assert_agrees,
    decay,
    fit,
    measurements,
    on_all_rows,
)

SEEDS = pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])


@pytest.fixture(scope="module")
def plain():
    x, y = measurements()
    return x, y, on_all_rows(lambda theta: decay(x, theta) - y)


def monte_carlo(spread, seed=0):
    rng = np.random.default_rng(seed)
    return lambda x, theta: decay(x, theta) + spread * rng.normal(size=x.shape[:-1])


@pytest.mark.parametrize("spread", [1e-9, 1e-7, 1e-5])
def test_a_solvers_repeatable_noise_does_not_spoil_the_differences(plain, spread):
    def noisy(x, theta):
        return decay(x, theta) + spread * (zlib.crc32(x.tobytes() + theta.tobytes()) / 2**31 - 1)

    x, y, reference = plain
    assert_agrees(fit(noisy, x, y), reference)


@pytest.mark.parametrize("smooth_term", [0, 1], ids=["all stairs", "stairs on a slope"])
def test_the_stairs_of_a_bisection_are_taken_for_noise_and_not_for_a_rough_model(smooth_term):
    def root(x, theta, halvings=18):
        v = np.full(len(x), 2.0)
        for step in 0.5 ** np.arange(halvings):
            v -= step * np.sign(v + theta[0] * v**3 * np.exp(theta[1] * x[:, 1]) - theta[2] * (0.2 + x[:, 0]))
        return v * np.exp(x[:, 1]) + smooth_term * theta[1] * x[:, 0]

    rng = np.random.default_rng(0)
    x = rng.random((4000, 2))
    y = root(x, [0.5, 1, 3], 50) + 0.02 * rng.normal(size=len(x))
    result = fit(root, x, y, [1, 0.5, 2], vectorized=True, workers=2)
    assert_agrees(result, on_all_rows(lambda theta: root(x, theta, 50) - y, [0.5, 1, 3]))
    assert result.oracle_calls < 1500


def test_outputs_printed_with_five_digits_are_enough(plain):
    x, y, reference = plain
    assert_agrees(fit(lambda x, theta: float(f"{decay(x, theta):.4e}"), x, y), reference)


@pytest.mark.slow
@SEEDS
def test_a_monte_carlo_oracle_gets_more_nodes_so_that_its_noise_averages_out(plain, seed):
    x, y, reference = plain
    # Over k nodes this noise moves theta by 0.02 sqrt(3 * 4000 / k) standard errors: 0.1 takes about 500.
    result = fit(monte_carlo(0.001, seed), x, y, vectorized=True, seed=seed)
    assert_agrees(result, reference)
    assert result.nodes > 2 * fit(decay, x, y).nodes


@SEEDS
def test_an_oracle_too_noisy_for_the_tolerance_stalls_and_says_how_near_it_got(seed):
    x, y = measurements(800)
    reference = on_all_rows(lambda theta: decay(x, theta) - y)
    result = fit(monte_carlo(0.025, seed), x, y, vectorized=True, tolerance=0.01, seed=seed)
    assert result.status == "stalled"
    assert re.search("nois[ey]", result.message)
    assert 0.01 < result.error_estimate < 5
    assert reference.distance(result.theta) <= 2.5 * result.error_estimate


def with_jacobian(x, theta):
    time = x[0] * (1 + 0.3 * x[1])
    fall = np.exp(-theta[1] * time)
    return decay(x, theta), np.array([fall, -theta[0] * time * fall, 1.0])


@pytest.mark.parametrize("log", [False, True])
def test_a_simulator_with_its_own_jacobian_pays_no_differences(plain, log):
    x, y, reference = plain
    parameters = PARAMETERS | {"rate": PARAMETERS["rate"] | {"log": log}}
    own, differenced = Recorder(with_jacobian), Recorder(decay)
    result = fit(own, x, y, parameters)
    assert_agrees(result, reference)
    assert result.oracle_calls < fit(differenced, x, y, parameters).oracle_calls
    one_moved = [(np.count_nonzero(each.thetas - each.thetas[0], axis=1) == 1).any() for each in (own, differenced)]
    assert one_moved == [False, True]


def test_an_own_jacobians_column_for_a_fixed_parameter_is_left_out(plain):
    x, y, _ = plain
    result = fit(with_jacobian, x, y, PARAMETERS | {"height": {"start": 2.0, "fixed": True}})
    assert_agrees(result, on_all_rows(lambda t: decay(x, [2.0, *t]) - y, TRUTH[1:]), which=[1, 2])


@pytest.mark.parametrize("failure", ["raises", "nan"])
def test_a_failure_at_a_trial_step_shortens_the_step(plain, failure):
    x, y, reference = plain
    start, solved = np.array([1.0, 0.5, 1.0]), []

    def fragile(x, theta):
        """Like a solver that converges only from a nearby solution."""
        if min(np.linalg.norm(theta - near) for near in [start, *solved]) > 0.3:
            if failure == "nan":
                return np.nan
            raise ArithmeticError("no convergence")
        if not solved or (solved[-1] != theta).any():
            solved.append(theta.copy())
        return decay(x, theta)

    parameters = {name: entry | {"start": at} for (name, entry), at in zip(PARAMETERS.items(), start, strict=True)}
    result = fit(fragile, x, y, parameters)
    assert result.failed_calls > 0
    assert_agrees(result, reference)


def test_an_optimum_where_the_oracle_fails_is_not_claimed(plain):
    x, y, _ = plain
    result = fit(lambda x, theta: decay(x, theta) if theta[1] < 1.1 else np.nan, x, y)
    assert result.status == "stalled"
    assert 0.8 < result.parameters["rate"] < 1.1


@pytest.mark.parametrize("nodes", ["adaptive", "all"])
def test_a_failure_at_a_row_is_reported_with_that_row(nodes):
    x, y = measurements(300)
    x[137] = 4.321, 0.5

    def brittle(x, theta):
        if x[0] > 4:
            raise ValueError("outside the table")
        return decay(x, theta)

    with pytest.raises(lpigd.OracleError, match="outside the table") as caught:
        fit(brittle, x, y, nodes=nodes)
    assert "4.321" in str(caught.value)
    assert re.search(r"\b(row|line) 13[78]\b", str(caught.value))


@pytest.mark.parametrize("value", [np.nan, np.inf, np.zeros(2)], ids=["nan", "inf", "shape"])
def test_an_oracle_with_no_usable_value_is_an_error_and_not_a_success_at_the_start(value):
    with pytest.raises(lpigd.OracleError):
        fit(lambda x, theta: value, *measurements(100))


@pytest.mark.parametrize("tolerance", [1, 0.1, 0.01])
def test_a_kink_that_cuts_a_corner_off_the_data_is_not_missed(plain, tolerance):
    def cornered(x, theta):
        return decay(x, theta) + 3 * theta[2] * np.maximum(x[..., 0] / 3 + x[..., 1] - 1.87, 0)

    x, y, _ = plain
    y = y + cornered(x, TRUTH) - decay(x, TRUTH)
    result = fit(cornered, x, y, tolerance=tolerance, vectorized=True)
    assert_agrees(result, on_all_rows(lambda theta: cornered(x, theta) - y), within=PROMISE * tolerance / 0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_of_a_kinks_place_ends_near_the_lowest_of_the_minima_that_it_splits_off(seed):
    def hinge(x, theta):
        return theta[0] + theta[1] * np.maximum(x[:, 0] - theta[2], 0)

    rng = np.random.default_rng(seed)
    x = rng.random((2000, 1))
    y = hinge(x, [1, 3, 0.6]) + 0.1 * rng.normal(size=len(x))
    # For a given corner the model is linear.
    ramps = np.maximum(x[:, 0] - np.r_[np.arange(0.59, 0.61, 1e-5), x[np.abs(x - 0.6) < 0.01]][:, None], 0)
    ramps -= ramps.mean(axis=1, keepdims=True)
    least = len(y) * y.var() - np.max((ramps @ y) ** 2 / np.sum(ramps**2, axis=1))
    result = fit(hinge, x, y, [0.5, 2, 0.5], vectorized=True, workers=2)
    assert result.status == "converged"
    assert np.sum((hinge(x, result.theta) - y) ** 2) - least < (0.1 * PROMISE) ** 2


def test_a_budget_is_never_exceeded_and_is_not_called_convergence(plain):
    x, y, _ = plain
    oracle = Recorder(decay)
    result = fit(oracle, x, y, max_calls=40)
    assert result.status == "budget"
    assert result.oracle_calls == len(oracle.x) <= 40
