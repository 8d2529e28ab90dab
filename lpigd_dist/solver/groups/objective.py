"""The loss of a fit with groups, and its quadratic model around the present unknowns."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.groups.blocks import Blocks, Inverse, apply
from lpigd_dist.solver.groups.differences import GroupDifferences, SecondDerivatives
from lpigd_dist.solver.groups.laplace import Curving, Scoring, curving
from lpigd_dist.solver.groups.layout import Layout
from lpigd_dist.solver.groups.start import Start
from lpigd_dist.solver.groups.tuning import DRAWS, FIRST_SPREAD, WORST_GROUP
from lpigd_dist.solver.losses.likelihood import Likelihood, Tally
from lpigd_dist.solver.losses.scale import ScaleRule
from lpigd_dist.solver.losses.terms import Terms
from lpigd_dist.solver.tuning import TUNING


@dataclass(frozen=True)
class Point:
    u: Array
    eta: Array  # (n, q)
    scale: Array  # (q,): of the noise.
    variances: Array  # (r,): of the random parameters.


@dataclass(frozen=True)
class Distances:
    """In standard errors: of all that the groups share, and (G,) of each group's own values."""

    outer: float
    groups: Array

    @classmethod
    def of_squares(cls, outer: float, groups: Array) -> "Distances":
        return cls(float(np.sqrt(outer)), np.sqrt(groups))

    def plus(self, other: "Distances") -> "Distances":
        return Distances(float(np.hypot(self.outer, other.outer)), np.hypot(self.groups, other.groups))

    def times(self, outer: float, groups: Array | float) -> "Distances":
        return Distances(self.outer * outer, self.groups * groups)

    @property
    def total(self) -> float:
        """What the tolerance holds for."""
        return max(self.outer, float(np.sqrt(np.mean(self.groups**2))), float(self.groups.max()) / WORST_GROUP)


class GroupObjective:
    def __init__(self, layout: Layout, start: Start) -> None:
        self.layout, self.start, self.space = layout, start, start.sizes.space
        self.link, self.measured = start.outputs.link, start.outputs.measured
        self.rule = ScaleRule.of(start.outputs.evaluations.problem, self.link, start.outputs.sizes)
        self.bounds = self.space.low[layout.owner], self.space.high[layout.owner]
        self.is_marginal = bool(layout.random.any())
        self.scores_noise = self.is_marginal and not self.rule.known and self.link.loss.scale_from == "mean square"
        # A prior holds for each group's value, or else for the typical one.
        precision, once = self.space.prior_rows.T @ self.space.prior_rows, layout.shared | layout.random
        self.own_prior = (np.diag(precision) * ~once)[layout.owner]
        self.outer_prior = np.zeros((layout.outer, layout.outer))
        self.outer_prior[np.ix_(layout.first[once], layout.first[once])] = precision[np.ix_(once, once)]
        self.prior_mean = self.space.prior_mean[layout.owner]
        # Data without noise is fitted as far as the oracle's digits allow.
        signal, noise = start.outputs.sizes.signal, (start.noise * self.measured.linked(self.link).root).max(axis=0)
        self.least_scale = self.rule.typical(np.clip(1e3 * noise, 1e-9 * signal, TUNING.clean_oracle * signal))

    def rows(self, eta: Array, scale: Array) -> tuple[Terms, Tally]:
        return Likelihood(self.link, scale).rows(self.measured, eta)

    def sizes(self, u: Array) -> Array:
        """A large change of each unknown."""
        return self.start.sizes.at(u[:, None])[np.arange(len(u)), self.layout.owner]

    def deviations(self, u: Array) -> Array:
        """(G, r): from the typical values."""
        return self.layout.split(u)[1][:, self.layout.drawn] - u[self.layout.typical]

    def penalties(self, u: Array, variances: Array) -> Array:
        """(G + 1,): the priors' and the spreads' part of the loss, for each group and then for the outer unknowns."""
        outer, inner = self.layout.split(self.own_prior * (u - self.prior_mean) ** 2)
        off = self.layout.split(u - self.prior_mean)[0]
        own = inner.sum(axis=1) + self.deviations(u) ** 2 @ (1 / variances)
        return np.append(own, outer.sum() + off @ self.outer_prior @ off) / 2

    def precision(self, variances: Array) -> Array:
        """(m,): the curvature of a group's penalty."""
        precision = self.layout.split(self.own_prior)[1][0].copy()
        precision[self.layout.drawn] = 1 / variances
        return precision

    def penalised(self, data: Blocks, gradient: Array, u: Array, variances: Array) -> tuple[Blocks, Array]:
        """The rows' Hessian and gradient, with those of the `penalties` added."""
        layout, off, pull = self.layout, u - self.prior_mean, self.deviations(u) / variances
        gradient = gradient + self.own_prior * off + layout.joined(self.outer_prior @ layout.split(off)[0], 0.0)
        layout.split(gradient)[1][:, layout.drawn] += pull
        gradient[layout.typical] -= pull.sum(axis=0)
        diagonal = layout.joined(layout.split(self.own_prior)[0], self.precision(variances))
        priors = diagonal + layout.joined(np.diag(self.outer_prior), 0.0)
        diagonal[layout.typical] += layout.groups / variances
        coupling = data.coupling.copy()
        coupling[:, np.flatnonzero(layout.drawn), layout.typical] -= 1 / variances
        hessian = replace(data, outer=data.outer + self.outer_prior, coupling=coupling, priors=priors)
        return hessian.plus(diagonal), gradient

    def first_variances(self, u: Array) -> Array:
        return (FIRST_SPREAD * self.sizes(u)[self.layout.typical]) ** 2

    def first_scale(self, eta: Array) -> Array:
        ones = np.ones(eta.shape[1])
        if self.rule.known:
            return ones
        return np.maximum(self.rule.estimate(self.rows(eta, ones)[1], ones, 0 * ones), self.least_scale)


class GroupLocalModel:
    """Everything that follows from one point and its derivatives."""

    def __init__(
        self,
        objective: GroupObjective,
        point: Point,
        differences: GroupDifferences,
        second: SecondDerivatives | None,
        walls: tuple[Array, Array],
        tolerance: float,
    ) -> None:
        self.objective, self.point, self.second, self.tolerance = objective, point, second, tolerance
        self.layout = layout = objective.layout
        self.walls, self.noise_at_rows = walls, differences.noise
        self.jacobian, self.differences, self.sizes = differences.jacobian, differences, objective.sizes(point.u)
        self.terms, self.tally = objective.rows(point.eta, point.scale)
        self.cell_gradient = layout.by_cell(np.einsum("nq,nqp->np", self.terms.slope, self.jacobian))
        self.cell_hessian = layout.products(self.terms.weight[..., None] * self.jacobian, self.jacobian)
        self.hessian, self.gradient = self._penalised(self.cell_hessian)
        self.noise = layout.by_cell(np.sum(self.terms.weight * differences.noise**2, axis=1))  # (cells,), squared.
        lengths = np.einsum("cpp->cp", self.cell_hessian)
        self.error = np.sqrt(
            layout.by_unknown(lengths * differences.bias**2 + self.noise[:, None] * differences.magnified**2)
        )
        self.clear: Mask = (point.u > walls[0]) & (point.u < walls[1])
        self.curving: Curving | None = None
        if second:
            self.curving = self._curving(second)
            self.gradient = self.gradient + self.curving.outer
        self.held = _held(point.u, self.gradient, walls)
        if objective.is_marginal and not layout.split(self.clear)[0].all():
            # A typical value is pulled by the groups as they will be, and not as they are.
            outer, inner = layout.split(self.gradient)
            pull = outer - np.einsum("gma,gm->a", self.invert(self.hessian, ~self.held).gain, inner)
            self.held = _held(point.u, layout.joined(pull, inner), walls)
        self.inverse = self.invert(self.hessian, ~self.held)

    def invert(self, hessian: Blocks, free: Mask) -> Inverse:
        return hessian.inverse(free, self.error, TUNING.least_effect / self.sizes)

    def change(self, move: Array) -> Array:
        """(G,): the predicted change of the loss of each group's rows."""
        moves = move[self.layout.index]
        return self.layout.by_group(np.sum(moves * (self.cell_gradient + apply(self.cell_hessian, moves) / 2), axis=1))

    def known_falls(self, u: Array) -> Array:
        """(G + 1,): by how much the terms that need no call are lower at u."""
        point, penalties = self.point, self.objective.penalties
        falls = penalties(point.u, point.variances) - penalties(u, point.variances)
        falls[-1] -= self.curving.outer @ (u - point.u) if self.curving else 0.0
        return falls

    def gradient_at(self, u: Array, eta: Array) -> Array:
        """At another point, but with this Jacobian."""
        slope = self.objective.rows(np.where(np.isnan(eta), self.point.eta, eta), self.point.scale)[0].slope
        gradient = self.layout.by_unknown(self.layout.by_cell(np.einsum("nq,nqp->np", slope, self.jacobian)))
        return self.objective.penalised(self._no_rows, gradient, u, self.point.variances)[1]

    def falls(self, eta: Array) -> Array:
        """(cells,): the fall of the loss of each cell's rows, at these values. A failed call is worst of all."""
        failed = np.isnan(eta)
        loss = self.objective.rows(np.where(failed, self.point.eta, eta), self.point.scale)[0].loss
        return self.layout.by_cell(np.sum(np.where(failed, -1e200, np.maximum(self.terms.loss - loss, -1e200)), axis=1))

    @cached_property
    def counts(self) -> Array:
        """(G,): each group's measurements."""
        return np.bincount(self.layout.row_group, np.count_nonzero(self.objective.measured.root, axis=1)).astype(float)

    @cached_property
    def distances(self) -> Distances:
        """To the model's minimum."""
        return self.lengths(self.gradient, self.scoring.gradient if self.objective.is_marginal else None)

    def lengths(self, gradient: Array, score: Array | None = None) -> Distances:
        """How far these gradients in the unknowns and in the variances shift the minimum."""
        outer, groups = self.inverse.squares(gradient)
        if score is not None:
            outer += abs(float(score @ self.scoring.inverse(self.scoring.free(self.tolerance, self.floored)) @ score))
        return Distances.of_squares(outer, groups)

    @cached_property
    def derivative_errors(self) -> Distances:
        return Distances.of_squares(*self.inverse.error_squares(self.error))

    @cached_property
    def noise_errors(self) -> Distances:
        """What the oracle's noise leaves uncertain, through the values and through the second derivatives."""
        layout, counts = self.layout, self.counts
        outer = self.noise.sum() / counts.sum() * np.count_nonzero(layout.split(~self.held)[0])
        groups = layout.by_group(self.noise) / np.maximum(counts, 1) * len(layout.inner)
        if self.second and self.curving:
            # A flat mode magnifies the noise of the second derivatives in many ways, which draws of it show.
            steps, rng = self.second.steps[layout.row_cell], np.random.default_rng(0)
            sizes = (
                2 * self.differences.noise[..., None, None] / (steps[:, layout.inner, None] * steps[:, None])[:, None]
            )
            for _ in range(DRAWS if sizes.any() else 0):
                other = self._curving(replace(self.second, values=rng.normal(self.second.values, sizes)))
                score = self._scoring(other.adjoint).gradient - self.scoring.gradient
                outer += self.lengths(other.outer - self.curving.outer, score).outer ** 2 / DRAWS
        return Distances.of_squares(outer, groups)

    @cached_property
    def staleness(self) -> float:
        """How far second derivatives at this point might shift the answer."""
        if not self.second or not self.curving:
            return np.inf if self.objective.is_marginal else 0.0
        unbent, moved = self._scoring(np.zeros(self.curving.adjoint.shape)), np.sqrt(np.mean(self.moves**2))
        return float(moved * self.lengths(self.curving.outer, self.scoring.gradient - unbent.gradient).outer)

    @property
    def moves(self) -> Array:
        """(cells,): since the second derivatives were taken, in lengths over which the outputs bend."""
        assert self.second
        z = self.point.u[self.layout.index]
        return np.asarray(np.linalg.norm((z - self.second.z) / self.differences.lengths(z), axis=1))

    @property
    def floored(self) -> Mask:
        return self.point.scale <= self.objective.least_scale

    @cached_property
    def leverages(self) -> Array:
        """(n, q): each measurement's share in the fit of its group's values, and an even share in the outer ones."""
        layout, own, weight = self.layout, self.jacobian[..., self.layout.inner], self.terms.weight
        inner = weight * np.einsum("nqm,nqm->nq", own @ self.inverse.inner[layout.row_group], own)
        outer = np.sum(self.inverse.outer * (self.inverse.schur - self.objective.outer_prior))
        left = (weight > 0) * (1 - inner)
        return inner + left * np.clip(outer / (left.sum() + 1e-300), 0.0, 1.0)

    def rescaled(self) -> Array:
        """(q,): the scale that these residuals show."""
        objective, leverage = self.objective, self.leverages.sum(axis=0)
        scale = objective.rule.estimate(self.tally, self.point.scale, leverage)
        if self.tally.residuals:
            # A median does not allow for the parameters, which are many here.
            count, leverage = objective.rule.pooled(self.tally.count), objective.rule.pooled(leverage)
            scale = scale * np.sqrt(count / np.maximum(count - leverage, 1.0))
        return np.maximum(scale, objective.least_scale)

    @cached_property
    def scoring(self) -> Scoring:
        return self._scoring(
            self.curving.adjoint if self.curving else np.zeros(self.layout.split(self.point.u)[1].shape)
        )

    @cached_property
    def parts(self) -> Array:
        """(G, s, m, m): each group's information, for each scale of the noise that is scored."""
        layout, own = self.layout, self.jacobian[..., self.layout.inner]
        weighted = self._laplace_weight(self.terms)[..., None] * own
        apart = self.objective.scores_noise and not self.objective.rule.shared
        chosen = [slice(j, j + 1) for j in range(own.shape[1])] if apart else [slice(None)]
        return np.stack([layout.by_group(layout.products(weighted[:, each], own[:, each])) for each in chosen], axis=1)

    @cached_property
    def covariance(self) -> Array:
        """(G, m, m): C of Laplace's method."""
        inner = self.parts.sum(axis=1) + np.diag(self.objective.precision(self.point.variances))
        blocks = replace(self._no_rows, inner=inner, priors=self.hessian.priors)
        return self.invert(blocks, self.layout.joined(False, True)).inner

    @cached_property
    def strict(self) -> Inverse:
        """The inverse that standard errors come from. Unknowns at a wall are held."""
        weight = self._laplace_weight(self.terms) if self.tally.residuals else self.terms.curvature
        # Huber's estimate has the variance E ψ² / (E ψ')², and the weight has the factor E ψ².
        weight = weight * (self.tally.inliers.sum() / max(self.tally.slopes.sum(), 1e-300)) ** (
            2 * bool(self.tally.residuals)
        )
        cells = self.layout.products(weight[..., None] * self.jacobian, self.jacobian)
        return self.invert(self._penalised(cells)[0], self.clear)

    @cached_property
    def _no_rows(self) -> Blocks:
        return Blocks(self.layout, *map(np.zeros_like, (self.hessian.outer, self.hessian.coupling, self.hessian.inner)))

    def _penalised(self, cells: Array) -> tuple[Blocks, Array]:
        data, gradient = Blocks.of_cells(self.layout, cells), self.layout.by_unknown(self.cell_gradient)
        return self.objective.penalised(data, gradient, self.point.u, self.point.variances)

    def _laplace_weight(self, terms: Terms) -> Array:
        """Huber's own weights have kinks. The variance of its slope has none, and leaves the spreads without bias."""
        if self.tally.residuals:
            return terms.information * self.tally.slopes.sum() / self.tally.count.sum()
        return terms.weight

    def _curving(self, second: SecondDerivatives) -> Curving:
        objective, point, weight = self.objective, self.point, self._laplace_weight(self.terms)
        step = TUNING.first_step / np.sqrt(np.where(self.terms.information > 0, self.terms.information, 1.0))
        there = objective.rows(point.eta + step, point.scale)[0]
        terms = replace(self.terms, curvature=(there.slope - self.terms.slope) / step)
        weights = weight, (self._laplace_weight(there) - weight) / step
        precision, free = objective.precision(point.variances), self.layout.split(self.clear)[1]
        return curving(self.layout, self.jacobian, second.values, terms, weights, self.covariance, precision, free)

    @cached_property
    def _mode(self) -> tuple[Array, Terms, Tally]:
        """Each group's move to its mode, and the rows there, as far as the Jacobian tells."""
        move = -apply(self.inverse.inner, self.layout.split(self.gradient)[1])
        return move, *self.objective.rows(self.point.eta + self._along(move), self.point.scale)

    def _along(self, inner: Array) -> Array:
        return np.einsum("nqm,nm->nq", self.jacobian[..., self.layout.inner], inner[self.layout.row_group])

    def _scoring(self, adjoint: Array) -> Scoring:
        objective, (move, terms, tally) = self.objective, self._mode
        noise = None
        if objective.scores_noise:
            rest = tally.count - tally.squares + 2 * np.sum(terms.slope * self._along(adjoint), axis=0)
            noise = np.array([tally.count, rest])
            noise = noise.sum(axis=1, keepdims=True) if objective.rule.shared else noise
        deviations = objective.deviations(self.point.u) + move[:, self.layout.drawn]
        return Scoring.of(self.layout, self.point.variances, deviations, self.covariance, self.parts, adjoint, noise)


def _held(u: Array, gradient: Array, walls: tuple[Array, Array]) -> Mask:
    return ((u <= walls[0]) & (gradient > 0)) | ((u >= walls[1]) & (gradient < 0))
