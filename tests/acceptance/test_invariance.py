"""Units, offsets and the order of the rows change neither the answer nor, by much, its cost."""

from functools import cache

import numpy as np
import pytest

import lpigd_dist as lpigd
from tests.acceptance.reference import PROMISE, on_all_rows

TRUTH, START = np.array([3.0, 0.4, 0.7, 1.0]), np.array([2.0, 0.2, 1.0, 0.6])
RNG = np.random.default_rng(0)
X = RNG.uniform(-3, 3, 1500)


def peak(x, theta):
    return theta[0] / (1 + ((x - theta[1]) / theta[2]) ** 2) + theta[3]


Y = peak(X, TRUTH) + RNG.normal(0, 0.1, len(X))
REFERENCE = on_all_rows(lambda theta: peak(X, theta) - Y, TRUTH)


def fitted(scales=1.0, shifts=0.0, x_scale=1.0, x_shift=0.0, y_scale=1.0, y_shift=0.0, order=slice(None)):
    """The answer in the original units, and the calls."""

    def simulate(x, theta):
        return (peak(x[:, 0] / x_scale - x_shift, theta / scales - shifts) + y_shift) * y_scale

    x, y, start = (X + x_shift) * x_scale, (Y + y_shift) * y_scale, (START + shifts) * scales
    result = lpigd.fit(simulate, x[order], y[order], list(start), on="inline", vectorized=True)
    assert result.status == "converged", result.message
    return result.theta / scales - shifts, result.oracle_calls


@cache
def plain_calls():
    return fitted()[1]


def one_of(rng, value, rest):
    return np.where(np.arange(4) == rng.integers(4), value, rest)


CHANGES = {
    "parameters' units": lambda rng: {"scales": 10.0 ** rng.uniform(-50, 50, 4)},
    "input's unit": lambda rng: {"x_scale": 10.0 ** rng.uniform(-50, 50)},
    "output's unit": lambda rng: {"y_scale": 10.0 ** rng.uniform(-50, 50)},
    "parameter's offset": lambda rng: {"shifts": one_of(rng, rng.choice([-1, 1]) * 10.0 ** rng.uniform(1, 9), 0.0)},
    "input's offset": lambda rng: {"x_shift": 10.0 ** rng.uniform(1, 9)},
    "output's offset": lambda rng: {"y_shift": 10.0 ** rng.uniform(1, 9)},
    "order": lambda rng: {"order": rng.permutation(len(X))},
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_answer_and_its_cost_stay(change):
    """Any change picks other nodes, as another seed would, so it is the mean cost that is held."""
    thetas, calls = zip(*(fitted(**CHANGES[change](np.random.default_rng(seed))) for seed in range(4)), strict=True)
    assert max(map(REFERENCE.distance, thetas)) < PROMISE
    assert np.mean(calls) <= 1.5 * plain_calls()
