"""Nodes on the paper's grid. What the job leaves out of m, l and h is chosen from audits, as the fit needs it.

With `points` given this is Algorithm 1's one grid. Without, it is section 3.2.1's grid that grows over the iterations.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Indices
from lpigd_dist.errors import JobError
from lpigd_dist.interpolation.grid import MAX_NODES, MAX_WEIGHTS, ROUNDING, Grid
from lpigd_dist.interpolation.sites import EMPTY, Sites
from lpigd_dist.solver.grid_doubt import Assessor
from lpigd_dist.solver.grid_layout import Layout
from lpigd_dist.solver.grid_weights import CollapsedWeights, KeptWeights
from lpigd_dist.solver.nodes import NO_DOUBT, Doubt, Known, Weights
from lpigd_dist.solver.reducer import Sums
from lpigd_dist.solver.setting import Setting

SENSIBLE_NODES = 100_000  # a grid may outnumber the rows up to here, for experiments
UNKEPT_WEIGHTS = 20 * MAX_WEIGHTS  # a gradient oracle's are never held together; these take some minutes
CHOSEN_WINDOW, CHOSEN_WEIGHTS = 700, 4 * 10**7  # a row's weights and all rows', within which a degree is raised unasked
FIRST_DEGREE, LEAST_DEGREE, MOST_DEGREE = 3, 2, 7  # higher ones swing at the faces of the cube
WORTH_A_DEGREE = 2.0  # the factor by which the last two degrees must have cut the misses, for two more to be added
LEAST_GROWTH, MOST_GROWTH = 1.3, 4.0  # of m in one refinement, and of m^d
ALTERNATIVE = 'Lower points or degree, or use nodes = "adaptive", which picks a few nodes among the rows.'


class GridNodes:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._method, own = setting, setting.method, setting.sites
        self._levels = np.array([len(np.unique(own.x[:, column])) for column in own.continuous], np.intp)
        self._layout = self._first_layout()
        self._learnt: CollapsedWeights | KeptWeights | None = None
        self._doubt, self._audited, self._degrees_tried = NO_DOUBT, False, {self._layout.grid.degree}

    @property
    def sites(self) -> Sites:
        return self._layout.sites

    @property
    def weights(self) -> CollapsedWeights | KeptWeights:
        return self._learnt or self._assessor.weights

    @cached_property
    def _assessor(self) -> Assessor:
        return Assessor((KeptWeights if self._setting.measured else CollapsedWeights)(self._setting, self._layout))

    def wanted(self) -> tuple[Indices, Indices]:
        # Until a new grid is learnt, a trial step and a renewed Jacobian are still judged on the old one.
        nodes = np.union1d(self._assessor.weights.nodes, self.weights.nodes)
        valued, sloped = (np.union1d(rows, nodes) for rows in self._assessor.wanted())
        return valued, sloped if self._setting.measured else EMPTY

    def weights_for(self, known: Known) -> Weights:
        return self.weights

    def tested(self) -> Indices:
        return EMPTY

    def learn(self, known: Known) -> None:
        self._learnt = self._assessor.weights

    def doubt(self, known: Known, sums: Sums) -> Doubt:
        doubt = self._assessor.doubt(known, sums.moments)
        # Rows as nodes are never audited, but a kink that sent the grid there still troubles the optimiser.
        self._doubt = replace(doubt, sharp=self._doubt.sharp) if self.weights.exact else doubt
        return self._doubt

    def refine(self, goal: float, blur: float) -> bool:
        excess, method = max(self._doubt.error / (goal + 1e-150), self._doubt.blur / (blur + 1e-150)), self._method
        as_written = None not in (method.points, method.degree, method.iterations)  # no call but the grid's
        if excess <= 1 or as_written or self.weights.exact:
            return False
        if self.audit(False):
            return True
        layout = self._next_layout(excess)
        if layout is not None:
            self._layout, self._audited = layout, False
            self._degrees_tried.add(layout.grid.degree)
            del self._assessor
        return layout is not None

    def refine_loss(self, share: float) -> Indices:
        return EMPTY

    def adopt(self, ids: Indices) -> None:
        """A grid has no use for other nodes."""

    def audit(self, thorough: bool) -> bool:
        if self._audited or self._assessor.weights.exact or self._assessor.weights is not self.weights:
            return False
        self._audited = True
        self._assessor.audit()
        return True

    def forget_audits(self) -> None:
        self._audited = False

    def widen(self) -> bool:
        weights = self.weights
        if not isinstance(weights, CollapsedWeights) or weights.near:
            return False
        weights.near = True
        return True

    def _first_layout(self) -> Layout:
        method, own = self._method, self._setting.sites
        degree = method.degree
        if degree is None:
            degree = self._affordable(FIRST_DEGREE, method.points or self._least_points(FIRST_DEGREE))
        layout = self._lay(method.points or self._least_points(degree), degree, own)
        if (
            method.points is None
            and layout.size >= len(own)
            and layout.grid.size(len(layout.gridded)) <= SENSIBLE_NODES
        ):
            return Layout(own, own, EMPTY, layout.grid)
        if refusal := self._refusal(layout):
            raise JobError(f"{refusal} {ALTERNATIVE}")
        return layout

    def _next_layout(self, excess: float) -> Layout | None:
        """None if the job leaves nothing to improve."""
        method, own, last = self._method, self._setting.sites, self._layout
        points, degree = last.grid.points, last.grid.degree
        if method.points is None:
            growth = min(excess ** (1 / (degree + 1)), MOST_GROWTH ** (1 / len(last.gridded)))
            points = math.ceil(points * max(growth, LEAST_GROWTH))
        if method.degree is None:
            gain = self._assessor.findings.higher_degree_gain
            # A window that spans most of the grid is far from centred on most rows.
            higher = gain > WORTH_A_DEGREE and (method.points is not None or points >= 3 * (degree + 3) / 2)
            degree = self._affordable(degree + 2 if higher else degree - 2 * (gain < 1), points)
        if method.points is not None and degree in self._degrees_tried:
            return None
        layout = self._lay(points, degree, self.sites)
        refusal = self._refusal(layout)
        # A grid that calls as many nodes as there are rows has lost its point, so the rows take its place.
        if method.points is None and (refusal or layout.size * len(self.weights.nodes) / last.size >= len(own)):
            return Layout(own, self.sites, EMPTY, layout.grid)
        return None if refusal else layout

    def _lay(self, points: int, degree: int, earlier: Sites) -> Layout:
        method, own = self._method, self._setting.sites
        bandwidth = min(_narrowest_window(degree) / (2 * points), 0.5) if method.bandwidth is None else method.bandwidth
        return Layout(
            own, earlier, own.continuous[self._levels > points], Grid(points, degree, bandwidth, method.kernel)
        )

    def _least_points(self, degree: int) -> int:
        return max(degree + 2, math.ceil((degree + 1) / (2 * (self._method.bandwidth or 0.5))))

    def _affordable(self, degree: int, points: int) -> int:
        """The nearest degree that this m and the job's bandwidth allow, and whose weights are quick to compute."""
        axes = max(int(np.sum(self._levels > points)), 1)
        window = min(CHOSEN_WINDOW, CHOSEN_WEIGHTS / self._lines) ** (1 / axes)
        degree = max(min(degree, MOST_DEGREE, int(window) - 1), LEAST_DEGREE)
        return max(min(degree, int(2 * points * (self._method.bandwidth or 0.5) + ROUNDING) - 1), 0)

    @property
    def _lines(self) -> int:
        """That need weights."""
        return len(self._setting.sites.rows if self._setting.measured else self._setting.sites)

    def _refusal(self, layout: Layout) -> str:
        """Why this grid is too large, if it is."""
        axes, own, grid = len(layout.gridded), self._setting.sites, layout.grid
        if axes and layout.size > min(max(SENSIBLE_NODES, len(own)), MAX_NODES):
            copies = layout.size // grid.size(axes)
            shape = f"{grid.points}^{axes}" + (f" × {copies:,}" if copies > 1 else "")
            size = f"{layout.size:,}" if layout.size < 10**15 else f"about 10^{math.log10(layout.size):.0f}"
            return f"The grid would have {shape} = {size} nodes to call each iteration, for {len(own.rows):,} rows."
        if self._lines * layout.window > (MAX_WEIGHTS if self._setting.measured else UNKEPT_WEIGHTS):
            return f"The grid of {layout.size:,} nodes would need {self._lines:,} × {layout.window:,} weights."
        return ""


def _narrowest_window(degree: int) -> int:
    """Nodes an axis. The narrowest is the most accurate, but a low degree needs room for a higher one as its rival."""
    return degree + (1 if degree >= 2 else 3)
