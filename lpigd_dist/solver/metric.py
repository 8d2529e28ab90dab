"""Distances in standard errors: the local quadratic model, its bounded minimum, and the directions it cannot see."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from lpigd_dist.calls import Array, Mask

BLIND = 1e-8  # a singular value this far below the largest, with columns of unit length, is beyond any difference
DROWNED = 0.7  # a direction whose slope is this share noise has no effect that can be measured
NULL_STIFFNESS = 1e-6  # holds a step still along directions that change nothing
FIRM = 1.0  # a bound that pushes back by this many standard errors cannot be left through interpolation error


@dataclass(frozen=True)
class Axes:
    """The principal axes of rootᵀroot over some of the parameters."""

    whiten: Array  # (p, r): each column is one standard error long
    root: Array  # (r, p): the part that is seen
    null: Array  # (p, k): what changes nothing, in columns of unit length once multiplied by `lengths`
    lengths: Array  # (p,), of the root's columns

    @classmethod
    def of(cls, root: Array, chosen: Mask, noise: Array | None = None) -> "Axes":
        """`noise` (any, p) is the root of what the oracle's noise alone would have made of the information."""
        lengths = np.linalg.norm(root, axis=0)
        idle = chosen & (lengths <= (0.0 if noise is None else np.linalg.norm(noise, axis=0) / DROWNED))
        live = chosen & ~idle
        lengths = np.where(lengths > 0, lengths, 1.0)
        padded = np.vstack([root[:, live] / lengths[live], np.zeros((max(live.sum() - len(root), 0), live.sum()))])
        _, sizes, vt = np.linalg.svd(padded, full_matrices=False)
        directions = np.zeros((len(lengths), len(sizes)))
        directions[live] = vt.T / lengths[live, None]
        seen = sizes > BLIND
        if noise is not None:
            seen &= np.linalg.norm(noise @ directions, axis=0) < DROWNED * sizes
        null = np.hstack([directions[:, ~seen], np.diag(1 / lengths)[:, idle]])
        return cls(directions[:, seen] / sizes[seen], (directions[:, seen] * sizes[seen]).T * lengths**2, null, lengths)


@dataclass(frozen=True)
class Quadratic:
    """A simulator's loss near z: gradient·δ + |root δ|² / 2, for δ between `low` and `high`."""

    gradient: Array
    root: Array
    low: Array
    high: Array
    noise: Array | None = None

    @cached_property
    def axes(self) -> Axes:
        return Axes.of(self.root, np.ones(len(self.gradient), bool), self.noise)

    @cached_property
    def newton(self) -> Array:
        return self.minimum(self.gradient)

    @cached_property
    def distance(self) -> float:
        return float(np.sqrt(2 * max(self.decrease(self.newton), 0.0)))

    @cached_property
    def whiten(self) -> Array:
        """Over the parameters that an error in the gradient could move."""
        push = (self.gradient + self.root.T @ (self.root @ self.newton)) / self.axes.lengths
        held = ((self.low == 0) & (push > FIRM)) | ((self.high == 0) & (push < -FIRM))
        return Axes.of(self.root, ~held, self.noise).whiten if held.any() else self.axes.whiten

    def length(self, move: Array) -> float:
        return float(np.linalg.norm(self.root @ move))

    def decrease(self, move: Array) -> float:
        return float(-self.gradient @ move - self.length(move) ** 2 / 2)

    def surprise(self, move: Array, gradient: Array) -> Array:
        """How the gradient after a move differs from what this model predicts."""
        return gradient - self.gradient - self.root.T @ (self.root @ move)

    def minimum(self, gradient: Array, damping: Array | None = None, correction: Array | None = None) -> Array:
        """The best δ for this gradient, with |damping × δ|² / 2 added. `correction` is in whitened terms."""
        axes = self.axes
        root, target = axes.root, -axes.whiten.T @ gradient
        if correction is not None:
            root, target = correction @ root, np.asarray(np.linalg.solve(correction.T, target), float)
        lines = [root, NULL_STIFFNESS * axes.null.T * axes.lengths**2, *([] if damping is None else [np.diag(damping)])]
        matrix = np.vstack(lines)
        lengths = np.linalg.norm(matrix, axis=0)
        bounds = self.low * lengths, self.high * lengths
        target = np.r_[target, np.zeros(len(matrix) - len(target))]
        free = np.linalg.lstsq(matrix / lengths, target, rcond=0)[0] / lengths
        if ((free >= self.low) & (free <= self.high)).all():
            return free
        solved = scipy.optimize.lsq_linear(matrix / lengths, target, bounds, method="bvls", tol=1e-14)
        return np.select([solved.active_mask < 0, solved.active_mask > 0], [self.low, self.high], solved.x / lengths)


@dataclass(frozen=True)
class Scatter:
    """A gradient oracle's distance, √(gᵀ (Σ g gᵀ)⁻¹ g) over the rows' gradients, which needs no Hessian."""

    gradient: Array  # zero where a bound holds the parameter
    whiten: Array  # (p, r), or one number for all parameters when there is no covariance

    @classmethod
    def of(cls, gradient: Array, root: Array | None, held: Mask, floor: Array) -> "Scatter":
        """`floor` (p,) is the least scatter of each component: below it the gradient is zero to working precision."""
        gradient = np.where(held, 0.0, gradient)
        if root is None:
            return cls(gradient, np.array(1 / (np.linalg.norm(floor) + 1e-300)))
        return cls(gradient, Axes.of(np.vstack([root, np.diag(floor)]), ~held).whiten)

    @property
    def distance(self) -> float:
        return float(np.linalg.norm(np.dot(self.gradient, self.whiten)))
