"""A minimum on a kink, where no gradient is zero: the proximal bundle method (Kiwiel, 1990).

Take the quadratic model's own curvature out of the gradients at some nearby points. What is left are cutting planes of
the loss's remainder. With their slopes g_k and their gaps e_k below the loss at z, the model can fall by

    min over weights λ ≥ 0 that sum to 1 of   |Σ λ_k g_k|² / 2 + Σ λ_k e_k,

and the step follows Σ λ_k g_k. A gap assumes that the kink lies half way, which needs no value of the loss.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from lpigd_dist.calls import Array
from lpigd_dist.solver.optimize.models import Quadratic


def aggregated(model: Quadratic, cuts: Sequence[tuple[Array, Array]]) -> Quadratic:
    """The model with the bundle's gradient. Each cut is a point and the Gauss-Newton step from there.

    A step stands for the gradient because a curved valley turns the gradient, and would pass for a kink.
    """
    moves = np.array([model.z, *(z for z, _ in cuts)]) - model.z
    changes = (model.newton - np.array([model.newton, *(step for _, step in cuts)]) - moves) @ model.root.T @ model.root
    slopes, gaps = model.gradient + changes, np.abs(np.sum(moves * changes, axis=1)) / 2
    weights = simplex_minimum(slopes @ model.axes_over(~model.held).whiten, gaps)
    return replace(model, gradient=weights @ slopes, gap=model.gap + float(weights @ gaps))


def simplex_minimum(slopes: Array, gaps: Array) -> Array:
    """The λ above, for (k, r) whitened slopes."""
    size = float(slopes[0] @ slopes[0]) + 1e-100
    gram, linear = slopes @ slopes.T / size, gaps / size
    found = scipy.optimize.minimize(
        lambda weights: (weights @ gram @ weights / 2 + linear @ weights, gram @ weights + linear),
        np.eye(len(gaps))[0],
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * len(gaps),
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1, "jac": np.ones_like},
        options={"ftol": 1e-10},
    )
    return found.x if found.fun < 0.5 and abs(found.x.sum() - 1) < 1e-6 else np.eye(len(gaps))[0]
