"""Gaussian errors, and measurements that are only known to lie beyond a limit (the Tobit model)."""

import numpy as np
import scipy

from lpigd_dist.calls import Array
from lpigd_dist.solver.losses.terms import Loss, Terms


class Squared(Loss):
    quadratic = True

    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        residual, weight = (eta - y) * root, root**2
        return Terms(residual**2 / 2, residual * root, weight, weight, weight)


def censor(terms: Terms, residual: Array, root: Array, side: Array) -> Terms:
    """Where `side` is not 0 the loss is -log Φ(t), for t = side × residual. Its slope is Mills's inverse ratio."""
    t = np.maximum(side * residual, -1e4)
    mills = np.sqrt(2 / np.pi) / scipy.special.erfcx(-t / np.sqrt(2))
    beyond = side * residual - t  # That far out, the loss is the square that it tends to.
    loss, slope = -scipy.special.log_ndtr(t) + beyond * (beyond / 2 - mills), -side * (mills - beyond) * root
    weight = np.where(side != 0, mills * (mills + t) * root**2, terms.weight)
    loss, slope = np.where(side != 0, loss * (root > 0), terms.loss), np.where(side != 0, slope, terms.slope)
    return Terms(loss, slope, weight, weight, terms.information)
