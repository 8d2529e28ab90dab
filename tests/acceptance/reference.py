"""Fits on all rows by SciPy alone, and a small problem that most acceptance tests share."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.optimize import least_squares

import lpigd_dist as lpigd

TRUTH = np.array([2.0, 1.3, 0.5])
PARAMETERS = {
    "height": {"start": 1.5, "min": 0.1, "max": 10},
    "rate": {"start": 0.8, "min": 0.05, "max": 10},
    "floor": {"start": 0.8, "min": 0.01, "max": 10},
}
# A converged fit is never beyond 2.5 times its tolerance, which is 0.1 by default.
PROMISE = 0.25


def decay(x, theta):
    """For one row or a block of rows."""
    return theta[0] * np.exp(-theta[1] * x[..., 0] * (1 + 0.3 * x[..., 1])) + theta[2]


def inputs(n=4000, seed=0):
    rng = np.random.default_rng(seed)
    return rng, rng.random((n, 2)) * [3, 1]


def measurements(n=4000, noise=0.05):
    rng, x = inputs(n)
    return x, decay(x, TRUTH) + noise * rng.normal(size=n)


def fit(simulate, x, y, parameters=PARAMETERS, **options):
    return lpigd.fit(simulate, x, y, parameters, on="inline", **options)


class Recorder:
    """An oracle that remembers its calls."""

    def __init__(self, function):
        self.function, self.x, self.thetas = function, [], []

    def __call__(self, x, theta, *along):
        self.x.append(x.copy())
        self.thetas.append(theta.copy())
        return self.function(x, theta, *along)


@dataclass(frozen=True)
class Reference:
    theta: np.ndarray
    covariance: np.ndarray
    jacobian: np.ndarray | None = None
    residuals: np.ndarray | None = None

    @property
    def stderr(self):
        return np.sqrt(np.diag(self.covariance))

    def distance(self, theta):
        shift = (theta - self.theta) / self.stderr
        return np.sqrt(shift @ np.linalg.solve(self.covariance / np.outer(self.stderr, self.stderr), shift))

    def sandwich(self, scores):
        """Standard errors from independent contributions (k, p) to the gradient."""
        bread = np.linalg.inv(self.jacobian.T @ self.jacobian)
        return np.sqrt(np.diag(bread @ scores.T @ scores @ bread))

    @property
    def scores(self):
        return self.jacobian * self.residuals[:, None]


def on_all_rows(residuals, start=TRUTH, absolute=False, **options):
    found = least_squares(residuals, start, "3-point", x_scale="jac", ftol=1e-14, xtol=1e-14, gtol=1e-14, **options)
    variance = 1 if absolute else 2 * found.cost / (len(found.fun) - len(found.x))
    return Reference(found.x, variance * np.linalg.inv(found.jac.T @ found.jac), found.jac, found.fun)


def differences(function, theta, step=1e-6):
    return np.column_stack(
        [(function(theta + h) - function(theta - h)) / (2 * step) for h in step * np.eye(len(theta))]
    )


def values(by_name):
    return np.array(list(by_name.values()), dtype=float)


def assert_agrees(result, reference, which=slice(None), within=PROMISE, stderr_within=0.1):
    assert result.status == "converged", result.message
    assert reference.distance(result.theta[which]) <= within
    assert values(result.stderr)[which] == pytest.approx(reference.stderr, rel=stderr_within)
