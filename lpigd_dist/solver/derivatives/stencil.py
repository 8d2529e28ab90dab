"""A Jacobian from values at any set of thetas, by kriging, with its error.

For a move u from the centre, each value changes by d(u) = J u + R(u) + noise. The remainder R is taken as a random
function with the generalised covariance φ(u - v) = |M (u - v)|^β, conditioned on R(0) = 0 and ∇R(0) = 0:

    K(u, v) = φ(u - v) - φ(u) - φ(v) + ∇φ(u)·v + ∇φ(v)·u.

β = 3 is a function with many small kinks, and β = 4 a quadratic. With the moves as the lines of U, and
C = K + nugget (I + 11ᵀ), generalised least squares gives

    J = dᵀ C⁻¹ U Σ,        Σ = (Uᵀ C⁻¹ U)⁻¹,

where Σ times the roughness is the covariance of a line of J. Forward and central differences are special cases, and
so is Broyden's update. The projected precision P = C⁻¹ - C⁻¹ U Σ Uᵀ C⁻¹ holds the contrasts: combinations of the
changes that vanish for a linear function, and so measure its roughness.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpotrf

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.tuning import TUNING

JITTER = 1e-14  # This share of each variance stands for the rounding of the covariance.
FARTHEST = 1e20  # A move of this many sizes tells nothing, and the powers of a longer one overflow.
RIDGE = 1e-12  # This leaves a direction in which no point lies with a huge variance, where it would have none.


def remainder_covariance(left: Array, right: Array) -> Array:
    """K for (m, e) and (k, e) moves that are already multiplied by M."""
    left, right = left.clip(-FARTHEST, FARTHEST), right.clip(-FARTHEST, FARTHEST)
    power, products = TUNING.kernel_power / 2, left @ right.T
    one, other = np.sum(left**2, axis=1)[:, None], np.sum(right**2, axis=1)[None, :]
    large, small = np.maximum(np.maximum(one, other), 1e-150), np.minimum(one, other)
    # φ(u - v) - φ(v) is written so that a short u loses no digits beside a long v.
    apart = np.expm1(power * np.log1p(np.maximum((small - 2 * products) / large, -1 + 1e-16)))
    slopes, values = ((one**each, other**each) for each in (power - 1, power))
    return np.maximum(*values) * apart - np.minimum(*values) + 2 * power * np.add(*slopes) * products


def remainder_variance(moves: Array) -> Array:
    """K(u, u) for each line."""
    return (2 * TUNING.kernel_power - 2) * np.sum(moves.clip(-FARTHEST, FARTHEST) ** 2, axis=-1) ** (
        TUNING.kernel_power / 2
    )


def contrast_variance(moves: Array, contrast: Array) -> float:
    """cᵀ K c, which is never less than the rounding of its terms."""
    least = JITTER * contrast**2 @ remainder_variance(moves)
    return float(abs(contrast @ remainder_covariance(moves, moves) @ contrast) + least + 1e-300)


@dataclass(frozen=True)
class Stencil:
    moves: Array  # (m, p): U
    metric: Array  # (p, e): Mᵀ
    nugget: float  # This is the variance of the noise over the roughness.

    @cached_property
    def remainder(self) -> Array:
        """(m, m): K"""
        return remainder_covariance(self.moves @ self.metric, self.moves @ self.metric)

    @cached_property
    def _whiten(self) -> Array:
        """(m, m): T with TᵀT = C⁻¹."""
        covariance = self.remainder + self.nugget * (np.eye(len(self.moves)) + 1)
        sizes, jitter = np.sqrt(np.diag(covariance)) + 1e-150, JITTER
        while (found := dpotrf(covariance / sizes / sizes[:, None] + jitter * np.eye(len(sizes)), lower=1))[1]:
            jitter *= 100
        return solve_triangular(found[0], np.diag(1 / sizes), lower=True, check_finite=False)

    @cached_property
    def _factors(self) -> tuple[Array, Array]:
        """Q (m, p) and F (p, p), with T U = Q F⁻¹, so that Σ = F Fᵀ."""
        design = self._whiten @ self.moves
        lengths = np.linalg.norm(design, axis=0)
        lengths = np.where(lengths > 0, lengths, np.linalg.norm(self.metric, axis=1) ** -1)
        q, r = np.linalg.qr(np.vstack([design / lengths, RIDGE * np.eye(len(lengths))]))
        return q[: len(design)], solve_triangular(r, np.eye(len(r)), check_finite=False) / lengths[:, None]

    @cached_property
    def weights(self) -> Array:
        """(m, p): J = dᵀ weights."""
        return self._whiten.T @ self._factors[0] @ self._factors[1].T

    @property
    def error_root(self) -> Array:
        """(p, p): F"""
        return self._factors[1]

    @property
    def noise_root(self) -> Array:
        """(m + 1, p): what carries noise of size 1 in each value, the centre's too, to J."""
        return np.vstack([self.weights, self.weights.sum(axis=0)])

    @cached_property
    def _contrast_root(self) -> Array:
        """(m, m): P = rootᵀ root."""
        return self._whiten - self._factors[0] @ (self._factors[0].T @ self._whiten)

    def contrast(self, errors: Array) -> Array | None:
        """(m,) coefficients that best show these errors of the changes. None if J would absorb them."""
        seen = self._contrast_root @ errors
        size = float(np.linalg.norm(seen))
        return self._contrast_root.T @ seen / size if size > 1e-7 * np.linalg.norm(self._whiten @ errors) else None

    def gains(self, moves: Array, whiten: Array) -> Array:
        """(k,): by how much each of these further moves, alone, would lower the trace of whitenᵀ Σ whiten."""
        known = self._whiten @ (remainder_covariance(self.moves @ self.metric, moves @ self.metric) + self.nugget)
        variance = remainder_variance(moves @ self.metric) + 2 * self.nugget
        left = np.maximum(variance - np.sum(known**2, axis=0), 1e-12 * variance)
        novel = moves @ self.error_root - known.T @ self._factors[0]
        return np.sum((novel @ (self.error_root.T @ whiten)) ** 2, axis=1) / (left + np.sum(novel**2, axis=1) + 1e-300)

    @np.errstate(over="ignore")  # A rise too large to hold only keeps its point.
    def needless(self, whiten: Array, worth: Array, droppable: Mask, most: int) -> Indices:
        """The points to drop: each whose loss adds less than its `worth` to that trace, and any beyond `most`."""
        precision, effects = self._contrast_root.T @ self._contrast_root, self.weights @ whiten
        essential, left, dropped = 1e-12 * np.sum(self._whiten**2, axis=0), droppable.copy(), list[int]()
        while (left := left & (np.diag(precision) > essential)).any():
            rises = np.where(left, np.sum(effects**2, axis=1) / np.maximum(np.diag(precision), 1e-150), np.inf)
            point = int(
                np.argmin(rises if len(left) - len(dropped) > most else np.log(rises + 1e-300) - np.log(worth + 1e-300))
            )
            if rises[point] >= worth[point] and len(left) - len(dropped) <= most:
                break
            share = precision[point] / precision[point, point]
            effects, precision = (
                effects - np.outer(share, effects[point]),
                precision - np.outer(share, precision[point]),
            )
            left[point] = False
            dropped.append(point)
        return np.array(dropped, np.intp)
