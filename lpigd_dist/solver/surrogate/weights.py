"""The passes over rows for adaptive cells, and for every row as a node."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured, Sums
from lpigd_dist.solver.surrogate.piecewise import Moments, NoiseAt, Piecewise, shard_spans
from lpigd_dist.solver.surrogate.protocol import GradientData, SimulatorData
from lpigd_dist.solver.surrogate.regression import upper_root
from lpigd_dist.solver.surrogate.sites import Sites
from lpigd_dist.solver.surrogate.table import NodeTable

SCANNED_OUTPUTS = 4  # More outputs than this are scanned in as many sums.


@dataclass(frozen=True)
class Sensitivities:
    """How the summed gradient answers to errors in the values and in the Jacobians."""

    values: Moments
    jacobians: Moments
    residuals: Array  # (sites, any): each site's standardised residuals.


@dataclass(frozen=True)
class CellWeights:
    cells: Piecewise
    limit: int  # Only the first sites are summed.

    @property
    def nodes(self) -> Indices:
        return self.cells.nodes

    @property
    def exact(self) -> bool:
        return not self.cells.cells

    @property
    def share(self) -> float:
        return self.limit / len(self.cells.sites)

    def _spans(self) -> Iterator[tuple[int, int, slice, Indices]]:
        """Each shard's sites, its rows, and the line of the shard that each row reads."""
        sites = self.cells.sites
        for start, stop in shard_spans(sites, self.limit):
            span = sites.row_span(start, stop)
            yield start, stop, span, sites.row_line[span] - sites.line_start[start]


@dataclass(frozen=True)
class SimulatorCellWeights(CellWeights):
    jacobian_cells: Piecewise
    measured: Measured  # These are in the order of `sites.rows`.
    parameters: int  # With 0, a pass leaves out what only the error estimate needs.

    def reduce(self, values: NodeTable, columns: NodeTable, likelihood: Likelihood, move: Array | None = None) -> Sums:
        value_terms, column_terms = self.cells.coefficients(values), self.jacobian_cells.coefficients(columns)
        of_values, of_jacobians, parts, residuals = self.cells.no_moments(), self.jacobian_cells.no_moments(), [], []
        for start, stop, span, line in self._spans():
            shard, jacobian_shard = self.cells.shard(start, stop), self.jacobian_cells.shard(start, stop)
            jacobian = jacobian_shard.interpolate(column_terms, columns)
            eta = shard.interpolate(value_terms, values) + (0.0 if move is None else jacobian[..., : len(move)] @ move)
            terms, tally = likelihood.rows(self.measured.take(span), eta[line])
            slope, weight = _by_line(terms.slope, line, shard.size), _by_line(terms.weight, line, shard.size)
            parts.append(Sums.of(jacobian, slope, weight, tally))
            if self.parameters and move is None and not (self.exact and not self.jacobian_cells.cells):
                shard.accumulate(of_values, weight[:, :, None] * jacobian[:, :, : self.parameters])
                jacobian_shard.accumulate(of_jacobians, *jacobian_sensitivity(slope, weight))
                standardised = slope / np.sqrt(_by_line(terms.information, line, shard.size) + 1e-300)
                residuals.append(by_site(standardised, self.cells.sites.line_start[start:stop] - shard.first_line))
        found = Sensitivities(of_values, of_jacobians, np.vstack(residuals or [np.zeros((0, 1))]))
        return replace(Sums.total(parts), detail=found)

    def rows(self, values: NodeTable, jacobians: NodeTable) -> Iterator[tuple[Indices, Array, Array]]:
        for (rows, eta), (_, jacobian) in zip(
            self.cells.rows(values), self.jacobian_cells.rows(jacobians), strict=True
        ):
            yield rows, eta, jacobian

    def for_trial(self, data: SimulatorData) -> "SimulatorCellWeights":
        cells = self.cells.adapted(data.values, data.scaled, scaled_noise(data, self.cells.sites))
        return replace(self, cells=cells, parameters=0)


@dataclass(frozen=True)
class GradientCellWeights(CellWeights):
    def gradient(self, values: NodeTable) -> Array:
        return self._node_weights @ values[self.nodes]

    def scatter(self, values: NodeTable) -> Array:
        terms, roots = self.cells.coefficients(values), []
        for start, stop, _, line in self._spans():
            gradients = self.cells.shard(start, stop).interpolate(terms, values)
            roots.append(upper_root(np.sqrt(np.bincount(line))[:, None] * gradients))
        return upper_root(np.vstack(roots))

    def rows(self, values: NodeTable) -> Iterator[tuple[Indices, Array]]:
        return self.cells.rows(values)

    def for_trial(self, data: GradientData) -> "GradientCellWeights":
        cells = self.cells.adapted(data.values, data.scaled, lambda _: data.scaled_noise)
        return self if cells.cells == self.cells.cells else replace(self, cells=cells)

    @cached_property
    def moments(self) -> Moments:
        moments = self.cells.no_moments()
        for start, stop, _, line in self._spans():
            self.cells.shard(start, stop).accumulate(moments, np.bincount(line)[:, None, None].astype(float))
        return moments

    @cached_property
    def _node_weights(self) -> Array:
        """A sum of gradients needs no more than one weight for each node."""
        weights = [
            cell.regression.weights(first[:, 0]) if isinstance(first, np.ndarray) else np.zeros(len(cell.nodes))
            for cell, first in zip(self.cells.cells, self.moments.first, strict=True)
        ]
        return np.concatenate(
            [np.bincount(self.cells.sites.row_line)[self.cells.exact] * (self.cells.exact < self.limit), *weights]
        )


def jacobian_sensitivity(slope: Array, weight: Array) -> tuple[Array, Array]:
    """And its size, which is halfway between what the slopes are and what they should be."""
    return slope[:, :, None], np.sqrt((slope**2 + weight) / 2)[:, :, None]


def scaled_noise(data: SimulatorData, sites: Sites, factor: float = 1.0) -> NoiseAt:
    return lambda ids: factor * float(np.linalg.norm(data.scaled(data.noise(sites.lines(ids))))) / np.sqrt(len(ids))


def _by_line(by_row: Array, line: Indices, size: int) -> Array:
    """Sums over the rows that read each line. `line` is sorted."""
    starts, sums = np.flatnonzero(np.diff(line, prepend=-1)), np.zeros((size, by_row.shape[1]))
    sums[line[starts]] = by_row if len(starts) == len(line) else np.add.reduceat(by_row, starts)
    return sums


def by_site(by_line: Array, starts: Indices) -> Array:
    """Sums over each site's lines and over neighbouring outputs, which keep a variance of 1."""
    columns = np.arange(0, by_line.shape[1], -(-by_line.shape[1] // SCANNED_OUTPUTS))
    if len(starts) * len(columns) == by_line.size:
        return by_line
    sums, counts = (
        np.add.reduceat(np.add.reduceat(each, starts), columns, axis=1) for each in (by_line, 1.0 * (by_line != 0))
    )
    return sums / np.sqrt(np.maximum(counts, 1))
