"""Nodes picked among the rows, where they move theta most.

Errors δf and δJ in a simulator's interpolated values and Jacobians change the summed gradient by Jᵀ w δf + δJᵀ ψ, for
the loss's weights w and slopes ψ. Each cell's regression gives the variance of its share. A Jacobian costs p calls a
node but needs only a few percent of accuracy, so it has its own, coarser cells.
"""

from math import sqrt

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.losses.likelihood import Measured, Sums
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.surrogate.interpolant import Interpolant, exposure
from lpigd_dist.solver.surrogate.piecewise import KEPT_SITES, Piecewise
from lpigd_dist.solver.surrogate.protocol import GradientData, SimulatorData, SurrogateError, WantedNodes
from lpigd_dist.solver.surrogate.refinement import Indicator, refine_greedily
from lpigd_dist.solver.surrogate.scan import Scan
from lpigd_dist.solver.surrogate.sites import EMPTY
from lpigd_dist.solver.surrogate.weights import GradientCellWeights, Sensitivities, SimulatorCellWeights, scaled_noise
from lpigd_dist.solver.tuning import TUNING

SAMPLED_ABOVE = 3 * KEPT_SITES  # With more sites, a fit finds its way on a sample of them first.
MANY_INPUTS = 6
ONE = np.ones((1, 1))


class AdaptiveSurrogate:
    """What both kinds of oracle share: an interpolant of the values."""

    _interpolant = Interpolant

    def __init__(self, setting: FitSetting, least: int) -> None:
        self.sites, self._setting = setting.sites, setting
        self._first, self._rng = _first_nodes(setting, least), np.random.default_rng(setting.method.seed)
        self._values = self._interpolant(self.sites, self._first, setting.eagerness, self._rng)
        self._interpolants, self._validation_points = [self._values], EMPTY
        self._indicators: list[Indicator] = []
        self._scan, self._influential, self._examined = Scan(self.sites), EMPTY, EMPTY
        sampled = len(self.sites) > SAMPLED_ABOVE and not len(self._values.piecewise.exact)
        self._limit = KEPT_SITES if sampled else len(self.sites)

    def forget_validation(self) -> None:
        for interpolant in self._interpolants:
            interpolant.forget_validation()

    @property
    def _pending(self) -> bool:
        return any(interpolant.pending for interpolant in self._interpolants)

    def _growth(self, calls: int) -> float:
        """The share by which a cell may grow in a round. It is large while workers would idle, or to corner a kink."""
        room = np.inf if self._values.sharp else TUNING.calls_per_worker * self._setting.width / calls
        most = np.clip(room, 2 * TUNING.growth, TUNING.idle_growth)
        return float(TUNING.growth + self._setting.eagerness * (most - TUNING.growth))

    def _least_miss(self, typical: float, noise: float) -> float:
        """A smaller miss is no reason to look closer. A small one can betray a large feature at any tolerance."""
        tolerance = min(self._setting.method.tolerance, TUNING.loosest_validation)
        return max(TUNING.material_miss * tolerance * typical, TUNING.beyond_noise * noise)

    def _sparse_effects(self, lines: Indices, effects: Array) -> Indices:
        """For each parameter that acts at few of these lines, the site where it acts most. `effects` is (lines, p)."""
        sparse = np.median(effects, axis=0) < TUNING.sparse_effect * effects.max(axis=0)
        return np.unique(self.sites.owners(lines[effects.argmax(axis=0)[sparse]]))

    def _unexamined(self, validated: bool) -> Indices:
        """The sites of sparse effects whose neighbours are due for validation. Such an effect may be found late."""
        due = np.setdiff1d(self._influential, self._examined) if validated else self._influential
        self._examined = np.union1d(self._examined, due)
        return due

    def _with_margin(self, indicators: list[Indicator], ratios: Array) -> list[Indicator]:
        margin = TUNING.sharp_margin if self._values.sharp else TUNING.margin
        return [each.scaled(margin * ratio) for each, ratio in zip(indicators, ratios, strict=True)]

    def _cell_sizes(self) -> list[int]:
        """The sites at which each cell of the values is used."""
        return [len(cell.region) for cell in self._values.piecewise.cells]

    def _value_variance(self, indicators: list[Indicator], aligned: float) -> float:
        """Errors at single rows add up, as far as they are never trusted to cancel."""
        sizes = zip(self._cell_sizes(), indicators, strict=True)
        shares = (TUNING.uncancelled**2 * size / len(each.cell.nodes) for size, each in sizes)
        self._indicators = [
            each.exposed(max(share, aligned, 1.0)) for each, share in zip(indicators, shares, strict=True)
        ]
        return sum(each.variance for each in self._indicators)


class AdaptiveGradients(AdaptiveSurrogate):
    def __init__(self, setting: FitSetting) -> None:
        super().__init__(setting, 1)
        self._weights = GradientCellWeights(self._values.piecewise, 0)

    def wanted(self) -> WantedNodes:
        return WantedNodes(np.union1d(self._values.wanted, self._validation_points))

    def include(self, nodes: WantedNodes) -> None:
        self._values.include(nodes.values, not self._values.piecewise.cells)

    def learn(self, data: GradientData) -> GradientCellWeights:
        self._validation_points, self._limit = EMPTY, len(self.sites) if data.near else self._limit
        self._values.learn(data.values, data.scaled, lambda _: data.scaled_noise)
        cells, last = self._values.piecewise, self._weights
        if cells.cells != last.cells.cells or self._limit != last.limit:  # New weights cost a pass over the rows.
            self._weights = GradientCellWeights(cells, self._limit)
        return self._weights

    def error(self, data: GradientData, sums: Array) -> SurrogateError:
        moments, rank = self._weights.moments, data.whiten.shape[1] if data.whiten.ndim else len(data.noise)
        least_miss = self._least_miss(sqrt(rank / len(self.sites.rows)), data.scaled_noise)
        ratios = self._values.check(data.values, data.scaled, least_miss)
        self._influential = self._sparse_effects(data.values.lines, np.abs(data.values.data))[: TUNING.noise_nodes]
        indicators = self._with_margin(self._values.indicators(data.values, data.scaled, moments, ONE), ratios)
        noises = [float(exposure(second, ONE)[0]) * data.scaled_noise**2 for second in moments.second]
        variance = max(noises[-1] + self._value_variance(indicators, 1.0), sum(noises))
        return SurrogateError(sqrt(variance), sqrt(sum(noises)), sharp=self._values.sharp)

    def refine(self, goal: float, relative_jacobian: float) -> bool:
        candidates = self._values.candidates(self._indicators, 1.0, EMPTY, self._growth(len(self._weights.nodes)))
        refine_greedily(candidates, goal**2, self._setting.eagerness)
        return self._pending

    def validate(self) -> bool:
        values = self._values
        around = self._scan.neighbours(self._unexamined(values.validated), TUNING.sharp_corners, True)
        values.add_validation_nodes(TUNING.validation_nodes)
        points = np.union1d(np.setdiff1d(around, values.wanted), values.validation_points(values.rough))
        self._validation_points = np.union1d(self._validation_points, points)
        return self._pending or bool(len(self._validation_points))


class AdaptiveSimulator(AdaptiveSurrogate):
    def __init__(self, setting: FitSetting, measured: Measured) -> None:
        sites = setting.sites
        numbers = measured.y.shape[1] * int(sites.line_start[-1]) // len(sites) * int(sites.family.max() + 1)
        super().__init__(setting, -(-(len(setting.space) + 2) // numbers))  # The nodes give more numbers than p.
        self._jacobians = self._interpolant(sites, self._first, setting.eagerness, self._rng)
        self._interpolants.append(self._jacobians)
        self._measured, self._residuals = measured.take(sites.rows), np.zeros((0, 1))
        self._jacobian_indicators: list[Indicator] = []
        self._tested, self._rank, self._free_jacobians, self._hopeless = EMPTY, 1, False, False

    def wanted(self) -> WantedNodes:
        if self._free_jacobians:
            self._jacobians.include(self._values.wanted)
        self._values.include(jacobians := self._jacobians.wanted)
        values = np.unique(np.concatenate([self._values.wanted, self._validation_points, self._tested]))
        return WantedNodes(values, jacobians, self._tested)

    def include(self, nodes: WantedNodes) -> None:
        self._values.include(nodes.values, not self._values.piecewise.cells)
        self._jacobians.include(nodes.jacobians, not self._jacobians.piecewise.cells)

    def learn(self, data: SimulatorData) -> SimulatorCellWeights:
        self._validation_points = self._tested = EMPTY
        self._limit, self._free_jacobians = len(self.sites) if data.near else self._limit, not data.jacobian_noise
        self._values.learn(data.values, data.scaled, scaled_noise(data, self.sites))
        noise = scaled_noise(data, self.sites, data.jacobian_noise)
        self._jacobians.learn(data.jacobians, lambda J: J @ data.whiten * data.importance[:, None], noise)
        cells: list[Piecewise] = [each.piecewise for each in self._interpolants]
        return SimulatorCellWeights(cells[0], self._limit, cells[1], self._measured, len(data.whiten))

    def error(self, data: SimulatorData, sums: Sums) -> SurrogateError:
        found: Sensitivities = sums.detail
        self._residuals, self._rank = found.residuals, max(data.whiten.shape[1], 1)
        effects = np.abs(data.jacobians.data * data.importance[:, None]).max(axis=1)
        ratios, self._influential = self._checked(data), self._sparse_effects(data.jacobians.lines, effects)
        values = self._values.indicators(data.values, lambda f: f[..., None], found.values, data.whiten)
        jacobians = self._jacobians.indicators(data.jacobians, lambda J: J @ data.whiten, found.jacobians, ONE)
        self._jacobian_indicators = jacobians = self._with_margin(jacobians, ratios[1])
        relative = sum(each.exposure * each.mean_variance for each in jacobians) / self._rank
        relative /= max(
            (sums.tally.slopes.sum() / sums.tally.count.sum() + 1) / 2, 1.0
        )  # The exposure counts large residuals too.
        # With many inputs, errors fall so slowly that a Jacobian which is still poor by now will need every site.
        nodes, many = len(self._jacobians.piecewise.nodes), len(self.sites.continuous) > MANY_INPUTS
        self._hopeless = (
            many and nodes > max(TUNING.rim_sites, len(self.sites) / 20) and relative > TUNING.far_jacobian_error**2
        )
        from_jacobian = sum(each.exposed(TUNING.uncancelled_jacobian**2).variance for each in jacobians)
        # What the nodes miss, they miss in both δf and δJ, and the product of those does not cancel.
        aligned = TUNING.aligned_errors**2 * min(relative, 1.0) * self._limit
        variance = from_jacobian + self._value_variance(self._with_margin(values, ratios[0]), aligned)
        floor = data.relative_noise**2 * self._rank
        variance = max(variance + floor * len(self._values.piecewise.exact) / len(self.sites), floor)
        return SurrogateError(sqrt(variance), sqrt(floor), sqrt(relative), sqrt(from_jacobian), self._values.sharp)

    def refine(self, goal: float, relative_jacobian: float) -> bool:
        if self._hopeless:
            self.include(WantedNodes(*[np.arange(len(self.sites))] * 2))
            return self._pending
        indicators, eagerness, paid = self._jacobian_indicators, self._setting.eagerness, self._values.wanted
        calls = 1 if self._free_jacobians else len(self._setting.space) + 1
        growth = self._growth(len(paid) + len(self._jacobians.wanted) * (calls - 1))
        pointwise = [Indicator.pointwise(each.cell, each.exposure) for each in indicators]
        refine_greedily(
            self._jacobians.candidates(pointwise, calls, paid, growth), relative_jacobian**2 * self._rank, eagerness
        )
        if self._jacobians.pending and self._jacobians.rough:
            self._jacobians.include(self._scan.suspects(self._residuals, self._jacobians.wanted, 1))
        self._values.include(self._jacobians.wanted)
        summed = [each.exposed(TUNING.uncancelled_jacobian**2) for each in indicators]
        candidates = self._values.candidates(self._indicators, 1.0, EMPTY, growth)
        refine_greedily(candidates + self._jacobians.candidates(summed, calls, paid, growth), goal**2, eagerness)
        return self._pending

    def validate(self) -> bool:
        values, rough, before = self._values, any(each.rough for each in self._interpolants), self._values.wanted
        if not values.validated:
            values.add_validation_nodes(TUNING.validation_nodes)
            values.include(self._suspects(2 * TUNING.validation_nodes))
        around = self._scan.neighbours(self._unexamined(self._jacobians.validated), TUNING.sharp_corners // 2)
        new, rim = np.setdiff1d(values.wanted, before), np.union1d(self._jacobians.validation_points(rough), around)
        self._validation_points = np.union1d(self._validation_points, values.validation_points(rough))
        if len(new) or len(rim):
            tested = np.concatenate([self._tested, values.wanted if rough else new, rim])
            self._tested = np.setdiff1d(tested, self._jacobians.wanted)
        return self._pending or bool(len(self._validation_points) or len(self._tested))

    def _suspects(self, count: int) -> Indices:
        return self._scan.suspects(self._residuals, self._values.wanted, count)

    def _checked(self, data: SimulatorData) -> tuple[Array, Array]:
        """By what factors the validation points raise each cell's error, in the values and in the Jacobians."""
        nodes, ratios = self._jacobians.piecewise.nodes, np.ones(len(self._jacobians.piecewise.cells))
        noise = scaled_noise(data, self.sites)(nodes) * sqrt(len(nodes) / len(self.sites.lines(nodes)))
        if len(data.changes.lines):
            typical = float(np.linalg.norm(data.scaled(data.changes.data))) / sqrt(len(data.changes.lines))
            least_miss = self._least_miss(typical, sqrt(2) * noise * (not self._free_jacobians))
            ratios = self._jacobians.check(data.changes, data.scaled, least_miss)
        of_values = self._values.check(data.values, data.scaled, self._least_miss(1.0, noise))
        for interpolant in self._interpolants if any(each.sharp for each in self._interpolants) else ():
            interpolant.sharpen()
        return of_values, ratios


def _first_nodes(setting: FitSetting, least: int) -> int:
    """Workers that would idle take more, which saves a round or two."""
    sites, first = setting.sites, max(TUNING.first_nodes, least)
    if setting.method.nodes == "all" or len(sites) <= TUNING.few_sites:
        return len(sites)
    idle = min(TUNING.calls_per_worker // 2 * setting.width // (len(setting.space) + 1), TUNING.eager_workers)
    return round(first + setting.eagerness * (max(2 * first, 2 * len(sites.continuous) + 6, idle) - first))
