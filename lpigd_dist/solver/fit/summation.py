"""The passes over a simulator's rows, with the residuals' scale and the priors."""

from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.derivatives.jacobians import Linearisation
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.inference.simulator import Summed
from lpigd_dist.solver.losses.likelihood import Likelihood, Sums
from lpigd_dist.solver.losses.scale import ScaleRule
from lpigd_dist.solver.optimize.models import Quadratic
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.surrogate.protocol import SimulatorData, SimulatorWeights
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.tuning import TUNING

PASSES = 12  # The scale of censored data takes several to settle.
EXACT = 1e-10  # Residuals at the nodes below this share of the outputs' variation are those of the arithmetic.


class Summation:
    def __init__(self, setting: FitSetting, outputs: OracleOutputs) -> None:
        self._setting, self._space, self._outputs = setting, setting.space, outputs
        self.rule = ScaleRule.of(setting.problem, outputs.link, outputs.sizes)
        self.likelihood = Likelihood(
            outputs.link,
            np.ones(len(outputs.sizes.signal)) if self.rule.known else self.rule.typical(outputs.sizes.signal),
        )
        self._prior_weight, self._noiseless = 1.0, np.zeros(len(self.likelihood.scale), bool)
        self._trial: tuple[Array, Array] | None = None  # This is the last trial's z, and the scale that it showed.

    @property
    def scale_shifts_answer(self) -> bool:
        """Whether the minimum depends on the noise's scale, which is estimated along with it."""
        rule, has_limits = self.rule, self._outputs.measured.side is not None
        is_robust = self._outputs.link.loss.scale_from == "median"
        return not rule.known and bool(not rule.shared or is_robust or self._space.has_prior.any() or has_limits)

    def at(
        self,
        z: Array,
        weights: SimulatorWeights,
        linearisation: Linearisation,
        sizes: Array,
        nodes: Indices,
        radius: float,
    ) -> Summed:
        """Sum again until the residuals show the scale that they were summed with."""
        if self._trial and self._trial[0] is z and not self._noiseless.any():
            self.likelihood, self._trial = replace(self.likelihood, scale=self._trial[1]), None
        values, lines = self._outputs.evaluations[z].values, self._outputs.evaluations.sites.lines(nodes)
        noise = np.sqrt(np.mean((self._outputs.noise(lines, z) * self._outputs.root(lines)) ** 2, axis=0))
        for _ in range(PASSES):
            summed = self._summed(
                z, weights, weights.reduce(values, linearisation.columns, self.likelihood), linearisation, sizes, noise
            )
            if self.rule.known:
                break
            scale = self._scale(summed, values, linearisation.columns, noise)
            change, count = np.abs(np.log(scale / self.likelihood.scale)).max(), summed.sums.tally.count.sum()
            if (
                change * np.sqrt(count) < max(self._setting.method.tolerance, summed.model.distance) / 10
                if self.scale_shifts_answer
                else change < TUNING.scale_drift
            ):
                break
            self.likelihood = replace(self.likelihood, scale=scale)
        model = replace(summed.model, radius=radius)
        if not (self._outputs.link.loss.quadratic and self._outputs.measured.side is None):
            model = self._settled(model, summed, values, linearisation.columns)
        return replace(summed, model=model)

    def _settled(self, model: Quadratic, summed: Summed, values: NodeTable, columns: NodeTable) -> Quadratic:
        """A model with the minimum and the depth that the loss has on the linearised simulator, which takes no calls.

        Reweighted steps toward that minimum can be slow, so each is stretched while it points like the last one.
        """
        here, move, stretch = model, 0 * model.z, 1.0
        for _ in range(PASSES * (self._setting.method.tolerance / 30 < model.distance < TUNING.near)):
            z = self._space.snapped(model.z + move + stretch * here.newton)
            there = self._moved(summed, summed.weights.reduce(values, columns, summed.likelihood, z - model.z), z)
            if not there.loss < here.loss:
                if stretch == 1:
                    break
                stretch = 1.0
                continue
            here, last, move = there, here, z - model.z
            left = float(here.gradient @ last.newton / (last.gradient @ last.newton))
            stretch = float(np.clip(stretch / max(1 - left, 1e-9), 1.0, 4 * stretch)) if left > 0 else 1.0
            if stretch * here.distance < max(self._setting.method.tolerance, model.distance) / 20:
                break
        # Only the whole step suits the changed gradient. A damped step needs the true one.
        if here is model or np.linalg.norm(move / model.sizes) > model.radius:
            return model
        settled = replace(model, gradient=here.gradient - model.root.T @ (model.root @ move))
        return replace(settled, gap=model.loss - here.loss + here.distance**2 / 2 - settled.distance**2 / 2)

    def trial(self, summed: Summed, z: Array, data: SimulatorData, jacobians: NodeTable) -> Quadratic:
        """The model at z, through the weights and the scale of an earlier sum, so that the two compare."""
        sums = summed.weights.for_trial(data).reduce(data.values, jacobians, summed.likelihood)
        if not self.rule.known:
            scale = self.rule.estimate(sums.tally, summed.likelihood.scale, summed.leverage)
            self._trial = (z, scale) if np.isfinite(scale).all() and scale.min() > 1e-120 else None
        return self._moved(summed, sums, z)

    def _moved(self, summed: Summed, sums: Sums, z: Array) -> Quadratic:
        model, (loss, gradient) = summed.model, self._with_prior(sums, z, summed.prior_weight)
        root = np.vstack([sums.root[:, : len(z)], model.root[len(model.root) - self._space.has_prior.sum() :]])
        return replace(model, z=z, loss=loss, gradient=gradient, root=root, gap=0.0)

    def _with_prior(self, sums: Sums, z: Array, weight: float) -> tuple[float, Array]:
        pull = weight**2 * self._space.prior_gradient(z)
        return float(sums.tally.loss.sum() + pull @ (z - self._space.prior_mean) / 2), sums.gradient[: len(z)] + pull

    def _summed(
        self, z: Array, weights: SimulatorWeights, sums: Sums, linearisation: Linearisation, sizes: Array, noise: Array
    ) -> Summed:
        tally, scale, space, p = sums.tally, self.likelihood.scale, self._space, len(z)
        loss, gradient = self._with_prior(sums, z, self._prior_weight)
        prior = np.pad(self._prior_weight * space.prior_rows, [(0, 0), (0, sums.root.shape[1] - p)])
        root = np.vstack([sums.root, prior])
        information = 1.0 if self.likelihood.link.loss.scale_from != "nothing" else 4.0
        noise_norm = float(np.sqrt(information * tally.count @ (noise / scale) ** 2))
        # No change is large that would alter the outputs by many times their own variation.
        variation = np.sqrt(
            information * tally.count @ (self._outputs.sizes.signal / scale) ** 2 + abs(tally.slopes.sum())
        )
        sizes = np.minimum(
            sizes, TUNING.largest_response * variation / (np.linalg.norm(sums.root[:, :p], axis=0) + 1e-150)
        )
        model = Quadratic(
            z=z,
            gradient=gradient,
            space=space,
            sizes=sizes,
            unit=float(2 * tally.count @ scale**2 / tally.count.sum() ** 2),
            noise=noise_norm,
            loss=loss,
            root=root[:, :p],
            noise_root=noise_norm * linearisation.noise_root,
            bounded_below=not tally.residuals,
        )
        leverage = np.sum((sums.root[:, :p] @ model.axes.whiten) ** 2) * tally.count / tally.count.sum()
        if not self.rule.shared and tally.count.min() < p + TUNING.own_scale_freedom:
            leverage = np.zeros(len(scale))
            for rows, eta, columns in weights.rows(self._outputs.evaluations[z].values, linearisation.columns):
                leverage += np.sum(
                    (
                        columns[..., :p]
                        @ model.axes.whiten
                        * np.sqrt(self.likelihood.rows(self._outputs.measured.take(rows), eta)[0].weight)[..., None]
                    )
                    ** 2,
                    axis=(0, 2),
                )
        return Summed(
            model,
            weights,
            replace(sums, root=root),
            self.likelihood,
            leverage,
            self._prior_weight,
            bool(self._noiseless.all()),
        )

    def _scale(self, summed: Summed, values: NodeTable, columns: NodeTable, noise: Array) -> Array:
        """Data without noise has standard errors of zero. Its scale asks instead for outputs settled to their floor."""
        rule, signal, tally = self.rule, self.rule.typical(self._outputs.sizes.signal), summed.sums.tally
        own = rule.estimate(tally, summed.likelihood.scale, summed.leverage)
        clean = (noise <= TUNING.clean_oracle * self._outputs.sizes.signal) | (
            noise <= 1e-14 * self._outputs.sizes.level
        )
        # Residuals that double precision cannot resolve to the tolerance count as none.
        unresolved = (
            (noise <= 1e-14 * self._outputs.sizes.level) * np.sqrt(len(self._space)) / self._setting.method.tolerance
        )
        least, floor = (
            rule.typical(TUNING.surprising * noise * clean * factor) + 1e-15 * signal
            for factor in (1.0, np.maximum(unresolved, 1.0))
        )
        interpolated = (own < TUNING.clean_oracle / 10 * signal) & (not summed.weights.exact)
        if interpolated.any():  # Residuals that vanish at the nodes are only the interpolant's.
            interpolated &= rule.typical(self._misfit(values, columns)) < floor + EXACT * signal
        self._noiseless = interpolated | (own <= floor * np.where(self._noiseless, 10.0, 1.0))
        settled = np.maximum(own, least) * np.sqrt(tally.count.sum()) / min(self._setting.method.tolerance, 1.0)
        self._prior_weight = float(np.max(np.maximum(own, least) / settled)) if self._noiseless.all() else 1.0
        return np.where(self._noiseless, settled, own)

    def _misfit(self, values: NodeTable, columns: NodeTable) -> Array:
        """(q,): the residuals that the nodes' own rows leave after a linear fit to them alone."""
        measured, p = self._outputs.at(columns.lines), len(self._space)
        if np.count_nonzero(measured.root) < p + 2:
            return np.full(measured.y.shape[1], np.inf)
        residuals = ((values[columns.lines] - measured.y) * measured.root).ravel()
        design = (columns.data[..., :p] * measured.root[..., None]).reshape(-1, p)
        design /= np.linalg.norm(design, axis=0) + 1e-300
        return np.sqrt(
            np.mean((residuals - design @ np.linalg.lstsq(design, residuals)[0]).reshape(measured.y.shape) ** 2, axis=0)
        )
