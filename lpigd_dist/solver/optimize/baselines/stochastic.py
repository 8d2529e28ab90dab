"""The paper's stochastic baselines on the mean loss F: SGD, mini-batch SGD and SVRG.

Their steps call the oracle at rows drawn at random. The nodes only judge the answer between bursts of steps, and give
SVRG its full gradient: with `nodes = "all"` that is the textbook's method.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.errors import JobError
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import EvaluationFailed
from lpigd_dist.solver.optimize.models import LocalModel
from lpigd_dist.solver.optimize.protocol import Optimizer, Trials, TrialStep
from lpigd_dist.solver.problem import MOST_COVARIED, Method, Problem
from lpigd_dist.solver.tuning import TUNING

BATCH = 32  # This is the default of the key `batch`.
EPOCH = 5.0  # Times 1 / (step mu), this is Johnson and Zhang's 50 L1 / mu steps at their step of 1 / (10 L1).
RUNAWAY = 1e30  # Only diverging steps go this many times a parameter's size.
RETREATS = 10  # A step after which the oracle fails is halved no more often.


def curvatures(model: LocalModel, trials: Trials, rows: Indices) -> Asking[tuple[float, float]]:
    """L1, the largest curvature of any of these rows, and mu, the least of their mean."""
    steps = np.sign(model.space.room(model.z)) * TUNING.first_step * model.sizes
    base, *moved = yield from trials.row_gradients(rows, [model.z, *(model.z + np.diag(steps))])
    hessians = np.stack([(each - base) / step for each, step in zip(moved, steps, strict=True)], axis=-1)
    largest = float(np.linalg.norm(hessians, 2, axis=(1, 2)).max()) or 1.0
    return largest, max(float(np.linalg.eigvalsh(hessians.mean(axis=0))[0]), largest / TUNING.worst_condition)


class Stochastic(Optimizer):
    """What the three share: the draws, L1 and mu, and a run of steps."""

    takes: tuple[str, ...] = ("step",)
    counted, batch = True, 1

    def __init__(self, problem: Problem, method: Method) -> None:
        if None in (method.step, method.mu) and sum(not each.fixed for each in problem.parameters) > MOST_COVARIED:
            raise JobError(
                f'optimizer = "{method.optimizer}" cannot measure curvatures with over {MOST_COVARIED} parameters. '
                "Give step and mu."
            )
        self.method, self._rows, self._taken = method, len(problem.x), 0
        self._rng = np.random.default_rng([method.seed, 1])

    def _draw(self, count: int) -> Indices:
        return self._rng.integers(self._rows, size=count)

    def _constants(self, model: LocalModel, trials: Trials, share: float) -> Asking[tuple[float, float]]:
        """The step and mu: the job's, or `share` / L1 and mu as measured here."""
        method = self.method
        if method.step is not None and method.mu is not None:
            return method.step, method.mu
        largest, least = yield from curvatures(model, trials, self._draw(max(BATCH, 4 * len(model.z))))
        return method.step or share / largest, method.mu or least

    def _descend(
        self, model: LocalModel, steps: int, move: Callable[[int, Indices, Array], Asking[Array]]
    ) -> Asking[Array]:
        """`move` gives a step from its number, its rows and its start. Where the oracle fails, the last is halved."""
        before, z, space = model.z, model.z, model.space
        limit = RUNAWAY * max(np.abs(space.start).max(), 1.0)
        for number in range(steps):
            drawn = self._draw(self.method.batch or self.batch)
            for left in reversed(range(RETREATS)):
                try:
                    before, z = z, space.snapped(z + (yield from move(number, drawn, z)))
                    break
                except EvaluationFailed:
                    if not left or z is before:
                        raise
                    z = space.snapped((before + z) / 2)
            if np.abs(z).max() > limit:
                raise JobError(f"The steps of {self.method.optimizer} diverge. Give a shorter step.")
        return z


class Sgd(Stochastic):
    """Step t, from 0, has the length 1 / (1 / step + mu t): first 1 / L1, then the textbook's decay as 1 / (mu t)."""

    most_steps = 1_000_000

    def step(self, model: LocalModel, trials: Trials) -> Asking[TrialStep | None]:
        (first, mu), taken = (yield from self._constants(model, trials, 1.0)), self._taken
        burst = max(TUNING.first_burst, taken // 2)
        burst = max(min(burst, (self.method.iterations or self.most_steps) - taken), 1)

        def move(number: int, drawn: Indices, z: Array) -> Asking[Array]:
            (gradients,) = yield from trials.row_gradients(drawn, [z])
            return gradients.sum(axis=0) / (-len(drawn) * (1 / first + mu * (taken + number)))

        trial = yield from trials.trial((yield from self._descend(model, burst, move)), gradient=True)
        self._taken += burst if trial else 0
        return trial and replace(trial, steps=burst)


class MiniBatch(Sgd):
    takes = ("step", "batch")
    batch = BATCH


class Svrg(Stochastic):
    """One step of the search is an epoch, which ends at its last iterate."""

    most_steps = 1000

    def step(self, model: LocalModel, trials: Trials) -> Asking[TrialStep | None]:
        snapshot, full = model.z, model.unit * model.gradient
        step, mu = yield from self._constants(model, trials, 0.1)
        # Two passes' worth of steps is their advice where the theorem's epoch would be longer.
        epoch = min(math.ceil(EPOCH / (step * mu)), 2 * self._rows)

        def move(number: int, drawn: Indices, z: Array) -> Asking[Array]:
            if np.array_equal(z, snapshot):
                return -step * full
            here, there = yield from trials.row_gradients(drawn, [z, snapshot])
            return -step * ((here - there).sum(axis=0) / len(drawn) + full)

        return (yield from trials.trial((yield from self._descend(model, epoch, move)), gradient=True))
