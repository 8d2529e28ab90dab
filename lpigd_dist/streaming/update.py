"""Sums over all rows from an earlier pass and the sample, for a loss that is quadratic in the values.

Let that pass have had the slopes ψ and the Jacobian J, and let the values since have changed by δ, and J to C. With
the loss's weights taken into J, C and δ, the gradient is Cᵀψ + Cᵀδ, and the information is CᵀC.

Cᵀψ is linear in C's coefficients, so the pass's moments give it exactly. For the rest, regress (C, δ) = J A + E on the
sample. The pass has JᵀJ exactly, so only the small products with E come from the sample. This is the regression
estimator of survey sampling, and the sample also tells its error.
"""

from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.losses.likelihood import Sums
from lpigd_dist.solver.surrogate.piecewise import Moments
from lpigd_dist.solver.surrogate.regression import upper_root
from lpigd_dist.streaming.passes import Coverage, Linearised
from lpigd_dist.streaming.routing import Interpolated
from lpigd_dist.streaming.table import Table

MOST_CHANGE = 0.3  # A whitened Jacobian that has changed by a larger share may differ in rows that the sample lacks.


@dataclass(frozen=True)
class Pass:
    """The sums over all rows for one model."""

    model: Linearised
    sums: Sums
    of_values: Coverage
    of_columns: Coverage
    error: float = 0.0  # An update may have moved the answer by this many standard errors.

    def can_update(self, model: Linearised) -> bool:
        link, columns = model.likelihood.link, model.columns
        is_quadratic = link.loss.quadratic and not link.knee.any()
        return is_quadratic and _same_terms(self.model.columns, columns) and not len(columns.exact_values)

    def updated(self, model: Linearised, table: Table, p: int) -> "Pass":
        before, tally, shares = self.model, self.sums.tally, table.shares[:, None]
        factors = (before.likelihood.scale / model.likelihood.scale) ** 2
        weight = shares * (model.measured(table.sample).root / model.likelihood.scale) ** 2
        (old_eta, old), (eta, new) = before.at_rows(table.sample.x), model.at_rows(table.sample.x)
        old = old[..., :p] * np.sqrt(weight / factors)[..., None]
        new = np.dstack([new, eta - old_eta]) * np.sqrt(weight)[..., None]

        whiten = _whitener(known := self.sums.root[:, :p])
        flat, regressors = new.reshape(-1, new.shape[-1]), old.reshape(-1, p) @ whiten
        slopes = np.linalg.lstsq(regressors, flat)[0]
        explained = (regressors @ slopes).reshape(new.shape)
        root = upper_root(np.vstack([known @ whiten @ slopes, (new - explained).reshape(flat.shape)]))

        old_gradients, gradients = (self._gradients(each.columns) * factors[:, None] for each in (before, model))
        squares = np.sum(new[..., -1] ** 2, axis=0)
        squares *= root[:, -1] @ root[:, -1] / (squares.sum() + 1e-300)
        loss = tally.loss * factors + old_gradients[:, :p] @ whiten @ slopes[:, -1] + squares / 2
        weights = tally.weight * factors
        tally = replace(tally, loss=loss, squares=2 * loss, slopes=2 * loss, weight=weights, curvature=weights)
        sums = Sums(gradients.sum(axis=0) + root[:, -1] @ root[:, :-1], root[:, :-1], tally)

        products = np.sum(new[..., :p] * new[..., -1:] - explained[..., :p] * explained[..., -1:], axis=1) @ whiten
        error = np.sqrt(np.sum(products**2 * (1 - 1 / shares)))
        # The loss rests on the old Jacobian, so its minimum must not lie far from where the new gradient is zero.
        mismatch = np.linalg.norm((gradients[:, :p] - old_gradients[:, :p]).sum(axis=0) @ whiten)
        is_near = np.linalg.norm(flat[:, :p] @ whiten - regressors, 2) < MOST_CHANGE
        coverage = self._coverage(model, table, factors, weight, old_eta, p)
        return Pass(model, sums, *coverage, max(error, mismatch / 2) if is_near else np.inf)

    def _gradients(self, columns: Interpolated) -> Array:
        """(q, any): Cᵀψ, output by output."""
        total = np.zeros(columns.exact_values.shape[1:])
        for polynomial, first in zip(columns.polynomials, self.of_columns.moments.first, strict=True):
            total += np.einsum("tq,tqc->qc", first, polynomial.coefficients.reshape(-1, *total.shape))
        return total

    def _coverage(
        self, model: Linearised, table: Table, factors: Array, weight: Array, old_eta: Array, p: int
    ) -> tuple[Coverage, Coverage]:
        """The values' moments are smooth, and come from the sample alone. The Jacobian's get the change in ψ."""
        cells, known = len(model.values.polynomials), self.of_columns.moments
        of_values, counts = Moments.empty(cells), np.zeros(cells + 1)
        of_columns = Moments(
            [each * factors for each in known.first], [each * factors[:, None, None] for each in known.second]
        )
        for some, eta, value, column in model.at(table.sample.x):
            sensitivity, shares = weight[some, :, None] * column.values[..., :p], table.shares[some]
            of_values.add(value.cell, value.terms, sensitivity, sensitivity / np.sqrt(shares)[:, None, None])
            counts[value.cell] += shares.sum()
            change = (weight[some] * (eta - old_eta[some]))[..., None]
            of_columns.add(column.cell, column.terms, change, 0 * change)
        if _same_terms(self.model.values, model.values) and np.abs(factors - 1).max() < MOST_CHANGE / 3:
            return self.of_values, replace(self.of_columns, moments=of_columns)
        values = replace(self.of_values, moments=of_values, counts=counts[:-1].astype(np.intp))
        return values, replace(self.of_columns, moments=of_columns)


def _whitener(root: Array) -> Array:
    lengths = np.linalg.norm(root, axis=0) + 1e-300
    return np.linalg.pinv(upper_root(root / lengths), 1e-10) / lengths[:, None]


def _same_terms(one: Interpolated, other: Interpolated) -> bool:
    return len(one.polynomials) == len(other.polynomials) and all(
        a.basis is b.basis for a, b in zip(one.polynomials, other.polynomials, strict=True)
    )
