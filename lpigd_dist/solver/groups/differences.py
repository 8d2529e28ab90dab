"""Derivatives by differences, in which all cells move their k-th parameter in the same round, and their errors.

Let L be the length over which the outputs bend, and ρ the oracle's noise over their change along L. A forward
difference is best at a step of L √ρ, and three points give first and second derivatives at L ρ^(1/4).
"""

from copy import copy
from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np

from lpigd_dist.calls import Array, Calls, Mask, Replies, drive
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.groups.simulator import Simulator
from lpigd_dist.solver.groups.start import Start
from lpigd_dist.solver.groups.tuning import (
    KINK_MISS,
    LONGEST_STEPS,
    LOUDEST_JUMPS,
    MOST_SHORTENINGS,
    NOISE_RUNS,
    NOISE_STEP,
    ONE_SIDED_STEP,
    SHORTENING,
    SHORTEST_STEPS,
)
from lpigd_dist.solver.tuning import TUNING

Probe = tuple[Array, Array]  # The (cells, p) moves as they were made, and their (n, q, p) changes.


@dataclass(frozen=True)
class SecondDerivatives:
    z: Array  # (cells, p): where they were taken.
    values: Array  # (n, q, m, p): in an inner parameter and in any.
    steps: Array  # (cells, p)


class GroupDifferences:
    def __init__(self, simulator: Simulator, start: Start) -> None:
        self._simulator, self._layout, self._start = simulator, simulator.layout, start
        self._space, shape = start.sizes.space, simulator.layout.index.shape
        self._per_signal = start.outputs.measured.linked(start.outputs.link).root / start.outputs.sizes.signal
        self.jacobian = np.zeros((*self._per_signal.shape, shape[1]))  # (n, q, p)
        self.central: Mask = np.zeros(shape[0], bool)  # These cells need three points for each parameter.
        # The Jacobian's error in each cell is a share of itself, and a multiple of the oracle's noise.
        self.bias, self.magnified = np.zeros((2, *shape))
        self._noise, self.knows_noise = start.noise, False
        self._used, self._longest = np.zeros(shape), np.full(shape, np.inf)  # A kink shortens the longest steps.
        self._shortenings = np.zeros(shape[0], int)
        self._response: Array | None = None  # (cells, p): the Jacobian's size, in shares of the outputs' variation.

    @property
    def noise(self) -> Array:
        """(n, q): the oracle's own error in η."""
        return self._noise * self._simulator.exact[self._layout.row_cell, None]

    def lengths(self, z: Array) -> Array:
        """(cells, p): L."""
        sizes = self._start.sizes.at(z)
        return sizes if self._response is None else np.minimum(sizes, 1 / self._response)

    def measure_noise(self, z: Array) -> Asking[bool]:
        """Whether a long line in z shows more noise than was known, as an adaptive solver's sparse jumps do.

        Differences of rising order shrink for a smooth function and level off for noise (Moré and Wild's ECnoise).
        """
        simulator, space, rng, self.knows_noise = self._simulator, self._space, np.random.default_rng(0), True
        runs = rng.permutation(np.flatnonzero(simulator.exact[simulator.run_cell]))[:NOISE_RUNS]
        only, quanta = np.isin(np.arange(len(simulator.run_cell)), runs), simulator.quanta(z)
        # Parameters that all grew alike could cancel, as a volume and a clearance do.
        move = np.minimum(NOISE_STEP * self.lengths(z), np.abs(space.room(z)) / 8) * rng.uniform(-1, 1, z.shape)
        move = quanta * np.trunc(move / quanta)
        move = np.where((z + 8 * move < space.low) | (z + 8 * move > space.high), -move, move)
        values = yield from simulator.values([simulator.snapped(z + k * move) for k in range(9)], simulator.exact, only)
        values = np.where(self._per_signal > 0, values * self._per_signal, np.nan)
        lower, higher = (np.sqrt(np.mean(np.diff(values, k, axis=0) ** 2, axis=0) / comb(2 * k, k)) for k in (4, 6))
        found = np.zeros(higher.shape[1])
        for j in np.flatnonzero(np.isfinite(higher).any(axis=0)):
            # A kink looks like noise too, but only in the few rows that cross it.
            before, typical = np.nanquantile([lower[:, j], higher[:, j]], 0.75, axis=1)
            if before / 2 < typical < LOUDEST_JUMPS:
                found[j] = np.sqrt(np.nanmean(np.minimum(higher[:, j], 10 * typical) ** 2))
        known, self._noise = self._noise, found / np.where(self._per_signal > 0, self._per_signal, np.inf)
        self._noise = np.where(is_louder := self._noise > 2 * known, self._noise, known)
        return bool(is_louder.any())

    def update(self, z: Array, eta: Array, cells: Mask) -> Asking[None]:
        """Renew the Jacobian of these cells, whose values at z are in `eta`."""
        if (forward := cells & ~self.central).any():
            steps = self._steps(z, 1)
            if self._response is None:
                # The start's steps are known to be short enough, but noise may ask for longer ones.
                longer = np.maximum(steps / (TUNING.first_step * self.lengths(z)), 1.0)
                longest = np.maximum(np.abs(self._space.room(z)) / 2, self._start.steps)
                steps = np.where(self._start.steps > 0, np.minimum(self._start.steps * longer, longest), steps)
            moves, changes = yield from self._probe(z, eta, forward, np.copysign(steps, self._space.room(z)))
            self._keep(z, forward, changes / self._at_rows(moves), 2**0.5 / np.abs(moves), np.abs(moves) / 2, 1)
        if (cells & self.central).any():
            yield from self._three_points(z, eta, cells & self.central)

    def spans(self, information: Array) -> Array:
        """(cells,): each one's longest difference in standard errors, given its (cells, p, p) information."""
        return np.asarray(np.max(self._used * np.sqrt(np.einsum("cpp->cp", information)), axis=1))

    def straddling(self, z: Array, eta: Array, cells: Mask) -> Asking[Mask]:
        """Those of these cells whose differences reach across a kink. Their steps are shorter from now on.

        A much shorter move of all parameters then changes the outputs otherwise than the Jacobian says.
        """
        simulator, layout = self._simulator, self._layout
        cells = cells & (self._shortenings < MOST_SHORTENINGS)
        if not cells.any():
            return cells
        shares = np.random.default_rng(0).uniform(0.5, 1, z.shape) / SHORTENING
        point = simulator.snapped(z + np.copysign(shares * self._used, self._space.room(z)))
        change = (yield from simulator.values([point], cells))[0] - eta
        parts = self.jacobian * self._at_rows(point - z)
        allowed = TUNING.beyond_noise * self.noise + np.sum(np.abs(parts) * self._at_rows(self.bias), axis=2)
        missed, size = (
            layout.by_cell(np.sum((each * self._per_signal) ** 2, axis=1))
            for each in (np.fmax(np.abs(change - parts.sum(axis=2)) - allowed, 0), np.linalg.norm(parts, axis=2))
        )
        cells &= missed > KINK_MISS**2 * size
        self._longest[cells], self._shortenings = self._used[cells] / SHORTENING, self._shortenings + cells
        return cells

    def second(
        self, z: Array, eta: Array, cells: Mask, earlier: SecondDerivatives | None = None
    ) -> Asking[SecondDerivatives]:
        """It renews the Jacobian of these cells too. The others keep their `earlier` second derivatives."""
        inner: list[int] = self._layout.inner.tolist()
        (moves, changes), (further, others), own = yield from self._three_points(z, eta, cells)
        values, row_cell = np.zeros((*eta.shape, len(inner), z.shape[1])), self._layout.row_cell
        values[..., range(len(inner)), inner] = own[..., inner]
        pairs = [pair for pair in combinations(range(z.shape[1]), 2) if set(pair) & set(inner)]
        # A long step biases a mixed difference, which the same one on the other side cancels.
        long = cells & (np.abs(moves) > ONE_SIDED_STEP * self.lengths(z)).any(axis=1)
        turned = moves * further < 0
        ahead = yield from self._mixed(z, eta, cells, pairs, moves, changes)
        behind = yield from self._mixed(z, eta, long, pairs, further, others)
        for (j, k), first, last in zip(pairs, ahead, behind, strict=True):
            opposite = (turned[:, j] & turned[:, k])[row_cell, None] & ~np.isnan(last)
            # A call that fails leaves one term out of a correction to the likelihood.
            mixed = np.nan_to_num(np.where(opposite, (first + last) / 2, first))
            for one, other in ((j, k), (k, j)):
                if one in inner:
                    values[..., inner.index(one), other] = mixed
        if earlier:
            np.copyto(values, earlier.values, where=~cells[self._layout.row_cell, None, None, None])
            z, moves = np.where(cells[:, None], z, earlier.z), np.where(cells[:, None], moves, earlier.steps)
        return SecondDerivatives(z, values, np.abs(moves))

    def redrawn(
        self, z: Array, eta: Array, second: SecondDerivatives | None
    ) -> tuple["GroupDifferences", SecondDerivatives | None]:
        """A copy of these derivatives for a surrogate that has been altered. It makes no call."""
        other, cells = copy(self), ~self._simulator.exact
        other.bias, other.magnified, other._used = self.bias.copy(), self.magnified.copy(), self._used.copy()
        if second:
            second = drive(other.second(z, eta, cells, second), _no_call)
        else:
            drive(other.update(z, eta, cells), _no_call)
        return other, second

    def _mixed(
        self, z: Array, eta: Array, cells: Mask, pairs: list[tuple[int, int]], moves: Array, changes: Array
    ) -> Asking[list[Array]]:
        """(n, q) for each pair of parameters, from the `changes` of their single `moves`. Other cells get NaN."""
        points = [self._simulator.snapped(z + moves * np.isin(np.arange(z.shape[1]), pair)) for pair in pairs]
        found, steps = (yield from self._simulator.values(points, cells)) if pairs else (), self._at_rows(moves)
        return [
            (there - eta - changes[..., j] - changes[..., k]) / (steps[..., j] * steps[..., k])
            for (j, k), there in zip(pairs, found, strict=True)
        ]

    def _three_points(self, z: Array, eta: Array, cells: Mask) -> Asking[tuple[Probe, Probe, Array]]:
        """Two probes of each parameter, and the second derivative along it."""
        steps, space = self._steps(z, 2), self._space
        inside = (z - steps >= space.low) & (z + steps <= space.high)
        # Random signs let the bias of mixed differences cancel between the groups.
        signs = np.where(inside, np.random.default_rng(0).choice([-1.0, 1.0], z.shape), np.sign(space.room(z)))
        moves, changes = yield from self._probe(z, eta, cells, signs * steps)
        further, others = yield from self._probe(z, eta, cells, np.where(inside, -1, 2) * moves, 2 * moves)
        one, two = self._at_rows(moves), self._at_rows(further)
        bend = (changes / one - others / two) / np.where(one == two, np.inf, one - two)
        magnified = np.where(moves * further < 0, 0.5**0.5, 6.5**0.5) / np.abs(moves)
        self._keep(z, cells, changes / one - bend * one, magnified, np.abs(moves * further) / 6, 2)
        return (moves, changes), (further, others), 2 * bend

    def _steps(self, z: Array, order: int) -> Array:
        lengths, layout = self.lengths(z), self._layout
        noise = np.sqrt(layout.by_cell(np.sum((self.noise * self._per_signal) ** 2, axis=1)) / layout.rows_of_cell)
        relative = noise[:, None] / (1.0 if self._response is None else self._response * lengths)
        best = 2 * np.sqrt(relative) if order == 1 else relative**0.25
        shares = np.clip(best, SHORTEST_STEPS[order - 1], LONGEST_STEPS[order - 1])
        steps = np.maximum(np.minimum(shares * lengths, self._longest), 4 * self._simulator.quanta(z))
        return np.minimum(steps, np.abs(self._space.room(z)) / 2)

    def _probe(self, z: Array, eta: Array, cells: Mask, moves: Array, otherwise: Array | None = None) -> Asking[Probe]:
        """A move that fails is made `otherwise`."""
        simulator, layout, otherwise = self._simulator, self._layout, -moves if otherwise is None else otherwise
        changes, self._used[cells] = np.zeros(self.jacobian.shape), np.abs(moves[cells])
        for last in (False, False, True):
            if last:
                yield from simulator.insist()
            points = [simulator.snapped(z + moves * axis) for axis in np.eye(z.shape[1])]
            made = np.column_stack([(point - z)[:, k] for k, point in enumerate(points)])
            found = np.moveaxis((yield from simulator.values(points, cells)) - eta, 0, -1)
            np.copyto(changes, found, where=cells[layout.row_cell, None, None])
            failed = np.isnan(layout.by_cell(changes.sum(axis=1)))
            if not (cells := np.asarray(failed.any(axis=1))).any():
                break
            moves = np.where(failed, otherwise, moves)
        # A move that a bound has cut to nothing shows no effect.
        return np.where(made == 0, moves, made), np.nan_to_num(changes)

    def _keep(self, z: Array, cells: Mask, jacobian: Array, magnified: Array, bias: Array, order: int) -> None:
        layout = self._layout
        self.jacobian = np.where(cells[layout.row_cell, None, None], jacobian, self.jacobian)
        squares = layout.by_cell(np.einsum("nqp,nq->np", self.jacobian**2, self._per_signal**2))
        self._response = np.sqrt(squares / layout.rows_of_cell[:, None] / self.jacobian.shape[1]) + 1e-150
        whole = self.lengths(z) ** order + 1e-300  # A longer step leaves the Jacobian wholly in doubt.
        self.bias[cells], self.magnified[cells] = (np.minimum(bias, whole) / whole)[cells], magnified[cells]

    def _at_rows(self, cells: Array) -> Array:
        return cells[self._layout.row_cell, None, :]


def _no_call(calls: Calls) -> Replies:
    raise AssertionError("the surrogate answers for these cells")
