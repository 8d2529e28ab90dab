"""What a simulator's last sums say of its answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.inference.log_likelihood import constant_terms, likelihood_error, squared_error, tallied_terms
from lpigd_dist.solver.inference.solution import LEVEL, Evidence, NoiseEvidence
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured, Sums, Tally
from lpigd_dist.solver.losses.scale import ScaleRule
from lpigd_dist.solver.losses.terms import Terms
from lpigd_dist.solver.optimize.models import PrincipalAxes, Quadratic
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


@dataclass(frozen=True)
class FinalSums:
    """What the answer's own values show, summed over some rows."""

    tally: Tally
    count: int  # There are this many measurements.
    constant: float  # This part of the log-likelihood does not depend on theta.
    steps: Array  # (2, q): the differences between neighbouring rows, as measured and as fitted.

    @classmethod
    def of(cls, likelihood: Likelihood, measured: Measured, eta: Array, tally: Tally) -> "FinalSums":
        both = (measured.root[1:] > 0) & (measured.root[:-1] > 0)
        fitted = likelihood.link.loss.unlink(likelihood.link.unbent(eta)[0])
        steps = np.array([np.sum(np.abs(np.diff(each, axis=0)) * both, axis=0) for each in (measured.y, fitted)])
        return cls(tally, int(np.count_nonzero(measured.root)), constant_terms(likelihood, measured), steps)

    @classmethod
    def total(cls, parts: Sequence["FinalSums"]) -> "FinalSums":
        count, constant = sum(each.count for each in parts), sum(each.constant for each in parts)
        steps = np.sum([each.steps for each in parts], axis=0)
        return cls(Tally.total([each.tally for each in parts]), count, constant, steps)

    @property
    def ordered(self) -> bool:
        """Noise makes neighbouring measurements differ more than the model does, unless they were sorted by value."""
        return not (self.steps[0] < self.steps[1] / 2).any()


@runtime_checkable
class OwnLastPass(Protocol):
    """Weights whose rows are not all in the problem."""

    def evidence(
        self, setting: FitSetting, summed: Summed, rule: ScaleRule, data: SimulatorData, z: Array, nodes: Array
    ) -> Evidence: ...


def simulator_evidence(
    setting: FitSetting,
    summed: Summed,
    rule: ScaleRule,
    measured: Measured,
    data: SimulatorData,
    z: Array,
    nodes: Array,
) -> Evidence:
    if isinstance(summed.weights, OwnLastPass):
        return summed.weights.evidence(setting, summed, rule, data, z, nodes)
    likelihood, move, etas = summed.likelihood, z - summed.model.z, np.empty(measured.y.shape)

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
        etas[rows] = eta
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

    root = None
    if shares.any():
        left = np.sqrt(np.count_nonzero((measured.side == 0) & (measured.root > 0), axis=0))[:, None] * shares
        root = np.vstack(
            [
                *(upper_root(design.reshape(-1, len(z))) for *_, design in rows_of_evidence()),
                left,
                setting.space.prior_rows,
            ]
        )
    squared = None  # The paper's grid has no estimate of its error at single rows.
    if isinstance(summed.weights, CellWeights):
        squared = squared_error(summed.weights.cells, data.values, summed.importance)
    sums = FinalSums.of(likelihood, measured, etas, Tally.total(tallies))
    evidence = summed_evidence(setting, summed, rule, z, nodes, final_axes(setting, summed, z, root), sums, squared)
    return replace(evidence, rows=rows_of_evidence, fitted=likelihood.link.outputs(etas))


def final_axes(
    setting: FitSetting, summed: Summed, z: Array, root: Array | None = None
) -> tuple[PrincipalAxes, PrincipalAxes]:
    """Of the information in all rows, or of this `root`: for the parameters off their bounds, and for all."""
    model, sampled = summed.model, np.sqrt(summed.weights.share)
    model = replace(model, root=model.root / sampled if root is None else root, noise_root=model.noise_root / sampled)
    return model.axes_over(setting.space.free(z)), model.axes


def summed_evidence(
    setting: FitSetting,
    summed: Summed,
    rule: ScaleRule,
    z: Array,
    nodes: Array,
    axes: tuple[PrincipalAxes, PrincipalAxes],
    sums: FinalSums,
    squared: float | None,
) -> Evidence:
    """All that needs no single rows. `squared` is the `squared_error` of the interpolation."""
    model, tally, count, move, every = summed.model, summed.sums.tally, sums.count, z - summed.model.z, axes[1]
    dispersion = rule.dispersion(tally, float(summed.leverage.sum()), summed.model.decrease(move))
    # A scale that is not inflated has the priors weighed against it already.
    dispersion = 1.0 if setting.space.has_prior.any() and not summed.noiseless and not tally.residuals else dispersion
    note = "The data has no noise, and the parameters are settled to working precision." * summed.noiseless
    if count <= len(z) and not setting.space.has_prior.any() and not rule.known:
        note = "With no more measurements than parameters, nothing tells how good this fit is."
    drowned = every.unidentified & model.root.any(axis=0) & (model.noise > setting.method.tolerance)
    obstacle = f"the oracle's noise drowns the effect of {', '.join(setting.space.named(drowned))}" * bool(
        drowned.any()
    )
    obstacle = obstacle if every.whiten.size or obstacle else "no parameter changes the outputs here; try another start"
    return Evidence(
        z,
        nodes,
        *axes,
        dispersion=dispersion,
        prior_weight=summed.prior_weight,
        ordered=sums.ordered,
        loss=float(2 * sums.tally.loss @ summed.likelihood.scale**2 / count),
        note=note,
        obstacle=obstacle,
        noise=None if summed.noiseless else _noise(summed, rule, sums, squared, dispersion),
    )


def _noise(summed: Summed, rule: ScaleRule, sums: FinalSums, squared: float | None, dispersion: float) -> NoiseEvidence:
    scale, tally = summed.likelihood.scale, sums.tally
    noise, freedom = scale, np.full(len(scale), KNOWN)
    if not rule.known:
        noise, freedom = scale * np.sqrt(dispersion), np.maximum(rule.pooled(tally.count - summed.leverage), 1.0)
    if tally.residuals:  # Outliers are measurements too, so a band has to hold its share of them.
        sizes = np.abs(np.hstack(tally.residuals)[0])
        reach = np.nanquantile(sizes, LEVEL, axis=None if rule.shared else 0)
        noise = scale * np.fmax(reach / scipy.special.ndtri((1 + LEVEL) / 2), 1.0)
    return NoiseEvidence(
        sums.constant + tallied_terms(summed.likelihood, rule, tally),
        None if squared is None else likelihood_error(squared, summed.model.distance),
        0 if rule.known else 1 if rule.shared else len(scale),
        sums.count,
        scale,
        summed.leverage,
        noise,
        freedom,
    )
