"""From the search's last standing to a solution: covariances, fitted values and what to warn of."""

from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.hessian import FLAT, Hessian
from lpigd_dist.solver.metric import Axes
from lpigd_dist.solver.problem import Solution
from lpigd_dist.solver.robust import Scores
from lpigd_dist.solver.search import Standing, Status
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.survey import Survey

INVOLVED = 0.02  # a parameter with this share in a direction that changes nothing is not identified
VANISHED = 0.5  # the rows' scatter, in units of the least that working precision resolves
SETTLED = 1e-5  # of a parameter's size
UNDERSTATED = 1.5  # robust standard errors this much larger than the plain ones need saying


@dataclass(frozen=True)
class Inverse:
    """The inverse Hessian over the free parameters, as whiten @ whitenᵀ."""

    whiten: Array  # (p, r)
    unidentified: Mask  # (p,)
    saddle: bool = False


def inverted(hessian: Hessian, free: Mask) -> Inverse:
    values, directions, lengths = hessian.axes(free)
    seen = values > FLAT
    whiten = directions[:, seen] / np.sqrt(values[seen]) / lengths[:, None]
    return Inverse(whiten, np.linalg.norm(directions[:, ~seen], axis=1) > INVOLVED, bool((values < -1e-3).any()))


def fades_away(survey: Survey, inverse: Inverse, space: Space) -> bool:
    """Whether every row's gradient has vanished although theta has not settled, as it would have on exact data."""
    assert survey.sums.root is not None
    scatter = np.linalg.norm(np.dot(survey.sums.root, survey.model.whiten))
    if scatter > VANISHED or space.held(survey.z, survey.sums.gradient).all():
        return False
    step = inverse.whiten @ (survey.sums.gradient @ inverse.whiten)
    return bool(inverse.unidentified.all() or (np.abs(step) > SETTLED * space.sizes(survey.z)).any())


def unstarted(setting: Setting) -> Solution:
    theta = setting.space.theta(setting.space.start)
    unknown, nodes = np.full(len(theta), np.nan), np.zeros((0, setting.problem.x.shape[1]))
    return Solution("running", "", theta, unknown, unknown, None, (), (), None, {}, None, nodes, None)


def conclude(setting: Setting, standing: Standing, nodes: Array, inverse: Inverse | None, status: Status) -> Solution:
    space, survey, z = setting.space, standing.survey, standing.z
    free = (z > space.low) & (z < space.high)
    solution = replace(unstarted(setting), status=status, theta=space.theta(z), error_estimate=standing.error)
    solution = replace(solution, nodes=nodes, at_bound=_named(space.names, ~free))
    if survey.reducer and survey.sums.tally:
        model = survey.quadratic
        axes = Axes.of(model.root, free, model.noise)
        inverse = Inverse(
            axes.whiten,
            np.linalg.norm(axes.null * axes.lengths[:, None], axis=1) > INVOLVED,
        )
    if inverse is None:
        return solution
    inverse = replace(inverse, whiten=inverse.whiten * np.sqrt(survey.doubt.share))  # from a sample's to all rows'
    scores, fitted, loss = _over_rows(setting, standing, inverse.whiten)
    plain: Array
    if survey.reducer and survey.sums.tally and fitted is not None and setting.problem.y is not None:
        decrease = survey.quadratic.decrease(z - survey.z)
        plain = survey.reducer.dispersion(survey.sums.tally, inverse.whiten.shape[1], decrease) * np.eye(
            len(inverse.whiten.T)
        )
        misses = np.ma.masked_invalid(fitted - setting.problem.y)
        rmse = np.sqrt((misses**2).mean(axis=0).filled(np.nan))
        solution = replace(
            solution, fitted=fitted, loss=loss, rmse=dict(zip(setting.problem.outputs, rmse.tolist(), strict=True))
        )
    else:
        assert survey.sums.root is not None
        scatter = survey.sums.root @ inverse.whiten
        plain = scatter.T @ scatter / survey.doubt.share
    prior = survey.prior_weight * space.prior_root[:, None] * inverse.whiten
    known = free & ~inverse.unidentified
    covariance, robust = (
        _natural(setting, z, inverse.whiten, known, inner) for inner in (plain, scores + prior.T @ prior)
    )
    stderr, stderr_robust = np.sqrt(np.diag(covariance)), np.sqrt(np.diag(robust))
    solution = replace(solution, covariance=covariance, stderr=stderr, stderr_robust=stderr_robust)
    solution = replace(solution, unidentified=_named(space.names, inverse.unidentified))
    return replace(solution, warnings=_warnings(setting, solution, survey.prior_weight < 1))


def _over_rows(setting: Setting, standing: Standing, whiten: Array) -> tuple[Array, Array | None, float | None]:
    """The robust covariance of the whitened gradient, and for a simulator the fitted values and the mean loss."""
    survey, measured, rows_count = standing.survey, setting.measured, len(setting.problem.x)
    scores = Scores(rows_count, setting.problem.group, whiten.shape[1])
    if measured is None or survey.reducer is None or survey.sums.tally is None:
        for rows, gradients, _ in survey.weights.rows(survey.values, survey.slopes):
            scores.add(rows, gradients @ whiten)
        return scores.covariance(), None, None
    fitted, loss = np.empty(measured.y.shape), 0.0
    for rows, eta, jacobian in survey.weights.rows(survey.values, survey.slopes):
        assert jacobian is not None
        eta = eta + jacobian @ (standing.z - survey.z)
        terms, tally = survey.reducer.rows(measured.take(rows), eta)
        scores.add(rows, np.einsum("kq,kqp->kp", terms.slope, jacobian) @ whiten)
        fitted[rows] = survey.reducer.link.outputs(eta)
        loss += survey.reducer.mean_loss(tally) * tally.count.sum()
    return scores.covariance(), fitted, float(loss / np.count_nonzero(measured.root))


def _natural(setting: Setting, z: Array, whiten: Array, known: Mask, inner: Array) -> Array:
    """The covariance of every parameter in natural units; NaN for those that have none."""
    space, size = setting.space, len(setting.problem.parameters)
    spread = (space.stretch(z)[:, None] * whiten)[known]
    covariance = np.full((size, size), np.nan)
    covariance[np.ix_(space.moving[known], space.moving[known])] = spread @ inner @ spread.T
    return covariance


def _warnings(setting: Setting, solution: Solution, noiseless: bool) -> tuple[str, ...]:
    warnings = []
    if solution.unidentified:
        warnings.append(
            f"The data cannot determine {', '.join(solution.unidentified)}: other values fit equally well. "
            "Fix a parameter, or give it a prior."
        )
    if solution.at_bound:
        warnings.append(f"At a bound: {', '.join(solution.at_bound)}. The standard errors take it as fixed there.")
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = np.nan_to_num(solution.stderr_robust / solution.stderr, posinf=0.0).max()
    if ratio > UNDERSTATED and not noiseless:
        together = "neighbouring rows" if setting.problem.group is None else "the rows of a group"
        unless = ", unless the file is merely sorted by its outcomes" if setting.problem.group is None else ""
        warnings.append(
            f"The residuals are of unequal size or go together in {together}, so the plain standard errors are up to "
            f"{ratio:.1f} times too small. Use stderr_robust{unless}."
        )
    return tuple(warnings)


def _named(names: tuple[str, ...], chosen: Mask) -> tuple[str, ...]:
    return tuple(names[index] for index in np.flatnonzero(chosen))
