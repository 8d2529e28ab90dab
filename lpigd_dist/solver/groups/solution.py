"""From the last local model to typical values, spreads and each group's values, with their errors."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.groups.layout import Layout, listed
from lpigd_dist.solver.groups.objective import GroupLocalModel
from lpigd_dist.solver.inference.error_model import SimulatorSolution
from lpigd_dist.solver.inference.log_likelihood import log_likelihood
from lpigd_dist.solver.inference.solution import LEVEL, Evidence, conclude
from lpigd_dist.solver.inference.solution import warnings_of as parameter_warnings
from lpigd_dist.solver.losses.likelihood import Likelihood
from lpigd_dist.solver.problem import GroupValues, Solution
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.tuning import TUNING


def unfitted(setting: FitSetting, layout: Layout) -> Solution:
    """Every group at the start."""
    u, unknown = setting.space.start[layout.owner], np.full(len(layout), np.nan)
    solution = conclude(setting, Evidence(setting.space.start, np.zeros((0, setting.problem.x.shape[1]))))
    return replace(solution, per=tuple(_group_values(setting, layout, u, unknown)))


def conclude_groups(
    setting: FitSetting, model: GroupLocalModel, nodes: Array, likelihood_error: float | None
) -> Solution:
    """Without its status, message and error estimate."""
    layout, objective, space, point = model.layout, model.objective, setting.space, model.point
    inverse, u, (low, high) = model.strict, point.u.copy(), objective.bounds
    # A value that its whole size moves by so little is as good as undetermined, and would swamp the groups' mean.
    vague = np.sqrt(inverse.variances) * TUNING.least_effect > model.sizes
    undetermined = inverse.undetermined | (vague & (model.hessian.diagonal * model.sizes**2 < 1))
    vanished = model.scoring.vanished(setting.method.tolerance) if objective.is_marginal else np.zeros(0, bool)
    layout.split(u)[1][:, np.flatnonzero(layout.drawn)[vanished]] = u[layout.typical[vanished]]
    means, bound = layout.means(~undetermined), (u <= low) | (u >= high)
    at_bound, unidentified = (~np.asarray(~each @ (means > 0)) for each in (bound, undetermined))
    z = np.where(at_bound, u[means.argmax(axis=0)], u @ means)
    loss = Likelihood(objective.link, point.scale).mean_loss(model.tally)
    solution = conclude(setting, Evidence(z, nodes, fitted=objective.link.outputs(point.eta), loss=loss))
    freedom = float(model.tally.count.sum() - model.leverages.sum())
    dispersion = (
        1.0
        if objective.rule.known or objective.is_marginal
        else np.nan
        if freedom < 0.5
        else float(not model.floored.all())
    )
    responses = np.column_stack([inverse.solve(each) for each in means.T])
    covariance = means.T @ responses * dispersion
    robust, degrees = _robust(setting, model, responses, np.diag(covariance), freedom)
    known, stretch, p = ~at_bound & ~unidentified, space.stretch(z), len(solution.theta)
    full, stderr_robust, intervals = np.full((p, p), np.nan), np.full(p, np.nan), np.full((p, 2), np.nan)
    factors = np.where(known, stretch, np.nan)
    full[np.ix_(space.moving, space.moving)], stderr_robust[space.moving] = (
        covariance * np.outer(factors, factors),
        robust * factors,
    )
    widths = np.where(known & np.isfinite(robust), scipy.special.stdtrit(degrees, (1 + LEVEL) / 2) * robust, np.inf)
    for side, sign in enumerate((-1, 1)):
        intervals[space.moving, side] = space.theta(np.clip(z + sign * widths, space.low, space.high))[space.moving]
    intervals[space.moving, 0] = np.where(
        space.log, np.maximum(intervals[space.moving, 0], 0.0), intervals[space.moving, 0]
    )
    errors = np.where(undetermined | bound, np.nan, np.sqrt(inverse.variances * dispersion))
    per = {each.parameter: each for each in _group_values(setting, layout, u, errors)}
    unknown = space.named(unidentified)
    for index, name in enumerate(space.named(layout.random)):
        spread = 0.0 if vanished[index] else float(np.sqrt(point.variances[index]))
        stderr = float(model.scoring.stderr[index] / 2 / spread) if spread and name not in unknown else None
        per[name] = replace(per[name], spread=spread, spread_stderr=stderr)
    solution = replace(
        solution,
        covariance=full,
        stderr=np.sqrt(np.abs(np.diag(full))),
        stderr_robust=stderr_robust,
        intervals=intervals,
        at_bound=space.named(at_bound),
        unidentified=unknown,
        per=tuple(per.values()),
    )
    own = warnings_of(
        setting, layout, solution, undetermined & ~unidentified[layout.owner], bound & ~at_bound[layout.owner]
    )
    return _with_likelihood(replace(solution, warnings=tuple(own)), model, likelihood_error)


def _group_values(setting: FitSetting, layout: Layout, u: Array, errors: Array) -> Iterable[GroupValues]:
    space, z = setting.space, u[layout.index]
    thetas = np.array([space.theta(each)[space.moving] for each in z])
    for k, grouping in enumerate(layout.groupings):
        if grouping:
            places, cells = np.unique(layout.index[:, k], return_index=True)
            yield GroupValues(
                space.names[k], grouping.labels, thetas[cells, k], errors[places] * space.stretch(z)[cells, k]
            )


def _robust(
    setting: FitSetting, model: GroupLocalModel, responses: Array, plain: Array, freedom: float
) -> tuple[Array, Array]:
    """(p,) errors from the sandwich, but no less than the plain ones, and their degrees of freedom.

    With random parameters the groups are the independent units. Otherwise a row is, or a `group` of rows.
    """
    layout, slope, group = model.layout, model.terms.slope, setting.problem.group
    moves = responses[layout.index]  # (cells, p, p): how each cell's z answers to each typical value.
    if model.objective.is_marginal:
        pull = model.objective.deviations(model.point.u) / model.point.variances
        parted = (
            responses[layout.outer :].reshape(layout.groups, -1, len(plain))[:, layout.drawn]
            - responses[layout.typical]
        )
        sums = layout.by_group(np.einsum("cp,cpk->ck", model.cell_gradient, moves)) + np.einsum(
            "gr,grk->gk", pull, parted
        )
        count = max(layout.groups - 1, 1)
        # A sandwich over few groups often exceeds the plain variance by chance, which would widen every interval.
        sandwich = np.sum(sums**2, axis=0)
        leads = sandwich > TUNING.understated_errors**2 * plain
        between = leads | layout.random
        variance = np.where(leads, sandwich, plain) * np.where(between, layout.groups / count, 1.0)
        return np.sqrt(variance), np.where(between, count, max(freedom, count))
    leverages = model.leverages
    corrected = slope / np.sqrt(np.maximum(1 - leverages, TUNING.least_effect)) if group is None else slope
    scores = np.einsum("nq,nqp->np", corrected, model.jacobian)
    influences = np.column_stack([np.sum(scores * moves[layout.row_cell, :, k], axis=1) for k in range(len(plain))])
    if group is not None:
        influences = np.column_stack([np.bincount(group, each) for each in influences.T])
    variance = np.sum(influences**2, axis=0)
    # A sandwich that rests on a few rows is itself uncertain.
    own = 3 * variance**2 / (np.sum(influences**4, axis=0) + 1e-300)
    usual = np.inf if model.objective.rule.known else max(freedom, 1.0)
    return np.sqrt(np.maximum(variance, plain)), np.where(variance > plain, np.clip(own, 1.0, usual), usual)


def _with_likelihood(solution: Solution, model: GroupLocalModel, error: float | None) -> Solution:
    """With random parameters it is the marginal one, and their spreads count in place of their values."""
    objective, point, layout, rule = model.objective, model.point, model.layout, model.objective.rule
    likelihood, held = Likelihood(objective.link, point.scale), replace(rule, known=rule.known or objective.is_marginal)
    total = log_likelihood(likelihood, held, objective.measured, model.tally)
    # Each group is a little short of its own optimum, which adds up over many.
    total += float(np.sum(model.distances.groups**2)) / 2 * (model.distances.total < 1)
    if objective.is_marginal:
        spreads = np.sqrt(point.variances)
        information = model.parts.sum(axis=1)[:, layout.drawn][:, :, layout.drawn] * np.outer(spreads, spreads)
        occam = np.linalg.slogdet(information + np.eye(len(spreads)))[1].sum()
        total -= float(np.sum((objective.deviations(point.u) / spreads) ** 2) + occam) / 2
    if not np.isfinite(total) or (model.floored.all() and not rule.known):
        return solution
    scales = 0 if rule.known else 1 if rule.shared else len(point.scale)
    estimated = len(layout) - (layout.groups - 1) * len(point.variances) + scales
    aic, bic = np.array([2, np.log(np.count_nonzero(objective.measured.root))]) * estimated - 2 * total
    return SimulatorSolution(
        **vars(replace(solution, log_likelihood=total)), log_likelihood_error=error, aic=float(aic), bic=float(bic)
    )


def warnings_of(
    setting: FitSetting, layout: Layout, solution: Solution, undetermined: Mask, bound: Mask
) -> Iterable[str]:
    yield from parameter_warnings(setting, solution, Evidence(np.zeros(0), solution.nodes))
    for k, grouping in enumerate(layout.groupings):
        if grouping is None:
            continue
        name, labels, places = setting.space.names[k], np.array(grouping.labels), layout.places(k)
        if undetermined[places].any():
            yield (
                f"The rows of {listed(grouping.column, labels[undetermined[places]].tolist())} cannot determine "
                f"{name}, so the typical value leaves them out. Give it a prior, or make it random."
            )
        if bound[places].any():
            yield f"{name} is at a bound for {listed(grouping.column, labels[bound[places]].tolist())}."
    for each in solution.per:
        if each.spread == 0:
            yield f"The spread of {each.parameter} is 0: the groups differ in it by no more than the noise explains."
