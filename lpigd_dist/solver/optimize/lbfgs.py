"""Limited-memory BFGS within bounds (Nocedal, 1980). Its line search uses slopes, as a gradient oracle has no loss."""

from collections import deque

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.optimize.models import LocalModel, Operator
from lpigd_dist.solver.optimize.protocol import Optimizer, Trials, TrialStep
from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.solver.tuning import TUNING

MEMORY, TRIES = 20, 30
TOO_SHORT, TOO_LONG = 0.9, -0.6  # These are Wolfe's limits on the slope at a step's end, over that at its start.


def two_loop(gradient: Array, pairs: list[tuple[Array, Array]], start: Operator) -> Array:
    """Minus the inverse Hessian times the gradient, from moves s, their changes of gradient y, and a first guess."""
    direction, shares = -gradient, []
    for s, y in reversed(pairs):
        shares.append(s @ direction / (s @ y))
        direction = direction - shares[-1] * y
    direction = start(direction)
    for s, y in pairs[-1:]:
        direction *= (s @ y) / (y @ start(y) + 1e-300)
    for (s, y), share in zip(pairs, reversed(shares), strict=True):
        direction += (share - y @ direction / (s @ y)) * s
    return direction


class Lbfgs(Optimizer):
    def __init__(self, problem: Problem, method: Method) -> None:
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=MEMORY)
        self._hessian: Array | None = None

    def reset(self) -> None:
        self._pairs.clear()

    def step(self, model: LocalModel, trials: Trials) -> Asking[TrialStep | None]:
        if (hessian := getattr(model, "hessian", None)) is not None and hessian is not self._hessian:
            self._pairs.clear()
        self._hessian, trial = hessian, (yield from self._line_search(model, trials))
        if trial is None and self._pairs:
            self._pairs.clear()
            trial = yield from self._line_search(model, trials)
        if trial is not None:
            self._pairs.append((trial.z - model.z, trial.gradient - model.gradient))
        return trial

    def _line_search(self, model: LocalModel, trials: Trials) -> Asking[TrialStep | None]:
        z, gradient, space, held = model.z, model.gradient, model.space, model.held
        while (blocked := space.held(z, -(direction := self._direction(model, ~held)))).any():
            held = held | blocked
        # A start of 0 says nothing of how far a parameter may go.
        reach = np.abs(direction / model.sizes * ((z != 0) | space.log | bool(self._pairs))).max() + 1e-300
        length = min(1.0, (TUNING.longest_step if self._pairs else TUNING.radius_change) / reach)
        # A loss in huge units makes the first guess too short for the oracle to see.
        length = max(
            length,
            1000
            / ((np.abs(direction) / np.maximum(space.quanta(z), 1e-16 * model.sizes)).max() + 1e-100)
            * (not self._pairs),
        )
        # Only a logarithm's size is known well enough to limit the search.
        longest = TUNING.longest_step / (np.abs(direction * space.log).max() + 1e-300)
        short, long, best, cut = 0.0, np.inf, None, 0.25
        for _ in range(TRIES):
            point = space.snapped(z + length * direction)
            if not (move := point - z).any() or (best and np.array_equal(point, best.z)):
                break
            trial = (yield from trials.trial(point, gradient=True)) if gradient @ move < 0 else None
            left = float((trial.gradient @ move) / (gradient @ move)) if trial else -np.inf
            if trial is None or left < TOO_LONG or (left > -1 and trial.rise > model.slack(move)):
                # A slope that has saturated does not tell how far the step overshot, so the cuts grow ever deeper.
                share = max(1 / (1 - min(left, -1.0)), cut / 12) if trial and (short or long == np.inf) else cut
                long, length, cut = length, short + (length - short) * share, 0.25 if short else max(cut**2, 1e-8)
            elif left > TOO_SHORT:
                longer = length * min(1 / max(1 - left, 1e-9), 10.0 if left > 1 else 100.0)
                longer = min(longer, max(1 / reach, TUNING.radius_change * length), longest)
                best, short, length = trial, length, min(longer, np.sqrt(length * long))
                if long < 4 * short:
                    break
            else:
                return trial
        return best

    def _direction(self, model: LocalModel, free: Mask) -> Array:
        pairs = [(s * free, y * free) for s, y in self._pairs]
        pairs = [(s, y) for s, y in pairs if s @ y > 1e-12 * (np.abs(s) @ np.abs(y))]
        start = model.inverse_hessian(pairs, free)
        return two_loop(model.gradient * free, pairs, lambda gradient: start(gradient) * free)
