"""The passes over rows for adaptive nodes, and for every row as a node."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.patchwork import Moments, Patchwork, shard_spans
from lpigd_dist.interpolation.regression import upper_root
from lpigd_dist.interpolation.sites import EMPTY, Sites
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.nodes import has_covariance
from lpigd_dist.solver.reducer import Measured, Reducer, Sums

SUSPECTS = 64  # sites with the largest pull, kept for audits


@dataclass(frozen=True)
class Sensitivities:
    """How the gradient answers to errors in the values and in the slopes."""

    values: Moments
    slopes: Moments | None
    suspects: Indices  # where the data pulls hardest against the interpolant, hardest first


@dataclass(frozen=True)
class AdaptiveWeights:
    value_cells: Patchwork
    slope_cells: Patchwork | None  # None for a gradient oracle
    measured: Measured | None  # in the order of sites.rows
    limit: int  # only the first sites count
    sensitive: bool = True  # whether a pass also sums what the error estimate needs

    @property
    def sites(self) -> Sites:
        return self.value_cells.sites

    @property
    def nodes(self) -> Indices:
        return self.value_cells.nodes

    @property
    def exact(self) -> bool:
        return not self.value_cells.cells

    def reduce(self, values: Table, slopes: Table, reducer: Reducer | None) -> Sums:
        if reducer is None or self.slope_cells is None or self.measured is None:
            return self._reduce_gradients(values)
        value_terms, slope_terms = self.value_cells.coefficients(values), self.slope_cells.coefficients(slopes)
        of_values, of_slopes = self.value_cells.no_moments(), self.slope_cells.no_moments()
        parts, pulls = [], []
        for start, stop, span, line in self._spans(self.limit):
            value_shard, slope_shard = self.value_cells.shard(start, stop), self.slope_cells.shard(start, stop)
            jacobian = slope_shard.interpolate(slope_terms, slopes)
            terms, tally = reducer.rows(self.measured.take(span), value_shard.interpolate(value_terms, values)[line])
            slope, weight = (_by_line(column, line, value_shard.size) for column in (terms.slope, terms.weight))
            parts.append(Sums.of(jacobian, slope, weight, tally))
            if not self.sensitive:
                continue
            value_shard.accumulate(of_values, weight[:, :, None] * jacobian)
            slope_shard.accumulate(of_slopes, slope[:, :, None], np.sqrt((slope**2 + weight) / 2)[:, :, None])
            pulls.append(_strongest((slope**2 / (weight + 1e-300)).sum(axis=1), value_shard.first_line))
        if not self.sensitive:
            return Sums.total(parts)
        strength, lines = np.concatenate(pulls, axis=1)
        suspects = self.sites.owners(lines[np.argsort(-strength)[:SUSPECTS]])
        return replace(Sums.total(parts), moments=Sensitivities(of_values, of_slopes, suspects))

    def gradient(self, values: Table) -> Array:
        lines, weights, _ = self._collapsed
        return weights @ values[lines]

    def rows(self, values: Table, slopes: Table) -> Iterator[tuple[Indices, Array, Array | None]]:
        cells, value_terms = self.slope_cells, self.value_cells.coefficients(values)
        slope_terms = cells.coefficients(slopes) if cells else []
        for start, stop, span, line in self._spans(len(self.sites)):
            jacobian = cells.shard(start, stop).interpolate(slope_terms, slopes)[line] if cells else None
            yield (
                self.sites.rows[span],
                self.value_cells.shard(start, stop).interpolate(value_terms, values)[line],
                jacobian,
            )

    def _spans(self, limit: int) -> Iterator[tuple[int, int, slice, Indices]]:
        """Each shard's sites, its rows, and the line of the shard that each row reads."""
        for start, stop in shard_spans(self.sites, limit):
            span = self.sites.row_span(start, stop)
            yield start, stop, span, self.sites.row_line[span] - self.sites.line_start[start]

    @cached_property
    def _collapsed(self) -> tuple[Indices, Array, Moments]:
        """The nodes' lines and one weight for each: a sum of gradients needs no more."""
        cells, moments = self.value_cells, self.value_cells.no_moments()
        mass = np.bincount(self.sites.row_line).astype(float)
        mass[self.limit :] = 0.0
        for start, stop in shard_spans(self.sites, self.limit):
            cells.shard(start, stop).accumulate(moments, mass[start:stop, None, None])
        weights = [
            cell.regression.weights(first[:, 0]) if isinstance(first, np.ndarray) else np.zeros(len(cell.nodes))
            for cell, first in zip(cells.cells, moments.first, strict=True)
        ]
        return cells.nodes, np.concatenate([mass[cells.exact], *weights]), moments

    def _reduce_gradients(self, values: Table) -> Sums:
        root, p = None, values.data.shape[1]
        if has_covariance(p, len(self.sites.rows)):
            terms, roots = self.value_cells.coefficients(values), []
            for start, stop, _, line in self._spans(self.limit):
                gradients = self.value_cells.shard(start, stop).interpolate(terms, values)
                roots.append(upper_root(np.sqrt(np.bincount(line))[:, None] * gradients))
            root = upper_root(np.vstack(roots))
        return Sums(self.gradient(values), root, None, Sensitivities(self._collapsed[2], None, EMPTY))


def _by_line(by_row: Array, line: Indices, size: int) -> Array:
    return np.column_stack([np.bincount(line, column, size) for column in by_row.T])


def _strongest(pull: Array, first_line: int) -> Array:
    top = np.argpartition(pull, -SUSPECTS)[-SUSPECTS:] if len(pull) > SUSPECTS else np.arange(len(pull))
    return np.array([pull[top], top + first_line])
