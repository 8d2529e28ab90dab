import numpy as np
import pytest

import lpigd_dist as lpigd
from tests.acceptance.reference import (
    TRUTH,
    Recorder,
    assert_agrees,
    decay,
    fit,
    inputs,
    measurements,
    on_all_rows,
    values,
)


def pair(x, theta):
    return np.stack([decay(x, theta), theta[2] * np.sqrt(1 + theta[1] * x[..., 0]) + theta[0] * x[..., 1]], axis=-1)


def two_outputs():
    rng, x = inputs()
    return rng, x, pair(x, TRUTH) + [0.02, 0.2] * rng.normal(size=x.shape)


def with_estimated_noises(x, y):
    measured, noises = np.isfinite(y), np.ones(2)
    for _ in range(5):
        reference = on_all_rows(lambda theta, noises=noises: ((pair(x, theta) - y) / noises)[measured])
        noises = np.sqrt(np.nanmean((pair(x, reference.theta) - y) ** 2, axis=0))
    return reference, noises


@pytest.mark.parametrize("units", [(1, 1), (1e-6, 1e6), (1e6, 1e-6)])
def test_outputs_in_any_units_need_no_sigma(units):
    _, x, y = two_outputs()
    reference, noises = with_estimated_noises(x, y)
    result = fit(lambda x, theta: pair(x, theta) * units, x, y * units)
    assert_agrees(result, reference)
    assert values(result.rmse) == pytest.approx(noises * units, rel=0.02)


@pytest.mark.parametrize("gaps", ["scattered", "a region", "all but ten"])
def test_an_output_may_be_missing_in_some_rows(gaps):
    rng, x, y = two_outputs()
    missing = {"scattered": rng.random(len(x)) < 0.6, "a region": x[:, 0] > 0.5, "all but ten": np.arange(len(x)) >= 10}
    y[missing[gaps], 0] = np.nan
    sigma = [0.02, 0.2]
    result = fit(pair, x, y, sigma=sigma)
    assert result.rows == len(x)
    assert_agrees(result, on_all_rows(lambda theta: ((pair(x, theta) - y) / sigma)[np.isfinite(y)]))


def test_each_outputs_noise_is_estimated_from_the_rows_that_have_it():
    rng, x, y = two_outputs()
    y[rng.random(len(x)) < 0.8, 0] = np.nan
    assert_agrees(fit(pair, x, y), with_estimated_noises(x, y)[0])


def test_categories_are_never_interpolated_across():
    makers, gains = ["acme", "zenith", "orbit", "rare"], np.array([1.0, 3.0, 0.4, 9.0])

    def by_maker(x, theta):
        return gains[x[..., 2].astype(int)] * decay(x, theta)

    rng, x = inputs()
    index = np.r_[3, 3, rng.integers(3, size=len(x) - 2)]
    coded = np.column_stack([x, index])
    y = by_maker(coded, TRUTH) + 0.05 * rng.normal(size=len(x))
    frame = pytest.importorskip("pandas").DataFrame({"a": x[:, 0], "b": x[:, 1], "maker": np.array(makers)[index]})
    oracle = Recorder(by_maker)
    result = fit(oracle, frame, y, categories={"maker": makers})
    assert_agrees(result, on_all_rows(lambda theta: by_maker(coded, theta) - y))
    assert {row[2] for row in oracle.x} == {0, 1, 2, 3}
    assert result.oracle_calls < len(x)


def test_every_call_is_counted_and_is_at_a_measured_row():
    x, y = measurements()
    oracle = Recorder(decay)
    result = fit(oracle, x, y)
    assert result.oracle_calls == len(oracle.x) < len(x) / 2
    assert set(map(tuple, oracle.x)) <= set(map(tuple, x))


def test_constant_copied_and_repeated_inputs_do_no_harm():
    rng, x = inputs()
    x = np.column_stack([x.round(1), np.full(len(x), 7.0), 2 * x[:, 0].round(1)])
    y = decay(x, TRUTH) + 0.05 * rng.normal(size=len(x))
    assert_agrees(fit(decay, x, y), on_all_rows(lambda theta: decay(x, theta) - y))


@pytest.mark.parametrize("n", [20, 3000])
def test_noiseless_data_gives_the_parameters_to_working_precision(n):
    result = fit(decay, *measurements(n, noise=0), vectorized=True)
    assert result.status == "converged", result.message
    assert result.theta == pytest.approx(TRUTH, rel=1e-7)


@pytest.mark.parametrize("n", [4, 7, 30])
def test_a_handful_of_rows_gives_scipys_answer(n):
    x, y = measurements(n, noise=0.005)
    assert_agrees(fit(decay, x, y), on_all_rows(lambda theta: decay(x, theta) - y))


@pytest.mark.parametrize("n", [1, 2, 3])
def test_no_more_rows_than_parameters_are_fitted_exactly_with_no_standard_errors(n):
    x, y = measurements(n, noise=0)
    result = fit(decay, x, y)
    assert decay(x, result.theta) == pytest.approx(y, abs=1e-6)
    assert set(result.stderr.values()) == {None}


def test_trajectories_are_interpolated_across_their_inputs():
    def cooling(x, theta, along):
        return theta[0] * np.exp(-theta[1] * along[:, 0] * (1 + 0.3 * x[0])) + theta[2]

    rng, runs, steps = np.random.default_rng(0), 400, 12
    x = np.column_stack([np.tile(np.linspace(0, 3, steps), runs), np.repeat(rng.random(runs), steps)])
    y = decay(x, TRUTH) + 0.05 * rng.normal(size=len(x))
    frame = pytest.importorskip("pandas").DataFrame(x, columns=["time", "draught"])
    oracle = Recorder(cooling)
    result = fit(oracle, frame, y, along="time")
    assert_agrees(result, on_all_rows(lambda theta: decay(x, theta) - y))
    assert result.oracle_calls == len(oracle.x) < runs


def test_trajectories_measured_at_their_own_times_are_interpolated_too():
    def cooling(x, theta, along):
        return theta[0] * np.exp(-theta[1] * along[:, 0] * (1 + 0.3 * x[0])) + theta[2]

    rng, runs, steps = np.random.default_rng(0), 400, 6
    x = np.column_stack([np.sort(rng.uniform(0, 3, (runs, steps))).ravel(), np.repeat(rng.random(runs), steps)])
    y = decay(x, TRUTH) + 0.05 * rng.normal(size=len(x))
    result = fit(cooling, pytest.importorskip("pandas").DataFrame(x, columns=["time", "draught"]), y, along="time")
    assert_agrees(result, on_all_rows(lambda theta: decay(x, theta) - y))
    assert result.oracle_calls < 4 * runs


def test_trajectories_with_their_own_signals_are_each_run():
    def battery(x, theta, along):
        charge = np.cumsum(along[:, 1] * np.diff(along[:, 0], prepend=0))
        return theta[0] * np.exp(-charge / theta[1]) - theta[2] * along[:, 1] * (1 + x[0])

    rng, runs, steps = np.random.default_rng(0), 6, 50
    warmth = np.repeat([0.1, 0.1, 0.3, 0.5, 0.5, 0.9], steps)
    along = np.column_stack([np.tile(np.linspace(0.02, 1, steps), runs), rng.uniform(0, 2, runs * steps)])

    def every_run(theta):
        return np.concatenate(
            [battery(warmth[at:], theta, along[at : at + steps]) for at in range(0, len(along), steps)]
        )

    y = every_run(TRUTH) + 0.02 * rng.normal(size=len(along))
    columns = {"warmth": warmth, "time": along[:, 0], "current": along[:, 1], "test": np.repeat(range(runs), steps)}
    frame = pytest.importorskip("pandas").DataFrame(columns)
    result = fit(battery, frame, y, along="time", signals=["current"], group="test")
    assert_agrees(result, on_all_rows(lambda theta: every_run(theta) - y))
    assert np.ravel(result.fitted) == pytest.approx(every_run(result.theta), abs=2e-3)


def test_complex_measurements_are_fitted_in_both_parts():
    def response(x, theta):
        return decay(x, theta) + 1j * theta[1] * np.sin(x[..., 0] + x[..., 1])

    rng, x = inputs()
    y = response(x, TRUTH) + 0.05 * rng.normal(size=(len(x), 2)) @ [1, 1j]
    result = fit(response, x, y, sigma=0.05)
    assert_agrees(result, on_all_rows(lambda theta: (response(x, theta) - y).view(float)))
    found = lpigd.predict(result, x[:5], y[:5], simulate=response, on="inline", accuracy=0)
    assert found.residuals @ [1, 1j] == pytest.approx(y[:5] - response(x[:5], result.theta))
