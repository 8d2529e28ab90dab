"""Losses for simulators.

Each works on a linked output η, which is what gets interpolated. The Poisson and Bernoulli links make the Fisher
weight constant: an interpolation error then matters equally everywhere, and can never give an impossible mean.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lpigd_dist.calls import Array

HUBER_BEND = 1.345  # in residual scales: 95% efficient on Gaussian noise
IMPOSSIBLE = 1e-5  # below this √mean, a count's loss goes on as a straight line instead of to infinity


@dataclass(frozen=True)
class Terms:
    """For each row and output: the loss, its slope in η, the weight for a step, and the loss's expected curvature."""

    loss: Array
    slope: Array
    weight: Array
    curvature: Array


class Loss(Protocol):
    @property
    def domain(self) -> tuple[float, float]:
        """The outputs that it accepts."""

    @property
    def scaled(self) -> bool:
        """Whether the residuals have a scale to estimate."""

    def link(self, f: Array) -> tuple[Array, Array]:
        """η and dη/df."""

    def unlink(self, eta: Array) -> Array: ...

    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        """`root` is 1 / (sigma × scale), and 0 where nothing was measured."""


class Squared:
    domain, scaled = (-np.inf, np.inf), True

    def link(self, f: Array) -> tuple[Array, Array]:
        return f, np.ones_like(f)

    def unlink(self, eta: Array) -> Array:
        return eta

    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        residual, weight = (eta - y) * root, root**2
        return Terms(residual**2 / 2, residual * root, weight, weight)


class Huber(Squared):
    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        residual = (eta - y) * root
        bent = np.clip(residual, -HUBER_BEND, HUBER_BEND)
        share = HUBER_BEND / np.maximum(np.abs(residual), HUBER_BEND)
        return Terms(bent * (residual - bent / 2), bent * root, share * root**2, (share == 1) * root**2)


class Poisson:
    """The simulator returns the mean count, and η is its square root."""

    domain, scaled = (0.0, np.inf), False

    def link(self, f: Array) -> tuple[Array, Array]:
        return np.sqrt(f), 0.5 / np.sqrt(np.maximum(f, 1e-300))

    def unlink(self, eta: Array) -> Array:
        return eta**2

    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        surprisal, slope = _minus_log_square(eta)
        loss = eta**2 - y + y * surprisal + y * np.log(np.maximum(y, 1e-300))
        return Terms(loss * root, (2 * eta + y * slope) * root, 4 * root, 4 * root)


class Bernoulli:
    """The simulator returns the probability, which is sin² η."""

    domain, scaled = (0.0, 1.0), False

    def link(self, f: Array) -> tuple[Array, Array]:
        return np.arctan2(np.sqrt(f), np.sqrt(1 - f)), 0.5 / np.sqrt(np.maximum(f * (1 - f), 1e-300))

    def unlink(self, eta: Array) -> Array:
        return np.sin(eta) ** 2

    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        sine, cosine = np.sin(eta), np.cos(eta)
        (yes, yes_slope), (no, no_slope) = _minus_log_square(sine), _minus_log_square(cosine)
        slope = y * yes_slope * cosine - (1 - y) * no_slope * sine
        return Terms((y * yes + (1 - y) * no) * root, slope * root, 4 * root, 4 * root)


def _minus_log_square(u: Array) -> tuple[Array, Array]:
    """-log u² and its slope. An interpolated u may dip below zero, where only its size means anything."""
    size = np.maximum(np.abs(u), IMPOSSIBLE)
    return 2 * (1 - np.abs(u) / size - np.log(size)), -2 / np.copysign(size, u)


LOSSES: dict[str, Loss] = {"squared": Squared(), "huber": Huber(), "poisson": Poisson(), "bernoulli": Bernoulli()}
