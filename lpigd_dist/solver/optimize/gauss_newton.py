"""Gauss-Newton steps within bounds and a trust region (Levenberg-Marquardt; Moré, 1978).

The step minimises g·δ + |R δ|² / 2 subject to |δ / sizes| ≤ radius. The region is a ball in relative changes of the
parameters, so a step cannot send a parameter that hardly matters to where it matters no more.
"""

from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.errors import JobError
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.optimize.models import LocalModel, Quadratic
from lpigd_dist.solver.optimize.protocol import Optimizer, Trials, TrialStep
from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.solver.tuning import TUNING

# These are the textbook's shares of the predicted decrease at which a step is taken, and the region shrinks and grows.
ENOUGH, POOR, GOOD = 1e-3, 0.25, 0.75
FIRST_RADIUS = 1.0  # A first step may change the parameters by their own size.


def trust_region_step(model: Quadratic, radius: float, walls: tuple[Array, Array] | None = None) -> Array:
    move = model.minimum(np.zeros(len(model.z)), walls) if walls else model.newton
    # A parameter that the gradient presses against its bound may still be drawn off it by the others.
    for free in (~model.held, np.ones(len(move), bool)):
        if np.linalg.norm(move / model.sizes) > 1.2 * radius and free.any():
            move = model.minimum(model.damping(radius, free), walls)
    # Bounds can defeat the damping, and so can rounding where a parameter has next to no effect.
    longest = 1.2 * radius * model.sizes
    return max(move / max(np.abs(move / longest).max(), 1.0), np.clip(move, -longest, longest), key=model.decrease)


def corrected(model: Quadratic, trial: TrialStep, radius: float) -> tuple[Array, float]:
    """A trial's end, brought back to the floor of a curved valley, and the rise of the loss that is expected there.

    This is the second-order correction: a step on the part of the trial's gradient that the model did not foresee.
    """
    miss = trial.gradient - model.gradient - model.root.T @ (model.root @ (trial.z - model.z))
    damping = model.damping(radius, ~model.held) if not model.held.all() else np.zeros(len(miss))
    move = replace(model, z=trial.z, gradient=miss).minimum(damping)
    return trial.z + move, float(trial.rise + trial.gradient @ move + model.length(move) ** 2 / 2)


def without_overshoot(model: Quadratic, move: Array, newton_before: Array) -> Array:
    """Newton's step, shortened along the last `move` by the curvature that the secant over that move shows.

    Gauss-Newton leaves out the curvature that large residuals add, so its steps can overshoot every time.
    """
    along, change = model.root @ move, model.root @ (newton_before - model.newton)
    overlap = float(along @ change)
    if GOOD * overlap <= along @ along or overlap**2 < TUNING.aligned_secant * (along @ along) * (change @ change):
        return model.newton
    step = model.newton + move * (along @ model.root @ model.newton) * (1 / overlap - 1 / (along @ along))
    return model.space.snapped(model.z + step) - model.z


def next_radius(radius: float, length: float, gain: float) -> float:
    """After a step of this `length`, whose decrease was `gain` times the predicted one."""
    if gain < POOR:
        return min(length, 1.2 * radius) / (2 if gain > 0 else TUNING.radius_change)
    return min(max(radius, TUNING.radius_change * length), TUNING.longest_step) if gain > GOOD else radius


def next_limits(limits: Array, move: Array, before: Array, gain: float) -> Array:
    """Each parameter's share of the region, after a `move` in units of that share.

    Large residuals can curve the loss in one parameter far more than the model knows. That parameter then swings to
    and fro, and would keep the region small for all the others.
    """
    swings = (move * before < 0) & (np.abs(move) > np.linalg.norm(move) / 2) & (gain < GOOD)
    return np.where(swings, limits / TUNING.radius_change, np.minimum(limits * np.where(move * before > 0, 1.5, 1), 1))


class GaussNewton(Optimizer):
    quadratic, most_steps = True, 3000

    def __init__(self, problem: Problem, method: Method) -> None:
        if problem.y is None:
            raise JobError(
                'optimizer = "gauss-newton" needs a simulator\'s residuals, and this is a gradient oracle. '
                'Use "lbfgs", "nesterov" or "gd".'
            )
        self.radius, self._failures = FIRST_RADIUS, 0
        self._crossing: Mask = np.zeros(1, bool)
        self._walls: tuple[Array, Array] | None = None
        self._before: Quadratic | None = None  # The last step was taken on this model.
        self._last_move, self._limits = np.zeros(1), np.ones(1)

    def reset(self) -> None:
        self.radius = max(self.radius, FIRST_RADIUS / 10)

    def step(self, model: LocalModel, trials: Trials) -> Asking[TrialStep | None]:
        assert isinstance(model, Quadratic)
        model = replace(model, sizes=model.sizes * self._limits) if self._limits.min() < 1 else model
        walls, self._walls = self._walls, None
        move = trust_region_step(model, self.radius, walls)
        before, self._before = self._before, None
        if before and model.distance < TUNING.near and np.array_equal(move, model.newton):
            # A bound may cut the shortened step so that it no longer leads down.
            move = max(without_overshoot(model, model.z - before.z, before.newton), move / 4, key=model.decrease)
        z = model.space.snapped(model.z + (move := self._guarded(model, move) if walls is None else move))
        refusal, predicted = (
            TrialStep(model.z, 0.0, model.gradient, 0),
            model.decrease(move) * model.distance**2 / (model.distance**2 - 2 * model.gap + 1e-300),
        )
        if np.array_equal(z, model.z) or predicted <= 0:
            return refusal if walls else None
        trial, length = (yield from trials.trial(z)), float(np.linalg.norm(move / model.sizes))
        self._failures = 0 if trial else self._failures + 1
        if self._failures % 2 == 0 and not trial:
            # The edge of a region where the oracle fails is followed like a bound, for one step.
            blocked, space = (yield from trials.blocked(move)), model.space
            low, high = (
                np.where(blocked & (side * move > 0), 0.0, bound - model.z)
                for side, bound in ((-1, space.low), (1, space.high))
            )
            if blocked.any() and not blocked.all():
                self._walls = low, high
                return refusal
        if trial and -trial.rise + model.slack(move) < POOR * predicted:
            end, rise = corrected(model, trial, self.radius)
            if -rise > predicted / 2 and np.linalg.norm((end - trial.z) / model.sizes) < length / 2:
                trial = min(trial, (yield from trials.trial(end)) or trial, key=lambda each: each.rise)
        gain = (model.slack(move) - trial.rise) / predicted if trial else -np.inf
        self.radius = next_radius(self.radius, length, gain)
        self._crossing = self._crossing & (gain > ENOUGH)
        if gain > ENOUGH:
            self._limits = next_limits(self._limits, move / model.sizes, self._last_move, gain)
            self._last_move, self._before = move, model
        return trial if gain > ENOUGH else replace(trial or refusal, steps=0)

    def _guarded(self, model: Quadratic, move: Array) -> Array:
        """A parameter goes to zero or beyond only if the step before has wanted that too, and was taken."""
        z, space = model.z, model.space
        crossing = (
            (z * (z + move) <= 0) & (np.abs(z) * model.axes.lengths > min(TUNING.near, model.distance / 2)) & ~space.log
        )
        guarded, self._crossing = crossing & ~self._crossing & (TUNING.zero_guard > 0), crossing
        if not guarded.any():
            return move
        limit = (TUNING.zero_guard - 1) * z
        low, high = space.low - z, space.high - z
        return trust_region_step(
            model,
            self.radius,
            (
                np.where(guarded & (z > 0), np.maximum(limit, low), low),
                np.where(guarded & (z < 0), np.minimum(limit, high), high),
            ),
        )
