"""What a loss for simulators consists of.

Each works on a linked output η, which is what gets interpolated. The Poisson and Bernoulli links make the Fisher
information constant: an interpolation error then matters equally everywhere, and can never give an impossible mean.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lpigd_dist.calls import Array

IMPOSSIBLE = 1e-5  # Below this root of a mean, the loss goes on as a straight line instead of to infinity.


@dataclass(frozen=True)
class Terms:
    """Each is (k, q), for rows and outputs."""

    loss: Array  # This is minus the log-likelihood, less a constant.
    slope: Array  # This is its derivative in η.
    weight: Array  # This stands for the second derivative in a step, and is never negative.
    curvature: Array  # This is the second derivative that standard errors are made from.
    information: Array  # This is the usual variance of the slope.


class Loss:
    """A loss overrides `terms`, and whatever else differs from these defaults."""

    domain = -np.inf, np.inf  # Measurements and outputs have to lie in this range.
    refusal = ""  # This tells the user what is wrong with a measurement outside it.
    quadratic = False  # Gauss-Newton's model of it is exact wherever the simulator is linear.
    area = float(np.sqrt(2 * np.pi))  # This is the integral of exp(-loss) over a standardised residual.
    scale_from: Literal["nothing", "mean square", "median"] = "mean square"

    def link(self, f: Array) -> tuple[Array, Array]:
        """η and dη/df."""
        return f, np.ones_like(f)

    def unlink(self, eta: Array) -> Array:
        return eta

    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        """`root` is 1 / (sigma × scale), and 0 where nothing was measured."""
        raise NotImplementedError

    def normaliser(self, y: Array, root: Array) -> Array:
        """What `Terms.loss` lacks of minus the log-likelihood, for measurements that are not censored."""
        return np.log(self.area / root)

    def quantiles(self, mean: Array, stderr: Array, shares: tuple[float, float]) -> tuple[Array, Array]:
        """Of a new measurement whose mean is uncertain. Only a loss without a scale has to give them."""
        raise NotImplementedError


def minus_log_square(u: Array) -> tuple[Array, Array]:
    """-log u² and its slope. An interpolated u may dip below zero, where only its size means anything."""
    size = np.maximum(np.abs(u), IMPOSSIBLE)
    return 2 * (1 - np.abs(u) / size - np.log(size)), -2 / np.copysign(size, u)
