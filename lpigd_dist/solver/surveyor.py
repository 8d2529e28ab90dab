"""Keeps the current point, and turns the oracle's answers there into a survey."""

from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Asking, Caller, CallFailed
from lpigd_dist.solver.differences import Stencil, first_stencil, stencil_along_axes
from lpigd_dist.solver.metric import Quadratic, Scatter
from lpigd_dist.solver.nodes import Known, Nodes
from lpigd_dist.solver.reducer import Reducer, Sums, Tally
from lpigd_dist.solver.sampler import Sampler
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Point, Survey, Trial, prior_loss, with_prior

NOISELESS = 1e-6  # times the tolerance: residuals this small against the outputs' spread are taken as no noise at all
CLEAN_ORACLE = 1e-5  # and so are residuals at the oracle's own noise, if that is below this share of the spread
ROUNDED_ORACLE = 1e-12  # noise below this share of the outputs is the arithmetic's
SETTLED_GRADIENT = 1e-9  # the change of the gradient under this relative change of theta counts as zero
SCALE_DRIFT = 0.03  # a pass is repeated if the residuals' scale was wrong by more
RETREATS = (-1.0, 0.05, -1.0)  # what a difference step is multiplied by, each time the oracle refuses it
MOST_SETBACKS = 6


class Surveyor:
    def __init__(self, setting: Setting, nodes: Nodes, start: Array, measures_curvature: bool) -> None:
        self.measures_curvature = measures_curvature
        self.setting, self.space, self.nodes = setting, setting.space, nodes
        self.reducer = Reducer.of(setting.problem, setting.method) if setting.measured else None
        self.sampler = Sampler(Caller(setting.problem, self.space, self.reducer.link if self.reducer else None), nodes)
        self.point = self.anchor = Point(start)  # the slopes in use are the anchor's
        self.latest: Survey | None = None
        self.accuracy = setting.method.tolerance  # what new differences aim at, in standard errors
        self.curvature = 0.0  # the shift of the answer for each standard error that the anchor is away
        self.secant: tuple[Array, Array] | None = None  # a move of the anchor, and what it did to the gradient
        self._before: tuple[Array, Point, Array, Array] | None = None
        self._fallbacks, self._setbacks = [self.point], 0
        self._prior_weight, self._gradient_floor = 1.0, np.zeros(len(start))
        self._unseen = np.zeros(len(start), bool)  # parameters that a short step showed nothing of
        self._noiseless = np.zeros(1, bool)
        if setting.measured:
            self._spread, self._root = setting.measured.typical()

    @property
    def survey(self) -> Survey:
        assert self.latest is not None
        return self.latest

    @property
    def noiseless(self) -> bool:
        return bool(self._noiseless.all())

    @property
    def noise_norm(self) -> float:
        """The oracle's noise over all rows, in standard errors."""
        tally = self.survey.sums.tally
        return float(np.sqrt(tally.weight @ self.sampler.noise**2)) if tally else 0.0

    def look(self) -> Asking[Survey]:
        """Get what the nodes still want here, let them learn, and survey."""
        if self.latest is None:
            yield from self.sampler.begin(self.point)
        yield from self._fill()
        if self.reducer and not self.sampler.own_slopes and self._lengthen_unseen():
            yield from self._fill()
        self._measure_curvature()
        self.nodes.learn(self._known(self.latest))
        survey = self._summed()
        if survey.sums.tally and self._rescale(survey.sums.tally):
            survey = self._summed()
        self.latest = replace(survey, doubt=self.nodes.doubt(self._known(survey), survey.sums))
        return self.latest

    def attempt(self, z: Array, slopes: bool = False) -> Asking[Trial | None]:
        """Call the oracle at z; None if it fails there. With `slopes`, the trial's gradient uses its own Jacobian."""
        point, survey = Point(self.space.snapped(z)), self.survey
        eager = slopes or self.setting.wide
        if eager and self.reducer:
            point.stencil = self._stencil(point.z)
        try:
            yield from self.sampler.fill(point, point if eager else None, pending=eager)
        except CallFailed:
            return None
        if not survey.reducer:
            sums = Sums(survey.weights.gradient(point.values), None)
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                sums = survey.weights.reduce(point.values, point.slopes if slopes else survey.slopes, survey.reducer)
        if not np.isfinite(sums.gradient).all() or sums.loss == np.inf:
            return None
        return Trial(point, with_prior(sums, self.space, point.z, survey.prior_weight))

    def loss(self, trial: Trial) -> float:
        return trial.sums.loss + prior_loss(self.space, trial.point.z, self.survey.prior_weight)

    def accept(self, trial: Trial) -> None:
        moved = np.linalg.norm((trial.point.z - self.survey.z) / self.space.sizes(self.survey.z))
        change = np.abs(trial.sums.gradient - self.survey.sums.gradient)
        self._gradient_floor = SETTLED_GRADIENT * change / moved if moved else self._gradient_floor
        self._fallbacks = [self._fallbacks[0], self.point]
        self.point = trial.point
        self._remember(trial.sums)
        if not self.reducer or len(trial.point.slopes.lines):
            self.anchor = trial.point
        if trial.sums.tally:
            self._rescale(trial.sums.tally)

    def refresh(self) -> None:
        """Have the next look take new slopes, here."""
        if self.latest and self.latest.z is self.point.z:
            self._remember(self.latest.sums)
        self.anchor = self.point
        if not self.sampler.own_slopes:
            self.point.slopes, self.point.stencil = Table(), None

    def _remember(self, sums: Sums) -> None:
        """Keep the gradient that the old Jacobian gives here, to compare the new one's with."""
        if self.latest and self.latest.reducer and self.anchor is not self.point and self.measures_curvature:
            self._before = self.anchor.z, self.point, sums.gradient, self.latest.reducer.scale

    def _measure_curvature(self) -> None:
        before, self._before = self._before, None
        if before is None or self.reducer is None or not (self.anchor is self.point is before[1]):
            return
        (old_z, _, old_gradient, old_scale), survey = before, self.survey
        sums = survey.weights.reduce(self.point.values, self.point.slopes, self.reducer)
        gradient = with_prior(sums, self.space, self.point.z, self._prior_weight).gradient
        # A change of scale that all outputs share changes the unit, not the answer.
        change = gradient * np.exp(2 * np.log(self.reducer.scale / old_scale).mean()) - old_gradient
        self.secant = self.point.z - old_z, change
        shift = np.linalg.norm(change @ survey.model.whiten) - 3 * survey.doubt.floor
        self.curvature = float(max(shift, 0.0) / max(survey.quadratic.length(self.secant[0]), 1e-300))

    def _fill(self) -> Asking[None]:
        retreats = list(RETREATS)
        while True:
            if self.reducer and self.anchor.stencil is None:
                self.anchor.stencil = self._stencil(self.anchor.z)
            try:
                return (yield from self.sampler.fill(self.point, self.anchor))
            except CallFailed as failure:
                if self.anchor.stencil and retreats and not (failure.z is self.point.z or failure.z is self.anchor.z):
                    self.anchor.stencil = self.anchor.stencil.shortened(self.space, retreats.pop(0))
                    continue
                # A new node may fail only because the last step went too far. If it fails at the start too, say so.
                self._fallbacks = [point for point in self._fallbacks if point is not self.point]
                if not self._fallbacks or self._setbacks > MOST_SETBACKS:
                    raise
                self.point = self.anchor = self._fallbacks[-1]
                self._setbacks += 1

    def _stencil(self, z: Array) -> Stencil:
        first = first_stencil(self.space, z, self.sampler.relative_noise(self.point), self._unseen)
        if self.latest is None:
            return first
        root = self.latest.quadratic.root * ~self._unseen
        return stencil_along_axes(self.space, z, root, self.noise_norm, self.accuracy, self.curvature, first)

    def _lengthen_unseen(self) -> bool:
        """A step too short to change a rounded or coarse oracle shows no effect. Try a long one before believing it."""
        slopes = self.anchor.slopes.data
        unseen = ~slopes.any(axis=(0, 1))
        if self.latest is not None or not (unseen & ~self._unseen).any():
            self._unseen &= unseen
            return False
        self._unseen = unseen
        self.refresh()
        return True

    def _summed(self) -> Survey:
        z, weights, values, slopes = self.point.z, self.nodes.weights, self.point.values, self.anchor.slopes
        sums = with_prior(weights.reduce(values, slopes, self.reducer), self.space, z, self._prior_weight)
        loss = sums.loss + prior_loss(self.space, z, self._prior_weight)
        model: Quadratic | Scatter
        if sums.tally and sums.root is not None:
            noise = np.sqrt(sums.tally.weight @ self.sampler.noise**2) * self._slope_noise()
            model = Quadratic(sums.gradient, sums.root, self.space.low - z, self.space.high - z, noise)
        else:
            held = ((z <= self.space.low) & (sums.gradient > 0)) | ((z >= self.space.high) & (sums.gradient < 0))
            floor = self._gradient_floor
            if sums.root is None:
                floor = np.maximum(
                    floor, np.sqrt(np.mean(values.data**2, axis=0) * len(self.setting.sites.rows) / len(z))
                )
            model = Scatter.of(sums.gradient, sums.root, held, floor)
        return Survey(z, values, slopes, weights, self.reducer, self._prior_weight, sums, loss, model)

    def _slope_noise(self) -> Array:
        stencil = None if self.sampler.own_slopes else self.anchor.stencil
        return np.sqrt(2) * stencil.inverse if stencil else np.zeros((1, len(self.space)))

    def _known(self, survey: Survey | None) -> Known:
        values, slopes, noise = self.point.values, self.anchor.slopes, self.sampler.noise
        if not self.reducer:
            whiten = survey.model.whiten if survey else np.array(1.0)
            return Known(values, slopes, whiten, np.ones(len(noise)), noise, np.zeros((1, len(noise))))
        if survey and survey.sums.tally and survey.model.whiten.size:
            tally = survey.sums.tally
            whiten, importance = survey.model.whiten, np.sqrt(tally.weight / np.maximum(tally.count, 1))
        else:
            importance = 1 / np.where(self._spread > 0, self._spread, 1.0)
            lengths = np.linalg.norm(slopes.data * importance[:, None], axis=(0, 1))
            whiten = np.diag(1 / np.where(lengths > 0, lengths, 1.0))
        return Known(values, slopes, whiten, importance, noise, self._slope_noise())

    def _rescale(self, tally: Tally) -> bool:
        """Take the residuals' scale from this tally. True if a pass made with the old scale has to be repeated."""
        reducer, tolerance, noise = self.reducer, self.setting.method.tolerance, self.sampler.noise
        if reducer is None or reducer.sharing == "none":
            return False
        spread, rows = reducer.spread(tally, len(self.space)), np.sqrt(tally.count.sum())
        floor = np.where(noise <= CLEAN_ORACLE * self._spread, 3 * noise, 0.0)
        if not self.nodes.weights.exact:
            floor = np.maximum(floor, NOISELESS * tolerance * self._spread)
        rounding = noise * (noise <= ROUNDED_ORACLE * np.abs(self.point.values.data).max(axis=0))
        floor, rounding = floor * self._root, rounding * self._root
        if reducer.sharing == "all":
            floor, rounding = (np.full(len(spread), np.sqrt(np.mean(least**2))) for least in (floor, rounding))
        self._noiseless = self._noiseless | (spread <= floor)
        least = np.maximum(np.where(self._noiseless, floor, 0.0), 3 * rounding) * rows / tolerance
        scale = np.maximum(np.maximum(spread, least), 1e-150)
        self._prior_weight = float(np.max(np.maximum(spread, floor) / scale)) if self.noiseless else 1.0
        change = np.abs(np.log(scale / reducer.scale)).max()
        self.reducer = reducer.with_scale(scale)
        moves_the_answer = reducer.sharing == "each" or bool(tally.sizes) or self.space.prior_root.any()
        return bool(change > (1e-3 * tolerance / rows if moves_the_answer else SCALE_DRIFT))
