"""From an answer to a solution: covariances, intervals, and what to warn of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.inference.error_model import ErrorModel, SimulatorSolution, digests
from lpigd_dist.solver.inference.robust import Influences, robust_covariance
from lpigd_dist.solver.optimize.models import PrincipalAxes
from lpigd_dist.solver.problem import MOST_COVARIED, Problem, Solution
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.tuning import TUNING

LEVEL = 0.95


@dataclass(frozen=True)
class NoiseEvidence:
    """What a simulator's residuals show. The arrays are those of `ErrorModel`."""

    log_likelihood: float
    error: float | None
    scales: int  # This many were estimated.
    count: int  # There are this many measurements.
    scale: Array
    leverage: Array
    noise: Array
    freedom: Array


@dataclass(frozen=True)
class RobustErrors:
    errors: Array  # (p,), with the parameters at their bounds held.
    widths: Array  # (p,): the intervals' half widths, with none held.
    root: Array  # (p, r): of the covariance, with none held.
    freedom: float  # This is typical of the parameters' degrees of freedom.


@dataclass(frozen=True)
class Evidence:
    """What an objective knows of its answer."""

    z: Array
    nodes: Array  # (nodes, d)
    free: PrincipalAxes | None = None  # These are of the Hessian over all rows, for the parameters off their bounds.
    every: PrincipalAxes | None = None  # These are the same for all parameters.
    # Shard by shard, this gives the rows, their (k, p) gradients, and the (k, q, p) roots of their information.
    rows: Callable[[], Iterable[tuple[Indices, Array, Array | None]]] = tuple
    dispersion: float = 1.0  # This multiplies the inverse Hessian.
    scatter: Array | None = None  # This is the root of Σ g gᵀ, where the covariance is a sandwich.
    prior_weight: float = 1.0
    ordered: bool = True  # The rows are in the order in which they were measured.
    fitted: Array | None = None
    loss: float | None = None
    note: str = ""  # This takes the place of the usual message of a fit that has converged.
    obstacle: str = ""  # This says why the answer is no minimum.
    warnings: tuple[str, ...] = ()
    noise: NoiseEvidence | None = None  # A gradient oracle has none, nor has data without noise.
    influences: Influences | None = None  # These are collected from `rows` if they are not given.
    misses: Array | None = None  # These are the `squared_misses`, which otherwise come from `fitted`.


def conclude(setting: FitSetting, evidence: Evidence) -> Solution:
    """Without its status, message and error estimate."""
    space, problem, z = setting.space, setting.problem, evidence.z
    unknown, ends = np.full(len(problem.parameters), np.nan), np.array([space.low, space.high])
    solution = (SimulatorSolution if evidence.noise else Solution)(
        "running",
        "",
        space.theta(z),
        unknown,
        unknown,
        None,
        space.named(~space.free(z)),
        (),
        evidence.loss,
        {},
        None,
        evidence.nodes,
        evidence.fitted,
        evidence.warnings,
    )
    misses = evidence.misses
    if misses is None and evidence.fitted is not None and problem.y is not None:
        misses = squared_misses(problem, evidence.fitted)
    if misses is not None:
        rmse = np.sqrt(misses[0] / np.where(misses[1] > 0, misses[1], np.nan))
        solution = replace(solution, rmse=dict(zip(problem.outputs, rmse.tolist(), strict=True)))
    if evidence.free and evidence.every:
        known, stretch = space.free(z) & ~evidence.every.unidentified, space.stretch(z)
        spread = _plain_root(evidence, evidence.free) * np.where(known, stretch, np.nan)[:, None]
        covariance, robust = np.full((len(unknown), len(unknown)), np.nan), unknown.copy()
        covariance[np.ix_(space.moving, space.moving)] = np.where(np.outer(known, known), spread @ spread.T, np.nan)
        found = _robust(setting, evidence, evidence.free, evidence.every)
        errors, widths = found.errors, found.widths
        robust[space.moving] = np.where(known, errors * stretch, np.nan)
        ends = np.where(np.isfinite(widths) & ~evidence.every.unidentified, z + np.outer([-1, 1], widths), ends)
        solution = replace(
            solution,
            covariance=covariance,
            stderr=np.sqrt(np.diag(covariance)),
            stderr_robust=robust,
            unidentified=space.named(evidence.every.unidentified),
        )
        if isinstance(solution, SimulatorSolution):
            solution = _with_likelihood(setting, solution, evidence, found)
    intervals = np.full((len(unknown), 2), np.nan)
    intervals[space.moving] = np.transpose(
        [space.theta(np.clip(end, space.low, space.high))[space.moving] for end in ends]
    )
    intervals[space.moving, 0] = np.where(
        space.log, np.maximum(intervals[space.moving, 0], 0.0), intervals[space.moving, 0]
    )
    return replace(
        solution, intervals=intervals, warnings=(*solution.warnings, *warnings_of(setting, solution, evidence))
    )


def squared_misses(problem: Problem, fitted: Array) -> Array:
    """(2, q): their sums and counts, without the censored measurements."""
    assert problem.y is not None
    misses = fitted - problem.y
    known = np.isfinite(misses) if problem.censored is None else np.isfinite(misses) & (problem.censored == 0)
    return np.array([np.sum(misses**2, axis=0, where=known), np.count_nonzero(known, axis=0)])


def _with_likelihood(
    setting: FitSetting, solution: SimulatorSolution, evidence: Evidence, robust: RobustErrors
) -> SimulatorSolution:
    noise, axes, space, problem = evidence.noise, evidence.every, setting.space, setting.problem
    assert noise and axes
    estimated, deviance = len(space) + noise.scales, -2 * noise.log_likelihood
    if np.isfinite(deviance):
        solution = replace(
            solution,
            log_likelihood=noise.log_likelihood,
            log_likelihood_error=noise.error,
            aic=deviance + 2 * estimated,
            bic=deviance + np.log(noise.count) * estimated,
        )
    if not (evidence.dispersion > 0 and axes.whiten.size and len(space) <= MOST_COVARIED):
        return solution
    freedom = max(noise.count - noise.leverage.sum(), 1.0) if noise.scales else noise.freedom.max()
    plain = scipy.special.stdtrit(freedom, (1 + LEVEL) / 2) * np.linalg.norm(_plain_root(evidence, axes), axis=1)
    leads = _understatement(solution) > TUNING.understated_errors
    sigma = np.ones((1, len(noise.scale))) if problem.sigma is None else problem.sigma
    if len(sigma) > 1 and problem.y is not None:
        sigma = np.where(np.isnan(problem.y), np.nan, sigma)
    sigma_sizes = np.array([np.nanstd(sigma, axis=0), np.sqrt(np.nanmean(sigma**2, axis=0))])
    columns = [*problem.x.T, *(() if problem.along is None else problem.along.T)]
    moving = [problem.parameters[index] for index in space.moving]
    model = ErrorModel(
        axes.root / np.sqrt(evidence.dispersion),
        robust.root,
        robust.freedom,
        np.maximum(leads * robust.widths / (plain + 1e-300), 1.0),
        noise.scale,
        evidence.dispersion,
        noise.leverage,
        noise.noise,
        noise.freedom,
        problem.population.sigma if problem.population else sigma_sizes,
        np.array([[each.min() for each in columns], [each.max() for each in columns]]),
        space.named(space.log),
        np.array([[each.min for each in moving], [each.max for each in moving]]),
        setting.method.loss,
        problem.transform,
        *digests(problem),
    )
    return replace(solution, error_model=model)


def _understatement(solution: Solution) -> float:
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.nan_to_num(solution.stderr_robust / solution.stderr, posinf=0.0).max())


def _plain_root(evidence: Evidence, axes: PrincipalAxes) -> Array:
    """(p, any): a root of the plain covariance in z."""
    if evidence.scatter is None:
        return axes.whiten * np.sqrt(evidence.dispersion)
    return axes.whiten @ (evidence.scatter @ axes.whiten).T


def influence_targets(is_free: Mask, free: PrincipalAxes, every: PrincipalAxes) -> Array:
    """What turns a whitened gradient into the parameters, and then into them with those at their bounds held."""
    held = [] if is_free.all() else [every.root @ free.whiten @ free.whiten.T]
    return np.hstack([every.whiten.T, *held])


def _robust(setting: FitSetting, evidence: Evidence, free: PrincipalAxes, every: PrincipalAxes) -> RobustErrors:
    p, targets = len(evidence.z), influence_targets(setting.space.free(evidence.z), free, every)
    influences = evidence.influences or Influences(len(setting.problem.x), setting.problem.group, targets)
    for rows, gradients, design in evidence.rows():
        influences.add(rows, gradients @ every.whiten, None if design is None else design @ every.whiten)
    variance, freedom = influences.variances(evidence.dispersion, evidence.ordered)
    prior_root = evidence.prior_weight * setting.space.prior_rows @ every.whiten
    prior = np.sum((prior_root @ targets) ** 2, axis=0)
    # Student's quantile is for the part that the data estimates. A prior's part is known.
    freedom = freedom * np.maximum((variance + prior) / np.maximum(variance, prior / 1e6 + 1e-300), 1.0) ** 2
    quantile = scipy.special.stdtrit(freedom, (1 + LEVEL) / 2)
    # A few clusters can agree by chance, so the plain error sets a floor.
    least = (
        TUNING.least_interval
        * scipy.special.ndtri((1 + LEVEL) / 2)
        * np.linalg.norm(_plain_root(evidence, every), axis=1)
    )
    errors, root = np.sqrt(variance + prior), np.zeros((p, 0))
    if evidence.noise and evidence.dispersion > 0:
        clusters = influences.clusters(evidence.ordered)[:, :p] @ every.root.T
        root = robust_covariance(clusters, prior_root, every.whiten, variance[:p])
    return RobustErrors(errors[-p:], np.maximum((quantile * errors)[:p], least), root, float(np.median(freedom[:p])))


def warnings_of(setting: FitSetting, solution: Solution, evidence: Evidence) -> Iterable[str]:
    if solution.unidentified:
        yield (
            f"The data cannot determine {', '.join(solution.unidentified)}: other values fit equally well. "
            "Fix a parameter, or give it a prior."
        )
    if solution.at_bound:
        yield f"At a bound: {', '.join(solution.at_bound)}. The standard errors take it as fixed there."
    if (ratio := _understatement(solution)) > TUNING.understated_errors and not evidence.note:
        together = "neighbouring rows" if setting.problem.group is None else "the rows of a group"
        yield (
            f"The residuals are of unequal size or go together in {together}, so the plain standard errors are up to "
            f"{ratio:.1f} times too small. Use the intervals, or stderr_robust."
        )
