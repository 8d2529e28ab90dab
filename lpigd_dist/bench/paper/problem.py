"""A family of problems that meets the paper's assumptions with known eta, mu and L1, and whose gap is a formula.

    f(x; theta) = sum_i a_i(x) theta_i^2 / 2 - b_i(x) theta_i

The curvatures a_i are linear in x and fill [mu, L1]. Each b_i holds a cusp |sin(w_i . (x - c))|^eta, which is in the
Hölder class eta and, unless eta is even, in no smoother one. Half of the rows crowd round c. With evenly spread rows
alone the interpolation errors would cancel in the mean, and the grid would look better than its worst case.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.solver.problem import Parameter, Problem

MU, L1 = 1.0, 10.0
SWING = 0.1  # how far a row's curvature strays from its parameter's
CUSPS = 4  # parameters share this many, so that a call's cost hardly grows with p
CUSP_AT = 0.4142  # on each axis: near no node of any small grid
CROWD_WIDTH = 1e-4  # below the spacing of every grid in the sweeps


@dataclass(frozen=True)
class Cusped:
    n: int = 10_000
    d: int = 2
    p: int = 8
    eta: float = 2.5

    def _rows(self) -> Array:
        x = np.random.default_rng(0).random((self.n, self.d))
        x[::2] = CUSP_AT + CROWD_WIDTH * (x[::2] - 0.5)
        return x

    @cached_property
    def problem(self) -> Problem:
        parameters = tuple(Parameter(f"theta{i}", 0.0) for i in range(self.p))
        return Problem(self._rows(), parameters, tuple(f"x{j}" for j in range(self.d)))

    def gradient(self, x: Array, theta: Array) -> Array:
        """(k, p) at the rows x, (k, d), and at one theta or one for each row."""
        a, b = self._coefficients(x)
        return a * theta - b

    def answer(self, calls: Calls) -> Replies:
        return Replies(
            self.gradient(calls.x, calls.thetas if len(calls.thetas) == 1 else calls.thetas[calls.theta_index])
        )

    def mean_gradient(self, theta: Array) -> Array:
        a, b = self._means
        return a * theta - b

    def gap(self, theta: Array) -> float:
        """F(theta) - F*, exactly."""
        return float(np.sum(self.mean_gradient(theta) ** 2 / self._means[0]) / 2)

    def _coefficients(self, x: Array) -> tuple[Array, Array]:
        cusps = np.abs(np.sin((x - CUSP_AT) @ self._frequencies)) ** self.eta
        return self._curvatures * (1 - SWING + 2 * SWING * x[:, :1]), self._curvatures + cusps @ self._shares

    @cached_property
    def _curvatures(self) -> Array:
        return np.geomspace(MU / (1 - SWING), L1 / (1 + SWING), self.p)

    @cached_property
    def _frequencies(self) -> Array:
        """(d, CUSPS): random directions, and one to two cusps across the cube."""
        directions = np.random.default_rng(1).normal(size=(self.d, CUSPS))
        return directions / np.linalg.norm(directions, axis=0) * np.linspace(np.pi, 2 * np.pi, CUSPS)

    @cached_property
    def _shares(self) -> Array:
        """(CUSPS, p): which cusp each parameter has."""
        return np.eye(CUSPS)[:, np.arange(self.p) % CUSPS]

    @cached_property
    def _means(self) -> tuple[Array, Array]:
        a, b = self._coefficients(self.problem.x)
        return a.mean(axis=0), b.mean(axis=0)
