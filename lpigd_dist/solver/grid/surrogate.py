"""Nodes on the paper's grid. What the job leaves out of m, l and h is chosen from audits, as the fit needs it.

With `points` given this is Algorithm 1's one grid. Without, it is section 3.2.1's grid that grows over the iterations.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.solver.grid.error import GridErrorEstimator
from lpigd_dist.solver.grid.formula import MAX_NODES, MAX_WEIGHTS, ROUNDING, Grid
from lpigd_dist.solver.grid.layout import GridLayout
from lpigd_dist.solver.grid.weights import CollapsedWeights, KeptWeights
from lpigd_dist.solver.losses.likelihood import Measured, Sums
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.surrogate.protocol import GradientData, SimulatorData, SurrogateError, WantedNodes
from lpigd_dist.solver.surrogate.sites import EMPTY, Sites
from lpigd_dist.solver.tuning import TUNING

SENSIBLE_NODES = 100_000  # A grid may outnumber the rows up to here, for experiments.
UNKEPT_WEIGHTS = 20 * MAX_WEIGHTS  # A gradient oracle's weights are never held together, and these take minutes.
# A degree is raised unasked only while one row and all rows have no more weights than these.
CHOSEN_WINDOW, CHOSEN_WEIGHTS = 700, 4 * 10**7
ALTERNATIVE = 'Lower points or degree, or use nodes = "adaptive", which picks a few nodes among the rows.'

Built = TypeVar("Built", CollapsedWeights, KeptWeights)


class GridSurrogate(Generic[Built]):
    """What both kinds of oracle share: the choice of the grid."""

    def __init__(
        self, setting: FitSetting, build: Callable[[GridLayout], Built], lines: int, most_weights: int
    ) -> None:
        """`lines` need weights, of which there may be `most_weights`."""
        self._setting, self._method, own = setting, setting.method, setting.sites
        self._build: Callable[[GridLayout], Built] = build
        self._lines, self._most_weights, self._known = lines, most_weights, EMPTY
        self._levels = np.array([len(np.unique(own.x[:, column])) for column in own.continuous], np.intp)
        self._error, self._degrees_tried = SurrogateError(0.0), set[int]()
        self._validated: bool
        self._use(self._first_layout())

    @property
    def sites(self) -> Sites:
        return self._layout.sites

    def wanted(self) -> WantedNodes:
        rows, nodes = self._estimator.wanted(), self._weights.nodes
        return WantedNodes(np.union1d(rows.values, nodes), np.union1d(rows.jacobians, nodes))

    def include(self, nodes: WantedNodes) -> None:
        """Rows cannot be nodes of a grid, but it has to pass validation at them."""
        self._known = np.union1d(self._known, nodes.jacobians[nodes.jacobians < len(self._setting.sites)])
        self._use(self._layout)

    def refine(self, goal: float, relative_jacobian: float) -> bool:
        error, method = self._error, self._method
        excess = max(error.total / (goal + 1e-150), error.relative_jacobian / (relative_jacobian + 1e-150))
        as_written = None not in (method.points, method.degree, method.iterations)  # It makes no call but the grid's.
        if excess <= 1 or as_written or self._weights.exact:
            return False
        if self.validate() or not self._learnt:
            return True
        if layout := self._next_layout(excess):
            self._use(layout)
        return layout is not None

    def validate(self) -> bool:
        if self._validated or self._weights.exact or not self._learnt:
            return False
        self._validated = self._estimator.pending = True
        return True

    def forget_validation(self) -> None:
        self._validated = False

    def _use(self, layout: GridLayout) -> None:
        self._layout: GridLayout = layout
        self._learnt: bool = False
        self._validated = False
        self._degrees_tried.add(layout.grid.degree)
        self._weights: Built = self._build(layout)
        numbers = len(self._setting.space) * max(len(self._setting.problem.outputs), 1)
        self._estimator: GridErrorEstimator = GridErrorEstimator(self._weights, numbers, self._known)

    def _note(self, error: SurrogateError) -> SurrogateError:
        # Rows as nodes are never validated, but a kink that sent the grid there still troubles the optimiser.
        self._error = replace(error, sharp=self._error.sharp) if self._weights.exact else error
        self._learnt = True
        return self._error

    def _first_layout(self) -> GridLayout:
        method, own = self._method, self._setting.sites
        degree = method.degree
        if degree is None:
            degree = self._affordable(3, method.points or self._least_points(3))
        layout = self._lay(method.points or self._least_points(degree), degree, own)
        if (
            method.points is None
            and layout.size >= len(own)
            and layout.grid.size(len(layout.gridded)) <= SENSIBLE_NODES
        ):
            return GridLayout(own, own, EMPTY, layout.grid)
        if refusal := self._refusal(layout):
            raise JobError(f"{refusal} {ALTERNATIVE}")
        return layout

    def _next_layout(self, excess: float) -> GridLayout | None:
        """None if the job leaves nothing to improve."""
        method, own, last = self._method, self._setting.sites, self._layout
        points, degree = last.grid.points, last.grid.degree
        if method.points is None:
            growth = min(excess ** (1 / (degree + 1)), TUNING.idle_growth ** (1 / len(last.gridded)))
            points = math.ceil(points * max(growth, TUNING.reshape_growth))
        if method.degree is None:
            gain = self._estimator.validation.higher_degree_gain
            # A window that spans most of the grid is far from centred on most rows.
            higher = gain > TUNING.grid_degree_gain and (method.points is not None or points >= 3 * (degree + 3) / 2)
            degree = self._affordable(degree + 2 if higher else degree - 2 * (gain < 1), points)
        if method.points is not None and degree in self._degrees_tried:
            return None
        layout = self._lay(points, degree, self.sites)
        refusal = self._refusal(layout)
        # A grid that calls as many nodes as there are rows has lost its point, so the rows take its place.
        if method.points is None and (refusal or layout.size * len(self._weights.nodes) / last.size >= len(own)):
            return GridLayout(own, self.sites, EMPTY, layout.grid)
        return None if refusal else layout

    def _lay(self, points: int, degree: int, earlier: Sites) -> GridLayout:
        method, own = self._method, self._setting.sites
        bandwidth = min(_narrowest_window(degree) / (2 * points), 0.5) if method.bandwidth is None else method.bandwidth
        return GridLayout(
            own, earlier, own.continuous[self._levels > points], Grid(points, degree, bandwidth, method.kernel)
        )

    def _least_points(self, degree: int) -> int:
        return max(degree + 2, math.ceil((degree + 1) / (2 * (self._method.bandwidth or 0.5))))

    def _affordable(self, degree: int, points: int) -> int:
        """The nearest degree that this m and the job's bandwidth allow, and whose weights are quick to compute."""
        axes = max(int(np.sum(self._levels > points)), 1)
        window = min(CHOSEN_WINDOW, CHOSEN_WEIGHTS / self._lines) ** (1 / axes)
        degree = max(min(degree, TUNING.grid_most_degree, int(window) - 1), 2)
        return max(min(degree, int(2 * points * (self._method.bandwidth or 0.5) + ROUNDING) - 1), 0)

    def _refusal(self, layout: GridLayout) -> str:
        """Why this grid is too large, if it is."""
        axes, own, grid = len(layout.gridded), self._setting.sites, layout.grid
        if axes and layout.size > min(max(SENSIBLE_NODES, len(own)), MAX_NODES):
            copies = layout.size // grid.size(axes)
            shape = f"{grid.points}^{axes}" + (f" × {copies:,}" if copies > 1 else "")
            size = f"{layout.size:,}" if layout.size < 10**15 else f"about 10^{math.log10(layout.size):.0f}"
            return f"The grid would have {shape} = {size} nodes to call each iteration, for {len(own.rows):,} rows."
        if self._lines * layout.window > self._most_weights:
            return f"The grid of {layout.size:,} nodes would need {self._lines:,} × {layout.window:,} weights."
        return ""


class GridGradients(GridSurrogate[CollapsedWeights]):
    def __init__(self, setting: FitSetting) -> None:
        super().__init__(setting, partial(CollapsedWeights, setting), len(setting.sites), UNKEPT_WEIGHTS)

    def learn(self, data: GradientData) -> CollapsedWeights:
        self._weights.near = data.near
        return self._weights

    def error(self, data: GradientData, sums: Array) -> SurrogateError:
        shift = np.dot(sums - self._weights.gradient(data.values, 1), data.whiten)
        return self._note(self._estimator.error(data.values, self._estimator.gradient_response(data), shift))


class GridSimulator(GridSurrogate[KeptWeights]):
    def __init__(self, setting: FitSetting, measured: Measured) -> None:
        self._measured = measured
        super().__init__(setting, partial(KeptWeights, setting, measured=measured), len(measured.y), MAX_WEIGHTS)

    def learn(self, data: SimulatorData) -> KeptWeights:
        return self._weights

    def error(self, data: SimulatorData, sums: Sums) -> SurrogateError:
        rival = self._weights.reduce(data.values, data.jacobians, sums.detail, version=1).gradient
        response = self._estimator.simulator_response(data, self._measured, sums.detail)
        return self._note(
            self._estimator.error(data.values, response, (sums.gradient[: len(rival)] - rival) @ data.whiten)
        )


def _narrowest_window(degree: int) -> int:
    """Nodes an axis. The narrowest is the most accurate, but a low degree needs room for a higher one as its rival."""
    return degree + (1 if degree >= 2 else 3)
