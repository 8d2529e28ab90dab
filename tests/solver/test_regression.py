import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist.solver.surrogate.basis import input_frame, useful_degrees
from lpigd_dist.solver.surrogate.regression import regress, usual_decay


def learnt(x, values, noise=0.0, steps=12):
    frame = input_frame(x, np.full(x.shape[1], 40), np.zeros(0, int))
    return regress(frame, x, values, noise, usual_decay(frame), steps)


def random_regression(seed, d):
    rng = np.random.default_rng(seed)
    x, values = rng.uniform(-1, 3, (12, d)), rng.normal(size=(12, 2))
    return rng, x, values, learnt(x, values, noise=0.1, steps=2)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_terms_are_products_of_chebyshev_polynomials(seed, d):
    _, x, _, regression = random_regression(seed, d)
    angles = np.arccos(np.clip(regression.basis.frame(x), -1, 1))
    literal = np.cos(regression.basis.powers[:, None, :] * angles).prod(axis=2)
    assert np.allclose(regression.basis(x), literal, atol=1e-9)


@given(st.integers(0, 1000), st.integers(1, 5), st.sampled_from([1, 3, 50]))
def test_the_factored_basis_acts_as_its_terms(seed, d, columns):
    rng, x, _, regression = random_regression(seed, d)
    terms, factored = regression.basis(x), regression.basis.factored(x)
    coefficients, values = rng.normal(size=(len(terms), columns)), rng.normal(size=(len(x), columns))
    assert np.allclose(factored.times(coefficients), terms.T @ coefficients)
    assert np.allclose(factored.sums(values), terms @ values)


@given(st.integers(0, 1000), st.integers(1, 3))
def test_the_regression_is_the_textbook_gaussian_posterior(seed, d):
    _, x, values, regression = random_regression(seed, d)
    terms, prior = regression.basis(x), np.diag(regression.scales**2)
    gain = prior @ terms @ np.linalg.inv(terms.T @ prior @ terms + regression.white**2 * np.eye(len(x)))
    mean = gain @ (values - values.mean(axis=0))
    mean[0] += values.mean(axis=0)
    assert np.allclose(regression.coefficients(values), mean, atol=1e-7)
    assert np.allclose(regression.error_root @ regression.error_root.T, prior - gain @ terms.T @ prior, atol=1e-6)


@given(st.integers(0, 1000))
def test_collapsed_weights_give_the_sum_of_the_interpolant(seed):
    rng, x, values, regression = random_regression(seed, 2)
    terms = regression.basis(rng.uniform(x.min(axis=0), x.max(axis=0), (50, 2)))
    total = (terms.T @ regression.coefficients(values)).sum(axis=0)
    assert np.allclose(regression.weights(terms.sum(axis=1)) @ values, total)


def test_an_input_that_does_not_matter_gets_almost_no_terms():
    x = np.random.default_rng(0).uniform(-1, 1, (30, 2))
    regression = learnt(x, np.sin(3 * x[:, :1]))
    tried = np.random.default_rng(1).uniform(-0.9, 0.9, (200, 2))
    found = regression.basis(tried).T @ regression.coefficients(np.sin(3 * x[:, :1]))
    assert np.abs(found - np.sin(3 * tried[:, :1])).max() < 1e-4  # total degree 6, which 30 nodes allow, leaves 1e-2


@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_noise_is_averaged_over_more_nodes_than_the_function_has_terms(noise):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (100, 1))
    values = x**2 + noise * rng.normal(size=x.shape)
    regression = learnt(x, values, noise)
    assert np.std(regression.basis(x).T @ regression.coefficients(values) - x**2) < noise / 2


def test_a_level_that_is_rare_and_late_still_counts():
    x = np.c_[np.ones(5000), np.r_[np.zeros(4998), 1, 2], np.arange(5000)]
    assert useful_degrees(x).tolist()[:2] == [0, 2]
    assert useful_degrees(x)[2] > 12
