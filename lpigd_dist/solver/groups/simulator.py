"""The simulator's values at rows, when each cell has its own z. Some cells may have theirs from a surrogate."""

from collections.abc import Callable, Sequence

import numpy as np

from lpigd_dist.calls import Array, Calls, Indices, Mask
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import LARGEST, Evaluations
from lpigd_dist.solver.groups.layout import Layout, joint_codes


class Simulator:
    """A run is a site with a cell: the one call that gives the values of their rows."""

    def __init__(self, evaluations: Evaluations, layout: Layout) -> None:
        self.evaluations, self.layout, sites = evaluations, layout, evaluations.sites
        lines = sites.row_line[np.argsort(sites.rows)]
        self.row_site = sites.owners(lines)
        self.row_step = lines - sites.line_start[self.row_site]
        self.row_run = joint_codes([layout.row_cell, self.row_site])
        row = np.unique(self.row_run, return_index=True)[1]
        self.run_site, self.run_cell = self.row_site[row], layout.row_cell[row]
        self.exact: Mask = np.ones(len(layout.index), bool)  # The other cells have their values from the surrogate.
        self.surrogate: Callable[[Array], Array] | None = None
        self.failed: tuple[Indices, Array] | None = None  # The site and z of the last call that failed.
        self._outputs = len(evaluations.problem.outputs)
        self._rounds_parameters = any(each.format for each in evaluations.problem.parameters)

    @property
    def jacobian_calls(self) -> int:
        """For the values and the forward differences at all rows."""
        return len(self.run_site) * (len(self.layout.shared) + 1)

    def snapped(self, z: Array) -> Array:
        """`Space.snapped` for each line."""
        space = self.evaluations.space
        if self._rounds_parameters:
            return np.array([space.snapped(each) for each in z]).reshape(z.shape)
        return np.clip(z, space.low, space.high)

    def quanta(self, z: Array) -> Array:
        """`Space.quanta` for each line."""
        space = self.evaluations.space
        return np.array([space.quanta(each) for each in z]) if self._rounds_parameters else space.quanta(z)

    def values(self, points: Sequence[Array], cells: Mask, only: Mask | None = None) -> Asking[Array]:
        """(points, n, q) values of η at each (cells, p) point, in one round. Other and failed rows are NaN.

        If `only` is given, no other runs are called.
        """
        row_cell = self.layout.row_cell
        values = np.full((len(points), len(row_cell), self._outputs), np.nan)
        if self.surrogate and (interpolated := (cells & ~self.exact)[row_cell]).any():
            for found, z in zip(values, points, strict=True):
                np.copyto(found, self.surrogate(z), where=interpolated[:, None])
        if (called := cells & self.exact).any():
            chosen = called[self.run_cell] & (True if only is None else only)
            runs, rows = np.flatnonzero(chosen), np.flatnonzero(chosen[self.row_run])
            slots = np.cumsum(called)[self.run_cell[runs]] - 1 + called.sum() * np.arange(len(points))[:, None]
            zs = np.concatenate([z[called] for z in points])
            lines, first = yield from self.call(np.tile(self.run_site[runs], len(points)), zs, slots.ravel())
            first = first.reshape(len(points), -1)[:, np.searchsorted(runs, self.row_run[rows])]
            values[:, rows] = lines[first + self.row_step[rows]]
        return values

    def call(self, ids: Indices, zs: Array, z_index: Indices) -> Asking[tuple[Array, Indices]]:
        """The (lines, q) values of η at these sites, NaN where a call failed, and the first line of each call."""
        evaluations, sites = self.evaluations, self.evaluations.sites
        zs, distinct = np.unique(zs, axis=0, return_inverse=True)
        keys, which = np.unique(distinct.ravel()[z_index] * len(sites) + ids, return_inverse=True)
        z_index, ids = np.divmod(keys, len(sites))
        offsets = np.r_[0, np.cumsum(np.diff(sites.line_start)[ids])]
        owner = np.repeat(np.arange(len(ids)), np.diff(offsets))
        values, new = np.full((len(owner), self._outputs), np.nan), np.ones(len(ids), bool)
        # While the groups have not parted, the table of evaluations may hold their calls.
        for index, z in enumerate(zs if len(zs) <= zs.shape[1] else ()):
            held = (z_index == index) & evaluations[z].values.holds(sites.line_start[ids])
            if held.any():
                values[held[owner]], new[held] = evaluations.values(ids[held], z), False
        if new.any():
            along = None if sites.along is None else tuple(sites.along[each] for each in sites.family[ids])
            thetas = np.array([evaluations.space.theta(z) for z in zs])
            calls = Calls(sites.x[ids], thetas, z_index, along, reason=evaluations.reason)
            raw = (yield calls.take(np.flatnonzero(new))).values
            good = np.asarray(((np.abs(raw) < LARGEST) & ~evaluations.reading.refuses(raw)).all(axis=1))
            values[np.flatnonzero(new[owner])[good]] = evaluations.reading.read(raw[good], zs[0])
            if len(failed := owner[new[owner]][~good]):
                self.failed, values[np.isin(owner, failed)] = (ids[failed[:1]], zs[z_index[failed[0]]]), np.nan
        return values, offsets[which]

    def insist(self) -> Asking[None]:
        """Make the call that failed last once more, so that its failure is raised with its place."""
        assert self.failed
        yield from self.evaluations.fetch([self.failed])
