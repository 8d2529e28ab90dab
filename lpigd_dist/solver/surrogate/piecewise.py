"""The weights of a set of cells, shard by shard: from nodes to lines, and back from lines to each cell's terms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.surrogate.basis import Factored
from lpigd_dist.solver.surrogate.cell import Cell, adapted
from lpigd_dist.solver.surrogate.sites import Sites
from lpigd_dist.solver.surrogate.table import NodeTable

SHARD_LINES = 4096  # small enough for a shard's terms to stay in the processor's cache
KEPT_SITES = 2**16  # terms are kept for the first sites, and rebuilt in each pass for the rest

# This turns (nodes, lines, ...) values into (nodes, lines, q, any), in units in which all of them matter alike.
Scaling = Callable[[Array], Array]
# This gives the norm of the oracle's noise in the scaled values of one of these sites, as a root mean square.
NoiseAt = Callable[[Indices], float]


def shard_spans(sites: Sites, limit: int) -> Iterator[tuple[int, int]]:
    """The first `limit` sites, cut into shards."""
    cuts = np.searchsorted(sites.line_start, np.arange(0, sites.line_start[limit], SHARD_LINES))
    cuts = np.unique(np.r_[cuts, limit]).tolist()
    return pairwise(cuts)


@dataclass
class Moments:
    """Sums over lines of a sensitivity (lines, q, b): how much an error in each line matters."""

    first: list[Array | float]  # for each cell (terms, lines of a site × q × b): the sensitivity times each term
    second: list[Array | float]  # for each cell, then for the exact sites, (q, b, b): the sensitivity squared

    @classmethod
    def empty(cls, cells: int) -> "Moments":
        return cls([0.0] * cells, [0.0] * (cells + 1))

    def add(self, cell: int, terms: Factored | None, sensitivity: Array, size: Array) -> None:
        """Add some lines of one cell, or without `terms`, of the exact sites."""
        if terms is not None:
            self.first[cell] += terms.sums(sensitivity.reshape(len(terms), -1))
        by_output = size.transpose(1, 0, 2)
        self.second[cell] += by_output.transpose(0, 2, 1) @ by_output


@dataclass(frozen=True)
class Piecewise:
    """Cells that are interpolated, and sites that are all nodes."""

    sites: Sites
    cells: tuple[Cell, ...]
    exact: Indices  # sorted

    @property
    def nodes(self) -> Indices:
        return np.concatenate([self.exact, *(cell.nodes for cell in self.cells)])

    def at_nodes(self, table: NodeTable, ids: Indices) -> Array:
        """(nodes, lines of a site, ...) for nodes of one family."""
        data = table[self.sites.lines(ids)]
        return data.reshape(len(ids), -1, *data.shape[1:])

    def coefficients(self, table: NodeTable) -> list[Array]:
        values = (self.at_nodes(table, cell.nodes).reshape(len(cell.nodes), -1) for cell in self.cells)
        return [cell.regression.coefficients(known) for cell, known in zip(self.cells, values, strict=True)]

    def adapted(self, table: NodeTable, scale: Scaling, noise: NoiseAt) -> "Piecewise":
        """For values at another theta. Weights that were learnt on smooth values can blow up on rough ones."""
        scaled = (scale(self.at_nodes(table, cell.nodes)).reshape(len(cell.nodes), -1) for cell in self.cells)
        cells = (adapted(cell, values, noise(cell.nodes)) for cell, values in zip(self.cells, scaled, strict=True))
        return replace(self, cells=tuple(cells))

    def rows(self, table: NodeTable) -> Iterator[tuple[Indices, Array]]:
        """Shard by shard, the rows and their interpolated values."""
        sites, coefficients = self.sites, self.coefficients(table)
        for start, stop in shard_spans(sites, len(sites)):
            span, shard = sites.row_span(start, stop), self.shard(start, stop)
            yield sites.rows[span], shard.interpolate(coefficients, table)[sites.row_line[span] - shard.first_line]

    def no_moments(self) -> Moments:
        return Moments.empty(len(self.cells))

    def shard(self, start: int, stop: int) -> "CellShard":
        sites, parts = self.sites, []
        first, last = sites.line_start[[start, stop]]
        for index, cell in enumerate(self.cells):
            members = cell.region.members[slice(*np.searchsorted(cell.region.members, [start, stop]))]
            if len(members):
                terms = cell.kept_terms.get((start, stop))
                if terms is None:
                    terms = cell.regression.basis.factored(sites.coordinates(members))
                if stop <= KEPT_SITES:
                    cell.kept_terms[start, stop] = terms
                parts.append((index, sites.lines(members) - first, terms))
        exact = self.exact[slice(*np.searchsorted(self.exact, [start, stop]))]
        return CellShard(first, last - first, parts, sites.lines(exact) - first)


@dataclass(frozen=True)
class CellShard:
    first_line: int
    size: int
    parts: list[tuple[int, Indices, Factored]]  # a cell, its lines in this shard, and its terms there
    exact_lines: Indices

    def interpolate(self, coefficients: list[Array], table: NodeTable) -> Array:
        """(lines, ...), shaped like the table's values."""
        shape = table.data.shape[1:]
        values = np.empty((self.size, *shape))
        values[self.exact_lines] = table[self.exact_lines + self.first_line]
        for index, lines, terms in self.parts:
            values[lines] = terms.times(coefficients[index]).reshape(len(lines), *shape)
        return values

    def accumulate(self, moments: Moments, sensitivity: Array, size: Array | None = None) -> None:
        """Add this shard's (lines, q, b) sensitivity. `size` stands in for it in the second moments."""
        size = sensitivity if size is None else size
        for index, lines, terms in [*self.parts, (-1, self.exact_lines, None)]:
            moments.add(index, terms, sensitivity[lines], size[lines])
