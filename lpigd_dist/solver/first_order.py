"""Gradient descent and Nesterov's method on the mean loss F, projected onto the bounds.

With a given step they are the textbook's: θ ← θ - step ∇F is the paper's update (31). Without one, the step comes from
the curvature that the last moves met, and a simulator's parameters are scaled so that their units do not matter.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.solver.caller import Asking
from lpigd_dist.solver.goal import mean_loss_unit
from lpigd_dist.solver.metric import Quadratic
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Trial
from lpigd_dist.solver.surveyor import Surveyor

MOST_STEPS = 20_000
TRIES = 30  # halvings of one step
FIRST_REACH, REACH = 0.1, 1.0  # of each parameter's size, that a measured step may move it
OVERSHOOTS = 20  # in a row, after which a given step is known to be too long
LOSS_MEMORY, STEP_MEMORY = 10, 5  # of the highest loss that a step may return to, and of the short steps
ALIGNED = 0.8  # the squared cosine between a move and its change of gradient above which the long step is safe
RELAXATION = 1.05  # Nesterov's measured step grows by this each iteration, in case the loss has become flatter


@dataclass(frozen=True)
class Move:
    """One trial, in terms of F. Lengths are in the scaled parameters."""

    trial: Trial
    rise: float  # of F; for a gradient oracle, by the trapezoid rule
    length: float  # |s|², for the move s
    bend: float  # s · y, for the change of gradient y
    change: float  # |y|²


class Slope:
    """The gradient of F at the survey, and moves from there."""

    def __init__(self, surveyor: Surveyor) -> None:
        survey, self._surveyor, self._unit = surveyor.survey, surveyor, mean_loss_unit(surveyor)
        self.z, self._gradient, self._scale = survey.z, self._unit * survey.sums.gradient, np.ones(len(survey.z))
        if surveyor.setting.method.step is None and isinstance(survey.model, Quadratic):
            self._scale = 1 / (self._unit * survey.model.axes.lengths**2)
        space = surveyor.space
        self._free = ~(((self.z <= space.low) & (self._gradient > 0)) | ((self.z >= space.high) & (self._gradient < 0)))
        self.downhill = -self._scale * self._gradient * self._free

    def longest(self, reach: float) -> float:
        """The step that moves no parameter by more than this share of its size."""
        return float(reach / (np.abs(self.downhill / self._surveyor.space.sizes(self.z)).max() + 1e-150))

    def climbs(self, move: Array) -> bool:
        return bool(self._gradient @ move > 0)

    def to(self, z: Array) -> Asking[Move | None]:
        """None if the oracle fails there."""
        surveyor = self._surveyor
        trial = yield from surveyor.attempt(z, slopes=True)
        if trial is None:
            return None
        s, y = trial.point.z - self.z, self._unit * trial.sums.gradient - self._gradient
        rise = float((self._gradient + y / 2) @ s)
        if surveyor.reducer:
            survey = surveyor.survey
            slack = 3 * surveyor.noise_norm + survey.doubt.from_slopes * survey.quadratic.length(s)
            rise = self._unit * (surveyor.loss(trial) - survey.loss)
            rise = min(rise, max(rise - self._unit * slack, 0.0))
        return Move(trial, rise, float(s @ (s / self._scale)), float(s @ y), float(y @ (y * self._scale * self._free)))

    def stuck(self, z: Array) -> bool:
        return np.array_equal(self._surveyor.space.snapped(z), self.z)


class GivenStep:
    """Takes the job's step as it is, unless the oracle fails there, and tells the user if it cannot converge."""

    def __init__(self, step: float) -> None:
        self._step, self._overshoots = step, 0.0

    def take(self, slope: Slope, move: Array, limit: float) -> Asking[Trial | None]:
        """`limit` is the product of step and curvature at which the method stops converging."""
        for halvings in range(TRIES):
            if slope.stuck(z := slope.z + move / 2**halvings):
                break
            if made := (yield from slope.to(z)):
                self._watch(made, limit)
                return made.trial
        return None

    def _watch(self, made: Move, limit: float) -> None:
        excess = self._step * made.bend / (limit * made.length)
        # Each tenfold excess counts as a further overshoot, so that the message comes before an overflow.
        self._overshoots = self._overshoots + 1 + np.log10(excess) if excess >= 1 else 0.0
        if self._overshoots >= OVERSHOOTS:
            raise JobError(
                f"step = {self._step:g} is too long for the loss's curvature, {made.bend / made.length:.3g} here, so "
                f"the steps overshoot. Set step to {made.length / made.bend:.2g} or less, or leave it out."
            )


class GradientDescent:
    """Without a given step: Barzilai and Borwein's long and short steps, which may raise the loss for a while."""

    extrapolates, most_steps = False, MOST_STEPS

    def __init__(self, setting: Setting) -> None:
        self._given = setting.method.step
        self._step: float | None = None
        self._guard = GivenStep(setting.method.step or 0.0)
        self._short_steps: deque[float] = deque(maxlen=STEP_MEMORY)
        self._losses = deque([0.0], maxlen=LOSS_MEMORY)

    def step(self, surveyor: Surveyor) -> Asking[Trial | None]:
        slope = Slope(surveyor)
        if self._given is not None:
            return (yield from self._guard.take(slope, self._given * slope.downhill, 2.0))
        step = min(self._step, slope.longest(REACH)) if self._step else slope.longest(FIRST_REACH)
        for _ in range(TRIES):
            if slope.stuck(z := slope.z + step * slope.downhill):
                break
            made = yield from slope.to(z)
            if made and self._losses[-1] + made.rise <= max(self._losses):
                self._losses.append(self._losses[-1] + made.rise)
                self._step = self._next_step(made) if made.bend > 0 and made.change > 0 else 4 * step
                return made.trial
            step = min(step / 2, made.length / made.bend) if made and made.bend > 0 else step / 4
        self._step = None
        return None

    def _next_step(self, made: Move) -> float:
        long, short = made.length / made.bend, made.bend / made.change
        self._short_steps.append(short)
        return long if short > ALIGNED * long else min(self._short_steps)


class Nesterov:
    """The survey stands at the look-ahead point. Without `mu`, momentum builds up until a move would go uphill."""

    extrapolates, most_steps = False, MOST_STEPS

    def __init__(self, setting: Setting) -> None:
        self._given, self._mu = setting.method.step, setting.method.mu
        self._guard = GivenStep(setting.method.step or 0.0)
        self._step = self._given
        self._last: Array | None = None  # where the last gradient step ended
        self._streak = 0

    def step(self, surveyor: Surveyor) -> Asking[Trial | None]:
        slope = Slope(surveyor)
        if self._given is not None:
            return (yield from self._guard.take(slope, self._ahead(slope, surveyor, self._given) - slope.z, 4 / 3))
        step = min(self._step, slope.longest(REACH)) if self._step else slope.longest(FIRST_REACH)
        for _ in range(TRIES):
            if slope.stuck(z := self._ahead(slope, surveyor, step)):
                break
            made = yield from slope.to(z)
            safe = np.sqrt(made.length / (made.change + 1e-300)) if made else 0.0
            if made and (step <= 2 * safe or made.rise <= 0):
                self._step = min(safe, RELAXATION * step) if self._step else safe
                return made.trial
            step, self._last = max(safe, step / 10), None
        self._step = None
        return None

    def _ahead(self, slope: Slope, surveyor: Surveyor, step: float) -> Array:
        end = np.clip(slope.z + step * slope.downhill, surveyor.space.low, surveyor.space.high)
        last, self._last = self._last, end
        known = self._mu is not None and self._given is not None
        if known and last is None:
            last = slope.z
        if last is None or (not known and slope.climbs(end - last)):
            self._streak = 0
            return end
        self._streak += 1
        root = np.sqrt(min((self._mu or 0.0) * step, 1.0))
        return end + ((1 - root) / (1 + root) if known else self._streak / (self._streak + 3)) * (end - last)
