"""Local models of the summed loss around z. They measure distances in standard errors, and hide how they are stored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.tuning import TUNING

BLIND = 1e-11  # A singular value this small, with columns of unit length, is beyond any difference.
NULL_STIFFNESS = 1e-6  # This holds a step still along directions that change nothing.
FLAT = 1e-7  # An eigenvalue of a Hessian with a unit diagonal has to exceed this for differences to resolve it.

Operator = Callable[[Array], Array]


def correlations(hessian: Array, lengths: Array) -> Array:
    """One beyond 1 already shows a saddle, so they are cut off before a curvature near 0 makes them overflow."""
    unit = np.outer(lengths, lengths) + 1e-300
    return np.clip(hessian, -2 * unit, 2 * unit) / unit


@dataclass(frozen=True)
class PrincipalAxes:
    """The principal axes of rootᵀroot over some of the parameters."""

    whiten: Array  # (p, r): each column is one standard error long.
    root: Array  # (r, p): the part that is seen.
    null: Array  # (p, k): what changes nothing, in columns that have unit length once multiplied by `lengths`.
    lengths: Array  # (p,): the lengths of the root's columns.

    @classmethod
    def of(cls, root: Array, chosen: Mask, noise: Array | None = None) -> "PrincipalAxes":
        """`noise` (any, p) is the root of what the oracle's noise alone would have made of the information."""
        lengths, noise = np.linalg.norm(root, axis=0), np.zeros((1, len(chosen))) if noise is None else noise
        idle = chosen & (lengths <= TUNING.noise_margin * np.linalg.norm(noise, axis=0))
        live, lengths = chosen & ~idle, np.where(lengths > 0, lengths, 1.0)
        padded = np.vstack([root[:, live] / lengths[live], np.zeros((max(live.sum() - len(root), 0), live.sum()))])
        _, sizes, vt = np.linalg.svd(padded, full_matrices=False)
        directions = np.zeros((len(lengths), len(sizes)))
        directions[live] = vt.T / lengths[live, None]
        seen = sizes > np.maximum(BLIND, TUNING.noise_margin * np.linalg.norm(noise @ directions, axis=0))
        null = np.hstack([directions[:, ~seen], np.diag(1 / lengths)[:, idle]])
        return cls(directions[:, seen] / sizes[seen], (directions[:, seen] * sizes[seen]).T * lengths**2, null, lengths)

    @classmethod
    def of_hessian(cls, matrix: Array, chosen: Mask) -> "PrincipalAxes":
        """Directions that do not curve upwards count as null."""
        lengths = np.sqrt(np.where(np.diag(matrix) != 0, np.abs(np.diag(matrix)), 1.0))
        values, vectors = np.linalg.eigh(correlations(matrix, lengths)[np.ix_(chosen, chosen)])
        root = np.zeros((np.count_nonzero(values > FLAT), len(chosen)))
        root[:, chosen] = (vectors[:, values > FLAT] * np.sqrt(values[values > FLAT])).T
        return cls.of(root * lengths * (np.diag(matrix) != 0), chosen)

    @property
    def unidentified(self) -> Mask:
        return np.linalg.norm(self.null * self.lengths[:, None], axis=1) > TUNING.involved_share

    def solve(self, gradient: Array) -> Array:
        return self.whiten @ (gradient @ self.whiten)


@dataclass(frozen=True, kw_only=True)
class LocalModel:
    z: Array
    gradient: Array  # This is of the summed loss and the prior.
    space: Space
    sizes: Array  # (p,): a change that is large for each parameter.
    unit: float  # This turns the summed loss into the mean loss F.
    noise: float = 0.0  # The oracle's noise over all rows, which is also that of the summed loss.
    mismatch: float = 0.0  # The interpolated loss has its minimum this far from where the gradient is zero.

    @property
    def held(self) -> Mask:
        return self.space.held(self.z, self.gradient)

    @property
    def whiten(self) -> Array:
        """np.dot(an error of the gradient, whiten) is in standard errors."""
        raise NotImplementedError

    @property
    def distance(self) -> float:
        """From z to the model's minimum."""
        raise NotImplementedError

    @property
    def reach(self) -> float:
        """The length of the next step, in the same terms as `whiten`."""
        return self.distance

    def moved(self, z: Array, gradient: Array) -> float:
        """How far an earlier point with this gradient is."""
        return float(np.linalg.norm(np.dot(self.gradient - gradient, self.whiten)))

    def slack(self, move: Array) -> float:
        """By how much the loss may seem to rise over a move that really lowers it."""
        return TUNING.surprising * self.noise

    def diagonal(self) -> Array:
        """The Hessian's diagonal as far as it is known, up to a factor."""
        return np.ones(len(self.z)) / self.unit

    def inverse_hessian(self, pairs: list[tuple[Array, Array]], free: Mask) -> Operator:
        """The best guess up to a factor, given some moves and what each did to the gradient."""
        return lambda gradient: gradient / self.diagonal()


@dataclass(frozen=True, kw_only=True)
class Quadratic(LocalModel):
    """A simulator's loss near z: loss + gradient·δ + |root δ|² / 2."""

    loss: float
    root: Array
    noise_root: Array  # This is the root of what the oracle's noise alone would have made of the information.
    gap: float = 0.0  # At the end of the whole step, the loss has fallen by this much more than the quadratic says.
    radius: float = np.inf  # The next step changes the parameters by no more, in units of their sizes.
    bounded_below: bool = False  # The loss cannot fall below zero.

    @cached_property
    def axes(self) -> PrincipalAxes:
        return self.axes_over(np.ones(len(self.z), bool))

    def axes_over(self, chosen: Mask) -> PrincipalAxes:
        return PrincipalAxes.of(self.root, chosen, self.noise_root)

    @cached_property
    def newton(self) -> Array:
        return self.minimum(np.zeros(len(self.z)))

    @cached_property
    def distance(self) -> float:
        return float(np.sqrt(2 * max(self.decrease(self.newton) + self.gap, 0.0)))

    @cached_property
    def pinned(self) -> Mask:
        """The parameters that a bound holds back so hard that no error can free them.

        The push has to exceed a standard error, and what an error in the parameter's own column could make of it.
        """
        push = self.gradient + self.root.T @ (self.root @ self.newton)
        hard = np.abs(push) * np.linalg.norm(self.axes.whiten, axis=1) > 1
        return self.space.held(self.z, push * (hard & (np.abs(push) > TUNING.far_jacobian_error * self.axes.lengths)))

    @cached_property
    def whiten(self) -> Array:
        held = self.pinned
        return (
            PrincipalAxes.of(self.damped_root, ~held, self.noise_root).whiten
            if held.any() or self.damped_root is not self.root
            else self.axes.whiten
        )

    @cached_property
    def damped_root(self) -> Array:
        """Far from the answer, an error matters only as far as it changes the step within the trust region."""
        if self.distance < 1 or np.linalg.norm(self.newton / self.sizes) <= self.radius or self.held.all():
            return self.root
        return np.vstack([self.root, np.diag(self.damping(self.radius, ~self.held))])

    @property
    def reach(self) -> float:
        return (
            self.distance
            if self.damped_root is self.root
            else min(self.distance, float(np.linalg.norm(self.gradient @ self.whiten)))
        )

    def length(self, move: Array) -> float:
        return float(np.linalg.norm(self.root @ move))

    def moved(self, z: Array, gradient: Array) -> float:
        return self.length(z - self.z)

    def decrease(self, move: Array) -> float:
        return min(
            float(-self.gradient @ move - self.length(move) ** 2 / 2), self.loss if self.bounded_below else np.inf
        )

    def slack(self, move: Array) -> float:
        # Only near the answer is the gradient a better judge of a step than the interpolated loss.
        near = self.reach < min(4 * self.mismatch, TUNING.near)
        return (
            super().slack(move)
            + 1e-14 * abs(self.loss)
            + near * self.mismatch * float(np.linalg.norm(self.damped_root @ move))
        )

    def diagonal(self) -> Array:
        return self.axes.lengths**2

    def minimum(self, damping: Array, walls: tuple[Array, Array] | None = None) -> Array:
        """The best δ within the bounds, or within `walls`, with |damping × δ|² / 2 added."""
        axes, (low, high) = self.axes, walls or (self.space.low - self.z, self.space.high - self.z)
        if not damping.any() and not axes.null.size:
            free = -axes.solve(self.gradient)
            if ((free >= low) & (free <= high)).all():
                return free
        matrix = np.vstack([axes.root, NULL_STIFFNESS * axes.null.T * axes.lengths**2, np.diag(damping)])
        lengths = np.linalg.norm(matrix, axis=0)
        target = np.r_[-axes.whiten.T @ self.gradient, np.zeros(len(matrix) - len(axes.root))]
        free = scipy.linalg.lstsq(matrix / lengths, target, cond=1e-300, lapack_driver="gelsy")[0] / lengths
        if ((free >= low) & (free <= high)).all():
            return free
        # Walls may leave a parameter no room at all, which this solver does not accept.
        ends = low * lengths, np.maximum(high * lengths, np.nextafter(low * lengths, np.inf))
        solved = scipy.optimize.lsq_linear(matrix / lengths, target, ends, method="bvls", tol=1e-14)
        # The solver leaves a parameter without effect anywhere, even at a far bound.
        move = np.select([solved.active_mask < 0, solved.active_mask > 0], [low, high], solved.x / lengths)
        return np.where(axes.root.any(axis=0), move, np.clip(0.0, low, high))

    def damping(self, radius: float, free: Mask) -> Array:
        """Levenberg and Marquardt's diagonal, with which the `free` parameters move by `radius` times their sizes."""
        _, singular, vt = np.linalg.svd((self.axes.root * self.sizes)[:, free], full_matrices=False)
        pulls = vt @ (self.gradient * self.sizes)[free]
        # The step lengthens steadily as the damping falls, until that is lost in the rounding of any curvature.
        logs = np.log(np.linalg.norm(pulls) / radius + 1e-250) + np.linspace(1, -79, 401)
        lengths = np.linalg.norm(pulls / (singular**2 + np.exp(logs)[:, None]), axis=1)
        return np.exp(np.interp(np.log(radius), np.log(lengths + 1e-300), logs) / 2) / self.sizes


@dataclass(frozen=True, kw_only=True)
class Scatter(LocalModel):
    """A gradient oracle's distance, √(gᵀ (Σ g gᵀ)⁻¹ g) over the rows' gradients, which needs no Hessian."""

    root: Array  # This is of Σ g gᵀ and of the least scatter that counts. One number stands for all of a huge matrix.
    hessian: Array | None = None  # This was measured at z or near it.

    @cached_property
    def whiten(self) -> Array:
        return PrincipalAxes.of(self.root, ~self.held).whiten if self.root.ndim else 1 / self.root

    @cached_property
    def distance(self) -> float:
        return float(np.linalg.norm(np.dot(self.gradient * ~self.held, self.whiten)))

    def inverse_hessian(self, pairs: list[tuple[Array, Array]], free: Mask) -> Operator:
        """Σ g gᵀ is the Hessian of a likelihood, unless the moves show that a diagonal matrix does better."""
        if self.hessian is not None and not (axes := PrincipalAxes.of_hessian(self.hessian, free)).null.size:
            return axes.solve
        if not self.root.ndim:
            return lambda gradient: gradient

        @np.errstate(over="ignore")  # A guess that is infinitely far off only loses.
        def misalignment(inverse_root: Array, root: Array) -> float:
            """This is zero if the matrix turns every change of the gradient into the direction of its move."""
            ratios = [np.linalg.norm(y @ inverse_root) * np.linalg.norm(root @ s) / (s @ y) for s, y in pairs[-5:]]
            return float(np.log(np.maximum(ratios, 1.0)).sum())

        lengths = np.linalg.norm(self.root, axis=0) + 1e-150
        guesses = [
            (self.whiten, self.root),
            *((np.diag(each), np.diag(1 / each)) for each in (self.sizes, 1 / lengths, lengths**0)),
        ]
        chosen, _ = min(guesses, key=lambda guess: misalignment(*guess))
        return lambda gradient: chosen @ (gradient @ chosen)
