"""Jacobians from differences, over a stencil that keeps every theta for as long as it tells something.

All nodes have values at all the stencil's points, so their Jacobians are as smooth in the inputs as the values are.
Each step adds its point for nothing, and probes are added only in the directions that have gone stale.
"""

from collections import deque
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.derivatives.calibration import Calibration
from lpigd_dist.solver.derivatives.jacobians import JacobianError, Linearisation
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.derivatives.probes import Geometry, best_probes, metric_of, probing_axes, within
from lpigd_dist.solver.derivatives.roughness import Miss, Roughness, split_misses
from lpigd_dist.solver.derivatives.stencil import Stencil, contrast_variance, remainder_variance
from lpigd_dist.solver.evaluations import EvaluationFailed
from lpigd_dist.solver.losses.likelihood import Sums
from lpigd_dist.solver.optimize.models import Quadratic
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.surrogate.protocol import WantedNodes
from lpigd_dist.solver.surrogate.sites import EMPTY
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.tuning import TUNING

CONTRASTS = 3  # No more of a round's new points are predicted from the others, since each adds a column to the pass.


@dataclass(eq=False)
class StencilPoint:
    z: Array
    nodes: int = 0  # It has values at this many nodes.
    new: bool = True  # It has not yet been predicted from the others.
    refusals: int = 0  # The oracle has failed at this many points that were meant to do its job.
    tests: Array | None = None  # It mixes all directions, to test the Jacobians at this z.


class Differences:
    def __init__(self, outputs: OracleOutputs, sizes: ParameterSizes) -> None:
        self._outputs, self._evaluations, self._space = outputs, outputs.evaluations, sizes.space
        self._rng, self._nodes, self._goal, self._outdated = np.random.default_rng(0), EMPTY, 0.0, False
        self.restart(sizes)

    def restart(self, sizes: ParameterSizes) -> None:
        self.sizes, self._live = sizes, np.zeros(len(self._space), bool)
        self._points: list[StencilPoint] = []
        self._misses: deque[Miss] = deque(maxlen=2 * CONTRASTS)
        self._geometry: Geometry | None = None
        self._first: Array | None = None  # Parameters that start at 0 and show nothing here are tried again elsewhere.
        self._met_noise, self._roughness, self._noise_then = False, 0.0, 0.0
        self._cached: tuple[tuple, Stencil] | None = None

    def take_over(self, z: Array, points: list[Array], nodes: Indices) -> None:
        """Begin with an earlier fit's stencil in place of first differences, if it spans every direction."""
        moves = np.reshape(points, (-1, len(z))) - z
        live = np.count_nonzero(moves, axis=0) > 1  # A parameter without effect was moved only to see if it has one.
        moves = moves[kept := ~moves[:, ~live].any(axis=1)]
        spans = np.abs(moves).max(axis=0, initial=1e-300)
        if len(moves) > live.sum() > 0 and np.linalg.matrix_rank(moves / spans) == live.sum():
            self._points = [StencilPoint(point, len(nodes)) for point in compress(points, np.ravel(kept))]
            self._nodes, self._live = nodes, live
            max(self._points[: len(z) + 1], key=lambda point: len(self._evaluations.called(point.z))).tests = z
            # The longest move shows the size of a parameter whose own value does not.
            spans /= TUNING.first_step
            self.sizes = self.sizes.measured(
                live & ((spans < self.sizes.at(z) / 30) | (self._space.start == 0)), spans, z
            )

    def forget(self, z: Array) -> None:
        self._points = self._others(z)

    def _remember(self, z: Array) -> None:
        if not any(np.array_equal(point.z, z) for point in self._points):
            self._points.append(StencilPoint(z, len(self._nodes)))

    def improve(self, z: Array, goal: float, most: int) -> bool:
        if self._geometry is None or not self._live.any():
            return False
        found = best_probes(self._stencil(z), self._geometry, self._space, z, self._live, goal, most)
        found = [point for point in found if not any(np.array_equal(point, other.z) for other in self._points)]
        self._points += [StencilPoint(point) for point in found]
        return bool(found) or self._outdated

    def validate(self, z: Array) -> bool:
        if self._geometry is None or not self._live.any() or self._test(z):
            return False
        # The error estimate leaves out a parameter that a bound holds, so its column has to be fresh.
        held = self._geometry.bounded.T * np.sign(self._space.room(z)) * ~self._space.free(z)
        moves = [move * self._geometry.lengths(move[None], self._goal) for move in held if move.any()]
        self._points += [StencilPoint(within(self._space, z, move, self._geometry.sizes)) for move in moves]
        self._points.append(StencilPoint(self.mixed_probe(z), tests=z))
        return True

    def mixed_probe(self, z: Array) -> Array:
        """A point in a random direction, which has a like share of every principal axis."""
        assert self._geometry
        axes, bounded = self._geometry.axes, self._geometry.bounded * np.sign(self._space.room(z))[:, None]
        signs = np.r_[self._rng.choice([-1.0, 1.0], axes.shape[1]), np.ones(bounded.shape[1])]
        directions = np.hstack([axes, bounded]).T
        lengths = self._geometry.lengths(directions, self._goal)
        moves = (
            directions * np.minimum(lengths, max(lengths.min(), TUNING.legible_change * self._geometry.noise))[:, None]
        )
        move = signs * self._rng.uniform(0.5, 1, len(signs)) @ moves / np.sqrt(len(signs))
        # A bound would undo an outward move, and leave that parameter untested.
        move = np.where(self._space.free(z), move, np.copysign(move, self._space.room(z)))
        return within(self._space, z, move, self._geometry.sizes)

    def fetch(self, z: Array, wanted: WantedNodes) -> Asking[None]:
        nodes, optional = wanted.jacobians, [] if self._live.all() or not self._points else [self._idle_probe(z)]
        watched = np.union1d(nodes[: TUNING.noise_nodes], np.setdiff1d(nodes, self._nodes))
        if len(wanted.tested):
            self.validate(z)
        self._prune(z, len(nodes))
        for retreats in reversed(range(4 * len(z) + len(self._points) + 30)):
            test = self._test(z)
            needs = [*((watched, point) for point in optional), *((nodes, point.z) for point in self._points)]
            try:
                yield from self._evaluations.fetch(
                    [(np.union1d(wanted.values, nodes), z), *needs, *([(wanted.tested, test.z)] if test else [])]
                )
                break
            except EvaluationFailed as failure:
                if np.array_equal(failure.z, z) or not retreats:
                    raise
                optional = self._retreat(failure.z, z, optional)
        self._nodes = nodes
        if not self._live.all():
            yield from self._calibrate(z, watched, optional)
        self._remember(z)
        for point in self._points:
            point.nodes = len(nodes)

    def linearise(self, z: Array, nodes: Indices) -> Linearisation:
        evaluations, others, lines = self._evaluations, self._others(z), self._evaluations.sites.lines(nodes)
        base, self._contrasts = evaluations[z].values[lines], list[tuple[Array, Array]]()
        weights, self._noise_root = np.zeros((len(others), len(z))), np.zeros((len(others) + 1, len(z)))
        if self._live.any():
            stencil = self._stencil(z)
            weights[:, self._live], self._noise_root[:, self._live] = stencil.weights, stencil.noise_root
            for point in [point for point in self._points if point.new][-CONTRASTS:]:
                # An error at the centre shifts every change alike.
                errors = np.array([point is other or point not in others for other in others], float)
                if (contrast := stencil.contrast(errors)) is not None:
                    self._contrasts.append((np.array([other.z - z for other in others]), contrast))
        self._weights, combined = weights, np.column_stack([weights, *(contrast for _, contrast in self._contrasts)])
        changes = np.array([evaluations[other.z].values[lines] - base for other in others]).reshape(
            len(others), base.size
        )
        columns, tested = NodeTable(lines, (changes.T @ combined).reshape(*base.shape, -1)), NodeTable()
        # Without a test, the last step serves as one, since it was called at all the values' nodes.
        if test := self._test(z) or max(others, key=lambda point: len(evaluations[point.z].values.lines), default=None):
            there = evaluations[test.z].values
            both = there.lines[evaluations[z].values.holds(there.lines)]
            tested = NodeTable(both, there[both] - evaluations[z].values[both])
        return Linearisation(columns, tested, self._noise_root)

    def assess(self, model: Quadratic, sums: Sums, unit: float, reach: float, harmless: float) -> JacobianError:
        z, live, space, sizes = model.z, self._live, self._space, self.sizes.at(model.z)
        if not live.any():
            return JacobianError()
        metric, (metric_live, usual) = np.zeros((len(z), live.sum())), metric_of(model.root[:, live], model.sizes[live])
        metric[live], noise = metric_live, model.noise * unit
        found = zip(
            self._contrasts, *split_misses(sums.root, sums.gradient, model.axes.whiten, model.newton), strict=True
        )
        misses = [Miss(*contrast, whole * unit**2, shifting * unit**2) for contrast, whole, shifting in found]
        before = self._roughness_with(metric, noise, usual * unit**2)
        self._follow_noise(misses, before, metric, noise)
        met = max((miss.as_noise(metric, before.whole, noise) for miss in misses), default=0.0) / unit
        met *= met < harmless
        noise = max(noise, met * unit)
        self._misses += misses
        for point in self._points:
            point.new = False
        roughness = self._roughness_with(metric, noise, usual * unit**2)
        if misses:
            self._roughness, self._noise_then = roughness.whole, noise
        whole, shifting, spread = roughness.whole / unit**2, roughness.shifting / unit**2, reach**2 / live.sum()
        alone = 1 / (np.linalg.norm(np.vstack([model.damped_root, model.noise_root]), axis=0) + 1e-150)
        bounded = live & (np.minimum(z - space.low, space.high - z) < np.minimum(alone, sizes) * TUNING.first_step * 30)
        axes = probing_axes(model.damped_root, model.noise_root, live & ~model.pinned)
        geometry = Geometry(
            metric,
            axes,
            np.diag(alone)[:, bounded],
            sizes,
            TUNING.margin**2 * (shifting + whole * spread),
            noise / unit * np.sqrt(roughness.noise_share + spread),
        )
        self._geometry, self._goal = geometry, reach * TUNING.jacobian_accuracy
        effects, step = self._weights @ model.whiten, model.newton @ metric
        variance = geometry.roughness * abs(np.sum(effects * (self._stencil(z).remainder @ effects)))
        variance += geometry.noise**2 * np.sum((self._noise_root @ model.whiten) ** 2)
        # The weights were chosen before this roughness was known, so the same points may now give a better Jacobian.
        self._outdated = bool(
            geometry.roughness * np.sum((self._stencil(z).error_root.T @ model.whiten[live]) ** 2) < variance / 4
        )
        surprised, self._met_noise = self._met_noise or roughness.whole > TUNING.noise_surprise * before.whole, False
        power = TUNING.kernel_power
        drift = 2 * power * np.linalg.norm(step) ** (power - 2) * np.sum((metric.T @ model.whiten) ** 2)
        bend = TUNING.margin * np.sqrt(whole * remainder_variance(step) + shifting * drift)
        missed = np.sqrt(np.mean([miss.whole / miss.per_noise for miss in self._misses] or [0.0])) / unit
        return JacobianError(float(np.sqrt(variance)), float(bend), surprised, met, float(missed))

    def _roughness_with(self, metric: Array, noise: float, usual: float) -> Roughness:
        """An earlier roughness that was found with far less noise allowed for may have been made of that noise."""
        earlier = self._roughness * (noise < TUNING.noise_margin * self._noise_then)
        return Roughness.of(self._misses, metric, noise, not self._outputs.measured_noise.any(), usual, earlier)

    def _follow_noise(self, misses: list[Miss], roughness: Roughness, metric: Array, noise: float) -> None:
        """Once the oracle is known to be noisy, a miss that is mostly noise measures it again, at every node."""
        for miss in misses:
            expected = noise**2 * miss.per_noise
            if expected > TUNING.surprising * roughness.whole * contrast_variance(miss.moves @ metric, miss.contrast):
                self._outputs.correct_noise(float(np.clip(miss.whole / expected, 0.5, 10.0)) ** (1 / 4))

    def _others(self, z: Array) -> list[StencilPoint]:
        return [point for point in self._points if not np.array_equal(point.z, z)]

    def _test(self, z: Array) -> StencilPoint | None:
        return next(
            (point for point in self._points if point.tests is not None and np.array_equal(point.tests, z)), None
        )

    def _stencil(self, z: Array) -> Stencil:
        others = self._others(z)
        key = z.tobytes(), self._geometry, *others
        if (
            not self._cached
            or len(key) != len(self._cached[0])
            or key[0] != self._cached[0][0]
            or any(a is not b for a, b in zip(key[1:], self._cached[0][1:], strict=True))
        ):
            sizes = self.sizes.at(z)
            geometry = self._geometry or Geometry(
                np.diag(1 / sizes), np.diag(sizes), np.zeros((len(z), 0)), sizes, noise=TUNING.first_step**2
            )
            self._cached = (
                key,
                geometry.stencil(np.reshape([point.z - z for point in others], (-1, len(z))), self._live),
            )
        return self._cached[1]

    def _prune(self, z: Array, nodes: int) -> None:
        """Drop the points that are not worth their calls at the new nodes, and the least useful of too many."""
        others, most = self._others(z), TUNING.stencil_points * (self._live.sum() + 3)
        costs = np.array([max(1 - point.nodes / nodes, 0.0) for point in others])
        droppable = np.array([point.nodes > 0 and point is not self._test(z) for point in others], bool)
        if self._geometry and self._live.any() and (len(others) > most or (costs * droppable).any()):
            stencil, whiten = self._stencil(z), self._geometry.whiten[self._live]
            variance = max(np.sum((stencil.error_root.T @ whiten) ** 2), self._goal**2 / self._geometry.roughness)
            dropped = [
                others[index]
                for index in stencil.needless(
                    whiten, TUNING.dear_point * costs * variance / self._live.sum(), droppable, most
                )
            ]
            self._points = [point for point in self._points if point not in dropped]

    def _retreat(self, failed: Array, z: Array, optional: list[Array]) -> list[Array]:
        """A probe that the oracle refuses goes half as far the other way, a few times. A test is drawn anew."""
        for point in [point for point in self._points if np.array_equal(point.z, failed)]:
            self._points.remove(point)
            other = self._space.snapped(z - (failed - z) / 2)
            if point.tests is not None and point.refusals and self._geometry:
                other = self.mixed_probe(z)
            if not point.nodes and (point.refusals < 3 or point.tests is not None) and not np.array_equal(other, z):
                self._points.append(replace(point, z=other, refusals=point.refusals + 1))
        return [point for point in optional if not np.array_equal(point, failed)]

    def _idle_probe(self, z: Array) -> Array:
        """All the parameters that have shown no effect, moved at once."""
        shares = TUNING.longest_probe * np.linspace(0.5, 0.3, len(z)) * ~self._live
        return self._space.snapped(z + shares * self.sizes.at(z) * np.sign(self._space.room(z)))

    def _calibrate(self, z: Array, watched: Indices, idle_probes: list[Array]) -> Asking[None]:
        """The first differences of the parameters that have none: at the start, or once they show an effect."""
        evaluations, noise = self._evaluations, self._outputs.noise(self._evaluations.sites.lines(watched), z)
        # A probe that the oracle has refused has had an effect too.
        woken = not idle_probes or any(
            (
                np.abs(evaluations.values(watched, point) - evaluations.values(watched, z))
                > TUNING.beyond_noise * noise
            ).any()
            for point in idle_probes
        )
        unlimited = ~self._live & (z == 0) & (self._first is not None and not np.array_equal(self._first, z))
        if self._points and not woken and not unlimited.any():
            return
        self._first = None if self._points else z
        calibration = Calibration(self._outputs, self.sizes, self._nodes, z)
        yield from calibration.run(~self._live, unlimited)
        self._met_noise = calibration.met_noise
        self._remember(z)
        if calibration.steps.any():
            self._points += [StencilPoint(point, new=False) for point in calibration.points]
            if (yield from evaluations.succeeds([(self._nodes, calibration.mixed)])):
                self._remember(calibration.mixed)
            self.sizes, self._live, self._geometry = calibration.sizes, self._live | (calibration.steps > 0), None
            self._misses.clear()
            for point in self._points[:-1]:
                point.new = False
