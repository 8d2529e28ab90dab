"""Gets the values and slopes that the nodes want, in as few rounds as it can."""

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Asking, Caller
from lpigd_dist.solver.nodes import EMPTY, Nodes
from lpigd_dist.solver.noise import STATIONS, NoiseProbe, rounding_noise
from lpigd_dist.solver.survey import Point

FIRST_STATIONS = 4  # one more than a parabola needs: enough to tell a noisy oracle from a clean one
NOISY = 1e-9  # relative noise above which a better measurement is worth its calls
CALLS_A_PROBED_NODE, MOST_PROBED = 250, 8


class Sampler:
    def __init__(self, caller: Caller, nodes: Nodes) -> None:
        self.caller, self.nodes = caller, nodes
        self.own_slopes = False  # the simulator returns its Jacobian
        self.noise = np.zeros(0)  # (q,) of one value

    def begin(self, point: Point) -> Asking[None]:
        """The first values, and the oracle's noise."""
        wanted, _ = self.nodes.wanted()
        yield from self._probe(point, wanted, wanted[:1], FIRST_STATIONS)
        if self.relative_noise(point) > NOISY:
            yield from self._probe(point, EMPTY, wanted[1:4], len(STATIONS))

    def remeasure(self, point: Point) -> Asking[None]:
        """Noise may differ between nodes and thetas, so measure it again with as many calls as the fit can spare."""
        known = self.nodes.weights.nodes
        count = min(self.caller.calls // CALLS_A_PROBED_NODE + 1, MOST_PROBED)
        yield from self._probe(point, EMPTY, known[:: -(-len(known) // count)], len(STATIONS) - 1)

    def relative_noise(self, point: Point) -> float:
        spread = point.values.data.std(axis=0)
        size = np.where(spread > 0, spread, np.abs(point.values.data).max(axis=0))
        return float(np.max(self.noise / np.where(size > 0, size, np.inf)))

    def fill(self, point: Point, anchor: Point | None) -> Asking[None]:
        """Values at `point` and slopes at `anchor`, in one round. Without an anchor, only the last weights' values."""
        sites = self.nodes.sites
        valued, sloped = self.nodes.wanted() if anchor else (self.nodes.weights.nodes, EMPTY)
        stencil = anchor.stencil if anchor else None
        wishes = [(self._missing(point.values, valued), point.z)]
        if anchor and stencil:
            sloped, tested = self._missing(anchor.slopes, sloped), self._missing(anchor.changes, self.nodes.tested())
            based = self._missing(anchor.values, np.union1d(sloped, tested))
            based = np.setdiff1d(based, valued) if anchor is point else based
            wishes += [(based, anchor.z), (tested, anchor.z + stencil.heading), *((sloped, z) for z in stencil.points)]
        own, *rest = yield from self.caller.ask(sites, wishes)
        point.values = point.values.plus(own.values.lines, own.values.data)
        if own.slopes:
            point.slopes = point.slopes.plus(own.slopes.lines, own.slopes.data)
        if anchor and stencil:
            base, headed, *moved = (answer.values for answer in rest)
            anchor.values = anchor.values.plus(base.lines, base.data)
            if len(tested):
                anchor.changes = anchor.changes.plus(headed.lines, headed.data - anchor.values[headed.lines])
            if len(sloped):
                slopes = stencil.slopes(anchor.values[moved[0].lines], [table.data for table in moved])
                anchor.slopes = anchor.slopes.plus(moved[0].lines, slopes)

    def _probe(self, point: Point, valued: Indices, probed: Indices, stations: int) -> Asking[None]:
        if not len(probed):
            return
        probe = NoiseProbe.at(self.caller.space, point.z, probed, stations)
        own, *answers = yield from self.caller.ask(self.nodes.sites, [(valued, point.z), *probe.wishes])
        point.values = point.values.plus(own.values.lines, own.values.data)
        if own.slopes:
            self.own_slopes, point.slopes = True, own.slopes
        measured = probe.noise(point.values[answers[0].values.lines], answers)
        rounding: Array = np.finfo(float).eps * np.sqrt(np.mean(point.values.data**2, axis=0))
        self.noise = np.max([measured, rounding, rounding_noise(self.caller, [*answers, own])], axis=0)

    def _missing(self, table: Table, ids: Indices) -> Indices:
        return ids[~table.holds(self.nodes.sites.line_start[ids])]
