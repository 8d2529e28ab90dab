"""The fit on a surrogate, whose nodes follow the groups until fresh calls confirm that it is close enough.

Each pass fits the polynomial within a box around the groups' values, and finds the optimum on it for no call. If that
lies at the box's edge, the box moves. Otherwise, draws of the polynomial's error show how far they would shift the
optimum. Their size is checked on fresh calls, which then become nodes. Odd groups get calls of their own.
"""

from dataclasses import replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.groups import tuning
from lpigd_dist.solver.groups.exploration import poorly_fitted, weak_unknowns
from lpigd_dist.solver.groups.objective import Distances, GroupLocalModel
from lpigd_dist.solver.groups.search import GroupSearch, Run
from lpigd_dist.solver.groups.simulator import Simulator
from lpigd_dist.solver.groups.surrogate import AtRows, GroupSurrogate, Nodes
from lpigd_dist.solver.problem import Method
from lpigd_dist.solver.tuning import TUNING

MOST_PASSES = 40


def no_surrogate(simulator: Simulator, method: Method) -> str | None:
    """Why the fit will call every row from the start, if it will."""
    sites, layout = simulator.evaluations.sites, simulator.layout
    axes = np.count_nonzero(np.ptp(sites.x, axis=0)) + np.count_nonzero(~layout.shared)
    if method.nodes == "all":
        return 'nodes = "all" calls every distinct row'
    if sites.along and not all(np.array_equal(each, sites.along[0]) for each in sites.along):
        return "the trajectories differ in their steps or signals, so each is run"
    if axes > tuning.MOST_AXES:
        return f"the inputs and the groups' parameters are {axes} together, and over {tuning.MOST_AXES} are too many"
    # A polynomial in m parameters needs their values at many more than m groups.
    if layout.groups < tuning.NODES_PER_AXIS * len(layout.inner) or simulator.jacobian_calls < tuning.WORTHWHILE_CALLS:
        return "so few groups and rows cost no more than the nodes that they would need"
    return None


class Refinement:
    def __init__(self, search: GroupSearch, seed: int) -> None:
        self._search, self._simulator, self._layout = search, search.simulator, search.layout
        self._objective, self._start, self._rng = search.objective, search.objective.start, np.random.default_rng(seed)
        self._sites, self._u = search.simulator.evaluations.sites, self._start.z[search.layout.owner]
        self._reach = self._start.reach  # (p,): the box's margin.
        self._surrogate: GroupSurrogate | None = None
        self._trust = 1.0  # This is the size of the last fresh misses, over their predicted size.
        self._history: list[tuple[int, float]] = []  # Each pass adds its nodes and a typical group's error.
        self._lines = int(self._sites.line_start[1])
        self.error = Distances(np.inf, np.zeros(1))
        self.squared_error = np.inf  # This sums the surrogate's squared errors over the rows, in units of the noise.
        self.is_close = False  # The last fresh calls missed by much less than the noise.
        self.nodes = Nodes(
            np.zeros((0, self._sites.x.shape[1] + len(self._reach))),
            np.zeros((0, self._lines * len(self._start.outputs.sizes.root))),
        )

    def run(self) -> Run[bool]:
        """Whether the fit has converged. If not, it has to go on with calls at every row."""
        search, simulator, layout = self._search, self._simulator, self._layout
        simulator.exact = ~simulator.exact
        # Beyond the calls of a few Jacobians, the exact fit would have been cheaper.
        left, axes = 2 * simulator.jacobian_calls, self.nodes.points.shape[1]
        first, earlier, wanted = tuning.NODES_PER_AXIS * axes, None, 0
        least, confirmed = first, -2  # Fresh calls have confirmed the answer of this pass.
        for count in range(MOST_PASSES):
            box = self._box()
            near = np.abs(self.nodes.points[:, -len(self._reach) :] - box.mean(axis=0)) <= np.ptp(box, axis=0) * 0.75
            self.nodes = self.nodes.take(near.all(axis=1))
            wanted = min(max(wanted, least - len(self.nodes)), tuning.MOST_NODES - len(self.nodes))
            if (left := left - wanted) < 0 or not (yield from self._refine(wanted, box)) or not self._fit(box):
                return False
            yield from search.begin(self._u, earlier)
            ending = yield from search.run(self._goal, explores=False, most_steps=tuning.PASS_STEPS)
            assert search.model
            model, before, self._u, earlier = search.model, self._u, search.point.u, search.point
            wanted, self.error = max(round(TUNING.growth * len(self.nodes)), first // 2), Distances(np.inf, np.zeros(1))
            if ending.status == "budget":
                return False
            # Nodes that the box leaves behind must not keep a coarse surrogate coarse.
            least = least if self.is_close else round(len(self.nodes) * (1 + TUNING.growth / 2))
            # A group that the box keeps from fitting would pull at what all share, if it has most of the loss.
            held = layout.using(self._pinned() & layout.joined(False, poorly_fitted(model)[:, None]))
            dominates = model.terms.loss[held[layout.row_cell]].sum() > model.tally.loss.sum() / 2
            if dominates and np.mean(held | simulator.exact) <= tuning.ODD_SHARE:
                simulator.exact, wanted = simulator.exact | held, 0
                continue
            if not self._is_inside(model, before):
                wanted //= 2
                continue
            weak = weak_unknowns(model)
            if (weak | model.inverse.undetermined)[: layout.outer].any() and self.is_close:
                return False
            odd = layout.using(weak | self._pinned()) & ~simulator.exact
            error = self._drawn_error(model)
            if (tolerance := search.tolerance()) * tuning.SAFETY >= self._margined(error).total and not odd.any():
                if not (is_polished := confirmed == count - 1):
                    left -= tuning.VALIDATION_CALLS
                    if not (yield from self._validate(model)):
                        return False
                self.error = self._margined(error)
                if ending.status == "converged" and search.estimate.plus(self.error).total <= tolerance:
                    if is_polished or self.error.total < tuning.MINOR * tolerance:
                        return (yield from self._finish())
                    # A polynomial on few nodes is biased, and one more pass with the fresh ones costs no call.
                    confirmed, wanted = count, 0
                    continue
                wanted = wanted if self.error.total > tuning.SAFETY * tolerance else 0
            error, limit = self._margined(error), tuning.SAFETY * tolerance
            typical = float(np.median(error.groups))
            if typical < limit / 2 and (error.outer < limit or odd.any()):
                far = (error.groups > tuning.WORST_GROUP * limit) | (
                    search.estimate.groups > tuning.WORST_GROUP * limit
                )
                odd |= far[layout.cell_group] & ~simulator.exact
                if odd.any() and np.mean(odd | simulator.exact) <= tuning.ODD_SHARE:
                    simulator.exact, wanted = simulator.exact | odd, wanted * (error.outer > limit)
                    continue
                if np.mean(layout.using(weak | self._pinned())) > tuning.ODD_SHARE and self.is_close:
                    return False
            if wanted and self._is_hopeless(typical, max(typical, error.outer) / limit):
                return False
        return False

    def _is_hopeless(self, typical: float, excess: float) -> bool:
        """Whether the error, at `excess` times its limit, falls too slowly for the nodes that are left."""
        count = len(self.nodes)
        earlier = [each for each in self._history if each[0] <= count / 2]
        self._history.append((count, typical))
        if count < TUNING.most_cell_nodes or not earlier or self._simulator.jacobian_calls > tuning.PATIENT_CALLS:
            return count >= tuning.MOST_NODES
        power = np.log((earlier[-1][1] + 1e-300) / (typical + 1e-300)) / np.log(count / earlier[-1][0])
        # A smooth model's error falls ever faster, so it is given over twice the rate that it has shown.
        return count >= tuning.MOST_NODES or bool(excess * (count / tuning.MOST_NODES) ** (2 * max(power, 0) + 1) > 1)

    def _finish(self) -> Run[bool]:
        """Groups with their own calls may lie on a plateau. Leaving it moves the others by next to nothing."""
        search = self._search
        if self._simulator.exact.any():
            before, left = search.point.u, np.sqrt(max(search.tolerance() ** 2 - self.error.total**2, 0.0))
            ending = yield from search.run(lambda: float(left))
            assert search.model
            moved = search.model.lengths(search.model.hessian.times(search.point.u - before)).outer
            return ending.status == "converged" and moved < TUNING.near and not self._pinned().any()
        return True

    def _goal(self) -> float:
        """Steps on the surrogate cost no call, but they take time."""
        return 2 * tuning.MINOR * self._search.tolerance() if self.is_close else 1.0

    def _margined(self, error: Distances) -> Distances:
        factor = TUNING.margin * max(self._trust, 1.0)
        return error.times(factor, factor)

    def _fences(self) -> tuple[Array, Array]:
        """(2, p): the extent of the interpolated groups' values, and the limits beyond which a group is odd."""
        z = self._u[self._layout.index][~self._simulator.exact]
        low, high = np.quantile(z, [0.25, 0.75], axis=0)
        beyond = tuning.FENCE * (high - low)
        return np.array([z.min(axis=0), z.max(axis=0)]), np.array([low - beyond, high + beyond])

    def _box(self) -> Array:
        """(2, p). It also sets the search's walls."""
        (extent, fences), layout, space = self._fences(), self._layout, self._objective.space
        box = np.clip(np.clip(extent, *fences) + np.outer([-1, 1], self._reach), space.low, space.high)
        inside = layout.by_unknown(np.broadcast_to(~self._simulator.exact[:, None], layout.index.shape)) > 0
        low, high = (
            np.where(inside, side[layout.owner], bound) for side, bound in zip(box, self._objective.bounds, strict=True)
        )
        self._search.walls, self._u = (low, high), np.clip(self._u, low, high)
        return box

    def _pinned(self) -> Mask:
        """The unknowns at an edge of the box that is no bound."""
        (low, high), bounds, u = self._search.walls, self._objective.bounds, self._search.point.u
        return ((u <= low) & (low > bounds[0])) | ((u >= high) & (high < bounds[1]))

    def _is_inside(self, model: GroupLocalModel, before: Array) -> bool:
        """Whether only odd groups press against the box. It also sets the next box's margin."""
        layout, (extent, (low, high)), sizes = self._layout, self._fences(), self._start.sizes
        usual = (self._u >= low[layout.owner]) & (self._u <= high[layout.owner]) | layout.joined(True, False)
        pinned = self._pinned() & usual & ~(weak_unknowns(model) & layout.joined(False, True))
        pressing = np.bincount(layout.owner, pinned, len(low)) > 0
        z, size = self._u[layout.index], sizes.at(np.median(self._u[layout.index], axis=0))
        moved = np.sqrt(np.mean((z - before[layout.index]) ** 2, axis=0))
        response = np.sqrt(np.einsum("cpp->p", model.cell_hessian) / model.tally.count.sum()) + 1e-150
        least = np.maximum(
            np.clip(1 / response, tuning.LEAST_REACH * size, size / 10), np.ptp(np.clip(extent, low, high), axis=0) / 20
        )
        wide = np.minimum(np.maximum(self._reach, 1.5 * moved), size)
        self._reach = np.maximum(
            np.where(pressing, wide, np.minimum(self._reach, np.maximum(moved, self._reach / 4))), least
        )
        return not pressing.any()

    def _points(self, runs: Indices, box: Array | None = None) -> Array:
        """These runs' inputs and z. With a `box`, z is scattered by the margin."""
        z = self._u[self._layout.index][self._simulator.run_cell[runs]]
        if box is not None:
            z = self._simulator.snapped(np.clip(z + self._reach * np.cos(self._rng.uniform(0, np.pi, z.shape)), *box))
        return np.hstack([self._sites.x[self._simulator.run_site[runs]], z])

    def _candidates(self, count: int) -> Indices:
        """Random runs, and as many again of the groups at the rim, whose runs a sample would miss."""
        simulator, z = self._simulator, self._u[self._layout.index]
        runs = np.flatnonzero(~simulator.exact[simulator.run_cell])
        remoteness = np.sum(((z - np.median(z, axis=0)) / (z.std(axis=0) + self._reach)) ** 2, axis=1)
        rim = runs[np.argsort(-remoteness[simulator.run_cell[runs]], kind="stable")[: max(count, len(runs) // 100)]]
        return np.r_[self._rng.choice(runs, count), self._rng.choice(rim, count)]

    def _worst(self, points: Array, count: int) -> Indices:
        """The points whose calls would cut the error most, one after another, by pivoting on draws of it."""
        assert self._surrogate
        draws = self._surrogate.unit_errors(2 * count, self._rng).T @ self._surrogate.regression.basis(points)
        return scipy.linalg.qr(draws, mode="r", pivoting=True)[1][:count]

    def _refine(self, count: int, box: Array) -> Asking[bool]:
        if count <= 0:
            return True
        self._simulator.evaluations.reason = "refine: the nodes follow the groups"
        runs = self._candidates(max(2 * count, TUNING.sample_sites))
        points, chosen = self._points(runs, box), np.arange(count)
        if self._surrogate and len(self.nodes) > count:
            chosen = np.r_[: count // 4, count // 4 + self._worst(points[count // 4 :], count - count // 4)]
        fresh = yield from self._call(runs[chosen], points[chosen])
        # Where the oracle fails, the polynomial would go on as if it did not.
        if len(fresh) < count * (1 - tuning.FAILED_SHARE):
            return False
        self._compare(fresh)
        return True

    def _validate(self, model: GroupLocalModel) -> Asking[bool]:
        """Fresh calls at the answer: at random, where the error seems largest, and where the fit is worst."""
        simulator, third = self._simulator, tuning.VALIDATION_CALLS // 3
        simulator.evaluations.reason = "validate: the estimate is within the tolerance, if it holds at new rows"
        runs = self._candidates(TUNING.sample_sites)
        misfit = np.bincount(simulator.row_run, model.terms.loss.sum(axis=1)) * ~simulator.exact[simulator.run_cell]
        runs = np.unique(np.r_[runs[:third], runs[self._worst(self._points(runs), third)], np.argsort(-misfit)[:third]])
        fresh = yield from self._call(runs, self._points(runs))
        self._compare(fresh)
        return len(fresh) == len(runs)

    def _call(self, runs: Indices, points: Array) -> Asking[Nodes]:
        z = points[:, self._sites.x.shape[1] :]
        values, first = yield from self._simulator.call(self._simulator.run_site[runs], z, np.arange(len(z)))
        nodes = Nodes(points, values[first[:, None] + np.arange(self._lines)].reshape(len(z), -1))
        return nodes.take(~np.isnan(nodes.values.sum(axis=1)))

    def _compare(self, fresh: Nodes) -> None:
        """Hold the surrogate against calls that it has not seen, and make nodes of them."""
        if (surrogate := self._surrogate) and len(fresh):
            importance, regression = self._importance(), surrogate.regression
            misses = np.linalg.norm((surrogate.at(fresh.points) - fresh.values) * importance, axis=1)
            draws = regression.basis(fresh.points).T @ surrogate.unit_errors(10 * tuning.DRAWS, self._rng)
            expected = np.sqrt(np.mean(draws**2, axis=1) + regression.white**2) * np.linalg.norm(
                surrogate.sizes * importance
            )
            # A miss far below the noise is harmless, however little was expected.
            expected = np.hypot(expected, self._search.tolerance() / 10 / np.sqrt(len(self._layout.row_cell)))
            self._trust = float(np.sqrt(np.mean((misses / expected) ** 2)))
            self.is_close = bool(np.median(misses) < tuning.CLOSE * np.sqrt(len(importance)))
        self.nodes = self.nodes.plus(fresh)

    def _importance(self) -> Array:
        """For each column of the values, one over a typical residual."""
        model, sizes = self._search.model, self._start.outputs.sizes
        weights = model.tally.weight / np.maximum(model.tally.count, 1) if model else (sizes.root / sizes.signal) ** 2
        return np.tile(np.sqrt(weights), self._lines)

    def _fit(self, box: Array) -> bool:
        importance = self._importance()
        noise = float(np.linalg.norm(np.tile(np.median(self._start.noise, axis=0), self._lines) * importance))
        self._surrogate = GroupSurrogate.of(self.nodes, self._sites.x, box, importance, noise, self._surrogate)
        self._simulator.surrogate = None
        self._at_rows = AtRows(self._simulator, self._surrogate.regression.basis, self._surrogate.coefficients)
        self._simulator.surrogate = self._at_rows
        return self._at_rows.fits

    def _drawn_error(self, model: GroupLocalModel) -> Distances:
        """The root mean square of the optimum's shifts under draws of the surrogate's error."""
        assert self._surrogate
        search, point, z = self._search, model.point, model.point.u[self._layout.index]
        inside, total = ~self._simulator.exact, Distances(0.0, np.zeros(1))
        self.squared_error = 0.0
        for _ in range(tuning.DRAWS):
            self._at_rows.coefficients = self._surrogate.coefficients + self._surrogate.error(self._rng)
            eta = np.where(inside[self._layout.row_cell, None], self._at_rows(z), point.eta)
            self.squared_error += TUNING.margin**2 * np.sum(model.terms.weight * (eta - point.eta) ** 2) / tuning.DRAWS
            differences, second = search.differences.redrawn(z, eta, model.second)
            other = GroupLocalModel(
                self._objective, replace(point, eta=eta), differences, second, search.walls, model.tolerance
            )
            score = other.scoring.gradient - model.scoring.gradient if self._objective.is_marginal else None
            total = total.plus(model.lengths(other.gradient - model.gradient, score))
        self._at_rows.coefficients = self._surrogate.coefficients
        # The terms that are left out, and the oracle's noise, differ from row to row.
        white = self._surrogate.regression.white * np.linalg.norm(self._surrogate.sizes * self._importance())
        white /= np.sqrt(self.nodes.values.shape[1])
        rough = Distances(white * np.sqrt(self._layout.outer), np.full(1, white * np.sqrt(len(self._layout.inner))))
        return total.times(tuning.DRAWS**-0.5, tuning.DRAWS**-0.5).plus(rough)
