"""A symmetric matrix with a small block for each group and a dense border.

    H = [ A  Bᵀ ]        C = D⁻¹,        K = C B,        S = A - Bᵀ K,
        [ B  D  ]        H⁻¹ (f, g) = (x, C g - K x),    x = S⁻¹ (f - Kᵀ g).

D is block diagonal, so the Schur complement S costs one pass over the groups.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.groups.layout import Layout
from lpigd_dist.solver.tuning import TUNING

ROUNDING = 3e-7  # Normal equations resolve no less a share of a column's length.
PRIOR_WEIGHT = 1e3  # A prior has no error, so it keeps a direction from being null even if it is this much weaker.


@dataclass(frozen=True)
class Blocks:
    layout: Layout
    outer: Array  # (a, a): A
    coupling: Array  # (G, m, a): B
    inner: Array  # (G, m, m): D
    priors: Array | float = 0.0  # The part of the diagonal that comes from priors and spreads.

    @classmethod
    def of_cells(cls, layout: Layout, cells: Array) -> "Blocks":
        """From each cell's (p, p) matrix."""
        own, a = layout.inner, layout.outer
        others = np.setdiff1d(np.arange(cells.shape[1]), own)
        at, outer, coupling = layout.index[:, others], np.zeros((a, a)), np.zeros((layout.groups, a, len(own)))
        np.add.at(outer, (at[:, :, None], at[:, None, :]), cells[:, others][:, :, others])
        np.add.at(coupling, (layout.cell_group[:, None], at), cells[:, others][:, :, own])
        return cls(layout, outer, coupling.transpose(0, 2, 1), layout.by_group(cells[:, own][:, :, own]))

    @property
    def diagonal(self) -> Array:
        return self.layout.joined(np.diag(self.outer), np.einsum("gii->gi", self.inner))

    def plus(self, diagonal: Array) -> "Blocks":
        outer, inner = self.layout.split(diagonal)
        return replace(self, outer=self.outer + np.diag(outer), inner=self.inner + diagonals(inner))

    def times(self, u: Array) -> Array:
        outer, inner = self.layout.split(u)
        return self.layout.joined(
            self.outer @ outer + np.einsum("gma,gm->a", self.coupling, inner),
            self.coupling @ outer + apply(self.inner, inner),
        )

    def inverse(self, free: Mask, error: Array, least: Array) -> "Inverse":
        """Over the `free` unknowns. A direction is null if its effect is within the `error`, or the `least`."""
        layout, error = self.layout, np.hypot(TUNING.surprising * error, ROUNDING * np.sqrt(self.diagonal))
        (outer_free, free), (outer_error, error), (outer_least, least) = map(layout.split, (free, error, least))
        floor = np.hypot(error, least)
        outer_priors, priors = layout.split(np.broadcast_to(self.priors, len(layout)))
        inner, null = pseudo_inverse(self.inner, free, floor, priors)
        gain = inner @ self.coupling
        schur = self.outer - np.tensordot(self.coupling, gain, ([0, 1], [0, 1]))
        outer_floor = np.sqrt(outer_error**2 + outer_least**2 + np.einsum("gma,gm->a", gain**2, error**2))
        outer, outer_null = pseudo_inverse(schur[None], outer_free[None], outer_floor[None], outer_priors[None])
        return Inverse(layout, inner, gain, schur, outer[0], null, outer_null[0], layout.joined(outer_floor, floor))


@dataclass(frozen=True)
class Inverse:
    layout: Layout
    inner: Array  # (G, m, m): C
    gain: Array  # (G, m, a): K
    schur: Array  # (a, a): S
    outer: Array  # (a, a): S⁻¹
    inner_null: Array  # (G, m, m): null directions in columns, or zeros. Times `floor`, they have unit length.
    outer_null: Array  # (a, a)
    floor: Array

    def solve(self, gradient: Array) -> Array:
        outer, inner = self.layout.split(gradient)
        x = self.outer @ (outer - np.einsum("gma,gm->a", self.gain, inner))
        return self.layout.joined(x, apply(self.inner, inner) - self.gain @ x)

    def squares(self, gradient: Array) -> tuple[float, Array]:
        """The squared length of Newton's step in standard errors: the outer unknowns', and each group's own."""
        outer, inner = self.layout.split(gradient)
        outer = outer - np.einsum("gma,gm->a", self.gain, inner)
        return abs(float(outer @ self.outer @ outer)), np.abs(np.sum(inner * apply(self.inner, inner), axis=1))

    def error_squares(self, error: Array) -> tuple[float, Array]:
        """What `squares` is expected to be, for a gradient of independent errors."""
        own = self.layout.joined(0.0, np.einsum("gii->gi", self.inner))
        return abs(float(error**2 @ (self.variances - own))), self.layout.split(error**2 * own)[1].sum(axis=1)

    @cached_property
    def variances(self) -> Array:
        carried = np.sum((self.gain @ self.outer) * self.gain, axis=2)
        return np.abs(self.layout.joined(np.diag(self.outer), np.einsum("gii->gi", self.inner) + carried))

    @cached_property
    def undetermined(self) -> Mask:
        outer_floor, floor = self.layout.split(self.floor)
        carried = np.linalg.norm(self.gain @ self.outer_null[:, self.outer_null.any(axis=0)], axis=2)
        own = np.linalg.norm(self.inner_null, axis=2)
        shares = self.layout.joined(
            np.linalg.norm(self.outer_null, axis=1) * outer_floor, (own + carried * np.sqrt(len(floor))) * floor
        )
        return shares > TUNING.involved_share


def apply(matrices: Array, vectors: Array) -> Array:
    return np.einsum("gij,gj->gi", matrices, vectors)


def diagonals(vectors: Array) -> Array:
    return vectors[:, :, None] * np.eye(vectors.shape[1])


def pseudo_inverse(matrices: Array, free: Mask, floor: Array, priors: Array | float = 0.0) -> tuple[Array, Array]:
    """The inverses over the free unknowns and the directions that exceed the floor, and the other directions."""
    pairs, units = free[:, :, None] & free[:, None, :], floor[:, :, None] * floor[:, None, :]
    scaled = matrices / units * pairs + diagonals(np.where(free, 0.0, 2.0))
    tested, null = scaled + diagonals(PRIOR_WEIGHT * free * priors / floor**2), np.zeros(scaled.shape)
    singular = (np.linalg.eigvalsh(tested) <= 1).any(axis=1)
    values, vectors = np.linalg.eigh(tested[singular])
    null[singular], kept = vectors * (values <= 1)[:, None, :], vectors * (values > 1)[:, None, :]
    # Elimination keeps the digits of a weak direction beside a stiff one, which eigenvectors would lose.
    scaled[singular] = kept.mT @ scaled[singular] @ kept + diagonals(np.where(values <= 1, 1.0, 0.0))
    inverse = np.linalg.inv(scaled)
    inverse[singular] = kept @ inverse[singular] @ kept.mT
    return inverse / units * pairs, null / floor[:, :, None]
