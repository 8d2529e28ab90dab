"""The marginal likelihood of random parameters, by Laplace's method with the Gauss-Newton Hessian.

A group's values are b away from the typical ones, with variances Ω = diag(v). Let Φ be its loss plus bᵀΩ⁻¹b / 2,
H = JᵀWJ the information of its rows, and C = (H + Ω⁻¹)⁻¹. At the mode of Φ, minus the log-likelihood is

    Φ + D + log det Ω / 2,        D = -log det C / 2.

With P = Ω⁻¹ C H and α = Ω⁻¹ b, and while J is held, the variances have

    ∂/∂v_k = Σ (P_kk - α_k²) / 2,        Fisher's information = Σ P_kl² / 2,

which stay finite as v goes to 0. The noise's variances follow in the same way, from each output's part of H.
J changes with the parameters, which takes second derivatives. Through the mode, any ψ then also gains -yᵀ ∂²Φ/∂b∂ψ,
where y solves (∂²Φ/∂b²) y = ∂D/∂b. A group's parameters that are not random count as having Ω⁻¹ = 0.
"""

from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.groups.blocks import apply
from lpigd_dist.solver.groups.layout import Layout
from lpigd_dist.solver.losses.terms import Terms
from lpigd_dist.solver.tuning import TUNING

LARGEST_CHANGE = 10.0  # Fisher scoring overshoots beyond this factor in a variance.


@dataclass(frozen=True)
class Curving:
    """What the simulator's curvature adds to the gradient."""

    outer: Array  # (len(u),), in the outer unknowns.
    adjoint: Array  # (G, m): y
    hessian: Array  # (G, m, m): ∂²Φ/∂b²
    convex: Mask  # (G,): whether that is positive enough for Newton's step.


def curving(
    layout: Layout,
    jacobian: Array,
    second: Array,
    terms: Terms,
    weights: tuple[Array, Array],
    covariance: Array,
    precision: Array,
    free: Mask,
) -> Curving:
    """`second` is (n, q, m, p). `weights` has W and its derivative in η, `covariance` C, and `precision` Ω⁻¹ (m,)."""
    (weight, rate), own, group = weights, jacobian[..., layout.inner], layout.row_group
    spread = own @ covariance[group]
    leverage = np.einsum("nqm,nqm->nq", spread, own)
    direct = np.einsum("nqm,nqmp->np", weight[..., None] * spread, second)
    direct = layout.by_cell(direct + np.einsum("nq,nqp->np", rate * leverage / 2, jacobian))
    bent = layout.products(terms.curvature[..., None] * own, jacobian)
    bent += layout.by_cell(np.einsum("nq,nqmp->nmp", terms.slope, second))
    # (∂²Φ/∂b²)⁻¹ = R (Rᵀ ∂²Φ/∂b² R)⁻¹ Rᵀ for C = R Rᵀ. A mode that is next to flat must not swamp the other groups.
    sizes = np.sqrt(np.einsum("gii->gi", covariance)) * free
    safe = np.where(sizes > 0, sizes, np.inf)
    values, vectors = np.linalg.eigh(covariance / safe[:, :, None] / safe[:, None, :])
    root = sizes[:, :, None] * vectors * np.sqrt(np.maximum(values, 0.0))[:, None, :]
    hessian = layout.by_group(bent[..., layout.inner]) + np.diag(precision)
    values, vectors = np.linalg.eigh(root.mT @ hessian @ root)
    root = root @ vectors / np.sqrt(np.maximum(values, 1 - TUNING.slowest_rate))[:, None, :]
    adjoint = apply(root, apply(root.mT, layout.by_group(direct[:, layout.inner])))
    outer = layout.by_unknown(direct - np.einsum("cm,cmp->cp", adjoint[layout.cell_group], bent))
    outer[layout.outer :] = 0.0
    outer[layout.typical] = (adjoint * precision).sum(axis=0)[layout.drawn]
    return Curving(outer, adjoint, hessian, values[:, 0] > 1 - TUNING.slowest_rate)


@dataclass(frozen=True)
class Scoring:
    """The gradient and information of the r variances v, and then of the logarithms of the noise's variances."""

    gradient: Array
    information: Array
    variances: Array  # (r,)

    @classmethod
    def of(
        cls,
        layout: Layout,
        variances: Array,
        deviations: Array,
        covariance: Array,
        parts: Array,
        adjoint: Array,
        noise: Array | None,
    ) -> "Scoring":
        """`deviations` (G, r) is b at the mode, and `parts` (G, s, m, m) has H for each scale of the noise.

        `noise` (2, s) has each scale's count of measurements, and twice its gradient but for the term from D.
        """
        alpha, shares = deviations / variances, covariance[:, None] @ parts
        drawn = shares[:, :, layout.drawn] / variances[:, None]
        p = drawn.sum(axis=1)[..., layout.drawn]
        gradient = np.sum(np.einsum("gkk->gk", p) - alpha**2 + 2 * adjoint[:, layout.drawn] / variances * alpha, axis=0)
        information = np.sum(p * p.mT, axis=0)
        if noise is not None:
            (count, rest), leverage = noise, np.einsum("gsmm->s", shares)
            mixed = np.einsum("gskm,gmk->ks", drawn, covariance[..., layout.drawn] / variances)
            own = np.diag(count - 2 * leverage) + np.tensordot(shares, shares, ([0, 2, 3], [0, 3, 2]))
            gradient, information = np.r_[gradient, rest - leverage], np.block([[information, mixed], [mixed.T, own]])
        return cls(gradient / 2, information / 2 + 1e-300 * np.eye(len(gradient)), variances)

    @property
    def stderr(self) -> Array:
        """(r,): of the variances."""
        return np.sqrt(np.abs(np.diag(self.inverse(np.ones(len(self.gradient), bool)))))[: len(self.variances)]

    def least(self, tolerance: float) -> Array:
        """(r,): variances that are no distance from 0."""
        return tolerance / 100 / np.sqrt(np.diag(self.information)[: len(self.variances)])

    def vanished(self, tolerance: float) -> Mask:
        return (self.variances < 2 * self.least(tolerance)) & (self.gradient[: len(self.variances)] > 0)

    def inverse(self, free: Mask) -> Array:
        lengths = free / np.sqrt(np.abs(np.diag(self.information)))
        units = np.outer(lengths, lengths)
        return np.linalg.pinv(self.information * units, 1e-9, hermitian=True) * units

    def free(self, tolerance: float, floored: Mask) -> Mask:
        """`floored` (s,) has the scales that can fall no further."""
        r = len(self.variances)
        return ~np.r_[self.vanished(tolerance), floored[: len(self.gradient) - r] & (self.gradient[r:] > 0)]

    def step(self, tolerance: float, floored: Mask, highest: Array) -> Array:
        """Fisher's step. A variance that would fall below its least, or rise above its `highest`, stops there."""
        r, free = len(self.variances), self.free(tolerance, floored)
        least, move = self.least(tolerance), np.zeros(len(free))
        lowest = np.clip(least, self.variances / LARGEST_CHANGE**2, self.variances)
        others = np.full(len(free) - r, np.inf)
        free[:r] &= np.sqrt(np.diag(self.information)[:r]) * highest > TUNING.least_effect**4  # Others have no effect.
        low, high = np.r_[lowest - self.variances, -others], np.r_[highest - self.variances, others]
        for _ in range(r + 1):
            move = np.where(free, -self.inverse(free) @ (self.gradient + self.information @ (move * ~free)), move)
            free, move = free & (move >= low) & (move <= high), np.clip(move, low, high)
        # The noise's step is made in its variance, where it is exact for a model that is linear.
        move[r:] = np.log(np.maximum(1 + move[r:], 1 / LARGEST_CHANGE**2))
        return move
