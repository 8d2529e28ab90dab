"""Jobs on which a fit can look finished and be wrong. Each is held to a fit on all rows."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from scipy.optimize import least_squares, minimize
from scipy.stats import norm

import lpigd_dist as lpigd
from lpigd_dist.bench.honesty.imperfections import printed
from tests.acceptance.reference import (
    PARAMETERS,
    PROMISE,
    TRUTH,
    assert_agrees,
    decay,
    inputs,
    measurements,
    on_all_rows,
    values,
)

INLINE = {"on": "inline", "vectorized": True}


def test_a_rate_of_1e_minus_8_is_found_from_a_start_of_zero():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3e8, (800, 1))

    def model(x, theta):
        return theta[0] * np.exp(-theta[1] * x[:, 0])

    y = model(x, [2, 1e-8]) + rng.normal(0, 0.02, len(x))
    result = lpigd.fit(model, x, y, [1.0, 0.0], **INLINE)
    assert result.status == "converged"
    assert on_all_rows(lambda u: model(x, u * [1, 1e-8]) - y, [2, 1]).distance(result.theta / [1, 1e-8]) < PROMISE


def test_a_gradient_oracle_finds_a_centre_at_five_gigahertz():
    x = 5e9 + np.random.default_rng(0).normal(0, 1e3, (2000, 1))
    result = lpigd.minimize(lambda x, theta: np.tanh((theta - x) / 2e3), x, [5e9 + 3e3], **INLINE)
    scores = np.tanh((result.theta - x) / 2e3)
    assert result.status == "converged"
    assert abs(scores.sum()) < PROMISE * np.linalg.norm(scores)


def test_a_gradient_oracle_takes_its_first_step_although_its_loss_is_huge():
    x = np.random.default_rng(0).normal(3, 1, (500, 1))
    result = lpigd.minimize(lambda x, theta: 1e30 * (theta - x), x, [1.0], **INLINE)
    assert result.status == "converged"
    assert abs(result.theta[0] - x.mean()) < PROMISE * x.std() / np.sqrt(len(x))


def test_relative_sigmas_over_twelve_decades_are_not_taken_for_exact_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (1000, 1))

    def model(x, theta):
        return theta[0] * np.exp(theta[1] * x[:, 0])

    y = model(x, [1e-9, 28]) * (1 + rng.normal(0, 0.02, len(x)))
    result = lpigd.fit(model, x, y, [2e-9, 27], 0.02 * y, **INLINE)
    assert "no noise" not in result.message
    reference = on_all_rows(lambda u: (model(x, u * [1e-9, 1]) - y) / (0.02 * y), [1, 28])
    assert reference.distance(result.theta / [1e-9, 1]) < PROMISE


@pytest.mark.parametrize("flaw", ["fill value", "zeros"])
def test_huber_is_not_misled_into_exact_data(flaw):
    rng, x = inputs(1500)
    lit = x[:, 0] < (3 if flaw == "fill value" else 1.2)

    def model(x, theta):
        return decay(x, theta) * (x[:, 0] < (3 if flaw == "fill value" else 1.2))

    y = model(x, TRUTH) + 0.05 * rng.normal(size=len(x)) * lit
    y[0] = 1e20 if flaw == "fill value" else y[0]
    result = lpigd.fit(model, x, y, PARAMETERS, loss="huber", **INLINE)
    reference = on_all_rows(lambda theta: (model(x, theta) - y)[1:][lit[1:]])
    assert (result.status, "no noise" in result.message) == ("converged", False)
    assert reference.distance(result.theta) < 1  # Huber's answer differs from least squares by chance alone.
    assert values(result.stderr) == pytest.approx(reference.stderr, rel=0.2)


def test_an_output_with_one_reading_does_not_outweigh_the_others():
    rng, x = inputs(500)

    def both(x, theta):
        return np.column_stack([decay(x, theta), decay(x, theta) * 1.1])

    y = both(x, TRUTH) + 0.05 * rng.normal(size=(500, 2))
    y[1:, 1] = np.nan
    result = lpigd.fit(both, x, y, PARAMETERS, **INLINE)
    assert_agrees(result, on_all_rows(lambda theta: decay(x, theta) - y[:, 0]), within=0.5)


def test_the_data_still_counts_when_priors_hold_as_many_parameters_as_rows():
    rng = np.random.default_rng(0)
    x, truth = np.linspace(0, 1, 20)[:, None], rng.normal(size=20)

    def smooth(x, theta):
        return np.exp(-(((x - np.linspace(0, 1, 20)) / 0.3) ** 2)) @ theta

    y = smooth(x, truth) + rng.normal(0, 0.02, 20)
    parameters = {f"a{j}": {"start": 0.0, "prior": {"mean": 0.0, "sd": 1.0}} for j in range(20)}
    assert max(lpigd.fit(smooth, x, y, parameters, **INLINE).rmse.values()) < 0.04


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_line_that_only_the_residuals_show_is_fitted_and_predicted(seed):
    rng = np.random.default_rng(seed)
    x, centre = rng.uniform(0, 1, (6000, 1)), rng.uniform(0.2, 0.8)

    def model(x, theta):
        return theta[0] + theta[1] * x[:, 0] + theta[2] * (x[:, 0] ** 2 + np.exp(-(((x[:, 0] - centre) / 0.004) ** 2)))

    y = model(x, [1, 1, 0.2]) + rng.normal(0, 0.1, len(x))
    result = lpigd.fit(model, x, y, [0.5, 0.5, 0.5], **INLINE)
    assert_agrees(result, on_all_rows(lambda theta: model(x, theta) - y))
    predicted = lpigd.predict(result, x, simulate=model, **INLINE)
    assert np.abs(predicted.values.ravel() - model(x, result.theta)).max() < 0.05


def test_an_effect_on_one_hour_of_the_week_is_found():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(7, size=5000), rng.integers(24, size=5000), rng.random(5000)])

    def model(x, theta):
        return theta[0] + theta[1] * x[:, 2] + theta[2] * ((x[:, 0] == 2) & (x[:, 1] == 14))

    y = model(x, [1, 2, 0.1]) + rng.normal(0, 0.1, len(x))
    assert_agrees(lpigd.fit(model, x, y, [0.5, 1, 1], **INLINE), on_all_rows(lambda theta: model(x, theta) - y))


def test_a_term_that_has_died_out_at_the_start_is_searched_over_decades():
    x, y = measurements(1000)
    x, y = x[x[:, 0] > 0.1], y[x[:, 0] > 0.1]
    assert_agrees(lpigd.fit(decay, x, y, [1, 1e5, 1], **INLINE), on_all_rows(lambda theta: decay(x, theta) - y))


def test_every_row_of_an_odd_hour_is_found_although_another_input_is_discrete_too():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.choice(np.linspace(0, 3, 25), 3500), np.arange(3500) % 168])

    def model(x, theta):
        return np.float32(theta[0] * np.exp(-theta[1] * x[:, 0]) + theta[2] * (x[:, 1] == 74))

    y = model(x, [2, 1, 0.05]) + rng.normal(0, 0.02, len(x))
    result = lpigd.fit(model, x, y, [1.5, 0.8, 0.03], **INLINE)
    assert values(result.stderr)[2] == pytest.approx(0.02 / np.sqrt(np.sum(x[:, 1] == 74)), rel=0.1)


def test_a_line_that_starts_far_too_low_and_too_narrow_is_not_called_unidentified():
    rng, x = inputs(2000)

    def model(x, theta):
        return theta[0] + theta[1] * np.exp(-(((x[:, 0] - 1.5) / theta[2]) ** 2))

    y = model(x, [1, 2, 0.2]) + rng.normal(0, 0.1, len(x))
    parameters = {"a": 1.0, "b": {"start": 1e-6, "log": True}, "c": {"start": 1e-6, "log": True}}
    result = lpigd.fit(model, x, y, parameters, **INLINE)
    assert result.status == "stalled" or result.theta[1] == pytest.approx(2, rel=0.1)


def test_a_line_whose_height_and_width_both_start_at_zero_is_found():
    rng = np.random.default_rng(0)
    x = 1e7 + rng.uniform(-30, 30, (300, 1))

    def model(x, theta):
        return theta[0] + theta[1] * theta[3] ** 2 / ((x[:, 0] - theta[2]) ** 2 + theta[3] ** 2)

    y = model(x, [1, 0.5, 1e7, 9]) + rng.normal(0, 0.01, len(x))
    zero = {"start": 0.0, "min": 0.0}
    result = lpigd.fit(model, x, y, {"floor": 0.0, "height": zero, "centre": 1e7 + 2, "width": zero}, **INLINE)
    assert result.status == "converged"
    assert result.theta[[1, 3]] == pytest.approx([0.5, 9], rel=0.05)


def test_a_prior_leads_a_rate_out_of_a_start_at_which_rounding_hides_it():
    rng, x = inputs(100)

    def model(x, theta):
        return 10 + 3 * np.expm1(-theta[0] * 1e-6 * x[:, 0])

    y = model(x, [8e5]) + rng.normal(0, 0.02, len(x))
    rate = {"start": 1.0, "prior": {"mean": 1e6, "sd": 5e5}}
    result = lpigd.fit(lambda x, theta: model(x, theta).round(5), x, y, {"rate": rate}, **INLINE)
    assert (result.status, result.unidentified) == ("converged", [])
    assert on_all_rows(lambda u: model(x, u * 1e6) - y, [0.8]).distance(result.theta / 1e6) < PROMISE


def test_a_parameter_whose_long_probe_fails_is_not_left_to_its_prior():
    rng = np.random.default_rng(0)
    x = 5e4 + rng.uniform(-4, 4, (30, 1))

    def model(x, theta):
        with np.errstate(over="ignore"):
            return theta[0] / (1 + np.exp(-theta[1] * (x[:, 0] - theta[2])))

    y = model(x, [3, 1, 5e4]) * rng.lognormal(0, 0.01, len(x))
    parameters = {"top": 4.0, "rate": 0.0, "middle": {"start": 5e4 + 0.5, "prior": {"mean": 5e4 + 1, "sd": 1.0}}}
    result = lpigd.fit(model, x, y, parameters, transform="log", **INLINE)
    assert result.status == "converged"
    assert result.parameters["middle"] == pytest.approx(5e4, abs=0.05)


def test_priors_do_not_hide_that_no_parameter_changes_the_outputs():
    rng, x = inputs(50)
    parameters = {name: {"start": 1.0, "prior": {"mean": 2.0, "sd": 1.0}} for name in "ab"}
    result = lpigd.fit(lambda x, theta: 0 * x[:, 0], x, 5 + rng.normal(size=len(x)), parameters, **INLINE)
    assert (result.status, "no parameter changes the outputs" in result.message) == ("stalled", True)


def test_a_term_that_dies_at_two_bounds_at_once_is_not_called_converged():
    rng, omega = np.random.default_rng(0), np.geomspace(1, 1e5, 60)

    def model(x, theta, along):
        turn, diffusion = omega * theta[1] * theta[2], theta[3] / np.sqrt(omega)
        return (
            np.column_stack([theta[0] + theta[1] / (1 + turn**2), theta[1] * turn / (1 + turn**2)]) + diffusion[:, None]
        )

    truth = [17, 300, 1.5e-5, 140]
    y = model(None, truth, omega) + rng.normal(0, 0.3, (60, 2))
    parameters = {name: {"start": 1.0, "min": 0.0} for name in "abcd"}
    result = lpigd.fit(model, {"omega": omega}, y, parameters, inputs=[], along="omega", on="inline")
    assert result.status != "converged" or result.theta == pytest.approx(truth, rel=0.05)


def test_a_threshold_that_starts_above_all_the_data_is_found():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (40, 1))

    def model(x, theta):
        return np.minimum(theta[0] * x[:, 0], theta[1])

    y = model(x, [100, 88]) + rng.normal(0, 0.2, len(x))
    result = lpigd.fit(model, x, y, [80.0, 120.0], **INLINE)
    assert_agrees(result, on_all_rows(lambda theta: model(x, theta) - y, [100, 88]))


def test_huber_follows_a_long_valley_that_it_could_take_for_a_kink():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.uniform(300, 600, 36), rng.uniform(0.05, 5, 36)])

    def model(x, theta):
        return theta[0] * np.exp(-theta[1] / x[:, 0]) * x[:, 1] ** theta[2]

    y = model(x, [2e6, 7000, 0.8]) + rng.normal(0, 0.02, len(x))
    result = lpigd.fit(model, x, y, [1.0, 1.0, 1.0], loss="huber", **INLINE)
    assert result.status == "converged"
    assert result.theta == pytest.approx([2e6, 7000, 0.8], rel=0.2)


def test_rounded_outputs_are_in_the_error_estimate():
    x, y = measurements(300, noise=0.002)
    result = lpigd.fit(lambda x, theta: decay(x, theta).round(2), x, y, PARAMETERS, **INLINE)
    assert result.status == "stalled"
    assert "digits" in result.message
    assert on_all_rows(lambda theta: decay(x, theta) - y).distance(result.theta) < 2.5 * result.error_estimate


def test_a_poisson_mean_of_zero_at_the_start_works():
    rng, x = inputs(1000)
    y = rng.poisson(4 * x[:, 0])
    result = lpigd.fit(
        lambda x, theta: theta[0] * x[:, 0], x, y, {"a": {"start": 0, "min": 0}}, loss="poisson", **INLINE
    )
    assert result.status == "converged"
    assert result.theta[0] == pytest.approx(y.sum() / x[:, 0].sum(), abs=PROMISE * result.stderr["a"])


def test_a_median_has_a_standard_error():
    x = np.random.default_rng(0).normal(3, 1, (2000, 1))
    result = lpigd.minimize(lambda x, theta: np.sign(theta - x), x, [1.0], **INLINE)
    expected = np.sqrt(np.pi / 2 / len(x))
    assert result.status == "converged"
    assert result.theta[0] == pytest.approx(np.median(x), abs=PROMISE * expected)
    assert values(result.stderr) == pytest.approx([expected], rel=0.25)


def test_censored_measurements_give_the_tobit_fit():
    x, y = measurements(1000, noise=0.2)
    below = y < 0.6

    def minus_log_likelihood(u):
        mean, sd = decay(x, u[:3]), np.exp(u[3])
        return -np.where(below, norm.logcdf(0.6, mean, sd), norm.logpdf(y, mean, sd)).sum()

    best = minimize(minus_log_likelihood, [*TRUTH, np.log(0.2)], method="Nelder-Mead", options={"fatol": 1e-8})
    cells = ["<0.6" if low else repr(value) for low, value in zip(below, y.tolist(), strict=True)]
    table = {"a": x[:, 0], "b": x[:, 1], "y": cells}
    result = lpigd.fit(decay, table, "y", PARAMETERS, **INLINE)
    assert result.status == "converged"
    assert 2 * (minus_log_likelihood([*result.theta, best.x[3]]) - best.fun) < PROMISE**2


def test_a_square_root_transform_fits_the_roots():
    x, y = measurements(1000)
    result = lpigd.fit(decay, x, y, PARAMETERS, transform="sqrt", **INLINE)
    assert_agrees(result, on_all_rows(lambda theta: np.sqrt(decay(x, theta)) - np.sqrt(y)))


@pytest.mark.slow
def test_memory_is_linear_in_the_outputs_of_a_call():
    def peak_memory(outputs):
        times, x = np.linspace(0, 3, outputs), np.linspace(1, 2, 60)[:, None]

        def model(x, theta):
            return theta[0] * np.exp(-theta[1] * x * times)

        y = model(x, [2, 1]) + np.random.default_rng(0).normal(0, 0.05, (60, outputs))
        tracemalloc.start()
        assert lpigd.fit(model, x, y, [1, 2], **INLINE).status == "converged"
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_memory(1200) < 6 * peak_memory(300)


def test_a_tenth_more_rows_cost_a_part_of_the_first_fit(tmp_path):
    x, y = measurements(4400)
    first, second = (lpigd.fit(decay, x[:n], y[:n], PARAMETERS, out=tmp_path, **INLINE) for n in (4000, 4400))
    assert_agrees(second, on_all_rows(lambda theta: decay(x, theta) - y))
    assert second.oracle_calls < first.oracle_calls / 2


def test_a_tenth_more_rows_cost_a_gradient_oracle_no_second_hessian(tmp_path):
    x = np.random.default_rng(0).normal(size=(11000, 2))

    def gradient(x, theta):
        return np.tanh((theta - x) / 4)

    first, second = (lpigd.minimize(gradient, x[:n], [1.0, 2.0], out=tmp_path, **INLINE) for n in (10000, 11000))
    scores = gradient(x, second.theta)
    assert np.linalg.norm(scores.sum(axis=0) / np.linalg.norm(scores, axis=0)) < PROMISE
    assert values(second.stderr) == pytest.approx(values(first.stderr) / np.sqrt(1.1), rel=0.05)
    assert second.oracle_calls < first.oracle_calls / 2


def test_another_start_is_not_drawn_to_the_earlier_minimum(tmp_path):
    def wave(x, theta):
        return np.cos(theta[0] * x[:, 0])

    rng, x = inputs(300)
    y = wave(x, [2.0]) + rng.normal(0, 0.05, 300)
    for start in (2.1, -2.1):
        result = lpigd.fit(wave, x, y, [start], out=tmp_path, **INLINE)
        assert result.theta == pytest.approx(least_squares(lambda theta: wave(x, theta) - y, [start]).x, abs=1e-3)


def test_rounding_does_not_average_out_over_equal_rows():
    x = np.repeat(inputs(20)[1], 400, axis=0)
    y = decay(x, TRUTH) + np.random.default_rng(0).normal(0, 0.02, len(x))
    result = lpigd.fit(lambda x, theta: decay(x, theta).round(3), x, y, PARAMETERS, **INLINE)
    assert result.status == "stalled"
    assert "too few digits" in result.message
    assert on_all_rows(lambda theta: decay(x, theta) - y).distance(result.theta) < 2.5 * result.error_estimate


@pytest.mark.parametrize(("digits", "seed"), [*product([4], range(12)), *product([6], range(3))])
def test_rounding_does_not_hide_the_bend_of_a_narrow_valley(digits, seed):
    """The model is Meyer's, from Moré, Garbow and Hillstrom (1981)."""
    rng, times, truth = np.random.default_rng(seed), np.arange(50.0, 130, 5), np.array([0.0056, 6180, 345])

    def model(theta):
        return theta[0] * np.exp(theta[1] / (times + theta[2]))

    y, start = model(truth) + rng.normal(0, 2.6, 16), [0.02, 4000, 250] * rng.uniform(0.9, 1.1, 3)
    result = lpigd.fit(
        lambda x, theta, along: printed(model(theta), digits), {"t": times}, y, start, inputs=[], along="t", on="inline"
    )
    best = on_all_rows(lambda theta: model(theta) - y, truth).residuals
    excess = 13 * (np.sum((model(result.theta) - y) ** 2) / (best @ best) - 1)
    assert excess < PROMISE**2 or (digits == 4 and result.status == "stalled")
