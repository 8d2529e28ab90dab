"""From interpolated values at rows to the few sums that a step needs.

Residuals are divided by their estimated scale, so the summed loss is a negative log-likelihood, and the inverse of
its information is the covariance. Every distance in the solver is therefore in standard errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.losses.link import OutputLink
from lpigd_dist.solver.losses.squared import censor
from lpigd_dist.solver.losses.terms import Terms
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.surrogate.regression import upper_root
from lpigd_dist.solver.tuning import TUNING


@dataclass(frozen=True)
class Measured:
    """Some rows' outputs, transformed."""

    y: Array  # (k, q), and 0 where nothing was measured.
    root: Array  # (k, q): 1 / sigma, and 0 where nothing was measured.
    side: Array | None = None  # (k, q), as `Problem.censored`.

    @classmethod
    def of(cls, problem: Problem, y: Array, link: OutputLink) -> "Measured":
        present = ~np.isnan(y)
        root = present / (1.0 if problem.sigma is None else problem.sigma)
        return cls(link.transformed(np.where(present, y, 1.0)) * present, root, problem.censored)

    def linked(self, link: OutputLink) -> "Measured":
        """As values of η, each with one over its own standard deviation in η."""
        eta, rate = link.linked(self.y)
        return Measured(eta, self.root / np.where(link.knee > 0, rate, 1.0) if link.knee.any() else self.root)

    def take(self, rows: Indices | slice) -> "Measured":
        return Measured(self.y[rows], self.root[rows], None if self.side is None else self.side[rows])


@dataclass(frozen=True)
class Tally:
    """Sums over rows, each (q,). ψ is the slope of the loss in the standardised residual r."""

    count: Array  # A censored measurement counts for the share of its information that is left.
    loss: Array
    weight: Array
    curvature: Array
    squares: Array  # This sums r ψ, which the scale makes equal to the degrees of freedom.
    slopes: Array  # This sums ψ².
    inliers: Array  # This counts the measurements with any curvature.
    residuals: list[Array] = field(default_factory=list)  # A median needs these (2, k, q) blocks of r and y.

    @classmethod
    def total(cls, parts: Sequence["Tally"]) -> "Tally":
        *sums, blocks = ([getattr(part, each.name) for part in parts] for each in fields(cls))
        return cls(*np.sum(sums, axis=1), residuals=[block for some in blocks for block in some])  # type: ignore[misc]


@dataclass(frozen=True)
class Sums:
    """The summed loss's gradient along some columns, and R with RᵀR as their information."""

    gradient: Array
    root: Array
    tally: Tally
    detail: Any = None  # This is whatever the surrogate needs to estimate its error.

    @classmethod
    def of(cls, columns: Array, slope: Array, weight: Array, tally: Tally) -> "Sums":
        """From (k, q, any) columns and the (k, q) slopes and weights."""
        flat = columns.reshape(-1, columns.shape[-1])
        return cls(slope.ravel() @ flat, upper_root(np.sqrt(weight).reshape(-1, 1) * flat), tally)

    @classmethod
    def joined(cls, parts: Sequence["Sums"]) -> "Sums":
        """Of some of the rows."""
        root = parts[0].root if len(parts) == 1 else upper_root(np.vstack([part.root for part in parts]))
        return cls(np.sum([part.gradient for part in parts], axis=0), root, Tally.total([part.tally for part in parts]))

    @classmethod
    def total(cls, parts: Sequence["Sums"]) -> "Sums":
        """Of all the rows. Huber's weights are safe row by row, but overstate the curvature of the sum."""
        sums = cls.joined(parts)
        flatter = np.clip(sums.tally.curvature.sum() / (sums.tally.weight.sum() + 1e-300), TUNING.least_curvature, 1.0)
        return cls(sums.gradient, sums.root * np.sqrt(flatter), sums.tally)


@dataclass(frozen=True)
class Likelihood:
    link: OutputLink
    scale: Array  # (q,): the residuals' standard deviation, in units of sigma.

    def rows(self, measured: Measured, eta: Array) -> tuple[Terms, Tally]:
        """The terms of these rows at their (k, q) interpolated values, and their sums."""
        loss, root, (eta, rate) = self.link.loss, measured.root / self.scale, self.link.unbent(eta)
        terms, count = loss.terms(eta, measured.y, root), np.count_nonzero(root, axis=0).astype(float)
        squares, inliers, residuals = 2 * terms.loss.sum(axis=0), count, []
        if measured.side is not None:
            terms = censor(terms, (eta - measured.y) * root, root, measured.side)
            shares = terms.weight / (root**2 + 1e-300)
            count = inliers = shares.sum(axis=0)
            squares = np.sum(terms.slope * (eta - measured.y) + shares * (measured.side != 0), axis=0)
        slopes = squares
        if loss.scale_from == "median":
            residuals = [np.stack([np.where(root > 0, (eta - measured.y) * root, np.nan), measured.y])]
            slopes = np.sum(terms.slope**2 / (terms.information + 1e-300), axis=0)
            inliers = np.count_nonzero(terms.curvature, axis=0)
        if self.link.knee.any():
            terms = Terms(
                terms.loss,
                terms.slope * rate,
                *(each * rate**2 for each in (terms.weight, terms.curvature, terms.information)),
            )
        sums = (each.sum(axis=0) for each in (terms.loss, terms.weight, terms.curvature))
        return terms, Tally(count, *sums, squares, slopes, inliers, residuals)  # type: ignore[call-arg]

    def mean_loss(self, tally: Tally) -> float:
        """Twice the loss, without the estimated scale: the mean squared residual, or the mean deviance."""
        return float(2 * tally.loss @ self.scale**2 / max(tally.count.sum(), 1))
