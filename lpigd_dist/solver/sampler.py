"""Gets the values and slopes that the nodes want, in as few rounds as it can."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from lpigd_dist.calls import Indices, Mask
from lpigd_dist.interpolation.sites import EMPTY
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Answer, Asking, Caller, CallFailed, Wish
from lpigd_dist.solver.nodes import Nodes
from lpigd_dist.solver.noise import EPSILON, measure_noise
from lpigd_dist.solver.survey import Point

STATIONS = 4  # one more than a parabola needs: enough to tell a noisy oracle from a clean one
NOISY = 1e-13  # relative noise that is more than rounding, and may then differ a thousandfold between nodes
FIRST_PROBED, MOST_PROBED = 5, 16
CALLS_A_PROBED_NODE = 60  # so that measuring takes about 5% of the calls
SHRUNK = 1e4  # values this much smaller than those whose noise was measured need a new measurement
REMEASURE_GROWTH, LEAST_CALLS = 2.5, 150


class Sampler:
    def __init__(self, caller: Caller, nodes: Nodes) -> None:
        self.caller, self.nodes = caller, nodes
        self.own_slopes = False  # the simulator returns its Jacobian
        self.noise = np.zeros(0)  # (q,) of one value
        self.rounding_only: Mask = np.zeros(0, bool)  # (q,): the noise is the arithmetic's own
        self._measured_at, self._size = 0, np.zeros(0)  # the calls by then, and the values' size

    def begin(self, point: Point, also: Sequence[Wish]) -> Asking[list[Answer]]:
        """The first values, and the oracle's noise. Returns the answers to `also`, if the oracle has no noise."""
        wanted, _ = self.nodes.wanted()
        answers = yield from self._probe(point, wanted, wanted[:1], also)
        if self.rounding_only.all():
            return answers
        return (yield from self._probe(point, EMPTY, wanted[1:FIRST_PROBED]))

    def due(self) -> bool:
        """Whether the fit has grown enough to afford a better measurement of a noisy oracle."""
        affordable = self.caller.calls > REMEASURE_GROWTH * max(self._measured_at, LEAST_CALLS)
        return affordable and not self.rounding_only.all()

    def follow_values(self, point: Point) -> Asking[None]:
        """Noise that was measured on the huge values of a poor start would pass for the limit of precision."""
        if (np.abs(point.values.data).max(axis=0) * SHRUNK < self._size).mean() >= 0.5:
            with suppress(CallFailed):
                yield from self._probe(point, EMPTY, self.nodes.weights.nodes[:1])

    def remeasure(self, point: Point) -> Asking[None]:
        """Noise differs between nodes and thetas. The newest nodes are where the cells found most to explain."""
        count = min(self.caller.calls // CALLS_A_PROBED_NODE + 2, MOST_PROBED)
        yield from self._probe(point, EMPTY, self.nodes.weights.nodes[-count:])

    def relative_noise(self, values: Table) -> float:
        spread = values.data.std(axis=0)
        size = np.where(spread > 0, spread, np.abs(values.data).max(axis=0))
        return float(np.max(self.noise / np.where(size > 0, size, np.inf)))

    def fill(self, point: Point, anchor: Point | None, also: Sequence[Wish] = ()) -> Asking[list[Answer]]:
        """Values at `point` and slopes at `anchor`, in one round. Without an anchor, only the last weights' values.

        Returns the answers to `also`.
        """
        valued, sloped = self.nodes.wanted() if anchor else (self.nodes.weights.nodes, EMPTY)
        return (yield from self._get(point, anchor, valued, sloped, self.nodes.tested(), also))

    def tangents(self, wishes: Sequence[tuple[Indices, Point]]) -> Asking[None]:
        """Values and slopes at some sites for each of these new points, which have their stencils."""
        asked = [[(ids, z) for z in [at.z, *(at.stencil.points if at.stencil else ())]] for ids, at in wishes]
        answers = iter((yield from self.caller.ask(self.nodes.sites, [wish for some in asked for wish in some])))
        for (_, at), some in zip(wishes, asked, strict=True):
            base, *moved = islice(answers, len(some))
            at.values, at.slopes = base.values, base.slopes or Table()
            if at.stencil:
                slopes = at.stencil.slopes(base.values.data, [answer.values.data for answer in moved])
                at.slopes = Table(base.values.lines, slopes)

    def difference(self, point: Point, ids: Indices) -> Asking[None]:
        """Slopes at these nodes alone."""
        yield from self._get(point, point, ids, ids, EMPTY, ())

    def _get(
        self,
        point: Point,
        anchor: Point | None,
        valued: Indices,
        sloped: Indices,
        tested: Indices,
        also: Sequence[Wish],
    ) -> Asking[list[Answer]]:
        sites = self.nodes.sites
        stencil = anchor.stencil if anchor else None
        wishes = [(self._missing(point.values, valued), point.z)]
        if anchor and stencil:
            sloped, tested = self._missing(anchor.slopes, sloped), self._missing(anchor.changes, tested)
            based = self._missing(anchor.values, np.union1d(sloped, tested))
            based = np.setdiff1d(based, valued) if anchor is point else based
            wishes += [(based, anchor.z), (tested, anchor.z + stencil.heading), *((sloped, z) for z in stencil.points)]
        answers = yield from self.caller.ask(sites, [*wishes, *also])
        own, *rest = answers[: len(wishes)]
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
        return answers[len(wishes) :]

    def _probe(self, point: Point, valued: Indices, probed: Indices, also: Sequence[Wish] = ()) -> Asking[list[Answer]]:
        if not len(probed):
            return []
        self._measured_at = self.caller.calls
        known, wishes = None if len(valued) else point.values, [(valued, point.z), *also]
        measured, (own, *others) = yield from measure_noise(
            self.caller, self.nodes.sites, probed, point.z, STATIONS, wishes, known
        )
        point.values = point.values.plus(own.values.lines, own.values.data)
        if own.slopes:
            self.own_slopes, point.slopes = True, own.slopes
        noise = np.maximum(measured, EPSILON * np.sqrt(np.mean(point.values.data**2, axis=0)))
        self._size = np.abs(point.values.data).max(axis=0)
        # Values that have cancelled to nearly nothing keep the rounding of what they were made from.
        still = self.rounding_only & (noise <= 10 * self.noise) if len(self.noise) else False
        self.noise, self.rounding_only = noise, (noise <= NOISY * self._size) | still
        return others

    def _missing(self, table: Table, ids: Indices) -> Indices:
        return ids[~table.holds(self.nodes.sites.line_start[ids])]
