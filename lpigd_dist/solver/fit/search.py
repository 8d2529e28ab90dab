"""The search from one start: look, decide, act."""

from collections import deque
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np

from lpigd_dist.calls import Calls
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.fit.objective import Iterate, Objective
from lpigd_dist.solver.fit.policy import Action, Decision, FitState, decide
from lpigd_dist.solver.optimize.protocol import Optimizer, TrialStep
from lpigd_dist.solver.tuning import TUNING

MOST_LONG_STEPS = 12  # A fit that has taken so many is going round in circles.

Run = Generator[Calls | Iterate, Any, Decision]


class Search:
    def __init__(self, objective: Objective, optimizer: Optimizer) -> None:
        self.objective, self._optimizer, self._method = objective, optimizer, objective.setting.method
        self.iterate: Iterate | None = None
        self.steps = self._idle_steps = self._repeats = self._explorations = self._refusals = self._unsettled = 0
        self._failures, self._derivative_error = 0.0, np.inf
        self._stuck, self._tried = False, frozenset[Action]()
        self._gained, self._least_distance, self._refused = 0.0, np.inf, (0.0, 0.0)
        self._visited: deque[bytes] = deque(maxlen=TUNING.patience)
        self._validated_at, self._validated_gradient = objective.z, 0 * objective.z

    def run(self) -> Run:
        """It yields rounds of calls and each new iterate, and returns the decision to stop."""
        self.objective.evaluations.reason = "start: the first nodes and their derivatives"
        while True:
            self.objective.radius = self._optimizer.radius
            self.iterate = iterate = yield from self.objective.look()
            self._follow(iterate)
            yield iterate
            spent = frozenset[Action]()
            while (decision := decide(self._state(iterate, spent))).action is not Action.STOP:
                self.objective.evaluations.reason = f"{decision.action.value}: {decision.reason}"
                self._tried |= {decision.action} if decision.remedy else set()
                if (yield from self._act(decision)):
                    break
                spent |= {decision.action}
                if self.objective.obstacle and not self._optimizer.quadratic:
                    return Decision(Action.STOP, self.objective.obstacle)
            else:
                return self._with_cause(decision)
            if decision.remedy and self._stuck:
                self._stuck, self._idle_steps = False, min(self._idle_steps, TUNING.patience - 2)
                self._optimizer.reset()

    def _state(self, iterate: Iterate, spent: frozenset[Action]) -> FitState:
        errors, distance, iterations = iterate.errors, iterate.model.distance, self._method.iterations
        tolerance, must_step = self.objective.tolerance(), self._optimizer.counted and self.steps < (iterations or 0)
        stuck = self._stuck = (
            self._stuck
            or self._idle_steps > TUNING.patience
            or self.steps + self._refusals >= self._optimizer.most_steps
        )
        state = FitState(
            tolerance=tolerance,
            estimate=iterate.estimate,
            # What a last step without a call leaves needs no step with one.
            distance=iterate.remaining if iterate.remaining < tolerance / 4 else iterate.model.reach,
            interpolation_error=errors.total,
            relative_jacobian_error=errors.relative_jacobian,
            derivative_error=iterate.derivative_error,
            jacobian_noise=iterate.jacobian_noise,
            jacobian_cost=iterate.jacobian_cost,
            noise_floor=errors.floor,
            flatness=iterate.flatness,
            eagerness=self.objective.setting.eagerness,
            sharp=errors.sharp,
            wants_derivatives=iterate.wants_derivatives,
            suspects_noise=iterate.suspects_noise,
            weak=iterate.weak,
            idle_steps=self._idle_steps if self._optimizer.quadratic else 2 * iterate.weak,
            stuck=stuck and not must_step,
            must_step=must_step,
            out_of_steps=iterations is not None and self.steps >= iterations,
            jumps=self.objective.jumps,
            unfinished=distance > 1,
            spent=spent | ({Action.RELINEARISE} if self._repeats > TUNING.patience // 2 else set()),
            tried=self._tried,
        )
        if iterate.weights.share == 1 or distance > np.sqrt(len(iterate.answer)) + tolerance:
            return state
        # Steps on a sample can do no more now, but the nodes that all rows will need are found far more quickly on it.
        tolerance *= np.sqrt(iterate.weights.share)
        outgrown = errors.total < max(tolerance / 2, TUNING.surprising * errors.floor)
        return replace(
            state, tolerance=tolerance, distance=0.0, derivative_error=0.0, unfinished=False, outgrown_sample=outgrown
        )

    def _act(self, decision: Decision) -> Asking[bool]:
        """False if the action has nothing to give."""
        objective, action, eager = self.objective, decision.action, self.objective.setting.eagerness > 0
        goals = decision.interpolation_goal, decision.jacobian_goal
        if action is Action.RELINEARISE:
            # Fresh probes settle the derivatives at once, unless they straddle a jump.
            error, again = objective.iterate.derivative_error, self._derivative_error < np.inf and self._idle_steps > 0
            self._idle_steps, self._unsettled = self._idle_steps + again, self._unsettled + again
            objective.jumps |= self._unsettled > 2 and objective.iterate.errors.floor < TUNING.clean_oracle
            self._repeats, self._derivative_error = (
                self._repeats + (error > self._derivative_error / 2),
                min(error, self._derivative_error),
            )
        elif action in (Action.STEP, Action.REFINE, Action.MEASURE_NOISE, Action.EXPLORE):
            self._repeats, self._derivative_error = 0, np.inf
        if action is Action.WIDEN:
            was_near, objective.near = objective.near, True
            return not was_near and objective.iterate.weights.share < 1
        if action is Action.MEASURE_NOISE:
            return (yield from objective.measure_noise())
        if action is Action.EXPLORE:
            if self._explorations > MOST_LONG_STEPS:
                objective.obstacle = "long steps keep leading to flat ground; try bounds or another start"
                return False
            if moved := (yield from objective.explore()):
                self._explorations += 1
                self._idle_steps, self._least_distance, self._stuck = 0, np.inf, False
                self._optimizer.reset()
            return moved
        if action is Action.VALIDATE:
            return objective.validate()
        if action is Action.STEP:
            return (yield from self._step(decision))
        if action is Action.REFINE:
            if not objective.surrogate.refine(*goals):
                return False
        elif not (yield from objective.relinearise(decision.derivative_goal)):
            return False
        # Workers that would idle do the other of the two in the same round.
        if eager and action is Action.REFINE and not objective.iterate.wants_derivatives:
            yield from objective.relinearise(decision.derivative_goal)
        elif eager and action is Action.RELINEARISE and np.isfinite(goals[0]):
            objective.surrogate.refine(*goals)
        if decision.validate:
            objective.validate()
        return True

    def _step(self, decision: Decision) -> Asking[bool]:
        objective, model = self.objective, self.objective.iterate.model
        if objective.setting.eagerness:
            objective.surrogate.refine(decision.interpolation_goal, decision.jacobian_goal)
        if decision.validate:
            if model.distance > self._validation_reach():
                objective.surrogate.forget_validation()
            objective.surrogate.validate()
        objective.careful = self._optimizer.quadratic and (
            self._idle_steps > 1 or (objective.careful and model.distance < 1)
        )
        trial = yield from self._optimizer.step(model, objective)
        self._failures = self._failures + 1 if objective.failure else max(self._failures - 0.25, 0)
        if trial is None:
            self._stuck, self.steps = True, self.steps + self._optimizer.counted
            return self._optimizer.counted and self.steps <= (self._method.iterations or 0)
        self._count(trial)
        if trial.steps:
            # Coarse nodes can make each of two points look lower than the other.
            self._stuck |= self._optimizer.quadratic and trial.z.tobytes() in self._visited
            self._visited.append(trial.z.tobytes())
            objective.accept(trial)
            if decision.validate:
                self._validated_at, self._validated_gradient = trial.z, trial.gradient
        return True

    def _count(self, trial: TrialStep) -> None:
        """A step is idle if it promised little, and the steps since the last progress have gained next to nothing."""
        model, self.steps = self.objective.iterate.model, self.steps + trial.steps
        self._refusals += not trial.steps
        self._unsettled *= not (trial.steps and trial.rise < -1)
        promised = -float(model.gradient @ (trial.z - model.z))
        self._gained -= trial.rise * bool(trial.steps)
        # A smooth loss rises less over a shorter step.
        length, (last_length, last_rise) = float(np.linalg.norm((trial.z - model.z) / model.sizes)), self._refused
        jumped = (
            2 * length < last_length
            and last_rise / 1.5 < trial.rise < 1.5 * last_rise
            and trial.rise > 10 * max(promised, model.slack(trial.z - model.z))
        )
        self.objective.jumps, self._refused = (
            self.objective.jumps or (jumped and promised < 1),
            (0.0, 0.0) if trial.steps else (length, trial.rise),
        )
        if (
            self._gained > TUNING.least_gain * (10 if self.objective.jumps else 1) + model.slack(trial.z - model.z)
            or not self._optimizer.quadratic
        ):
            self._progress()
        elif promised < 1 or trial.steps:
            self._idle_steps += 1

    def _progress(self) -> None:
        self._idle_steps, self._gained, self._tried = 0, 0.0, frozenset()

    def _follow(self, iterate: Iterate) -> None:
        """A shorter distance is progress too. Validation holds only near where it was made."""
        model = iterate.model
        sure = np.hypot(model.distance, iterate.derivative_error / 2) if model.distance else np.inf
        if self._idle_steps and not self.objective.jumps and sure < self._least_distance / 2:
            self._progress()
        if not self._idle_steps:
            self._least_distance = model.distance if self._gained == 0 else min(self._least_distance, model.distance)
        if model.moved(self._validated_at, self._validated_gradient) > self._validation_reach():
            self.objective.surrogate.forget_validation()
            self._validated_at, self._validated_gradient = model.z, model.gradient

    def _validation_reach(self) -> float:
        errors = self.objective.iterate.errors
        return 2 * self.objective.tolerance() if errors.sharp else TUNING.near + errors.total

    def _with_cause(self, decision: Decision) -> Decision:
        """Say what has stopped the steps."""
        if decision.status != "stalled":
            return decision
        if self._failures:
            return replace(
                decision, reason="the steps lead into a region where the oracle's calls fail; mend that, or set bounds"
            )
        if self.steps + self._refusals >= self._optimizer.most_steps:
            return replace(decision, reason=f"{self.steps} steps were not enough")
        if self.objective.jumps and self.objective.iterate.errors.floor < self._method.tolerance / 2:
            return replace(decision, reason="the outputs jump as the parameters move, so no gradient leads further")
        return decision
