"""The log-likelihood with all its constants, so that it compares across models, transforms and other tools.

An estimated noise is taken at its maximum-likelihood value. Let L be the loss at some scale, n the count of its
measurements and a the mean of their squared, standardised residuals. The best scale then lowers the loss to

    L + n (log a - a + 1) / 2,

which is exact for Gaussian errors, and one step of Newton's method for censored ones. Huber's scale stays the median's.
"""

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured, Tally
from lpigd_dist.solver.losses.scale import ScaleRule
from lpigd_dist.solver.surrogate.piecewise import Piecewise
from lpigd_dist.solver.surrogate.refinement import Indicator
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.tuning import TUNING


def log_likelihood(likelihood: Likelihood, rule: ScaleRule, measured: Measured, tally: Tally) -> float:
    """From the tally of all the rows. It is not finite where a transform has no slope, as a root has none at 0."""
    return constant_terms(likelihood, measured) + tallied_terms(likelihood, rule, tally)


def constant_terms(likelihood: Likelihood, measured: Measured) -> float:
    """The part that does not depend on theta."""
    link, total = likelihood.link, 0.0
    exact = (measured.root > 0) if measured.side is None else (measured.root > 0) & (measured.side == 0)
    for j, scale in enumerate(likelihood.scale):
        y, root = measured.y[exact[:, j], j], measured.root[exact[:, j], j] / scale
        with np.errstate(divide="ignore"):
            jacobian = -y.sum() if link.logged[j] else -np.log(2 * y).sum() if link.rooted[j] else 0.0
        total += jacobian - link.loss.normaliser(y, root).sum()
    return total


def tallied_terms(likelihood: Likelihood, rule: ScaleRule, tally: Tally) -> float:
    link, total = likelihood.link, -float(tally.loss.sum())
    if rule.known or link.loss.scale_from != "mean square":
        return total
    mean_square = rule.pooled(tally.squares) / np.maximum(rule.pooled(tally.count), 1e-300)
    return total - float(rescaling(mean_square, tally.count))


def rescaling(mean_square: Array, count: Array) -> Array:
    """What the best scales add to the loss. The last axis runs over the scales."""
    return (np.log(np.maximum(mean_square, 1e-300)) - mean_square + 1) @ count / 2


def squared_error(cells: Piecewise, values: NodeTable, importance: Array, rows: Array | None = None) -> float:
    """The interpolation's squared error in units of the noise, summed over the rows, of which each cell has `rows`."""
    total, sites = 0.0, cells.sites
    if rows is None:
        rows = np.array([len(cell.region) for cell in cells.cells]) * len(sites.rows) / sites.line_start[-1]
    for cell, count in zip(cells.cells, rows, strict=True):
        scaled = (cells.at_nodes(values, cell.nodes) * importance).reshape(len(cell.nodes), -1)
        total += Indicator.pointwise(cell, np.sum(cell.amplitudes(scaled) ** 2) * count).variance
    return float(TUNING.margin**2 * total)


def likelihood_error(squared: float, distance: float) -> float:
    """Errors δ in the values change the loss by r·δ + |δ|² / 2, and a distance from the optimum by half its square."""
    return float(np.sqrt(squared + (squared + distance**2) ** 2 / 4))
