"""Keeps the current point, and turns the oracle's answers there into a survey."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Asking, Caller, CallFailed
from lpigd_dist.solver.carry import carry
from lpigd_dist.solver.curvature import NEAR, STALE_INFORMATION, Curvature
from lpigd_dist.solver.differences import Stencil, first_stencil, stencil_along_axes
from lpigd_dist.solver.hessian import Hessians
from lpigd_dist.solver.metric import Quadratic, Scatter
from lpigd_dist.solver.nodes import Known, Nodes
from lpigd_dist.solver.reducer import Reducer, Sums, Tally
from lpigd_dist.solver.sampler import Sampler
from lpigd_dist.solver.scale import Scale
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Point, Survey, Trial, prior_loss, with_prior

SETTLED_GRADIENT = 1e-9  # the change of the gradient under this relative change of theta counts as zero
ROUNDING_MARGIN = 30.0  # and so does this many times its rounding error
MOST_SETBACKS = 6
MOVES = 30  # kept, to tell how flat the loss can be


class Surveyor:
    def __init__(self, setting: Setting, nodes: Nodes, start: Array, keeps_slopes: bool) -> None:
        """With `keeps_slopes`, a Jacobian may outlive its point, and the curvature is measured to tell for how long."""
        self.setting, self.space, self.nodes, self._keeps_slopes = setting, setting.space, nodes, keeps_slopes
        self.scale = Scale.of(setting)
        self.sampler = Sampler(Caller(setting.problem, self.space, self.reducer.link if self.reducer else None), nodes)
        self.point = self.anchor = Point(start)  # the slopes in use are the anchor's
        self.curvature, self.hessians = Curvature(), Hessians(setting, self.sampler)
        self.accuracy = setting.method.tolerance  # what new differences aim at, in standard errors
        self.moves: deque[tuple[Array, Array]] = deque(maxlen=MOVES)  # steps, and what each did to the gradient
        self._carry_from: tuple[Point, float] | None = None  # slopes that may be carried here, and the error allowed
        self._latest: Survey | None = None
        self._by_old_slopes: tuple[Array, Array] | None = None  # the last anchor, and its gradient at this point
        self._fallbacks, self._setbacks, self._suspected = [self.point], 0, False
        self._unseen: Mask = np.zeros(len(start), bool)  # parameters that a short step showed nothing of

    @property
    def survey(self) -> Survey:
        assert self._latest is not None
        return self._latest

    @property
    def reducer(self) -> Reducer | None:
        return self.scale.reducer if self.scale else None

    @property
    def noise_norm(self) -> float:
        """The oracle's noise over all rows, in standard errors."""
        tally = self.survey.sums.tally
        return float(np.sqrt(tally.weight @ self.sampler.noise**2)) if tally else 0.0

    def look(self) -> Asking[Survey]:
        """Get what the nodes still want here, let them learn, and survey."""
        if self._latest is None:
            self.hessians.note((yield from self.sampler.begin(self.point, self.hessians.wishes(self.point.z, None))))
        yield from self._carry()
        yield from self._fill()
        if self._lengthen_unseen():
            yield from self._fill()
        if self._latest is not None:
            yield from self.sampler.follow_values(self.point)
        self._compare_slopes()
        self.nodes.learn(self._known(self._latest))
        survey = self._summed()
        if survey.sums.tally and self._rescale(survey.sums.tally):
            survey = self._summed()
        doubt, carried = self.nodes.doubt(self._known(survey), survey.sums), self.anchor.carried
        self._latest = replace(survey, doubt=doubt.with_carried(carried.blur) if carried else doubt)
        self.hessians.follow(self._latest)
        return self._latest

    def attempt(self, z: Array, slopes: bool = False) -> Asking[Trial | None]:
        """Call the oracle at z; None if it fails there. With `slopes`, the trial's gradient uses its own Jacobian."""
        point, survey = Point(self.space.snapped(z)), self.survey
        for_hessian, whole = self.hessians.wishes(point.z, survey), slopes or self.setting.wide
        point.stencil = self.stencil(point.z) if whole else None
        try:
            self.hessians.note((yield from self.sampler.fill(point, point if whole else None, for_hessian)))
        except CallFailed:
            self.curvature.refused |= self._keeps_slopes and survey.quadratic.length(point.z - survey.z) < NEAR
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            weights = self.nodes.weights_for(replace(self._known(survey), values=point.values))
            if survey.reducer:
                sums = weights.reduce(point.values, point.slopes if slopes else survey.slopes, survey.reducer)
            else:
                sums = Sums(weights.gradient(point.values), None)
        if not np.isfinite(sums.gradient).all() or sums.loss == np.inf:
            return None
        return Trial(point, with_prior(sums, self.space, point.z, survey.prior_weight))

    def loss(self, trial: Trial) -> float:
        return trial.sums.loss + prior_loss(self.space, trial.point.z, self.survey.prior_weight)

    def accept(self, trial: Trial) -> None:
        self.moves.append((trial.point.z - self.survey.z, trial.sums.gradient - self.survey.sums.gradient))
        if self._keeps_slopes:
            self.curvature.note_step(self.survey, trial)
            self._by_old_slopes = self.anchor.z, trial.sums.gradient
        self._fallbacks, self.point = [self._fallbacks[0], self.point], trial.point
        if not self.scale or len(trial.point.slopes.lines):
            self.anchor = trial.point
        if trial.sums.tally:
            self._rescale(trial.sums.tally)

    def renew(self, allowed: float = 0.0) -> None:
        """Have the next look take new slopes, here. They may be carried, if that adds no more error than `allowed`."""
        point, moved = self.point, self.anchor is not self.point
        if self._latest and self._latest.z is point.z and moved:
            self._by_old_slopes = self.anchor.z, self._latest.sums.gradient
        may_carry = allowed and moved and self.anchor.stencil and not self.setting.wide  # it takes a round
        self._carry_from = (self.anchor, allowed) if may_carry else None
        self.anchor = point
        if point.carried:
            point.slopes, point.carried = point.slopes.without(point.carried.lines), None
        elif not self.sampler.own_slopes:
            point.slopes, point.changes, point.stencil = Table(), Table(), None

    def renew_for_steps(self, allowed: float) -> bool:
        """Renew slopes that would mislead a step, or shift the answer by more than `allowed`."""
        old = self.anchor is not self.point and self.curvature.outdates_steps(self.survey, self.anchor, allowed)
        if old:
            self.renew(allowed)
        return old

    def renew_for_errors(self, allowed: float) -> bool:
        """Renew slopes that would mislead the standard errors."""
        if self.anchor.carried and self.anchor.carried.blur > STALE_INFORMATION:
            self.renew()
        elif self.anchor is not self.point and self.curvature.outdates_errors(self.survey, self.anchor):
            self.renew(allowed)
        else:
            return False
        return True

    def remeasure_noise(self, suspected: bool) -> Asking[bool]:
        """When it is due, and once when `suspected`. True if it has changed so much that the slopes are renewed."""
        if not (self.sampler.due() or (suspected and not self._suspected)):
            return False
        self._suspected, before = self._suspected or suspected, self.noise_norm
        try:
            yield from self.sampler.remeasure(self.point)
        except CallFailed:
            return False
        slope_noise = (
            self.noise_norm * np.linalg.norm(self._slope_noise() @ self.survey.model.whiten) if self.scale else 0
        )
        changed = self.noise_norm > 2 * before and slope_noise > self.accuracy / 4
        if changed:
            self.point.carried = None  # so that the differenced slopes go too
            self.renew()
        return bool(changed)

    def _carry(self) -> Asking[None]:
        if self._carry_from:
            (old, allowed), self._carry_from, point = self._carry_from, None, self.point
            point.stencil = self.stencil(point.z)
            difference = partial(self.sampler.difference, point)
            with suppress(CallFailed):  # differences at every node know how to get round it
                yield from carry(old, point, self.survey, self.nodes.sites, allowed, difference)

    def _fill(self) -> Asking[None]:
        while True:
            self.anchor.stencil = self.anchor.stencil or self.stencil(self.anchor.z)
            try:
                yield from self.sampler.fill(self.point, self.anchor)
                return
            except CallFailed as failure:
                if self.anchor.stencil and (other := self.anchor.stencil.avoiding(self.space, failure.z)):
                    self.anchor.stencil, self.anchor.changes = other, Table()
                    continue
                # A new node may fail only because the last step went too far. If it fails at the start too, say so.
                self._fallbacks = [point for point in self._fallbacks if point is not self.point]
                if not self._fallbacks or self._setbacks > MOST_SETBACKS:
                    raise
                self.point = self.anchor = self._fallbacks[-1]
                self._setbacks, self._by_old_slopes = self._setbacks + 1, None

    def stencil(self, z: Array) -> Stencil | None:
        if not self.scale or self.sampler.own_slopes:
            return None
        first = first_stencil(self.space, z, self.sampler.relative_noise(self.point.values), self._unseen)
        if self._latest is None:
            return first
        root = self._latest.quadratic.root * ~self._unseen
        return stencil_along_axes(self.space, z, root, self.noise_norm, self.accuracy, self.curvature.shift, first)

    def _lengthen_unseen(self) -> bool:
        """A step too short to change a rounded or coarse oracle shows no effect. Try a long one before believing it."""
        if self.anchor.stencil is None:
            return False
        unseen = np.all(self.anchor.slopes.data == 0, axis=(0, 1))
        self._unseen = unseen if self._latest is None else self._unseen & unseen
        if self._latest is not None or not unseen.any():
            return False
        self.renew()
        return True

    def _compare_slopes(self) -> None:
        """Show the curvature what new slopes make of the gradient that the old ones gave, through the same weights."""
        if self._by_old_slopes is None or self.anchor is not self.point or not self.reducer:
            return
        (old_z, old_gradient), survey, self._by_old_slopes = self._by_old_slopes, self.survey, None
        assert survey.reducer is not None
        sums = self.nodes.weights_for(self._known(survey)).reduce(self.point.values, self.point.slopes, self.reducer)
        gradient = with_prior(sums, self.space, self.point.z, survey.prior_weight).gradient
        # A change of scale that all outputs share changes the unit, not the answer.
        gradient = gradient * np.exp(2 * np.log(self.reducer.scale / survey.reducer.scale).mean())
        self.curvature.note_jacobian(survey, self.point.z - old_z, gradient - old_gradient)

    def _rescale(self, tally: Tally) -> bool:
        """Take the residuals' scale from this tally. True if the pass that made it has to be repeated."""
        assert self.scale is not None
        used, sampler = self.scale, self.sampler
        self.scale = used.estimated(tally, sampler.noise, sampler.rounding_only, self.nodes.weights.exact)
        return self.scale.outdates(used, tally)

    def _summed(self) -> Survey:
        z, weights, values, slopes = self.point.z, self.nodes.weights, self.point.values, self.anchor.slopes
        prior_weight = self.scale.prior_weight if self.scale else 1.0
        sums = with_prior(weights.reduce(values, slopes, self.reducer), self.space, z, prior_weight)
        model: Quadratic | Scatter
        if sums.tally and sums.root is not None:
            noise = np.sqrt(sums.tally.weight @ self.sampler.noise**2) * self._slope_noise()
            model = Quadratic(sums.gradient, sums.root, self.space.low - z, self.space.high - z, noise)
        else:
            root, floor = sums.root, self._least_scatter(sums)
            if sums.root is not None and self.setting.method.epsilon is not None:  # the gap follows the plain norm
                root, floor = None, np.hypot(floor, np.linalg.norm(sums.root, axis=0))
            model = Scatter.of(sums.gradient, root, self.space.held(z, sums.gradient), floor)
        loss = sums.loss + prior_loss(self.space, z, prior_weight)
        return Survey(z, values, slopes, weights, self.reducer, prior_weight, sums, loss, model)

    def _least_scatter(self, sums: Sums) -> Array:
        rounding = self.sampler.noise * self.sampler.rounding_only * len(self.setting.problem.x)
        least = ROUNDING_MARGIN * rounding * np.sqrt(len(rounding)) / self.setting.method.tolerance
        if self.moves:
            move, change = self.moves[-1]
            moved = np.linalg.norm(move / self.space.sizes(self.point.z)) + 1e-100
            least = np.maximum(least, SETTLED_GRADIENT * np.abs(change) / moved)
        if sums.root is not None:
            return least
        # Without a covariance, the gradient is measured against the sampling error of one typical component.
        squares = np.mean(self.point.values.data**2, axis=0) * len(self.setting.problem.x)
        return np.maximum(least, np.sqrt(squares / len(least)))

    def _slope_noise(self) -> Array:
        return np.sqrt(2) * self.anchor.stencil.inverse if self.anchor.stencil else np.zeros((1, len(self.space)))

    def _known(self, survey: Survey | None) -> Known:
        anchor, noise = self.anchor, self.sampler.noise
        if survey and survey.model.whiten.size:
            whiten, importance = survey.model.whiten, survey.importance
        elif self.scale:
            importance = 1 / np.where(self.scale.spread > 0, self.scale.spread, 1.0)
            lengths = np.linalg.norm(anchor.slopes.data * importance[:, None], axis=(0, 1))
            whiten = np.diag(1 / np.where(lengths > 0, lengths, 1.0))
        else:
            whiten, importance = np.array(1.0), np.ones(len(noise))
        heading = anchor.stencil.heading if anchor.stencil else np.zeros(len(self.space))
        values = self.point.values
        return Known(values, anchor.slopes, whiten, importance, noise, self._slope_noise(), heading, anchor.changes)
