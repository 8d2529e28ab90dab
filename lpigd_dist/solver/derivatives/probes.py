"""Where to call next for a better Jacobian: along the directions in which its error matters most.

Directions are measured in standard errors, so one that the data hardly sees gets a long probe and is not lost in the
oracle's noise. A probe is as long as its bias allows, since that guards against noise which nobody has seen yet.
"""

from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.derivatives.stencil import Stencil, remainder_variance
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.tuning import TUNING

STRETCHES = np.array([1.0, -1.0, 4.0, -4.0, 16.0, -16.0])  # A longer probe wins where it makes a central difference.


@dataclass(frozen=True)
class Geometry:
    """What the last local model tells about differences. Arrays cover all p parameters, with zeros for idle ones."""

    metric: Array  # (p, e): the stencil's Mᵀ.
    axes: Array  # (p, k): moves of one standard error, for the parameters that are clear of their bounds.
    bounded: Array  # (p, any): the same along each other parameter alone.
    sizes: Array  # (p,)
    roughness: float = 1.0  # This and the noise turn the stencil's variances into squared standard errors.
    noise: float = 0.0

    @property
    def whiten(self) -> Array:
        return np.hstack([self.axes, self.bounded])

    def stencil(self, moves: Array, live: Mask) -> Stencil:
        return Stencil(moves[:, live], self.metric[live], self.noise**2 / self.roughness)

    @np.errstate(over="ignore")  # Without any curvature a length is infinite, until it is cut to size.
    def lengths(self, directions: Array, goal: float) -> Array:
        """For probes along the lines of `directions`, whose bias leaves room in an error of `goal`."""
        power, bias = TUNING.kernel_power, self.roughness * remainder_variance(directions @ self.metric) + 1e-300
        room = 1 / (np.abs(directions / self.sizes).max(axis=1) + 1e-300)
        unbiased = ((TUNING.probe_bias * goal) ** 2 / len(self.whiten.T) / bias) ** (1 / (power - 2))
        balanced = (4 * self.noise**2 / (power - 2) / bias) ** (1 / power)
        lengths = np.maximum(np.minimum(unbiased, TUNING.first_step * 10 * room), balanced)
        return np.minimum(lengths, TUNING.longest_probe * room)


def metric_of(root: Array, sizes: Array) -> tuple[Array, float]:
    """Mᵀ, and the roughness of a function that bends over a parameter's size.

    A direction with a weak effect tends to have a weak curvature too, though less so.
    """
    _, singular, vt = np.linalg.svd(
        np.vstack([root * sizes, np.zeros((max(len(sizes) - len(root), 0), len(sizes)))]), full_matrices=False
    )
    shares = np.maximum((singular / (singular[0] + 1e-300)) ** TUNING.metric_power, TUNING.least_metric)
    return vt.T * shares / sizes[:, None], float(singular[0] ** 2 + 1e-200)


def probing_axes(root: Array, noise: Array, chosen: Mask) -> Array:
    """Principal axes of one standard error. A direction that the `noise` drowns is as long as that noise makes it."""
    stacked = np.vstack([root, noise])[:, chosen]
    lengths = np.linalg.norm(stacked, axis=0) + 1e-150
    _, singular, vt = np.linalg.svd(np.vstack([stacked / lengths, 1e-12 * np.eye(len(lengths))]), full_matrices=False)
    axes = np.zeros((len(chosen), len(singular)))
    axes[chosen] = vt.T / singular / lengths[:, None]
    return axes


@np.errstate(over="ignore")  # A direction in which no point lies has an infinite variance, and comes first.
def best_probes(
    stencil: Stencil, geometry: Geometry, space: Space, z: Array, live: Mask, goal: float, most: int
) -> list[Array]:
    """Up to `most` points that bring the Jacobian's error down to `goal`. Fewer if no probe helps much."""
    _, sizes, vt = np.linalg.svd(stencil.error_root.T @ geometry.axes[live], full_matrices=False)
    directions = np.vstack([vt @ geometry.axes.T, geometry.bounded.T])
    variances = np.r_[sizes**2, np.sum((stencil.error_root.T @ geometry.bounded[live]) ** 2, axis=0)]
    order = np.argsort(-variances)
    tails = geometry.roughness * np.cumsum(variances[order][::-1])[::-1]
    order = order[tails > goal**2 / 2]  # No probe will be needed in the others.
    if not len(order):
        return []
    moves = (directions[order] * geometry.lengths(directions[order], goal)[:, None])[:, None, :] * STRETCHES[:, None]
    points = np.array([within(space, z, move, geometry.sizes) for move in moves.reshape(-1, len(z))])
    gains = stencil.gains((points - z)[:, live], geometry.whiten[live]).reshape(len(order), -1)
    best, gains = points.reshape(moves.shape)[np.arange(len(order)), gains.argmax(axis=1)], gains.max(axis=1)
    # Probes that only average out the noise are worth their calls if the goal is within their reach.
    share = TUNING.useful_probe / (3 if tails[0] < (TUNING.surprising * goal) ** 2 else 1)
    useful = np.flatnonzero(gains > share * variances[order])
    useful = useful[np.argsort(-gains[useful])]
    left = geometry.roughness * (np.cumsum(gains[useful][::-1])[::-1] + np.delete(variances, order).sum())
    return list(best[useful[left > goal**2][:most]])


def within(space: Space, z: Array, move: Array, sizes: Array) -> Array:
    """z + move, long enough for the oracle to see and short enough for the bounds and the parameters' sizes."""
    move = move * max(1.0, 4 / (np.abs(move) / space.quanta(z)).max(initial=1e-300) if move.any() else 1.0)
    move = move / max((np.abs(move) / (TUNING.longest_probe * sizes + 4 * space.quanta(z))).max(), 1.0)
    # A parameter with next to no room stops at its bound, and does not hold the others back.
    shares = np.where(move > 0, space.high - z, z - space.low) / (np.abs(move) + 1e-150)
    return space.snapped(z + move * shares[shares > 0.1].min(initial=1.0))
