"""Counts. The simulator returns the mean count, and η is its square root."""

import numpy as np
import scipy

from lpigd_dist.calls import Array
from lpigd_dist.solver.losses.terms import Loss, Terms, minus_log_square


class Poisson(Loss):
    domain, scale_from = (0.0, np.inf), "nothing"
    refusal = 'is negative, but loss = "poisson" fits counts. Correct it, or change the loss.'

    def link(self, f: Array) -> tuple[Array, Array]:
        return np.sqrt(f), 0.5 / np.sqrt(np.maximum(f, 1e-300))

    def unlink(self, eta: Array) -> Array:
        return eta**2

    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        surprisal, slope = minus_log_square(eta)
        loss = eta**2 - y + y * surprisal + y * np.log(np.maximum(y, 1e-300))
        return Terms(loss * root, (2 * eta + y * slope) * root, 4 * root, 4 * root, 4 * root)

    def normaliser(self, y: Array, root: Array) -> Array:
        return (scipy.special.gammaln(y + 1) + y - scipy.special.xlogy(y, y)) * root

    def quantiles(self, mean: Array, stderr: Array, shares: tuple[float, float]) -> tuple[Array, Array]:
        """A mean with a gamma distribution makes the count negative binomial."""
        mean = np.maximum(mean, 1e-12)
        excess = np.maximum(stderr**2 / mean, 1e-6)
        low, high = (scipy.stats.nbinom.ppf(share, mean / excess, 1 / (1 + excess)) for share in shares)
        return low, high
