"""The first differences of some parameters: a probe along each, and a mixed one to show that they are linear."""

from functools import partial

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.asking import Asking, alongside
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.derivatives.step_sizes import StepRange, find_step, growing_step, suspects, unsaturated_step
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.tuning import TUNING


def first_steps(sizes: ParameterSizes, z: Array) -> tuple[Array, Array]:
    """For each parameter, the shortest step that the oracle can see, and the one that is tried first."""
    shortest = np.minimum(4 * sizes.space.quanta(z), np.abs(sizes.space.room(z)))
    return shortest, np.maximum(TUNING.first_step * sizes.at(z), shortest)


def first_probes(sizes: ParameterSizes, z: Array) -> list[Array]:
    """The points that a calibration of all parameters begins with, which are known before any call."""
    steps = np.copysign(first_steps(sizes, z)[1], sizes.space.room(z))
    return [sizes.space.snapped(z + move) for move in (*np.diag(steps), _mixture(len(z)) * steps)]


def _mixture(count: int) -> Array:
    return np.random.default_rng(0).uniform(0.3, 0.7, count)


class Calibration:
    """After `run`, `steps` has a step for each parameter that changes the outputs, and 0 for the others."""

    def __init__(self, outputs: OracleOutputs, sizes: ParameterSizes, nodes: Indices, z: Array) -> None:
        self._evaluations, self._space, self._nodes, self._z, self.sizes = (
            outputs.evaluations,
            sizes.space,
            nodes,
            z,
            sizes,
        )
        lines = self._evaluations.sites.lines(nodes)
        self._shares = outputs.per_variation(lines, z) / np.sqrt(outputs.root(lines).size)
        self._outputs, self._noise, self.met_noise = outputs, 0.0, False
        self._room, self.steps = self._space.room(z), np.zeros(len(z))

    @property
    def points(self) -> list[Array]:
        return [self._point(j, self.steps[j]) for j in np.flatnonzero(self.steps)]

    @property
    def mixed(self) -> Array:
        return self._space.snapped(self._z + _mixture(len(self._z)) * self.steps * np.sign(self._room))

    def run(self, which: Mask, unlimited: Mask) -> Asking[None]:
        """The `unlimited` parameters may be probed far beyond their size, even if nearer probes show nothing."""
        sizes, chosen = self.sizes.at(self._z), np.flatnonzero(which)
        shortest, first = first_steps(self.sizes, self._z)
        unknown = (self._z == 0) & ~self._space.log & ~self._space.has_prior & (self.sizes.least == 1)
        self.steps = first * which
        yield from self._evaluations.succeeds([(self._nodes, point) for point in [*self.points, self.mixed]])
        # Round starts make round values, so only now do the values' digits tell their rounding.
        self._noise = float(
            np.linalg.norm(self._outputs.noise(self._evaluations.sites.lines(self._nodes), self._z) * self._shares)
        )
        responses = yield from alongside([self._respond(j, first[j]) for j in chosen])
        # A large response is either a long step or noise, which the shortest step of all tells apart.
        nearest = self._space.snapped(self._z + shortest * which * np.sign(self._room))
        if max(responses) > 30 * TUNING.first_step and (
            yield from self._evaluations.succeeds([(self._nodes, nearest)])
        ):
            self.met_noise = (noise := float(np.linalg.norm(self._change(nearest)))) > TUNING.first_step
            self._noise = max(self._noise, noise * self.met_noise)
        least, ranges = TUNING.legible_change * self._noise, {}
        for j, response in zip(chosen, responses, strict=True):
            free = unknown[j] and (unlimited[j] or response > 0)
            longest = min(1e100 if free else max(TUNING.longest_probe * sizes[j], shortest[j]), abs(self._room[j]))
            aim, low = max(TUNING.first_step, 2 * least), max(least, TUNING.first_step / 30 * free)
            ranges[j] = StepRange(shortest[j], longest, low, aim, 30 * aim)
        found = yield from alongside([find_step(partial(self._respond, j), first[j], ranges[j]) for j in chosen])
        self.steps[chosen] = [step or 0.0 for step in found]
        seen = np.flatnonzero(self.steps)
        shown = np.array(
            [
                np.linalg.norm(self._change(self._point(j, self.steps[j]))) if j in seen else 1.0
                for j in range(len(sizes))
            ]
        )
        resized = (self.steps > 0) & ((self.steps < first) | unknown)
        self.sizes = self.sizes.measured(resized, self.steps / shown, self._z)
        if len(seen) and (yield from self._evaluations.succeeds([(self._nodes, self.mixed)])):
            changes, before = np.array([self._change(point) for point in self.points]), self.steps.copy()
            shares = (self.mixed - self._z)[seen] / (np.array(self.points) - self._z)[np.arange(len(seen)), seen]
            miss = self._change(self.mixed) - shares @ changes
            doubted = seen[suspects(changes, miss)]
            faint = np.setdiff1d(
                seen[np.linalg.norm(changes, axis=1) < TUNING.surprising * np.linalg.norm(miss)], doubted
            )
            self.steps[faint] = yield from alongside(
                [growing_step(partial(self._respond, j), before[j], ranges[j]) for j in faint]
            )
            self.met_noise |= not self.steps[faint].all() or len(faint) == len(seen)
            self.steps[doubted] = yield from alongside(
                [unsaturated_step(partial(self._respond, j), before[j], ranges[j]) for j in doubted]
            )
            self.sizes = self.sizes.measured(
                (self.steps < before) & (self.steps > 0), self.steps / (10 * TUNING.first_step), self._z
            )

    def _point(self, j: int | np.integer, step: float) -> Array:
        return self._space.snapped(self._z + np.copysign(step, self._room[j]) * (np.arange(len(self._z)) == j))

    def _change(self, point: Array) -> Array:
        return (
            (self._evaluations.values(self._nodes, point) - self._evaluations.values(self._nodes, self._z))
            * self._shares
        ).ravel()

    def _respond(self, j: int | np.integer, step: float) -> Asking[float]:
        """A change within the oracle's rounding is none. Where the oracle fails, the other side is tried once."""
        worked = yield from self._evaluations.succeeds([(self._nodes, self._point(j, step))])
        other = self._z[j] - np.copysign(step, self._room[j])
        if not worked and step == self.steps[j] and self._space.low[j] <= other <= self._space.high[j]:
            self._room[j] *= -1
            worked = yield from self._evaluations.succeeds([(self._nodes, self._point(j, step))])
            self._room[j] *= 1 if worked else -1
        response = float(np.linalg.norm(self._change(self._point(j, step)))) if worked else np.inf
        return response * (response > self._noise)
