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
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Asking, CallFailed
from lpigd_dist.solver.differences import first_stencil
from lpigd_dist.solver.goal import mean_loss_unit
from lpigd_dist.solver.nodes import MOST_COVARIED
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Trial
from lpigd_dist.solver.surveyor import Surveyor

BATCH = 32
FIRST_BURST, BURST_GROWTH = 200, 0.5  # steps between surveys: at first, and as a share of those taken
MEASURED_ROWS, MEASURED_A_PARAMETER = 32, 4  # for the curvatures
WORST_CONDITION = 1e4  # a measured mu is kept above L1 over this, so that the steps do shrink
EPOCH = 5.0  # times 1 / (step mu) steps: Johnson and Zhang's 50 L1 / mu at their step of 1 / (10 L1)
RUNAWAY = 1e30  # times a parameter's size: only diverging steps go this far
RETREATS = 10  # halvings of a step after which the oracle fails


class RowGradients:
    """Gradients of single rows' losses, in the unit of F and each with the prior's."""

    def __init__(self, surveyor: Surveyor) -> None:
        self._surveyor, self._sites, self._space = surveyor, surveyor.setting.sites, surveyor.space
        self._unit = mean_loss_unit(surveyor)
        self._noise = surveyor.sampler.relative_noise(surveyor.point.values)
        self._prior = self._unit * (surveyor.survey.prior_weight * self._space.prior_root) ** 2

    def at(self, drawn: Indices, *points: Array) -> Asking[list[Array]]:
        """(k, p) at each point, for the rows at these places in `sites.rows`."""
        found = yield from self._terms(drawn, points)
        return [
            gradients + self._prior * (z - self._space.prior_mean)
            for z, (gradients, _) in zip(points, found, strict=True)
        ]

    def curvatures(self, drawn: Indices, z: Array) -> Asking[tuple[float, float]]:
        """L1, the largest of any of these rows, and mu, the least of their mean."""
        if self._surveyor.reducer:
            ((_, roots),) = yield from self._terms(drawn, (z,))
            hessians = np.einsum("kqi,kqj->kij", roots, roots) + np.diag(self._prior)
        else:
            stencil = first_stencil(self._space, z, self._noise)
            base, *moved = yield from self.at(drawn, z, *stencil.points)
            hessians = stencil.slopes(base, moved)
        largest = float(np.linalg.norm(hessians, 2, axis=(1, 2)).max()) or 1.0
        return largest, max(float(np.linalg.eigvalsh(hessians.mean(axis=0))[0]), largest / WORST_CONDITION)

    def _terms(self, drawn: Indices, points: tuple[Array, ...]) -> Asking[list[tuple[Array, Array]]]:
        """At each point the rows' gradients, and for a simulator the (k, q, p) roots of their Gauss-Newton matrices."""
        surveyor, sites, lines = self._surveyor, self._sites, self._sites.row_line[drawn]
        ids = sites.owners(lines)
        ids, sampler, reducer = np.unique(ids) if len(ids) > 1 else ids, surveyor.sampler, surveyor.survey.reducer
        if reducer is None or surveyor.setting.measured is None:
            answers = yield from sampler.caller.ask(sites, [(ids, z) for z in points])
            return [(answer.values[lines], np.zeros(0)) for answer in answers]
        stencils = [None if sampler.own_slopes else first_stencil(self._space, z, self._noise) for z in points]
        groups = [[z, *(stencil.points if stencil else [])] for z, stencil in zip(points, stencils, strict=True)]
        replies = iter((yield from sampler.caller.ask(sites, [(ids, z) for group in groups for z in group])))
        measured, unit, found = surveyor.setting.measured.take(sites.rows[drawn]), self._unit * len(sites.rows), []
        for group, stencil in zip(groups, stencils, strict=True):
            base, *moved = (next(replies) for _ in group)
            values = base.values[lines]
            slopes = (
                stencil.slopes(values, [one.values[lines] for one in moved])
                if stencil
                else (base.slopes or Table())[lines]
            )
            terms, _ = reducer.rows(measured, values)
            found.append(
                (unit * np.einsum("kq,kqp->kp", terms.slope, slopes), np.sqrt(unit * terms.weight)[..., None] * slopes)
            )
        return found


class Stochastic:
    """What the three share: the draws, L1 and mu, and a run of steps."""

    extrapolates = False

    def __init__(self, setting: Setting, batch: int) -> None:
        method = setting.method
        if None in (method.step, method.mu) and len(setting.space) > MOST_COVARIED:
            raise JobError(
                f'optimizer = "{method.optimizer}" cannot measure curvatures with over {MOST_COVARIED} parameters. '
                "Give step and mu."
            )
        self._setting, self._batch = setting, method.batch or batch
        self._rng = np.random.default_rng([method.seed, 1])

    def _draw(self, count: int) -> Indices:
        return self._rng.integers(len(self._setting.sites.rows), size=count)

    def _constants(self, rows: RowGradients, z: Array, share: float) -> Asking[tuple[float, float]]:
        """The step and mu: the job's, or `share` / L1 and mu as measured here."""
        method = self._setting.method
        if method.step is not None and method.mu is not None:
            return method.step, method.mu
        largest, least = yield from rows.curvatures(self._draw(max(MEASURED_ROWS, MEASURED_A_PARAMETER * len(z))), z)
        return method.step or share / largest, method.mu or least

    def _descend(self, z: Array, steps: int, move: Callable[[int, Indices, Array], Asking[Array]]) -> Asking[Array]:
        """`move` gives a step from its number, its rows and its start. Where the oracle fails, the last is halved."""
        before, space = z, self._setting.space
        limit = RUNAWAY * space.sizes(space.start).max()
        for number in range(steps):
            drawn = self._draw(self._batch)
            for left in reversed(range(RETREATS)):
                try:
                    before, z = z, space.snapped(z + (yield from move(number, drawn, z)))
                    break
                except CallFailed:
                    if not left or z is before:
                        raise
                    z = space.snapped((before + z) / 2)
            if np.abs(z).max() > limit:
                raise JobError(f"The steps of {self._setting.method.optimizer} diverge. Give a shorter step.")
        return z


class Sgd(Stochastic):
    """Step t, from 0, has the length 1 / (1 / step + mu t): first 1 / L1, then the textbook's decay as 1 / (mu t)."""

    most_steps = 1_000_000

    def __init__(self, setting: Setting, batch: int = 1) -> None:
        super().__init__(setting, batch)
        self._taken = 0

    def step(self, surveyor: Surveyor) -> Asking[Trial | None]:
        rows, z, taken = RowGradients(surveyor), surveyor.survey.z, self._taken
        first, mu = yield from self._constants(rows, z, 1.0)
        burst = max(FIRST_BURST, int(BURST_GROWTH * taken))
        burst = max(min(burst, (self._setting.method.iterations or self.most_steps) - taken), 1)

        def move(number: int, drawn: Indices, z: Array) -> Asking[Array]:
            (gradients,) = yield from rows.at(drawn, z)
            return gradients.sum(axis=0) / (-len(drawn) * (1 / first + mu * (taken + number)))

        trial = yield from surveyor.attempt((yield from self._descend(z, burst, move)), slopes=True)
        self._taken += burst if trial else 0
        return trial and replace(trial, steps=burst)


class Svrg(Stochastic):
    """One step of the search is an epoch, which ends at its last iterate."""

    most_steps = 1000

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, 1)

    def step(self, surveyor: Surveyor) -> Asking[Trial | None]:
        rows, snapshot = RowGradients(surveyor), surveyor.survey.z
        full = mean_loss_unit(surveyor) * surveyor.survey.sums.gradient
        step, mu = yield from self._constants(rows, snapshot, 0.1)
        # Two passes' worth of steps is their advice where the theorem's epoch would be longer.
        epoch = min(math.ceil(EPOCH / (step * mu)), 2 * len(self._setting.sites.rows))

        def move(number: int, drawn: Indices, z: Array) -> Asking[Array]:
            if np.array_equal(z, snapshot):
                return -step * full
            here, there = yield from rows.at(drawn, z, snapshot)
            return -step * ((here - there).sum(axis=0) / len(drawn) + full)

        return (yield from surveyor.attempt((yield from self._descend(snapshot, epoch, move)), slopes=True))
