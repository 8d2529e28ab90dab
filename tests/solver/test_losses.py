import numpy as np
import pytest
from scipy import special, stats

from lpigd_dist.solver.losses import LOSSES

RNG = np.random.default_rng(0)
MEANS, ONES = RNG.uniform(0.02, 0.98, (50, 1)), np.ones((50, 1))
COUNTS, OUTCOMES, READINGS = RNG.poisson(3 * MEANS), 1.0 * (RNG.random((50, 1)) < MEANS), RNG.normal(0, 2, (50, 1))
CASES = {
    "squared": (READINGS, (MEANS - READINGS) ** 2 / 2),
    "huber": (READINGS, special.huber(1.345, MEANS - READINGS)),
    "poisson": (COUNTS, stats.poisson.logpmf(COUNTS, COUNTS) - stats.poisson.logpmf(COUNTS, MEANS)),
    "bernoulli": (OUTCOMES, -stats.bernoulli.logpmf(OUTCOMES, MEANS)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_scipys_and_the_slope_is_its_derivative(name):
    loss, (y, expected) = LOSSES[name], CASES[name]
    eta, rate = loss.link(MEANS)
    above, below = (loss.terms(eta + step, y, ONES).loss for step in (1e-6, -1e-6))
    assert np.allclose(loss.terms(eta, y, ONES).loss, expected)
    assert np.allclose(loss.terms(eta, y, ONES).slope, (above - below) / 2e-6, atol=1e-6)
    assert np.allclose(loss.unlink(eta), MEANS)
    assert np.allclose(rate, (loss.link(MEANS + 1e-7)[0] - loss.link(MEANS - 1e-7)[0]) / 2e-7)


@pytest.mark.parametrize(("name", "variance"), [("poisson", MEANS), ("bernoulli", MEANS * (1 - MEANS))])
def test_the_weight_is_the_fisher_information(name, variance):
    eta, rate = LOSSES[name].link(MEANS)
    assert np.allclose(LOSSES[name].terms(eta, OUTCOMES, ONES).weight * rate**2, 1 / variance)


@pytest.mark.parametrize("name", ["poisson", "bernoulli"])
def test_an_event_that_the_model_rules_out_costs_much_but_not_infinity(name):
    terms = LOSSES[name].terms(np.array([[0.0], [-1e-9]]), np.ones((2, 1)), np.ones((2, 1)))
    assert (terms.loss > 15).all()
    assert np.isfinite([terms.loss, terms.slope]).all()
