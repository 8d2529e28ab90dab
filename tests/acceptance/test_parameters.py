import numpy as np
import pytest

import lpigd_dist as lpigd
from tests.acceptance.reference import (
    PARAMETERS,
    PROMISE,
    Recorder,
    assert_agrees,
    decay,
    fit,
    measurements,
    on_all_rows,
    values,
)


@pytest.fixture(scope="module")
def plain():
    x, y = measurements()
    return x, y, on_all_rows(lambda theta: decay(x, theta) - y)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("start", [0.6, 0.9, 1.2])
def test_bounds_are_never_crossed_and_a_parameter_at_one_is_named(plain, start, log):
    x, y, _ = plain
    oracle = Recorder(decay)
    result = fit(oracle, x, y, PARAMETERS | {"rate": {"start": start, "min": 0.6, "max": 1.2, "log": log}})
    assert np.all((np.array(oracle.thetas) >= [0.1, 0.6, 0.01]) & (np.array(oracle.thetas) <= [10, 1.2, 10]))
    assert list(result.at_bound) == ["rate"]
    assert result.parameters["rate"] == pytest.approx(1.2, rel=1e-9)
    assert result.stderr["rate"] is None
    assert_agrees(result, on_all_rows(lambda t: decay(x, [t[0], 1.2, t[1]]) - y, [2, 0.5]), which=[0, 2])


def test_bounds_closer_together_than_a_standard_error_are_never_crossed(plain):
    x, y, reference = plain
    low, high = reference.theta[1] + np.array([-0.002, 0.003]) * reference.stderr[1]
    oracle = Recorder(decay)
    result = fit(oracle, x, y, PARAMETERS | {"rate": {"start": low, "min": low, "max": high}})
    assert all(low <= theta[1] <= high for theta in oracle.thetas)
    assert result.status == "converged", result.message
    assert reference.distance(result.theta) <= PROMISE


def test_a_gradient_oracle_keeps_to_its_bounds():
    x = np.random.default_rng(0).normal([1.0, -1.0], 1, (3000, 2))
    oracle = Recorder(lambda x, theta: theta - x)
    result = lpigd.minimize(oracle, x, {"a": 0.0, "b": {"start": 1.0, "min": 0}}, on="inline")
    assert min(theta[1] for theta in oracle.thetas) >= 0
    assert (result.status, list(result.at_bound)) == ("converged", ["b"])
    stderr = x[:, 0].std() / np.sqrt(len(x))
    assert result.theta == pytest.approx([x[:, 0].mean(), 0], abs=PROMISE * stderr)
    assert result.stderr["a"] == pytest.approx(stderr, rel=0.1)


def test_a_log_parameter_crosses_decades_and_is_passed_and_reported_in_natural_units(plain):
    x, y, reference = plain
    parameters = PARAMETERS | {"height": {"start": 1e-12, "min": 1e-14, "max": 1e-5, "log": True}}
    result = fit(lambda x, theta: decay(x, theta * [1e9, 1, 1]), x, y, parameters)
    assert result.status == "converged", result.message
    assert reference.distance(result.theta * [1e9, 1, 1]) <= PROMISE
    assert values(result.stderr) * [1e9, 1, 1] == pytest.approx(reference.stderr, rel=0.1)


def test_parameters_of_very_different_sizes_need_no_scaling(plain):
    x, y, reference = plain
    units = np.array([1e9, 1e-9, 1])
    result = fit(lambda x, theta: decay(x, theta / units), x, y, list([1.5, 0.8, 0] * units))
    assert result.status == "converged", result.message
    assert reference.distance(result.theta / units) <= PROMISE


def test_a_fixed_parameter_is_passed_unchanged_and_has_no_standard_error(plain):
    x, y, _ = plain
    oracle = Recorder(decay)
    result = fit(oracle, x, y, PARAMETERS | {"rate": {"start": 1.25, "fixed": True}})
    assert {theta[1] for theta in oracle.thetas} == {1.25}
    assert (result.parameters["rate"], result.stderr["rate"]) == (1.25, None)
    assert_agrees(result, on_all_rows(lambda t: decay(x, [t[0], 1.25, t[1]]) - y, [2, 0.5]), which=[0, 2])


def test_a_start_at_the_optimum_stays_there(plain):
    x, y, reference = plain
    assert_agrees(fit(decay, x, y, list(reference.theta)), reference)


def test_a_parameter_with_no_effect_is_named_and_the_others_keep_their_errors(plain):
    x, y, reference = plain
    result = fit(decay, x, y, PARAMETERS | {"idle": 1.0})
    assert list(result.unidentified) == ["idle"]
    assert result.stderr["idle"] is result.stderr_robust["idle"] is None
    assert_agrees(result, reference, which=[0, 1, 2])


@pytest.mark.parametrize("combine", [np.multiply, np.add])
def test_parameters_that_the_data_cannot_tell_apart_are_both_named(plain, combine):
    x, y, reference = plain

    def merged(theta):
        return np.array([combine(theta[0], theta[3]), theta[1], theta[2]])

    result = fit(lambda x, theta: decay(x, merged(theta)), x, y, PARAMETERS | {"gain": 0.7})
    assert result.status == "converged", result.message
    assert set(result.unidentified) == {"height", "gain"}
    assert result.stderr["height"] is result.stderr["gain"] is None
    assert reference.distance(merged(result.theta)) <= PROMISE
    assert values(result.stderr)[1:3] == pytest.approx(reference.stderr[1:], rel=0.1)


def test_strongly_correlated_parameters_keep_their_standard_errors():
    rng = np.random.default_rng(0)
    x = rng.uniform(1000, 1001, 2000)
    y = 3 + 0.5 * x + 0.05 * rng.normal(size=len(x))
    result = fit(lambda x, theta: theta[0] + theta[1] * x[0], x, y, [1.0, 1.0])
    assert not result.unidentified
    assert_agrees(result, on_all_rows(lambda theta: theta[0] + theta[1] * x - y, [3, 0.5]))


def test_several_starts_escape_a_local_minimum_and_share_rounds():
    def wave(x, theta):
        return theta[0] * np.sin(theta[1] * x[..., 0])

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, (3000, 1))
    y = wave(x, [1.5, 7.0]) + 0.1 * rng.normal(size=len(x))
    parameters = {"height": {"start": 1, "min": 0.05, "max": 3}, "pitch": {"start": 2, "min": 0.5, "max": 10}}
    reference = on_all_rows(lambda theta: wave(x, theta) - y, [1.5, 7.0])
    one, many = (fit(wave, x, y, parameters, starts=starts) for starts in (1, 16))
    assert reference.distance(one.theta) > 100
    assert_agrees(many, reference)
    assert many.rounds < 16 / 2 * one.rounds


@pytest.mark.parametrize("seed", [3, 4])
def test_minima_of_nearly_equal_loss_are_compared_on_shared_nodes(seed):
    def mirrored(x, theta):
        """Only the faint last term tells theta[1] from its negative."""
        u, v = x[..., 0], x[..., 1]
        ridge = theta[0] * np.exp(-(((u - 0.3 * v - theta[1] ** 2) / 0.3) ** 2))
        return ridge + np.sin(4 * u * v) + 0.015 * theta[1] * np.cos(7 * u + 3 * v)

    rng = np.random.default_rng(seed)
    x = rng.random((8000, 2))
    y = mirrored(x, [2, -0.7]) + 0.3 * rng.normal(size=len(x))
    minima = [on_all_rows(lambda theta: mirrored(x, theta) - y, [2, side]) for side in (-0.7, 0.7)]
    parameters = {"height": {"start": 1, "min": 0, "max": 5}, "place": {"start": 0.5, "min": -1, "max": 1}}
    result = fit(mirrored, x, y, parameters, starts=6, seed=seed, vectorized=True, workers=2)
    assert_agrees(result, min(minima, key=lambda minimum: minimum.residuals @ minimum.residuals))
