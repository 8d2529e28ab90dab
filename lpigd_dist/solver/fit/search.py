"""The search from one start: look, decide, act."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np

from lpigd_dist.calls import Calls
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.fit.objective import Iterate, Objective
from lpigd_dist.solver.fit.policy import Action, Decision, FitState, decide
from lpigd_dist.solver.fit.stalls import StallDetector
from lpigd_dist.solver.optimize.protocol import Optimizer
from lpigd_dist.solver.tuning import TUNING

MOST_LONG_STEPS = 12  # A fit that has taken so many is going round in circles.

Run = Generator[Calls | Iterate, Any, Decision]


class Search:
    def __init__(self, objective: Objective, optimizer: Optimizer) -> None:
        self.objective, self._optimizer, self._method = objective, optimizer, objective.setting.method
        self.iterate: Iterate | None = None
        self.steps = self._refusals = self._long_steps = 0
        self._failures = 0.0  # This counts the trials that the oracle failed, and fades with each one that it answers.
        self._stalls = StallDetector()
        self._guessed = False  # No jump has been seen, but nothing else explains why new differences keep failing.
        self._validated_at, self._validated_gradient = objective.z, 0 * objective.z

    def run(self) -> Run:
        """It yields rounds of calls and each new iterate, and returns the decision to stop."""
        self.objective.evaluations.reason = "start: the first nodes and their derivatives"
        while True:
            self.objective.radius = self._optimizer.radius
            self.iterate = iterate = yield from self.objective.look()
            self._stalls.follow(iterate, not self.objective.jumps)
            self._expire_validation(iterate)
            yield iterate
            spent = frozenset[Action]()
            while (decision := decide(self._state(iterate, spent))).action is not Action.STOP:
                self.objective.evaluations.reason = f"{decision.action.value}: {decision.reason}"
                self._stalls.tried |= {decision.action} if decision.remedy else set()
                if (yield from self._act(decision)):
                    break
                spent |= {decision.action}
                if self.objective.obstacle and not self._optimizer.quadratic:
                    return Decision(Action.STOP, self.objective.obstacle)
            else:
                return self._with_cause(decision)
            if decision.remedy and self._stalls.stuck:
                self._stalls.after_remedy()
                self._optimizer.reset()

    def _state(self, iterate: Iterate, spent: frozenset[Action]) -> FitState:
        errors, distance, iterations = iterate.errors, iterate.model.distance, self._method.iterations
        tolerance, must_step = self.objective.tolerance(), self._optimizer.counted and self.steps < (iterations or 0)
        # At the edge of a jump, idle steps seldom end in a gain.
        stalls, patience = self._stalls, TUNING.patience // (4 if self.objective.jumps and not self._guessed else 1)
        stalls.stuck |= stalls.idle_steps > patience or self.steps + self._refusals >= self._optimizer.most_steps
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
            idle_steps=stalls.idle_steps if self._optimizer.quadratic else 2 * iterate.weak,
            stuck=stalls.stuck and not must_step,
            must_step=must_step,
            out_of_steps=iterations is not None and self.steps >= iterations,
            jumps=self.objective.jumps,
            unfinished=distance > 1,
            spent=spent | ({Action.RELINEARISE} if stalls.renewals_fail else set()),
            tried=stalls.tried,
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
        objective, action = self.objective, decision.action
        if action not in (Action.RELINEARISE, Action.VALIDATE, Action.WIDEN):
            self._stalls.forget_renewals()
        match action:
            case Action.WIDEN:
                was_near, objective.near = objective.near, True
                return not was_near and objective.iterate.weights.share < 1
            case Action.MEASURE_NOISE:
                return (yield from objective.measure_noise())
            case Action.EXPLORE:
                return (yield from self._explore())
            case Action.VALIDATE:
                return objective.validate()
            case Action.STEP:
                return (yield from self._step(decision))
        return (yield from self._improve(decision))

    def _explore(self) -> Asking[bool]:
        if self._long_steps > MOST_LONG_STEPS:
            self.objective.obstacle = "long steps keep leading to flat ground; try bounds or another start"
            return False
        if moved := (yield from self.objective.explore()):
            self._long_steps += 1
            self._stalls.after_long_step()
            self._optimizer.reset()
        return moved

    def _improve(self, decision: Decision) -> Asking[bool]:
        """Refine or relinearise."""
        objective, action, eager = self.objective, decision.action, self.objective.setting.eagerness > 0
        goals, iterate = (decision.interpolation_goal, decision.jacobian_goal), objective.iterate
        if action is Action.REFINE:
            if not objective.surrogate.refine(*goals):
                return False
        else:
            if self._stalls.renewing(iterate):
                if objective.takes_jumps_for_noise():
                    self._stalls.after_new_noise()
                    return True
                error = iterate.derivative_error  # Jumps are to blame only if known noise cannot explain it.
                if not objective.jumps and iterate.errors.floor < max(TUNING.clean_oracle, error / 100 * (error > 1)):
                    objective.jumps = self._guessed = True
            if not (yield from objective.relinearise(decision.derivative_goal)):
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
            self._stalls.idle_steps > 1 or (objective.careful and model.distance < 1)
        )
        trial = yield from self._optimizer.step(model, objective)
        self._failures = self._failures + 1 if objective.failure else max(self._failures - 0.25, 0)
        if trial is None:
            self._stalls.stuck, self.steps = True, self.steps + self._optimizer.counted
            return self._optimizer.counted and self.steps <= (self._method.iterations or 0)
        self.steps, self._refusals = self.steps + trial.steps, self._refusals + (not trial.steps)
        if self._stalls.meets_jump(model, trial):
            objective.jumps, self._guessed = True, False
        if self._optimizer.quadratic:
            self._stalls.count(model, trial, TUNING.least_gain * (10 if objective.jumps else 1))
        else:
            self._stalls.progress()
        if trial.steps:
            objective.jumps &= trial.rise > -TUNING.near  # Far from the answer, steep curves can pass for jumps.
            objective.accept(trial)
            if decision.validate:
                self._validated_at, self._validated_gradient = trial.z, trial.gradient
        return True

    def _expire_validation(self, iterate: Iterate) -> None:
        """Validation holds only near where it was made."""
        model = iterate.model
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
