"""Awkward problems, through the front door."""

import numpy as np
import pytest
from scipy.special import expit

import lpigd_dist as lpigd
from lpigd_dist.errors import JobError, OracleError

RNG = np.random.default_rng(0)
X, NOISE = RNG.uniform(0, 4, (3000, 1)), RNG.normal(0, 0.05, 3000)
INLINE = {"on": "inline", "vectorized": True, "workers": 1}


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x[:, 0])


def line(x, theta):
    return theta[0] + theta[1] * x[:, 0]


def test_a_start_that_is_wrong_by_fourteen_decades_does_not_pass_for_the_limit_of_precision():
    y = decay(X, [2, 1]) + NOISE
    far, near = (lpigd.fit(decay, X, y, start, **INLINE) for start in ([1e14, 1], [2, 1]))
    assert far.status == "converged"
    assert np.abs(far.theta - near.theta).max() < 0.2 * min(near.stderr.values())


@pytest.mark.parametrize("truth", [(0, 0), (3, 0), (1, 2)])
def test_round_exact_data_is_not_taken_for_a_rounded_oracle(truth):
    x = np.arange(200.0)[:, None]
    result = lpigd.fit(line, x, line(x, truth), [1, 1], **INLINE)
    assert result.status == "converged"
    assert result.theta == pytest.approx(truth, abs=1e-8)


def test_a_symmetric_start_leaves_its_saddle():
    def two_decays(x, theta):
        return decay(x, theta[:2]) + decay(x, theta[2:])

    result = lpigd.fit(two_decays, X, two_decays(X, [2, 3, 1, 0.3]) + NOISE, [1, 1, 1, 1], **INLINE)
    assert (result.status, list(result.unidentified)) == ("converged", [])
    assert sorted(result.theta[1::2]) == pytest.approx([0.3, 3], rel=0.1)


def test_a_model_that_ignores_its_parameters_is_not_called_converged():
    result = lpigd.fit(lambda x, theta: x[:, 0], X, NOISE, [1, 1], **INLINE)
    assert result.status == "stalled"
    assert "no parameter changes the outputs" in result.message


def test_numbers_too_large_to_square_are_refused_with_the_cause():
    with pytest.raises(OracleError, match="1e\\+100"):
        lpigd.fit(lambda x, theta: 1e200 * line(x, theta), X, NOISE, [1, 1], **INLINE)
    with pytest.raises(JobError, match="another unit"):
        lpigd.fit(line, X, 1e-200 * NOISE, [1, 1], **INLINE)


def test_a_gradient_oracle_whose_rows_span_few_directions_converges():
    def features(x):
        return np.cos(x * np.linspace(0, 2, 40))

    result = lpigd.minimize(lambda x, theta: theta - features(x), X, [0.0] * 40, **INLINE)
    assert result.status == "converged"
    assert result.theta == pytest.approx(features(X).mean(axis=0), abs=2e-3)
    assert list(result.stderr.values()) == pytest.approx(features(X).std(axis=0) / np.sqrt(len(X)), rel=0.05, abs=1e-9)


def test_a_maximum_is_not_called_a_minimum():
    result = lpigd.minimize(lambda x, theta: x - theta, X, [X.mean()], **INLINE)
    assert result.status == "stalled"
    assert "no minimum" in result.message


@pytest.mark.parametrize("gap", [0, 1])
def test_classes_that_can_be_separated_are_not_called_converged(gap):
    def gradient(x, theta):
        return (expit(theta[0] * x[:, :1]) - x[:, 1:]) * x[:, :1]

    side = np.sign(X[:40] - 2)
    result = lpigd.minimize(gradient, np.hstack([X[:40] - 2 + gap * side, side > 0]), [0.0], **INLINE)
    assert result.status == "stalled"
    assert "flattens out" in result.message


def test_a_fit_that_ends_on_its_sample_of_many_rows_speaks_of_all_rows():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 4, (600_000, 1))
    y = line(x, [1, 2]) + rng.normal(0, 0.1, len(x))
    best, covariance = np.polyfit(x[:, 0], y, 1, cov=True)
    for options in ({"iterations": 1}, {"tolerance": 1.0}):
        result = lpigd.fit(line, x, y, [1.01, 2.0], **INLINE, **options)
        miss = result.theta[::-1] - best
        assert np.sqrt(miss @ np.linalg.solve(covariance, miss)) < 2.5 * result.error_estimate + 1e-3
        assert list(result.stderr.values())[::-1] == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.05)


def test_a_trajectory_that_starts_from_its_first_step_is_never_given_other_steps():
    def from_first_step(x, theta, along):
        return theta[0] * np.exp(-theta[1] * x[0] * (along[:, 0] - along[0, 0]))

    rng = np.random.default_rng(2)
    rates, times = rng.uniform(1, 2, 60), np.sort(rng.uniform(0, 2, (60, 5, 1)), axis=1)
    y = np.concatenate([from_first_step([rate], [2, 0.7], steps) for rate, steps in zip(rates, times, strict=True)])
    result = lpigd.fit(from_first_step, rates.repeat(5), y, [1, 1], along=times.ravel(), on="inline")
    assert result.theta == pytest.approx([2, 0.7], rel=1e-6)


def test_twenty_inputs_near_a_surface_cost_about_what_its_own_inputs_do():
    rng = np.random.default_rng(3)
    u, mix = rng.uniform(-1, 1, (8000, 2)), rng.normal(size=(2, 20))
    x = u @ mix + 0.05 * np.sin(u @ rng.normal(size=(2, 20))) + 1e-3 * rng.normal(size=(8000, 20))
    unmix = np.linalg.pinv(mix)

    def model(u, theta):
        return theta[0] * np.exp(theta[1] * u[:, 0]) + theta[2] * np.sin(2 * u[:, 1] + u[:, 0])

    y = model(x @ unmix, [2, 0.5, 1]) + rng.normal(0, 0.1, 8000)
    few = lpigd.fit(model, x @ unmix, y, [1, 1, 0.5], **INLINE)
    many = lpigd.fit(lambda x, theta: model(x @ unmix, theta), x, y, [1, 1, 0.5], **INLINE)
    assert many.status == "converged"
    assert np.abs((many.theta - few.theta) / list(few.stderr.values())).max() < 0.2
    assert many.oracle_calls < 3 * few.oracle_calls
