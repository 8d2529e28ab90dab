"""Huber's loss: a square near zero and a straight line beyond, so that an outlier's size does not matter."""

import math

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.losses.terms import Loss, Terms

BEND = 1.345  # In units of the residuals' scale, this is 95% efficient on Gaussian noise.
HUGE = 1e12  # A residual this large would leave no digit in the sum for the other rows.


class Huber(Loss):
    scale_from = "median"
    area = Loss.area * math.erf(BEND / math.sqrt(2)) + 2 / BEND * math.exp(-(BEND**2) / 2)

    def terms(self, eta: Array, y: Array, root: Array) -> Terms:
        residual = (eta - y) * root
        bent, share = np.clip(residual, -BEND, BEND), BEND / np.maximum(np.abs(residual), BEND)
        # A fill value such as 1e20 adds a huge constant, which is left out.
        swamping = (np.abs(y) * root > HUGE) & (np.abs(eta) < np.abs(y) / 1000)
        loss = bent * (np.where(swamping, eta * root, residual) - bent / 2)
        return Terms(loss, bent * root, share * root**2, (share == 1) * root**2, root**2)
