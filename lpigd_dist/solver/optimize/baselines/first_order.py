"""Gradient descent and Nesterov's method on the mean loss F, projected onto the bounds.

With a given step they are the textbook's: θ ← θ - step ∇F is the paper's update (31). Without one, the step comes from
the curvature that the last moves met, and a simulator's parameters are scaled so that their units do not matter.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.optimize.models import LocalModel
from lpigd_dist.solver.optimize.protocol import Optimizer, Trials, TrialStep
from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.solver.tuning import TUNING

MOST_STEPS = 20_000
TRIES = 30  # One step is halved no more often.
OVERSHOOTS = 20  # After this many in a row, a given step is known to be too long.


@dataclass(frozen=True)
class Move:
    """One trial, in terms of F. Lengths are in the scaled parameters."""

    trial: TrialStep
    rise: float  # of F; for a gradient oracle, by the trapezoid rule
    length: float  # |s|², for the move s
    bend: float  # s · y, for the change of gradient y
    change: float  # |y|²


class Downhill:
    """The gradient of F at the model's point, and moves from there."""

    def __init__(self, model: LocalModel, trials: Trials, scaled: bool) -> None:
        self.model, self._trials, self.z, self._gradient = model, trials, model.z, model.unit * model.gradient
        self._scale = 1 / (model.unit * model.diagonal()) if scaled else np.ones(len(model.z))
        self.downhill = -self._scale * self._gradient * ~model.held

    def longest(self, step: float | None) -> float:
        """The last step, if it moves no parameter by more than its size. A first step goes a tenth as far."""
        longest = 1 / (np.abs(self.downhill / self.model.sizes).max() + 1e-150)
        return float(min(step, longest) if step else longest / 10)

    def climbs(self, move: Array) -> bool:
        return bool(self._gradient @ move > 0)

    def to(self, z: Array) -> Asking[Move | None]:
        """None if the oracle fails there."""
        trial = yield from self._trials.trial(z, gradient=True)
        if trial is None:
            return None
        s, y = trial.z - self.z, self.model.unit * trial.gradient - self._gradient
        rise = self.model.unit * min(trial.rise, max(trial.rise - self.model.slack(s), 0.0))
        return Move(
            trial, rise, float(s @ (s / self._scale)), float(s @ y), float(y @ (y * self._scale * ~self.model.held))
        )

    def stuck(self, z: Array) -> bool:
        return np.array_equal(self.model.space.snapped(z), self.z)


class GivenStep:
    """Takes the job's step as it is, unless the oracle fails there, and tells the user if it cannot converge."""

    def __init__(self, step: float) -> None:
        self._step, self._overshoots = step, 0.0

    def take(self, slope: Downhill, move: Array, limit: float) -> Asking[TrialStep | None]:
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


class GradientDescent(Optimizer):
    """Without a given step: Barzilai and Borwein's long and short steps, which may raise the loss for a while."""

    takes = ("step",)
    counted, most_steps = True, MOST_STEPS

    def __init__(self, problem: Problem, method: Method) -> None:
        self._given = method.step
        self._step: float | None = None
        self._guard = GivenStep(method.step or 0.0)
        self._short_steps: deque[float] = deque(maxlen=TUNING.descent_memory // 2)
        self._losses = deque([0.0], maxlen=TUNING.descent_memory)

    def step(self, model: LocalModel, trials: Trials) -> Asking[TrialStep | None]:
        slope = Downhill(model, trials, self._given is None)
        if self._given is not None:
            return (yield from self._guard.take(slope, self._given * slope.downhill, 2.0))
        step = slope.longest(self._step)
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
        return long if short > TUNING.aligned_secant * long else min(self._short_steps)


class Nesterov(Optimizer):
    """The model stands at the look-ahead point. Without `mu`, momentum builds up until a move would go uphill."""

    takes = ("step",)
    counted, most_steps = True, MOST_STEPS

    def __init__(self, problem: Problem, method: Method) -> None:
        self._given, self._mu = method.step, method.mu
        self._guard = GivenStep(method.step or 0.0)
        self._step = self._given
        self._last: Array | None = None  # where the last gradient step ended
        self._streak = 0

    def step(self, model: LocalModel, trials: Trials) -> Asking[TrialStep | None]:
        slope = Downhill(model, trials, self._given is None)
        if self._given is not None:
            return (yield from self._guard.take(slope, self._ahead(slope, self._given) - slope.z, 4 / 3))
        step = slope.longest(self._step)
        for _ in range(TRIES):
            if slope.stuck(z := self._ahead(slope, step)):
                break
            made = yield from slope.to(z)
            safe = np.sqrt(made.length / (made.change + 1e-300)) if made else 0.0
            if made and (step <= 2 * safe or made.rise <= 0):
                self._step = min(safe, TUNING.nesterov_relaxation * step) if self._step else safe
                return made.trial
            step, self._last = max(safe, step / 10), None
        self._step = None
        return None

    def _ahead(self, slope: Downhill, step: float) -> Array:
        end = np.clip(slope.z + step * slope.downhill, slope.model.space.low, slope.model.space.high)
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
