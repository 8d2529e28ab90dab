import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import median_abs_deviation

import lpigd_dist as lpigd
from tests.acceptance.reference import (
    PARAMETERS,
    TRUTH,
    Reference,
    assert_agrees,
    decay,
    differences,
    fit,
    inputs,
    measurements,
    on_all_rows,
    values,
)

NODES = pytest.mark.parametrize("nodes", ["adaptive", "all"])


def fisher_scoring(mean, variance, y, theta):
    for _ in range(30):
        jacobian, mu = differences(mean, theta), mean(theta)
        covariance = np.linalg.inv(jacobian.T @ (jacobian / variance(mu)[:, None]))
        theta = theta + covariance @ jacobian.T @ ((y - mu) / variance(mu))
    return Reference(theta, covariance)


@pytest.mark.parametrize("nodes", ["adaptive", "grid", "all"])
def test_squared_loss_gives_scipys_answer_loss_and_fitted_values(nodes):
    x, y = measurements()
    reference = on_all_rows(lambda theta: decay(x, theta) - y)
    result = fit(decay, x, y, nodes=nodes, vectorized=True)
    assert_agrees(result, reference)
    units = np.outer(reference.stderr, reference.stderr)
    assert np.array(result.covariance) / units == pytest.approx(reference.covariance / units, rel=0.1, abs=0.05)
    assert result.loss == pytest.approx(np.mean(reference.residuals**2), rel=0.02)
    assert values(result.rmse) == pytest.approx(np.sqrt(np.mean(reference.residuals**2)), rel=0.02)
    assert np.std(np.ravel(result.fitted) - decay(x, result.theta)) < 0.1 * np.std(reference.residuals)


@NODES
def test_huber_resists_outliers_and_has_an_m_estimators_standard_errors(nodes):
    rng, x = inputs()
    y = decay(x, TRUTH) + 0.05 * rng.normal(size=len(x)) + (rng.random(len(x)) < 0.05) * rng.uniform(1, 3, len(x))
    theta = TRUTH
    for _ in range(8):
        threshold = 1.345 * median_abs_deviation(decay(x, theta) - y, center=lambda r, axis: 0, scale="normal")
        theta = on_all_rows(lambda at: decay(x, at) - y, theta, loss="huber", f_scale=threshold).theta
    residuals, jacobian = decay(x, theta) - y, differences(lambda at: decay(x, at), theta)
    variance = np.mean(np.clip(residuals, -threshold, threshold) ** 2) / np.mean(abs(residuals) < threshold) ** 2
    reference = Reference(theta, variance * np.linalg.inv(jacobian.T @ jacobian))
    assert reference.distance(on_all_rows(lambda at: decay(x, at) - y).theta) > 20
    assert_agrees(fit(decay, x, y, loss="huber", nodes=nodes, vectorized=True), reference)


@NODES
def test_poisson_counts_give_the_maximum_likelihood_fit(nodes):
    rng, x = inputs()
    y = rng.poisson(decay(x, TRUTH))
    reference = fisher_scoring(lambda theta: decay(x, theta), lambda mu: mu, y, TRUTH)
    assert_agrees(fit(decay, x, y, loss="poisson", nodes=nodes, vectorized=True), reference)


def test_poisson_means_that_span_five_decades():
    def counts(x, theta):
        return np.exp(theta[0] - theta[1] * x[..., 0] + theta[2] * x[..., 1])

    rng, x = inputs()
    truth = np.array([6.0, 3.5, 1.0])
    y = rng.poisson(counts(x, truth))
    reference = fisher_scoring(lambda theta: counts(x, theta), lambda mu: mu, y, truth)
    assert_agrees(fit(counts, x, y, [4.0, 2.0, 0.0], loss="poisson"), reference)


@NODES
def test_bernoulli_outcomes_give_the_maximum_likelihood_fit(nodes):
    def chance(x, theta):
        return expit(theta[0] + theta[1] * x[..., 0] + theta[2] * x[..., 1])

    rng, x = inputs()
    truth = np.array([-4.0, 3.0, 1.0])
    y = (rng.random(len(x)) < chance(x, truth)).astype(float)
    reference = fisher_scoring(lambda theta: chance(x, theta), lambda mu: mu * (1 - mu), y, truth)
    assert_agrees(fit(chance, x, y, [0.0, 0.0, 0.0], loss="bernoulli", nodes=nodes, vectorized=True), reference)


@pytest.mark.parametrize(("options", "cell"), [({"loss": "poisson"}, -1), ({"loss": "bernoulli"}, 2)])
def test_a_measurement_that_the_loss_cannot_hold_is_refused(options, cell):
    _, x = inputs(50)
    y = np.r_[np.ones(49), cell]
    with pytest.raises(lpigd.JobError, match=f"(?i){options['loss']}"):
        fit(decay, x, y, **options)


def test_a_log_transform_fits_relative_errors():
    rng, x = inputs()
    y = decay(x, TRUTH) * rng.lognormal(0, 0.2, len(x))
    reference = on_all_rows(lambda theta: np.log(decay(x, theta) / y))
    result = fit(decay, x, y, transform=["log"])
    assert_agrees(result, reference)
    assert np.ravel(result.fitted) == pytest.approx(decay(x, result.theta), rel=0.05)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_sigma_for_each_row_is_relative_unless_absolute(absolute):
    rng, x = inputs()
    sigma = rng.uniform(0.02, 0.3, len(x))
    y = decay(x, TRUTH) + 3 * sigma * rng.normal(size=len(x))
    reference = on_all_rows(lambda theta: (decay(x, theta) - y) / sigma, absolute=absolute)
    assert_agrees(fit(decay, x, y, sigma=sigma, absolute_sigma=absolute), reference)


@pytest.mark.parametrize("log", [False, True])
def test_a_prior_counts_as_one_more_measurement(log):
    x, y = measurements()
    scale = np.log if log else float
    reference = on_all_rows(
        lambda theta: np.r_[(decay(x, theta) - y) / 0.05, (scale(theta[1]) - scale(1.33)) / 0.004], absolute=True
    )
    assert reference.distance(on_all_rows(lambda theta: decay(x, theta) - y).theta) > 3
    parameters = PARAMETERS | {"rate": PARAMETERS["rate"] | {"log": log, "prior": {"mean": 1.33, "sd": 0.004}}}
    assert_agrees(fit(decay, x, y, parameters, sigma=0.05, absolute_sigma=True), reference)


@pytest.mark.parametrize("unit", [1.0, 1000.0])
def test_without_sigma_a_prior_is_weighed_against_the_estimated_noise(unit):
    x, y = measurements()
    reference = on_all_rows(lambda theta: decay(x, theta) - y)
    for _ in range(4):
        noise = np.sqrt(np.sum((decay(x, reference.theta) - y) ** 2) / (len(y) - 3))
        reference = on_all_rows(
            lambda theta, noise=noise: np.r_[(decay(x, theta) - y) / noise, (theta[1] - 1.33) / 0.004], absolute=True
        )
    parameters = PARAMETERS | {"rate": PARAMETERS["rate"] | {"prior": {"mean": 1.33, "sd": 0.004}}}
    assert_agrees(fit(lambda x, theta: unit * decay(x, theta), x, unit * y, parameters), reference)


@pytest.mark.parametrize("optimizer", ["auto", "lbfgs", "nesterov", "gd"])
def test_a_gradient_oracle_gives_the_optimum_with_sandwich_standard_errors(optimizer):
    def gradient(x, theta):
        features = np.stack([np.ones_like(x[..., 0]), x[..., 0]], axis=-1)
        return (expit(features @ theta) - x[..., 1])[..., None] * features

    rng = np.random.default_rng(0)
    u = rng.normal(size=5000)
    x, theta = np.column_stack([u, rng.random(len(u)) < expit(0.5 + u + 0.5 * u**2)]), np.zeros(2)
    for _ in range(20):
        bread = np.linalg.inv(differences(lambda at: gradient(x, at).sum(axis=0), theta))
        theta = theta - bread @ gradient(x, theta).sum(axis=0)
    reference = Reference(theta, bread @ gradient(x, theta).T @ gradient(x, theta) @ bread)
    assert_agrees(lpigd.minimize(gradient, x, [0.0, 0.0], on="inline", optimizer=optimizer, vectorized=True), reference)
