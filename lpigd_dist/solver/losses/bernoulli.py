"""Outcomes of 0 or 1. The simulator returns the probability, which is sin² η."""

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.losses.terms import Loss, Terms, minus_log_square


class Bernoulli(Loss):
    domain, scale_from = (0.0, 1.0), "nothing"
    refusal = 'is outside [0, 1], but loss = "bernoulli" fits outcomes of 0 or 1. Recode it, or change the loss.'

    def link(self, f: Array) -> tuple[Array, Array]:
        return np.arctan2(np.sqrt(f), np.sqrt(1 - f)), 0.5 / np.sqrt(np.maximum(f * (1 - f), 1e-300))

    def unlink(self, eta: Array) -> Array:
        return np.sin(eta) ** 2

    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        sine, cosine = np.sin(eta), np.cos(eta)
        (yes, yes_slope), (no, no_slope) = minus_log_square(sine), minus_log_square(cosine)
        slope = y * yes_slope * cosine - (1 - y) * no_slope * sine
        return Terms((y * yes + (1 - y) * no) * root, slope * root, 4 * root, 4 * root, 4 * root)

    def normaliser(self, y: Array, root: Array) -> Array:
        return np.zeros(y.shape)

    def quantiles(self, mean: Array, stderr: Array, shares: tuple[float, float]) -> tuple[Array, Array]:
        return (1 - mean < shares[0]).astype(float), (1 - mean < shares[1]).astype(float)
