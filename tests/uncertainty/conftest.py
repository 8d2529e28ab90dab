import numpy as np
import pytest

import lpigd_dist as lpigd


class Line:
    """A straight line through few rows, whose profiles, posterior and bands are Student's in closed form."""

    x = np.linspace(0, 1, 12)
    y = 1 + 2 * x + 0.1 * np.resize([1.0, -1.0, -1.0, 1.0], 12)
    design = np.column_stack([np.ones(12), x])
    theta, (squares,) = np.linalg.lstsq(design, y)[:2]
    covariance = squares / 10 * np.linalg.inv(design.T @ design)

    @staticmethod
    def simulate(x, theta):
        return theta[0] + theta[1] * x[0]

    def fit(self, parameters=None, **options):
        return lpigd.fit(self.simulate, self.x, self.y, parameters or {"a": 0.5, "b": 1.0}, on="inline", **options)


@pytest.fixture
def line():
    return Line()


@pytest.fixture
def serial():
    """A fit of a line whose errors go together, so that the plain likelihood is about three times too sure."""
    x, noise = np.linspace(0, 1, 3000), np.random.default_rng(0).normal(size=3009)
    return lpigd.fit(Line.simulate, x, x + np.convolve(noise, np.ones(10) / 10, "valid"), [0.5, 0.5], on="inline")


@pytest.fixture
def saturated():
    """Fits a rise that is over before the first row, so that the data allows any greater rate."""

    def fit(**rate):
        x = np.linspace(1, 3, 20)
        y = 1 - np.exp(-3.5 * x) + 0.05 * np.resize([-1.0, 1.0, 1.0, -1.0], 20)
        parameters = {"rate": {"start": 3.0, "log": True} | rate}
        return lpigd.fit(lambda x, theta: 1 - np.exp(-theta[0] * x[0]), x, y, parameters, on="inline"), x, y

    return fit
