import pickle

import numpy as np
import pytest
from scipy import integrate, optimize, stats

import lpigd_dist as lpigd
from lpigd_dist.solver.losses.huber import BEND

T = np.linspace(0.1, 3, 400)
MEAN = 20 * np.exp(-0.8 * T)


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x[0])


def fitted(y, model=decay, **options):
    result = lpigd.fit(model, T, y, {"amount": 18.0, "rate": 0.7}, on="inline", **options)
    return result, model([T], result.theta)


def rms(residuals):
    return np.sqrt(np.mean(residuals**2))


def assert_close(result, expected, estimated):
    assert abs(result.log_likelihood - expected) < 3 * result.log_likelihood_error + 0.01 < 3
    assert result.aic == pytest.approx(2 * estimated - 2 * result.log_likelihood)
    assert result.bic == pytest.approx(np.log(len(T)) * estimated - 2 * result.log_likelihood)


def test_an_estimated_noise_counts_as_a_parameter_and_a_known_one_does_not():
    sigma = 0.1 + 0.1 * T
    y = np.random.default_rng(0).normal(MEAN, 2 * sigma)
    result, f = fitted(y, sigma=sigma)
    assert_close(result, stats.norm.logpdf(y, f, sigma * rms((y - f) / sigma)).sum(), 3)
    result, f = fitted(y, sigma=2 * sigma, absolute_sigma=True)
    assert_close(result, stats.norm.logpdf(y, f, 2 * sigma).sum(), 2)


def test_a_transform_brings_its_jacobian():
    y = MEAN * np.random.default_rng(0).lognormal(0, 0.1, len(T))
    result, f = fitted(y, transform="log")
    assert_close(result, stats.lognorm.logpdf(y, rms(np.log(y / f)), scale=f).sum(), 3)
    result, f = fitted(y, transform="sqrt")
    misses = np.sqrt(y) - np.sqrt(f)
    assert_close(result, np.sum(stats.norm.logpdf(misses, 0, rms(misses)) - np.log(2 * np.sqrt(y))), 3)


def test_counts_and_outcomes_have_their_probabilities():
    y = np.random.default_rng(0).poisson(MEAN)
    result, f = fitted(y, loss="poisson")
    assert_close(result, stats.poisson.logpmf(y, f).sum(), 2)
    y = 1 * (np.random.default_rng(0).random(len(T)) < MEAN / (MEAN + 5))
    result, f = fitted(y, lambda x, theta: 1 / (1 + 5 / decay(x, np.abs(theta))), loss="bernoulli")
    assert_close(result, stats.bernoulli.logpmf(y, f).sum(), 2)


def test_hubers_density_has_an_area_of_one():
    def loss(r):
        return np.where(np.abs(r) < BEND, r**2 / 2, BEND * (np.abs(r) - BEND / 2))

    y = MEAN + 0.2 * np.random.default_rng(0).standard_t(3, len(T))
    result, f = fitted(y, loss="huber")
    (scale,), area = result.error_model["scale"], integrate.quad(lambda r: np.exp(-loss(r)), -40, 40)[0]
    assert_close(result, -np.sum(loss((y - f) / scale) + np.log(area * scale)), 3)


def test_a_censored_measurement_counts_with_its_probability():
    y = np.random.default_rng(0).normal(MEAN, 1.0)
    result, f = fitted({"y": [str(each) if each > 3 else "<3" for each in y]})

    def deviance(s):
        return -np.where(y > 3, stats.norm.logpdf(y, f, s), stats.norm.logcdf(3, f, s)).sum()

    assert_close(result, -optimize.minimize_scalar(deviance, bounds=(0.3, 3)).fun, 3)


def test_a_gradient_oracle_has_none():
    result = lpigd.minimize(lambda x, theta: theta - x, T, [0.0], on="inline")
    assert (result.log_likelihood, result.aic, result.bic) == (None, None, None)


def test_the_result_of_a_lambda_can_be_pickled():
    result, _ = fitted(np.random.default_rng(0).normal(MEAN), lambda x, theta: decay(x, theta))
    assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()
