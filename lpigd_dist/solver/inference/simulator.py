"""What a simulator's last sums say of its answer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.inference.log_likelihood import likelihood_error, log_likelihood, squared_error
from lpigd_dist.solver.inference.solution import LEVEL, Evidence, NoiseEvidence
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured, Sums, Tally
from lpigd_dist.solver.losses.scale import ScaleRule
from lpigd_dist.solver.losses.terms import Terms
from lpigd_dist.solver.optimize.models import Quadratic
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.surrogate.protocol import SimulatorData, SimulatorWeights
from lpigd_dist.solver.surrogate.regression import upper_root
from lpigd_dist.solver.surrogate.weights import CellWeights

KNOWN = 1e9  # A noise that is not estimated has this many degrees of freedom.


@dataclass(frozen=True)
class Summed:
    """One pass over a simulator's rows, with all that it was made from."""

    model: Quadratic
    weights: SimulatorWeights
    sums: Sums
    likelihood: Likelihood
    leverage: Array  # (q,): each output's part of the effective number of parameters.
    prior_weight: float  # This is below 1 only for data without noise, whose scale is inflated.
    noiseless: bool

    @property
    def unit(self) -> float:
        """A standard error of these sums, in terms that change with neither the scale nor the sample."""
        return float(np.exp(np.log(self.likelihood.scale).mean()) / np.sqrt(self.weights.share))

    @property
    def importance(self) -> Array:
        """(q,): one over a typical residual."""
        return np.sqrt(self.sums.tally.weight / np.maximum(self.sums.tally.count, 1)) + 1e-150


def simulator_evidence(
    setting: FitSetting,
    summed: Summed,
    rule: ScaleRule,
    measured: Measured,
    data: SimulatorData,
    z: Array,
    nodes: Array,
) -> Evidence:
    model, tally, likelihood, share = summed.model, summed.sums.tally, summed.likelihood, summed.weights.share
    move, etas, loss = z - model.z, np.empty(measured.y.shape), 0.0

    def passed() -> Iterator[tuple[Indices, Array, Array, Terms, Tally]]:
        for rows, eta, jacobian in summed.weights.rows(data.values, data.jacobians):
            eta = eta + jacobian @ move
            yield rows, eta, jacobian, *likelihood.rows(measured.take(rows), eta)

    def residuals(rows: Indices, eta: Array) -> Array:
        value, rate = likelihood.link.unbent(eta)
        return (value - measured.y[rows]) / rate

    # Censoring ties theta to the logarithm of the scale, whose own uncertainty is projected out of each row.
    tied, own = np.zeros((len(likelihood.scale), len(z))), np.zeros(len(likelihood.scale))
    tallies = []
    for rows, eta, jacobian, terms, part in passed():
        tallies.append(part)
        etas[rows], loss = eta, loss + 2 * terms.loss.sum(axis=0) @ likelihood.scale**2
        if measured.side is not None and not rule.known:
            residual = residuals(rows, eta)
            tied += np.einsum("kq,kqp->qp", terms.curvature * residual, jacobian)
            own += np.sum(
                terms.curvature * residual**2 + (measured.side[rows] == 0) * (measured.root[rows] > 0), axis=0
            )
    shares = np.transpose([rule.pooled(column) for column in tied.T]) / np.maximum(rule.pooled(own), 1e-300)[:, None]

    def rows_of_evidence() -> Iterator[tuple[Indices, Array, Array]]:
        for rows, eta, jacobian, terms, _ in passed():
            scores = np.einsum("kq,kqp->kp", terms.slope, jacobian)
            if measured.side is not None:
                jacobian = jacobian - residuals(rows, eta)[..., None] * shares
                scores = (
                    np.einsum("kq,kqp->kp", terms.slope, jacobian)
                    + ((measured.side[rows] == 0) * (measured.root[rows] > 0)) @ shares
                )
            yield rows, scores, np.sqrt(terms.curvature)[..., None] * jacobian

    root = model.root / np.sqrt(share)
    if shares.any():
        left = np.sqrt(np.count_nonzero((measured.side == 0) & (measured.root > 0), axis=0))[:, None] * shares
        root = np.vstack(
            [
                *(upper_root(design.reshape(-1, len(z))) for *_, design in rows_of_evidence()),
                left,
                setting.space.prior_rows,
            ]
        )
    model, count = (
        replace(model, root=root, noise_root=model.noise_root / np.sqrt(share)),
        np.count_nonzero(measured.root),
    )
    dispersion = rule.dispersion(tally, float(summed.leverage.sum()), summed.model.decrease(move))
    # A scale that is not inflated has the priors weighed against it already.
    dispersion = 1.0 if setting.space.has_prior.any() and not summed.noiseless and not tally.residuals else dispersion
    note = "The data has no noise, and the parameters are settled to working precision." * summed.noiseless
    if count <= len(z) and not setting.space.has_prior.any() and not rule.known:
        note = "With no more measurements than parameters, nothing tells how good this fit is."
    every, fitted = model.axes, likelihood.link.outputs(etas)
    drowned = every.unidentified & model.root.any(axis=0) & (model.noise > setting.method.tolerance)
    obstacle = f"the oracle's noise drowns the effect of {', '.join(setting.space.named(drowned))}" * bool(
        drowned.any()
    )
    obstacle = obstacle if every.whiten.size or obstacle else "no parameter changes the outputs here; try another start"
    return Evidence(
        z,
        nodes,
        model.axes_over(setting.space.free(z)),
        every,
        rows_of_evidence,
        dispersion,
        None,
        summed.prior_weight,
        _in_measured_order(measured, likelihood.link.loss.unlink(likelihood.link.unbent(etas)[0])),
        fitted,
        float(loss / count),
        note,
        obstacle,
        noise=None if summed.noiseless else _noise(summed, rule, measured, data, Tally.total(tallies), dispersion),
    )


def _noise(
    summed: Summed, rule: ScaleRule, measured: Measured, data: SimulatorData, tally: Tally, dispersion: float
) -> NoiseEvidence:
    """The paper's grid has no estimate of its error at single rows."""
    likelihood, error, scale = summed.likelihood, None, summed.likelihood.scale
    if isinstance(summed.weights, CellWeights):
        squared = squared_error(summed.weights.cells, data.values, summed.importance)
        error = likelihood_error(squared, summed.model.distance)
    noise, freedom = scale, np.full(len(scale), KNOWN)
    if not rule.known:
        noise, freedom = scale * np.sqrt(dispersion), np.maximum(rule.pooled(tally.count - summed.leverage), 1.0)
    if tally.residuals:  # Outliers are measurements too, so a band has to hold its share of them.
        sizes = np.abs(np.hstack(tally.residuals)[0])
        reach = np.nanquantile(sizes, LEVEL, axis=None if rule.shared else 0)
        noise = scale * np.fmax(reach / scipy.special.ndtri((1 + LEVEL) / 2), 1.0)
    return NoiseEvidence(
        log_likelihood(likelihood, rule, measured, tally),
        error,
        0 if rule.known else 1 if rule.shared else len(scale),
        int(np.count_nonzero(measured.root)),
        scale,
        summed.leverage,
        noise,
        freedom,
    )


def _in_measured_order(measured: Measured, fitted: Array) -> bool:
    """Noise makes neighbouring measurements differ more than the model does, unless they were sorted by value."""
    both = (measured.root[1:] > 0) & (measured.root[:-1] > 0)
    rough, modelled = (np.sum(np.abs(np.diff(each, axis=0)) * both, axis=0) for each in (measured.y, fitted))
    return not (rough < modelled / 2).any()
