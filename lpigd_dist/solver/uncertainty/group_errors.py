"""What a fit with groups keeps of its errors, so that any row's parameters get their joint covariance.

In the terms of `groups/blocks.py`, the outer unknowns' errors are x = S^(-1/2) ξ for white ξ. A group's own values have
the errors -K x + C^(1/2) ε, with a white ε of its own. A new group scatters around the typical values as the fit's do.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.groups.objective import GroupLocalModel
from lpigd_dist.solver.inference.error_model import ErrorModel, SimulatorSolution, digests
from lpigd_dist.solver.inference.simulator import KNOWN
from lpigd_dist.solver.inference.solution import LEVEL
from lpigd_dist.solver.problem import Solution
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.tuning import TUNING

MOST_NUMBERS = 2 * 10**6  # More would make result.json over 40 MB.
NEW = -1  # This is the code of a label that the fit did not have.


@dataclass(frozen=True)
class GroupErrorModel(ErrorModel):
    """`robust` is what carries ξ to the typical values. `information` is empty."""

    loadings: Array  # (unknowns, a): what carries ξ to each unknown. It is NaN for one that its rows do not determine.
    own: Array  # (G, m, m): C^(1/2), with NaN likewise.
    inner: Array  # (m,): the parameters that these are of.
    places: Array  # (2, p): among the unknowns, a parameter's first value, and the step from one label to the next.
    between: Array  # (p, p): a root of the covariance of a new group's values around the typical ones.
    between_freedom: Array  # (p,)

    def reordered(self, order: list[int]) -> "GroupErrorModel":
        """For a job that now lists the parameters at these places of the fit's."""
        return replace(
            self,
            robust=self.robust[order],
            inner=np.argsort(order)[self.inner.astype(np.intp)].astype(float),
            places=self.places[:, order],
            between=self.between[order],
            between_freedom=self.between_freedom[order],
        )

    def roots(self, codes: Indices) -> Array:
        """(k, p, p) roots of the covariance of z, for (k, p) places among each parameter's labels, or `NEW`."""
        (first, step), inner, new = self.places.astype(np.intp), self.inner.astype(np.intp), codes == NEW
        shared = np.where(new[..., None], self.robust, self.loadings[first + step * codes * ~new])
        own = np.zeros((*codes.shape, len(inner)))
        own[:, inner] = np.where(new[:, inner, None], 0.0, self.own[codes[:, inner[0]]])
        whole = np.concatenate([shared, own, self.between * new[..., None]], axis=2)
        return np.where(np.isnan(whole).any(axis=(1, 2), keepdims=True), np.nan, square_root(np.nan_to_num(whole)))


def square_root(wide: Array) -> Array:
    """(..., p, p) matrices with the same products between lines as these (..., p, p or more)."""
    return np.asarray(np.linalg.qr(wide.mT, mode="r")).mT


def with_error_model(setting: FitSetting, model: GroupLocalModel, solution: Solution) -> Solution:
    """A solution without a likelihood, as of data without noise, stays as it is."""
    layout, objective, space, problem = model.layout, model.objective, setting.space, setting.problem
    freedom, m = model.tally.count - model.leverages.sum(axis=0), len(layout.inner)
    if not isinstance(solution, SimulatorSolution) or len(layout) * (layout.outer + m) > MOST_NUMBERS:
        return solution
    if freedom.sum() < 0.5 and not objective.rule.known:
        return solution
    inverse = model.strict if model.clear.all() else model.invert(model.hessian, np.ones(len(layout), bool))
    ratios = (solution.stderr_robust / (solution.stderr + 1e-300))[np.isfinite(solution.stderr_robust)]
    leads = ratios.max(initial=1.0) > TUNING.understated_errors
    widening = float(np.sqrt(np.mean(ratios**2))) if leads else 1.0
    outer = widening * _root(inverse.outer)
    loadings = np.vstack([outer, -(inverse.gain @ outer).reshape(layout.groups * m, layout.outer)])
    vague = inverse.undetermined.copy()
    for each in solution.per:
        places = layout.places(space.names.index(each.parameter))
        vague[places] |= np.isnan(each.stderr) & model.clear[places]
    vague &= ~np.isin(space.names, solution.unidentified)[layout.owner]
    noise_freedom = np.where(objective.rule.known, KNOWN, np.maximum(objective.rule.pooled(freedom), 1.0))
    clusters = layout.groups if objective.is_marginal else KNOWN if problem.group is None else problem.group.max() + 1
    places = np.array([layout.first, ~layout.shared])
    places[0, layout.inner], places[1, layout.inner] = layout.outer + np.arange(m), m
    between, between_freedom = _between(model, ~vague)
    sigma = np.ones((1, len(freedom))) if problem.sigma is None else problem.sigma
    sigma = np.where(objective.measured.root > 0, sigma, np.nan)
    columns = np.hstack([problem.x, *([] if problem.along is None else [problem.along])])
    moving = [problem.parameters[index] for index in space.moving]
    errors = GroupErrorModel(
        np.zeros((0, len(space))),
        layout.means(~vague).T @ loadings,
        float(min(noise_freedom.min(), max(clusters - 1, 1) if leads else KNOWN)),
        np.full(len(space), widening),
        model.point.scale,
        1.0,
        model.leverages.sum(axis=0),
        _noise(model),
        noise_freedom,
        np.array([np.nanstd(sigma, axis=0), np.sqrt(np.nanmean(sigma**2, axis=0))]),
        np.array([columns.min(axis=0), columns.max(axis=0)]),
        space.named(space.log),
        np.array([[each.min for each in moving], [each.max for each in moving]]),
        setting.method.loss,
        problem.transform,
        *digests(problem),
        loadings=np.where(vague[:, None], np.nan, loadings),
        own=np.where(layout.split(vague)[1][..., None], np.nan, widening * _root(inverse.inner)),
        inner=layout.inner.astype(float),
        places=places.astype(float),
        between=between,
        between_freedom=between_freedom,
    )
    return replace(solution, error_model=errors)


def _root(covariance: Array) -> Array:
    """Of (..., p, p) matrices that may be singular, and whose lines differ greatly in size."""
    sizes = np.sqrt(np.abs(np.diagonal(covariance, axis1=-2, axis2=-1)))[..., None] + 1e-150
    values, vectors = np.linalg.eigh(covariance / sizes / sizes.mT)
    return sizes * vectors * np.sqrt(np.maximum(values, 0.0))[..., None, :]


def _between(model: GroupLocalModel, determined: np.ndarray) -> tuple[Array, Array]:
    """Values that are fitted freely have no spread, so their own scatter stands for it."""
    layout, p = model.layout, len(model.layout.shared)
    covariance, freedom = np.zeros((p, p)), np.full(p, KNOWN)
    columns = np.array([each.column if each else "" for each in layout.groupings])
    for column in set(columns) - {""}:
        chosen = np.flatnonzero(columns == column)
        places = np.column_stack([layout.places(each) for each in chosen.tolist()])
        values = model.point.u[places[determined[places].all(axis=1)]]
        freedom[chosen] = max(len(values) - 1, 1)
        if len(values) > 1:
            covariance[np.ix_(chosen, chosen)] = np.cov(values.T) * (1 + 1 / len(values))
    covariance *= np.outer(~layout.random, ~layout.random)
    # The likelihood's best spread is too small, as it takes the typical value for known.
    covariance[layout.random, layout.random] = model.point.variances * layout.groups / max(layout.groups - 1, 1)
    return _root(covariance), freedom


def _noise(model: GroupLocalModel) -> Array:
    """(q,). Outliers are measurements too, so under Huber's loss a band has to hold its share of them."""
    objective, scale = model.objective, model.point.scale
    if objective.link.loss.scale_from in ("mean square", "nothing") or objective.rule.known:
        return scale
    measured = objective.measured.linked(objective.link)
    sizes = np.where(measured.root > 0, np.abs(model.point.eta - measured.y) * measured.root, np.nan)
    reach = np.nanquantile(sizes, LEVEL, axis=None if objective.rule.shared else 0)
    return np.fmax(reach / scipy.special.ndtri((1 + LEVEL) / 2), scale)
