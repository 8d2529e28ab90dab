"""The search from one start: step while the step is large against the interpolation error, refine when it is not."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lpigd_dist.calls import Array, Calls
from lpigd_dist.solver import goal
from lpigd_dist.solver.caller import Asking
from lpigd_dist.solver.curvature import NEAR
from lpigd_dist.solver.methods import NODES, OPTIMIZERS
from lpigd_dist.solver.metric import Quadratic, Scatter
from lpigd_dist.solver.ripples import Ripples
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Survey, Trial
from lpigd_dist.solver.surveyor import Surveyor

SAFETY = 0.8  # of the tolerance, that the estimate has to reach
INTERPOLATION_SHARE, STALE_SHARE = 0.85, 0.4  # of that target; their squares leave room for the last step
AIM = 0.7  # refinement aims this far below what is needed, to need no further round
WORTH_A_STEP = 0.5  # the interpolation error, as a share of the step, below which the step is taken
LOOK_AHEAD = 0.01  # with many workers, nodes are bought for a step this much shorter than the present one
DEEPEST = 0.1  # with few, one round cuts the error to no less than this share, since theta will move
FAR_BLUR, NEAR_BLUR = 0.4, 0.12  # relative errors of the Jacobian that steps, and standard errors, can bear
SHARP_REACH = 2.0  # times the tolerance: the distance over which the audit of a kinked oracle holds
COARSEST_DIFFERENCES = 0.3  # standard errors: what differences aim at, however far the answer is
NOISE_MARGIN = 4.0  # a noisy oracle is followed to this multiple of the error that all rows would leave
PATIENCE, MOST_CIRCLES = 15, 2  # steps that lower neither the loss nor the distance, and how often that may happen
ESCAPE = 0.1  # of the parameters' sizes
COUNTED = ("gd", "nesterov", "sgd", "minibatch", "svrg")  # these take exactly `iterations` steps, if that is given

Status = Literal["converged", "budget", "stalled", "running"]
Ending = tuple[Status, str]  # and why, if short of the tolerance


@dataclass(frozen=True)
class Standing:
    """A survey, and the answer that it gives."""

    survey: Survey
    z: Array
    error: float
    ahead: float  # the distance that steps with calls have yet to cover


Run = Generator[Calls | Standing, Any, Ending]


class Search:
    def __init__(self, setting: Setting, start: Array) -> None:
        self.setting, self.optimizer = setting, OPTIMIZERS[setting.method.optimizer](setting)
        self.nodes = NODES[setting.method.nodes](setting)
        self.surveyor = Surveyor(setting, self.nodes, start, self.optimizer.extrapolates)
        self.standing: Standing | None = None
        self.steps = self.best_rank = self._idle_steps = self._circles = 0
        self._audit_z, self._audit_gradient = start, np.zeros(len(start))
        self._least_distance, self._escaped = np.inf, False
        self._ripples = Ripples(self.surveyor, self.optimizer.extrapolates)

    def run(self) -> Run:
        """Yields rounds of calls, and the standing after each survey."""
        while True:
            yield (yield from self.look())
            assert self.standing is not None  # a race may have looked again
            if ending := (yield from self._advance(self.standing)):
                return ending

    def look(self) -> Asking[Standing]:
        survey = yield from self.surveyor.look()
        self._age_audits(survey)
        self.standing = self._stand(survey)
        return self.standing

    def _advance(self, standing: Standing) -> Asking[Ending | None]:
        """End, or change the nodes, the slopes or theta for the next survey."""
        survey, method, tolerance = standing.survey, self.setting.method, goal.tolerance(self.surveyor)
        doubt, distance = survey.doubt, survey.model.distance
        too_noisy = doubt.floor > INTERPOLATION_SHARE * SAFETY * tolerance
        target = max(NOISE_MARGIN * doubt.floor, tolerance) if too_noisy else SAFETY * tolerance
        self.surveyor.accuracy = max(tolerance, min(max(distance / 100, doubt.floor), COARSEST_DIFFERENCES))
        if max(distance, doubt.error) < np.sqrt(len(survey.z)) + target and self.nodes.widen():
            return None
        if standing.error <= target and not self._counting and doubt.blur <= self._bearable_blur(survey, target):
            if self.surveyor.renew_for_errors(STALE_SHARE * target) or (yield from self._challenge(survey, too_noisy)):
                return None
            hidden = "" if self.setting.space.start.all() else ", or a start of 0 hides how small a parameter is"
            return ("converged", "") if standing.error <= tolerance else ("stalled", f"the oracle is too noisy{hidden}")
        if method.iterations is not None and self.steps >= method.iterations:
            return "budget", f"its {method.iterations} iterations are used up"
        if self.steps >= self.optimizer.most_steps and not self._counting:
            return "stalled", f"{self.steps} steps were not enough"
        if (yield from self.surveyor.hessians.ahead(survey)):
            return None
        obstacle = yield from self._improve(standing, target)
        if obstacle is None or (standing.error <= tolerance and self.nodes.audit(False)):
            return None
        return ("converged", "") if standing.error <= tolerance else ("stalled", obstacle)

    def _improve(self, standing: Standing, target: float) -> Asking[str | None]:
        """Refine, renew the slopes or step, whichever is due. Returns what stands in the way if none can help."""
        surveyor, survey, distance, wide = self.surveyor, standing.survey, standing.ahead, self.setting.wide
        doubt = survey.doubt
        bearable = max(INTERPOLATION_SHARE * target / surveyor.curvature.leverage, WORTH_A_STEP * distance)
        coarse = doubt.error > bearable or doubt.blur > self._bearable_blur(survey, target)
        if coarse and doubt.from_slopes > doubt.error / 2 and (yield from surveyor.remeasure_noise(suspected=False)):
            return None
        if coarse and doubt.carried > bearable / 2:
            surveyor.renew(STALE_SHARE * target)
            return None
        refined = (coarse or wide) and self._refine(survey, distance, target)
        # Many workers can take a doubtful step in the same round as the new nodes.
        bold = doubt.sharp and distance > doubt.error  # a kink's blur lasts for many rounds, and misleads little
        hopeful = wide and distance > max(doubt.error, target) / 2 and (doubt.blur < FAR_BLUR or bold)
        if surveyor.renew_for_steps(STALE_SHARE * target) or (coarse and refined and not hopeful):
            return None
        counting = self._counting
        if coarse and not refined and not counting and distance < max(doubt.error / 10, target / 3):
            return "these nodes are too coarse"
        ripples = self._ripples
        if not coarse and ripples.creased and (self.nodes.audit(False) or (yield from ripples.find())):
            return None
        trial = yield from (
            self.optimizer.step(surveyor) if ripples.lowest is None else surveyor.attempt(ripples.lowest)
        )
        if trial is not None:
            self._take(survey, trial)
            if ripples.lowest is not None:
                ripples.renew_slopes()
        elif counting:
            self.steps += 1
        stuck = (trial is None or self._idle_steps > PATIENCE) and not counting
        return "no step improves the fit" if stuck and not (yield from self._recover(survey)) else None

    @property
    def _counting(self) -> bool:
        """Whether steps remain of a fixed number, which are taken whatever the error."""
        method = self.setting.method
        return method.optimizer in COUNTED and self.steps < (method.iterations or 0)

    def _stand(self, survey: Survey) -> Standing:
        model, space, curvature = survey.model, self.setting.space, self.surveyor.curvature
        z, left = survey.z, model.distance
        if (lower := self._ripples.follow()) is not None:
            return Standing(survey, z, float(np.hypot(survey.doubt.error, lower) * curvature.leverage), lower)
        if self.optimizer.extrapolates and isinstance(model, Quadratic):
            self.best_rank = max(self.best_rank, model.axes.whiten.shape[1])
            move, left = curvature.last_step(survey, self.surveyor.anchor)
            z = np.select([move <= model.low, move >= model.high], [space.low, space.high], z + move)
        elif self.surveyor.moves:
            stepped = self.surveyor.hessians.last_step(survey, *self.surveyor.moves[-1])
            z, left = stepped if stepped and stepped[1] < left else (z, left)
        settled = isinstance(model, Scatter) and left <= STALE_SHARE * self.setting.method.tolerance
        error = survey.over_all_rows(np.hypot(survey.doubt.error * curvature.leverage, left))
        return Standing(survey, z, error, left if settled else model.distance)

    def _age_audits(self, survey: Survey) -> None:
        model, doubt = survey.model, survey.doubt
        if isinstance(model, Quadratic):
            moved = model.length(survey.z - self._audit_z)
        else:
            moved = float(np.linalg.norm(np.dot(survey.sums.gradient - self._audit_gradient, model.whiten)))
        if moved > (SHARP_REACH * self.setting.method.tolerance if doubt.sharp else NEAR + doubt.error):
            self.nodes.forget_audits()
            self._audit_z, self._audit_gradient = survey.z, survey.sums.gradient

    def _bearable_blur(self, survey: Survey, target: float) -> float:
        return NEAR_BLUR if survey.model.distance < max(1.0, target) else FAR_BLUR

    def _refine(self, survey: Survey, distance: float, target: float) -> bool:
        last = AIM * INTERPOLATION_SHARE * target / self.surveyor.curvature.leverage
        if not self.setting.wide:
            aim = max(last, AIM * WORTH_A_STEP * distance, DEEPEST * survey.doubt.error)
            refined = self.nodes.refine(aim, AIM * self._bearable_blur(survey, target))
            return (survey.doubt.sharp and max(distance, survey.doubt.error) < 1 and self.nodes.audit(False)) or refined
        refined = self.nodes.refine(max(last / 2, LOOK_AHEAD * distance), AIM * NEAR_BLUR)
        return self.nodes.audit(False) or refined

    def _take(self, survey: Survey, trial: Trial) -> None:
        surveyor, distance = self.surveyor, survey.model.distance
        better = survey.loss - surveyor.loss(trial) > self._real_gain(survey) or distance < 0.99 * self._least_distance
        self._least_distance = min(self._least_distance, distance)
        self._idle_steps = 0 if better or not self.optimizer.extrapolates else self._idle_steps + 1
        surveyor.accept(trial)
        self.steps += trial.steps

    def _real_gain(self, survey: Survey) -> float:
        """The least fall of the loss that is neither noise nor the last fraction of a standard error."""
        return 5 * self.surveyor.noise_norm + (1e-9 if survey.weights.exact else 0.5)

    def _recover(self, survey: Survey) -> Asking[bool]:
        """After steps that failed, improve what they rested on. False if there is nothing left to improve."""
        surveyor, doubt = self.surveyor, survey.doubt
        if self._idle_steps <= PATIENCE and (surveyor.anchor is not surveyor.point or surveyor.anchor.carried):
            surveyor.renew()
            return True
        self._circles += self._idle_steps > PATIENCE
        if self._circles > MOST_CIRCLES:
            return False
        self._idle_steps, self._least_distance = 0, np.inf
        if (yield from surveyor.remeasure_noise(suspected=True)) or self.nodes.widen():
            return True
        matters = doubt.error > survey.model.distance / 30
        return (matters and self.nodes.refine(doubt.error / 4, doubt.blur / 2)) or self.nodes.audit(True)

    def _challenge(self, survey: Survey, too_noisy: bool) -> Asking[bool]:
        """Test an answer that seems good. True if there is more to look at."""
        surveyor = self.surveyor
        null = survey.model.axes.null if isinstance(survey.model, Quadratic) else np.zeros((0, 0))
        if self.nodes.audit(thorough=bool(null.size)):
            return True
        if too_noisy and (yield from surveyor.remeasure_noise(suspected=True)):
            return True
        if (yield from self._ripples.find()):
            return True
        if self._escaped or not null.size:
            return False
        # A direction without slope may be a saddle or a plateau, which only a long step can tell.
        sizes, least_gain = surveyor.space.sizes(survey.z), self._real_gain(survey) + survey.model.distance**2 + 0.01
        for direction in (*null.T, *-null.T):
            trial = yield from surveyor.attempt(survey.z + ESCAPE * direction / np.abs(direction / sizes).max())
            if trial and surveyor.loss(trial) < survey.loss - least_gain:
                self._take(survey, trial)
                surveyor.renew()
                return True
        self._escaped = True
        return False
