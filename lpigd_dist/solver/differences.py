"""Finite differences in theta.

Steps go along the axes of the covariance, so that a direction which the data hardly sees gets a long step and is
not lost in the oracle's noise. They are as short as that noise allows, and never cross a bound.
"""

from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.metric import Axes
from lpigd_dist.solver.space import Space

# Steps in standard errors:
SHORT = 0.5  # times the accuracy sought: the step when noise allows it
NOISE_SHARE, BIAS_SHARE = 0.15, 0.15  # of that accuracy, that noise and a one-sided difference may take
UNEVEN = 40.0  # a solver's noise can be this much larger at some rows than where it was measured
LEGIBLE = 8.0  # times the noise: the least step that shows a slope at all
LEAST_CURVATURE = 0.05  # that is assumed, since a measured one may be small by luck
# Their limits, as shares of a parameter's size:
LEAST, SMALL = 1e-6, 1e-4  # the first step, and the most without noise
ONE_SIDED = 0.005  # the most for noise that is only feared; longer steps are central
LARGE, DESPERATE = 0.15, 0.5  # the most for noise that was measured, and for noise that would drown the slope
MOST_RETREATS = 4  # for each parameter, from points that the oracle refuses


@dataclass(frozen=True)
class Stencil:
    """Slopes are (values at `ahead` - values at `behind`) @ inverse. One-sided differences have z behind."""

    z: Array
    ahead: Array  # (p, p), a point in each line
    behind: Array
    heading: Array  # (p,): a move that mixes all the others, for audits
    retreats: int = 0

    @classmethod
    def of(cls, space: Space, z: Array, moves: Array, central: bool) -> "Stencil":
        """`moves` has a move in each line."""

        def inside(points: Array) -> Mask:
            return np.all((points >= space.low) & (points <= space.high), axis=1, keepdims=True)

        moves = np.where(inside(z + moves), moves, -moves)
        behind = np.where(inside(z - moves) & central, z - moves, z)
        ahead, behind = (np.array([space.snapped(point) for point in side]) for side in (z + moves, behind))
        mixed = np.random.default_rng(0).uniform(0.5, 1.0, len(z)) @ (ahead - z) / np.sqrt(len(z))
        return cls(z, ahead, behind, space.snapped(z + mixed) - z)

    @property
    def points(self) -> list[Array]:
        return [*self.ahead, *self.behind[self.central]]

    @property
    def central(self) -> Mask:
        return np.any(self.behind != self.z, axis=1)

    @property
    def inverse(self) -> Array:
        moves = self.ahead - self.behind
        reach = np.abs(moves).max(axis=0) + 1e-300
        inverse = np.linalg.pinv((moves / reach).T, rcond=1e-14)
        # Exact zeros keep the other parameters' rounding out of the slope of one that has no effect.
        return np.where(np.abs(inverse) > 1e-13, inverse, 0.0) / reach

    def slopes(self, base: Array, values: list[Array]) -> Array:
        """(..., p), from the (...) values at z and at each of `points`."""
        behind = np.repeat(base[..., None], len(self.z), axis=-1)
        for index, value in zip(np.flatnonzero(self.central), values[len(self.z) :], strict=True):
            behind[..., index] = value
        return (np.stack(values[: len(self.z)], axis=-1) - behind) @ self.inverse

    def avoiding(self, space: Space, refused: Array | None) -> "Stencil | None":
        """Without a point that the oracle refused: that move goes the other way, and next time it is shortened too."""
        if refused is None or np.array_equal(refused, self.z) or self.retreats >= MOST_RETREATS * len(self.z):
            return None
        moves, factor = self.ahead - self.z, -0.3 if self.retreats >= len(self.z) else -1.0
        if np.array_equal(refused, self.z + self.heading):
            heading = space.snapped(self.z + factor * self.heading) - self.z
            return replace(self, heading=heading, retreats=self.retreats + 1)
        ahead, behind = ((side == refused).all(axis=1) for side in (self.ahead, self.behind))
        if not (ahead | behind).any():
            return None
        moves[ahead] *= factor
        return replace(Stencil.of(space, self.z, moves, False), retreats=self.retreats + 1)


def first_stencil(space: Space, z: Array, relative_noise: float, unseen: Mask | bool = False) -> Stencil:
    """Along each parameter, before anything is known of the covariance. The `unseen` ones get a long step."""
    steps = np.where(unseen, LARGE, np.clip(3 * np.sqrt(relative_noise), LEAST, LARGE / 2)) * space.sizes(z)
    return Stencil.of(space, z, np.diag(_fitting(space, z, steps)), False)


def stencil_along_axes(
    space: Space, z: Array, root: Array, noise: float, accuracy: float, curvature: float, unseen: Stencil
) -> Stencil:
    """`noise` is the norm over all rows of the oracle's noise, `accuracy` is what is sought, both in standard errors.

    `curvature` is the shift of the answer for each standard error by which the Jacobian is misplaced.
    A parameter with no known effect takes its step from `unseen`.
    """
    lengths = np.linalg.norm(root, axis=0)
    alone = 1 / np.maximum(lengths, 1e-300)  # standard errors, with the other parameters held
    sizes = np.maximum(space.sizes(z), np.minimum(10 * alone, np.minimum(space.high - space.low, 1.0)))
    needed = np.sqrt(2 * len(z)) * noise / (NOISE_SHARE * accuracy)
    needed = max(needed, 3 * float(np.linalg.norm(root * space.quanta(z))))

    def stretched(axes: Array) -> Array:
        room = 1 / np.abs(axes / sizes).max(axis=1, keepdims=True)
        wishes = SHORT * accuracy / max(1.0, 3 * curvature), UNEVEN * needed, needed, LEGIBLE * noise
        limits = SMALL, ONE_SIDED, LARGE, DESPERATE
        return axes * np.max([np.minimum(wish, limit * room) for wish, limit in zip(wishes, limits, strict=True)], 0)

    steps = np.diag(stretched(np.diag(np.minimum(alone, 1e150))))
    moves = np.diag(_fitting(space, z, np.where(lengths > 0, steps, np.abs(unseen.ahead - z).max(axis=0))))
    # A parameter that hardly matters would stunt every move that it is in, so it moves alone, as one near a bound does.
    inner = alone * max(min(needed, LEGIBLE * noise), 0.01) < 3 * sizes
    while inner.sum() > 1:
        axes = Axes.of(root, inner)
        turned = stretched(np.vstack([axes.whiten.T, axes.null.T * 1e8]))
        cramped = inner & (np.abs(turned).max(axis=0) > np.minimum(z - space.low, space.high - z))
        if not cramped.any():
            moves[inner] = turned
            break
        inner &= ~cramped
    long = np.abs(moves / sizes)[lengths > 0].max(initial=0.0) > 1.01 * ONE_SIDED and needed > SHORT * accuracy
    longest = min(np.linalg.norm(moves @ root.T, axis=1).max(), UNEVEN * needed)
    bias = np.clip(curvature, LEAST_CURVATURE, 1.0) * longest / 2
    return Stencil.of(space, z, moves, bool(long or bias > BIAS_SHARE * accuracy))


def _fitting(space: Space, z: Array, steps: Array) -> Array:
    return np.minimum(np.maximum(steps, 2 * space.quanta(z)), np.maximum(z - space.low, space.high - z))
