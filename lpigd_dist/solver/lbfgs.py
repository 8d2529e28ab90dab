"""Limited-memory BFGS within bounds. Its line search uses slopes, since a gradient oracle gives no loss.

For a gradient oracle it starts from the inverse of the rows' Σ g gᵀ, which costs no calls and is the inverse Hessian
of a likelihood up to a factor, unless the steps show that a diagonal matrix does better.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.caller import Asking
from lpigd_dist.solver.hessian import Hessian
from lpigd_dist.solver.metric import Quadratic
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Survey, Trial
from lpigd_dist.solver.surveyor import Surveyor

MEMORY = 20
TOO_SHORT, TOO_LONG = 0.9, -0.6  # the slope at a step's end, as a share of that at its start
FIRST_REACH, REACH = 3.0, 10.0  # of each parameter's size
TRIES = 30


class Lbfgs:
    extrapolates, most_steps = False, 5000

    def __init__(self, setting: Setting) -> None:
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=MEMORY)
        self._hessian: Hessian | None = None

    def step(self, surveyor: Surveyor) -> Asking[Trial | None]:
        survey, hessian = surveyor.survey, surveyor.hessians.latest
        if hessian and hessian.z is survey.z and hessian.curves_upwards:
            self._pairs.clear()
            self._hessian = hessian
        trial = yield from self._line_search(surveyor)
        if trial is None and (self._pairs or self._hessian):
            self._pairs.clear()
            self._hessian = None
            trial = yield from self._line_search(surveyor)
        if trial is not None:
            self._pairs.append((trial.point.z - survey.z, trial.sums.gradient - survey.sums.gradient))
        return trial

    def _line_search(self, surveyor: Surveyor) -> Asking[Trial | None]:
        survey, space = surveyor.survey, surveyor.space
        z, gradient = survey.z, survey.sums.gradient
        held = space.held(z, gradient)
        direction = self._direction(survey, ~held, space.sizes(space.start))
        while (blocked := space.held(z, -direction)).any():
            held |= blocked
            direction = self._direction(survey, ~held, space.sizes(space.start))
        if not direction.any():
            return None
        length = min(
            1.0, (REACH if self._pairs or self._hessian else FIRST_REACH) / np.abs(direction / space.sizes(z)).max()
        )
        short, long, best = 0.0, np.inf, None
        for _ in range(TRIES):
            move = space.snapped(z + length * direction) - z
            if not move.any() or (best and np.array_equal(z + move, best.point.z)):
                break
            trial = (yield from surveyor.attempt(z + move, slopes=True)) if gradient @ move < 0 else None
            slack = (
                3 * surveyor.noise_norm + survey.doubt.from_slopes * survey.model.distance + 1e-14 * abs(survey.loss)
            )
            if trial is None or surveyor.loss(trial) > survey.loss + slack:
                long, length = length, short + (length - short) / 4
                continue
            left = float((trial.sums.gradient @ move) / (gradient @ move))
            if left < TOO_LONG:
                long, length = length, short + (length - short) * max(1 / (1 - left), 0.02)
                self._hessian = None
            elif left > TOO_SHORT and long == np.inf:
                best, short, length = trial, length, length * min(1 / max(1 - left, 1e-9), 10.0 if left > 1 else 100.0)
            else:
                return trial
        return best

    def _direction(self, survey: Survey, free: Mask, sizes: Array) -> Array:
        pairs = [(s * free, y * free) for s, y in self._pairs]
        pairs = [(s, y) for s, y in pairs if s @ y > 1e-12 * (np.abs(s) @ np.abs(y))]
        direction, shares = -survey.sums.gradient * free, []
        for s, y in reversed(pairs):
            shares.append(s @ direction / (s @ y))
            direction = direction - shares[-1] * y
        start = self._hessian.solver(free) if self._hessian else _first_guess(survey, pairs, sizes)
        direction = start(direction) * free
        if pairs:
            s, y = pairs[-1]
            direction *= (s @ y) / (y @ start(y) + 1e-300)
        for (s, y), share in zip(pairs, reversed(shares), strict=True):
            direction += (share - y @ direction / (s @ y)) * s
        return direction


def _first_guess(survey: Survey, pairs: list[tuple[Array, Array]], sizes: Array) -> Callable[[Array], Array]:
    """The inverse Hessian up to a factor, before the pairs correct it."""
    model, root = survey.model, survey.sums.root
    if isinstance(model, Quadratic):
        return lambda gradient: gradient / model.axes.lengths**2
    if root is None or not model.whiten.ndim:
        return lambda gradient: gradient

    def misalignment(inverse_root: Array, root: Array) -> float:
        """Zero if the matrix turns every change of the gradient into the direction of its step."""
        ratios = [np.linalg.norm(y @ inverse_root) * np.linalg.norm(root @ s) / (s @ y) for s, y in pairs[-5:]]
        return float(np.log(np.maximum(ratios, 1.0)).sum())

    guesses = [(model.whiten, root), (np.diag(sizes), np.diag(1 / sizes)), (np.eye(len(sizes)),) * 2]
    chosen, _ = min(guesses, key=lambda guess: misalignment(*guess))
    return lambda gradient: chosen @ (gradient @ chosen)
