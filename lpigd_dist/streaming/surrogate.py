"""Adaptive nodes among a sample of the rows, which any other row joins once a pass has found it worth a call."""

from dataclasses import replace
from functools import partial

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.losses.likelihood import Measured, Sums
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.surrogate.adaptive import AdaptiveSimulator
from lpigd_dist.solver.surrogate.interpolant import Interpolant
from lpigd_dist.solver.surrogate.piecewise import Piecewise
from lpigd_dist.solver.surrogate.protocol import SimulatorData, SurrogateError
from lpigd_dist.solver.surrogate.region import Region
from lpigd_dist.solver.surrogate.scan import Scan
from lpigd_dist.solver.surrogate.sites import EMPTY, Sites
from lpigd_dist.streaming.passes import Linearised, Outlying, scan_shard
from lpigd_dist.streaming.routing import EXACT, Lookup, Routes
from lpigd_dist.streaming.table import NeedsEveryRow, Table
from lpigd_dist.streaming.update import Pass
from lpigd_dist.streaming.weights import Passes, StreamedWeights

OUTLYING_ROWS = 2**17  # Beside the sample, the scan picks among this many rows with the largest residuals.
UNSEEN_CHANGE = 2.0  # A window is unusual from a score of about 4.5.
STRAY_REACH = 1.01  # A row further out than this, in a cell's cube, has no site near enough to stand for it.


class GrowingInterpolant(Interpolant):
    def grow(self, sites: Sites, routes: Routes) -> None:
        """Take the last of these `sites`, which are new, into their cells."""
        new = np.arange(len(self.sites), len(sites))
        cells = routes.cells(sites.x[new])
        assert EXACT not in cells
        for index, each in enumerate(self._cells):
            region = Region(sites, np.r_[each.cell.region.members, new[cells == index]])
            each.cell = replace(each.cell, region=region)
        self.sites = sites
        self.piecewise = Piecewise(sites, tuple(each.cell for each in self._cells), self.piecewise.exact)


class StreamedSimulator(AdaptiveSimulator):
    _interpolant = GrowingInterpolant

    def __init__(self, setting: FitSetting, measured: Measured, table: Table) -> None:
        super().__init__(setting, measured)
        self._table, self.passes, self._is_wide = table, Passes(table, setting), False
        self._found: Pass | None = None  # This has the last look's sums, if they were over all rows.
        self._scanned: tuple[Linearised, Array, Outlying] | None = None
        self.row_numbers: dict[int, int] = {}  # These are of the sites that have joined the sample.

    def learn(self, data: SimulatorData) -> StreamedWeights:
        for coverage in (self._found.of_values, self._found.of_columns) if self._found else ():
            self._join(coverage.furthest.take(np.flatnonzero(coverage.furthest.sizes[:, 0] > STRAY_REACH)))
        weights, sampled = super().learn(data), len(self._setting.sites)
        self._is_wide, self._found = data.near, None
        self._limit = self._table.population.rows if data.near else sampled
        return StreamedWeights(**vars(replace(weights, limit=sampled)), passes=self.passes, is_wide=data.near)

    def error(self, data: SimulatorData, sums: Sums) -> SurrogateError:
        self._found = sums.detail.found if self._is_wide else None
        error = super().error(data, sums)
        if error.sharp:  # Rows between those of the sample may lie on either side of it.
            raise NeedsEveryRow("the model has a kink or a jump in its inputs")
        return error

    def _cell_sizes(self) -> list[int]:
        return self._found.of_values.counts.tolist() if self._found else super()._cell_sizes()

    def _suspects(self, count: int) -> Indices:
        """From the residuals of all rows."""
        if self._found is None or not self._values.piecewise.cells:
            return super()._suspects(count)
        sites, (tables, outlying) = self.sites, self._scan_sums(self._found.model)
        residuals = np.vstack([np.zeros((len(sites), outlying.sizes.shape[1])), outlying.sizes])
        scan = Scan(replace(sites, x=np.vstack([sites.x, outlying.x])), self._scan.edges)
        found = scan.suspects(residuals, self._values.wanted, count, tables)
        return np.union1d(found[found < len(sites)], self._join(outlying.take(found[found >= len(sites)] - len(sites))))

    def _scan_sums(self, model: Linearised) -> tuple[Array, Outlying]:
        """The last scan still holds if the values have since changed too little for any window to show it."""
        if self._scanned is None or self._change(self._scanned[0], model) > UNSEEN_CHANGE:
            work = partial(scan_shard, model, self._scan.edges, OUTLYING_ROWS / self._table.population.rows)
            tables, parts = np.zeros(1), []
            for sums, outlying in self._table.map(self._setting.shards, work):
                tables = tables + sums
                parts.append(outlying)
            self._scanned = model, tables, Outlying.joined(parts)
        return self._scanned[1:]

    def _change(self, before: Linearised, model: Linearised) -> float:
        """The norm of the change in the standardised residuals of all rows."""
        change = np.subtract(*(each.standardised(self._table.sample) for each in (before, model)))
        return float(np.sqrt(self._table.shares @ np.sum(change**2, axis=1)))

    def _join(self, rows: Outlying) -> Indices:
        """The sites of these rows. A new one has no line in the sample's sums."""
        assert self._found
        if not len(rows.x):
            return EMPTY
        sites, functions = self.sites, (self._found.model.values, self._found.model.columns)
        rows = rows.take(np.unique(rows.x, axis=0, return_index=True)[1])
        known = Lookup.of(sites.x).find(rows.x)
        if len((new := rows.take(np.flatnonzero(known < 0))).x):
            self.sites = replace(
                sites,
                x=np.vstack([sites.x, new.x]),
                family=np.r_[sites.family, functions[0].routes.family(new.x)],
                line_start=np.arange(len(sites) + len(new.x) + 1),
            )
            for interpolant, function in zip(self._interpolants, functions, strict=True):
                assert isinstance(interpolant, GrowingInterpolant)
                interpolant.grow(self.sites, function.routes)
            self._scan = Scan(self.sites, self._scan.edges)
            self.row_numbers |= dict(enumerate(new.numbers.tolist(), len(sites)))
        return np.r_[known[known >= 0], len(sites) : len(self.sites)]
