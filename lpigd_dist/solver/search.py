"""The search from one start: step while the step is large against the interpolation error, refine when it is not."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.solver import goal
from lpigd_dist.solver.caller import Asking
from lpigd_dist.solver.methods import NODES, OPTIMIZERS
from lpigd_dist.solver.metric import Quadratic
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Survey, Trial
from lpigd_dist.solver.surveyor import Surveyor

SAFETY = 0.8  # of the tolerance, that the estimate has to reach
INTERPOLATION_SHARE, STALE_SHARE = 0.85, 0.4  # of that; their squares leave room for the last step
AIM = 0.8  # refinement aims this far below what is needed, to need no further round
WORTH_A_STEP = 0.5  # the interpolation error, as a share of the step, below which the step is taken
FAR_BLUR, NEAR_BLUR = 0.3, 0.08  # relative errors of the Jacobian that steps, and standard errors, can bear
LEAST_CURVATURE, UNKNOWN_CURVATURE, UNKNOWN_BEND = 0.05, 0.3, 3.0
STALE_INFORMATION = 0.05  # the relative change of the Jacobian since it was taken, that standard errors can bear
CONTRACTING = 0.3  # an old Jacobian serves while each step is this much shorter than the last
NEAR = 10.0  # standard errors
NOISE_MARGIN = 3.0  # a noisy oracle is followed to this multiple of the error that all rows would leave
PATIENCE = 40  # steps that lower neither the loss nor the distance
ESCAPE = 0.1  # of the parameters' sizes

Status = Literal["converged", "budget", "stalled", "running"]


@dataclass(frozen=True)
class Standing:
    """A survey, and the answer that it gives."""

    survey: Survey
    z: Array
    error: float


class Search:
    def __init__(self, setting: Setting, start: Array) -> None:
        self.setting, self.optimizer = setting, OPTIMIZERS[setting.method.optimizer](setting)
        self.nodes = NODES[setting.method.nodes](setting)
        self.surveyor = Surveyor(setting, self.nodes, start, self.optimizer.extrapolates)
        self.standing: Standing | None = None
        self.steps, self.best_rank = 0, 0
        self._last_step, self._bends, self._audit_z = np.inf, [UNKNOWN_BEND], start
        self._remeasured, self._escaped, self._idle_steps, self._least_distance = False, False, 0, np.inf

    def run(self) -> Generator[Calls | Standing, Replies | None, tuple[Status, str]]:
        """Yields rounds, and the standing after each survey. Returns how it ended, and why if short of the tolerance."""
        surveyor, planned = self.surveyor, self.setting.method.iterations
        counted = planned is not None and self.setting.method.optimizer not in ("auto", "gauss-newton", "lbfgs")
        while True:
            survey = yield from surveyor.look()  # type: ignore[misc]
            self.standing = standing = self._stand(survey)
            yield standing
            tolerance, doubt, distance = goal.tolerance(surveyor), survey.doubt, survey.model.distance
            too_noisy = doubt.floor > INTERPOLATION_SHARE * SAFETY * tolerance
            target = max(NOISE_MARGIN * doubt.floor, tolerance) if too_noisy else SAFETY * tolerance
            surveyor.accuracy = max(tolerance, min(distance / 100, 0.3))
            spent = planned is not None and self.steps >= planned
            if max(distance, doubt.error) < np.sqrt(len(survey.z)) + target and self.nodes.widen():
                continue
            if (spent or not counted) and standing.error <= target and not self._hazy(survey):
                if (yield from self._challenge(survey, too_noisy)):  # type: ignore[misc]
                    continue
                return ("converged", "") if standing.error <= tolerance else ("stalled", "the oracle is too noisy")
            if spent:
                return "budget", f"its {planned} iterations are used up"
            if self.steps >= self.optimizer.most_steps and not counted:
                return "stalled", f"{self.steps} steps were not enough"
            needed = self._needs_nodes(survey, target)
            refined = (needed or self.setting.wide) and self._refine(survey, target, needed)
            stale = self._stale(survey, target)
            if stale:
                surveyor.refresh()
            if stale or (
                needed
                and refined
                and not (
                    self.setting.wide and distance > max(doubt.error / 2, target / 4) and doubt.blur < 2 * FAR_BLUR
                )
            ):
                continue
            if needed and not refined and not counted and distance < max(doubt.error / 10, target / 3):
                return (
                    ("converged", "")
                    if standing.error <= tolerance and not self.nodes.audit(False)
                    else ("stalled", "these nodes are too coarse")
                )
            trial = yield from self.optimizer.step(surveyor)  # type: ignore[misc]
            if trial is not None:
                self._take(survey, trial)
            if (trial is None or self._idle_steps > PATIENCE) and not counted:
                if not (yield from self._recover(survey)):  # type: ignore[misc]
                    return "stalled", "no step improves the fit"
            elif trial is None:
                self.steps += 1

    def _stand(self, survey: Survey) -> Standing:
        model, surveyor = survey.model, self.surveyor
        if np.linalg.norm(self._whitened(survey, survey.z - self._audit_z)) > NEAR + survey.doubt.error:
            self.nodes.forget_audits()
            self._audit_z = survey.z
        if not (self.optimizer.extrapolates and isinstance(model, Quadratic)):
            return Standing(survey, survey.z, float(np.hypot(survey.doubt.error, model.distance)))
        self.best_rank = max(self.best_rank, model.axes.whiten.shape[1])
        stencil = None if surveyor.sampler.own_slopes else surveyor.anchor.stencil
        one_sided = (stencil.ahead - stencil.z)[~stencil.central] if stencil else []
        misplaced = model.length(survey.z + model.newton - surveyor.anchor.z)
        left = self._curvature * misplaced + surveyor.curvature * max(map(model.length, one_sided), default=0.0) / 2
        left += (survey.doubt.blur + min(max(self._bends[-2:]) * model.distance, 1.0)) * model.distance
        if left >= model.distance:  # the last step would be a guess
            left += model.distance - (left - self._curvature * self._drift(survey))
            left = max(left, model.distance) * (1 + max(self._curvature - 0.3, 0) * 3 if self._curvature < 1 else 3)
            return Standing(survey, survey.z, float(np.hypot(survey.doubt.error, left)))
        space = surveyor.space
        z = np.select(
            [model.newton <= model.low, model.newton >= model.high], [space.low, space.high], survey.z + model.newton
        )
        return Standing(survey, z, float(np.hypot(survey.doubt.error, left / (1 - min(self._curvature, 0.7)))))

    @property
    def _curvature(self) -> float:
        """The shift of the answer for each standard error by which the Jacobian is misplaced."""
        surveyor = self.surveyor
        if surveyor.secant is None:
            return UNKNOWN_CURVATURE
        # What was measured over a long way says little of the directions that are left.
        far = surveyor.survey.quadratic.length(surveyor.secant[0]) > NEAR
        return max(surveyor.curvature, UNKNOWN_CURVATURE if far else LEAST_CURVATURE)

    def _drift(self, survey: Survey) -> float:
        return survey.quadratic.length(survey.z - self.surveyor.anchor.z)

    @staticmethod
    def _whitened(survey: Survey, move: Array) -> Array:
        root = survey.sums.root
        return root @ move if root is not None else np.zeros(1)

    def _hazy(self, survey: Survey) -> bool:
        """Whether the Jacobian is too rough or too old for standard errors."""
        if not isinstance(survey.model, Quadratic):
            return False
        return survey.doubt.blur > NEAR_BLUR or self._bends[-1] * self._drift(survey) > STALE_INFORMATION

    def _needs_nodes(self, survey: Survey, target: float) -> bool:
        doubt, distance = survey.doubt, survey.model.distance
        blur = NEAR_BLUR if distance < max(1.0, target) else FAR_BLUR
        return doubt.error > max(INTERPOLATION_SHARE * target, WORTH_A_STEP * distance) or doubt.blur > blur

    def _refine(self, survey: Survey, target: float, needed: bool) -> bool:
        distance, last = survey.model.distance, AIM * INTERPOLATION_SHARE * target
        ahead = 0.02 if self.setting.wide else AIM * WORTH_A_STEP
        aim = max(last, ahead * distance, 0.0 if self.setting.wide else survey.doubt.error / 10)
        refined = self.nodes.refine(
            aim, AIM * (NEAR_BLUR if distance < max(1.0, target) or self.setting.wide else FAR_BLUR)
        )
        if self.setting.wide and distance < NEAR:
            self.nodes.audit(False)
        return refined

    def _stale(self, survey: Survey, target: float) -> bool:
        if self.surveyor.anchor is self.surveyor.point:
            return False
        distance, drift = survey.model.distance, self._drift(survey)
        if distance > CONTRACTING * self._last_step and distance > 2 * survey.doubt.error:
            return True
        if distance < target and survey.doubt.error < target and self._bends[-1] * drift > STALE_INFORMATION:
            return True
        return self._curvature * drift > max(STALE_SHARE * target, 3 * distance, survey.doubt.error)

    def _take(self, survey: Survey, trial: Trial) -> None:
        model, move = survey.model, trial.point.z - survey.z
        if isinstance(model, Quadratic) and self.optimizer.extrapolates:
            self._last_step = max(model.length(move), 1e-300)
            unforeseen = model.whiten.T @ (trial.sums.gradient - model.gradient - model.root.T @ (model.root @ move))
            explained = survey.doubt.blur * self._last_step + 3 * survey.doubt.floor
            bend = max(float(np.linalg.norm(unforeseen)) - explained, 0.0) / self._last_step**2
            self._bends = [self._bends[-1], bend if self._last_step < 3 * NEAR else max(bend, UNKNOWN_BEND / 10)]
        better = survey.loss - self.surveyor.loss(trial) > 0.01 + 5 * self.surveyor.noise_norm
        better |= model.distance < 0.99 * self._least_distance or not self.optimizer.extrapolates
        self._least_distance = min(self._least_distance, model.distance)
        self._idle_steps = 0 if better else self._idle_steps + 1
        self.surveyor.accept(trial)
        self.steps += 1

    def _recover(self, survey: Survey) -> Asking[bool]:
        """After a step that failed, improve what it rested on. False if there is nothing left to improve."""
        surveyor = self.surveyor
        self._idle_steps, self._least_distance = 0, np.inf
        if surveyor.anchor is not surveyor.point:
            surveyor.refresh()
            return True
        if not self._remeasured:
            self._remeasured = True
            yield from surveyor.sampler.remeasure(surveyor.point)
            surveyor.refresh()
            return True
        self.nodes.forget_audits()
        return self.nodes.widen() or (
            survey.doubt.error > survey.model.distance / 1000
            and self.nodes.refine(survey.doubt.error / 4, survey.doubt.blur / 2)
        )

    def _challenge(self, survey: Survey, too_noisy: bool) -> Asking[bool]:
        """Test an answer that seems good. True if there is more to look at."""
        null = survey.model.axes.null if isinstance(survey.model, Quadratic) else np.zeros((0, 0))
        if self.nodes.audit(thorough=bool(null.size)):
            return True
        if too_noisy and not self._remeasured:
            self._remeasured = True
            yield from self.surveyor.sampler.remeasure(self.surveyor.point)
            return True
        if self._escaped or not null.size:
            return False
        # A direction without slope may be a saddle or a plateau, which only a long step can tell.
        sizes = self.surveyor.space.sizes(survey.z)
        for direction in (*null.T, *-null.T):
            trial = yield from self.surveyor.attempt(survey.z + ESCAPE * direction / np.abs(direction / sizes).max())
            if (
                trial
                and self.surveyor.loss(trial)
                < survey.loss - 0.01 - 5 * self.surveyor.noise_norm - survey.model.distance**2
            ):
                self._take(survey, trial)
                self.surveyor.refresh()
                return True
        self._escaped = True
        return False
