"""The paper's grid laid over a problem's rows.

On each gridded axis the nodes 1/m and 1 fall on the smallest and the largest value in the data, so the oracle is never
asked about a value outside that range. Categories, and inputs with no more distinct values than m, are not gridded:
each combination of them that occurs is a stratum, with its own copy of the grid over the other inputs.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.grid.formula import Grid
from lpigd_dist.solver.surrogate.sites import Sites, merge_rows
from lpigd_dist.solver.surrogate.table import NodeTable

SHARD_WEIGHTS, SHARD_LINES = 2**22, 2**16  # 50 MB of weights, and no more lines than keep a pass's arrays small


@dataclass(frozen=True)
class GridBlock:
    """Some lines, with all that is needed to compute their weights on any machine."""

    grid: Grid
    unit: Array  # (k, e), in the unit cube
    offset: Indices  # (k,): the column for the first node of the line's stratum
    stride: Indices  # (k,): columns a node; above 1 for trajectories
    columns: int

    def weights(self, degree: int) -> sparse.csr_array:
        """(k, columns), a column being a line of a node."""
        local = replace(self.grid, degree=degree).weights(self.unit)
        offset, stride = (
            np.repeat(by_line.astype(np.int32), np.diff(local.indptr)) for by_line in (self.offset, self.stride)
        )
        return sparse.csr_array(
            (local.data, offset + stride * local.indices, local.indptr), (len(self.unit), self.columns)
        )


@dataclass(frozen=True)
class GridLayout:
    own: Sites  # the rows' sites
    earlier: Sites  # those, then the nodes of earlier grids
    gridded: Indices  # columns of x; with none, every site is a node
    grid: Grid

    @property
    def size(self) -> int:
        """The nodes of all strata, called or not."""
        return len(self._strata[0]) * self.grid.size(len(self.gridded))

    @property
    def window(self) -> int:
        """The weights of a typical line."""
        return self.grid.window ** len(self.gridded)

    @property
    def degrees(self) -> tuple[int, int]:
        """The degree, and its rival on the same windows, whose difference from it estimates the error.

        Odd terms cancel in a sum over rows, so degrees that are only one apart would make the same error.
        """
        degree, highest = self.grid.degree, self.grid.window - 1
        if degree >= 2 and highest < degree + 2:
            return degree, degree - 2
        return degree, min(degree + 2, highest) if highest > degree else 0

    @cached_property
    def sites(self) -> Sites:
        """The earlier sites, then this grid's nodes."""
        if not len(self.gridded):
            return self.earlier
        own, earlier, positions = self.own, self.earlier, self.grid.positions(len(self.gridded))
        models = np.repeat(self._strata[0], len(positions))
        x = own.x[models]
        x[:, self.gridded] = np.tile(
            np.take_along_axis(np.linspace(*self._range, self.grid.points), positions, 0), (len(self._strata[0]), 1)
        )
        line_start = np.r_[earlier.line_start, earlier.line_start[-1] + np.cumsum(np.diff(own.line_start)[models])]
        family = np.r_[earlier.family, own.family[models]]
        return replace(earlier, x=np.vstack([earlier.x, x]), family=family, line_start=line_start)

    def nodes(self, columns: Indices) -> Indices:
        """The sites that these columns belong to."""
        return self._first_node + np.unique(np.searchsorted(self._column_start, columns, "right") - 1)

    def lines(self, columns: Indices) -> Indices:
        return columns + self.sites.line_start[self._first_node]

    def spread(self, table: NodeTable) -> Array:
        """(columns, numbers a line): a table's entries for this grid, and zero for the nodes that are never called."""
        columns = table.lines - self.sites.line_start[self._first_node]
        held = slice(*np.searchsorted(columns, [0, self._column_start[-1]]))
        dense = np.zeros((self._column_start[-1], table.data[0].size))
        dense[columns[held]] = table.data[held].reshape(-1, dense.shape[1])
        return dense

    def block(self, lines: Indices) -> GridBlock:
        """For these lines of the rows' sites."""
        own, (low, high), m = self.own, self._range, self.grid.points
        ids = own.owners(lines)
        unit = (1 + (m - 1) * (own.x[np.ix_(ids, self.gridded)] - low) / (high - low)) / m
        first = self._column_start[self._strata[1][ids] * self.grid.size(len(self.gridded))]
        stride = own.line_start[ids + 1] - own.line_start[ids]
        return GridBlock(self.grid, unit, first + lines - own.line_start[ids], stride, int(self._column_start[-1]))

    def cut(self, indices: Indices) -> list[Indices]:
        """Into pieces the size of a shard."""
        length = int(np.clip(SHARD_WEIGHTS // self.window, 1, SHARD_LINES))
        return np.split(indices, range(length, len(indices), length))

    @property
    def _first_node(self) -> int:
        return len(self.earlier) if len(self.gridded) else 0

    @cached_property
    def _column_start(self) -> Indices:
        starts = self.sites.line_start[self._first_node : self._first_node + self.size + 1]
        return starts - starts[0]

    @cached_property
    def _range(self) -> tuple[Array, Array]:
        columns = [self.own.x[:, column] for column in self.gridded]
        return np.array([column.min() for column in columns]), np.array([column.max() for column in columns])

    @cached_property
    def _strata(self) -> tuple[Indices, Indices]:
        """One site of each stratum, and each site's stratum."""
        if not len(self.gridded):
            return np.arange(len(self.own)), np.arange(len(self.own))
        merged = merge_rows(np.column_stack([self.own.family, np.delete(self.own.x, self.gridded, axis=1)]), (), 0)
        stratum = np.empty(len(self.own), np.intp)
        stratum[merged.rows] = merged.row_line
        return merged.rows[np.searchsorted(merged.row_line, np.arange(len(merged)))], stratum
