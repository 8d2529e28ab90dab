"""What each pass does with one shard. These are pure, and run wherever the shard is read."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.inference.robust import Influences
from lpigd_dist.solver.inference.simulator import FinalSums
from lpigd_dist.solver.inference.solution import squared_misses
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured, Sums, Tally
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.surrogate.piecewise import Moments
from lpigd_dist.solver.surrogate.scan import binned, binned_sums
from lpigd_dist.solver.surrogate.weights import by_site, jacobian_sensitivity
from lpigd_dist.streaming.routing import CHUNK_ROWS, EXACT, Interpolated, Piece, pieces

THINNED = 8.0 * (np.random.default_rng(0).permutation(CHUNK_ROWS) % 8 == 0)  # One row in eight stands for the others.


@dataclass(frozen=True)
class Linearised:
    """The simulator at every x, after a `move` along its first columns."""

    values: Interpolated
    columns: Interpolated
    likelihood: Likelihood
    move: Array | None = None

    def at(self, x: Array) -> Iterable[tuple[Indices, Array, Piece, Piece]]:
        """Some rows at a time, with their η."""
        for rows, (value, column) in pieces(x, [self.values, self.columns]):
            moved = 0.0 if self.move is None else column.values[..., : len(self.move)] @ self.move
            yield rows, value.values + moved, value, column

    def measured(self, rows: Problem) -> Measured:
        assert rows.y is not None
        return Measured.of(rows, rows.y, self.likelihood.link)

    def at_rows(self, x: Array) -> tuple[Array, Array]:
        """η and the columns."""
        etas, columns = (np.empty((len(x), *each.exact_values.shape[1:])) for each in (self.values, self.columns))
        for some, eta, _, column in self.at(x):
            etas[some], columns[some] = eta, column.values
        return etas, columns

    def standardised(self, rows: Problem) -> Array:
        """The residuals, without the move."""
        eta = np.empty((len(rows.x), len(self.likelihood.scale)))
        for some, (value,) in pieces(rows.x, [self.values]):
            eta[some] = value.values
        terms, _ = self.likelihood.rows(self.measured(rows), eta)
        return terms.slope / np.sqrt(terms.information + 1e-300)

    def fitted(self, rows: Problem) -> Array:
        """Only the Jacobian's product with the move is interpolated, which saves most of the work."""
        assert self.move is not None
        along = replace(self, columns=self.columns.along(self.move), move=np.ones(1))
        return self.likelihood.link.outputs(along.at_rows(rows.x)[0])


@dataclass(frozen=True)
class Outlying:
    """Some rows that may be worth a call."""

    x: Array
    numbers: Indices
    sizes: Array  # (k, any): their residuals, or how far they reach.

    @classmethod
    def of(cls, rows: Problem, chosen: Indices, sizes: Array) -> "Outlying":
        assert rows.row_numbers is not None
        return cls(rows.x[chosen], rows.row_numbers[chosen], sizes)

    @classmethod
    def joined(cls, parts: list["Outlying"]) -> "Outlying":
        return cls(*(np.concatenate(each) for each in zip(*((p.x, p.numbers, p.sizes) for p in parts), strict=True)))

    def take(self, chosen: Indices) -> "Outlying":
        return Outlying(self.x[chosen], self.numbers[chosen], self.sizes[chosen])


@dataclass(frozen=True)
class Coverage:
    """How one interpolant serves some rows."""

    moments: Moments
    counts: Indices  # These are the rows of each cell.
    furthest: Outlying  # This is the row of each cell that reaches furthest from its centre.

    @classmethod
    def total(cls, parts: Iterable["Coverage"]) -> "Coverage":
        first, second, counts, furthest = zip(
            *((each.moments.first, each.moments.second, each.counts, each.furthest) for each in parts), strict=True
        )
        moments = Moments(*([sum(cell) for cell in zip(*side, strict=True)] for side in (first, second)))
        cells, shard = len(counts[0]), np.argmax([each.sizes[:, 0] for each in furthest], axis=0)
        return cls(
            moments, np.sum(counts, axis=0), Outlying.joined(list(furthest)).take(shard * cells + np.arange(cells))
        )


class _Covering:
    def __init__(self, function: Interpolated) -> None:
        cells = len(function.polynomials)
        self._moments, self._reach = Moments.empty(cells), np.zeros((cells, 1))
        self._counts, self._furthest = np.zeros((2, cells), np.intp)

    def add(self, rows: Indices, piece: Piece, sensitivity: Array, size: Array, thinned: bool = False) -> None:
        """A sensitivity that is smooth can be `thinned`, which only raises the error that is estimated from it."""
        terms = piece.terms
        if terms is not None and piece.reach is not None:
            self._counts[piece.cell] += len(rows)
            if piece.reach[furthest := piece.reach.argmax()] > self._reach[piece.cell]:
                self._reach[piece.cell], self._furthest[piece.cell] = piece.reach[furthest], rows[furthest]
            if thinned and len(rows) == CHUNK_ROWS:
                shares = np.where(piece.reach > 1, 1.0, THINNED)  # Each row outside the cube counts for itself.
                kept = np.flatnonzero(shares)
                terms, sensitivity = terms.take(kept), sensitivity[kept] * shares[kept, None, None]
        self._moments.add(piece.cell, terms, sensitivity, size)

    def of(self, rows: Problem) -> Coverage:
        return Coverage(self._moments, self._counts, Outlying.of(rows, self._furthest, self._reach))


def sum_shard(model: Linearised, parameters: int, rows: Problem, _: int) -> tuple[Sums, Coverage, Coverage]:
    """With no `parameters`, it leaves out what only the error estimate needs."""
    measured, parts = model.measured(rows), []
    of_values, of_columns = _Covering(model.values), _Covering(model.columns)
    for some, eta, value, column in model.at(rows.x):
        terms, tally = model.likelihood.rows(measured.take(some), eta)
        parts.append(Sums.of(column.values, terms.slope, terms.weight, tally))
        if parameters:
            sensitivity = terms.weight[:, :, None] * column.values[:, :, :parameters]
            of_values.add(some, value, sensitivity, sensitivity, thinned=True)
            of_columns.add(some, column, *jacobian_sensitivity(terms.slope, terms.weight))
    return Sums.joined(parts), of_values.of(rows), of_columns.of(rows)


def scan_shard(model: Linearised, edges: list[Array], share: float, rows: Problem, _: int) -> tuple[Array, Outlying]:
    """The scan's tables, and the `share` of the rows that have the largest residuals."""
    residuals = by_site(model.standardised(rows), np.arange(len(rows.x)))
    count = min(int(share * len(rows.x)) + 1, len(rows.x))
    largest = np.argpartition(np.abs(residuals).max(axis=1), -count)[-count:]
    tables = np.array(list(binned_sums(binned(rows.x, edges), residuals)))
    return tables, Outlying.of(rows, largest, residuals[largest])


@dataclass(frozen=True)
class Concluded:
    sums: FinalSums
    influences: Influences
    gradient: Array  # This is whitened.
    misses: Array
    counts: Indices  # These are the rows of each cell of the values.
    fitted: Array | None


def conclude_shard(
    model: Linearised, total: int, whiten: Array, targets: Array, keeps_fitted: bool, rows: Problem, start: int
) -> Concluded:
    measured, tallies, counts = model.measured(rows), [], np.zeros(len(model.values.polynomials) + 1, np.intp)
    etas, influences = np.empty(measured.y.shape), Influences(total, None, targets, range(start, start + len(rows.x)))
    gradient = np.zeros(whiten.shape[1])
    for some, eta, value, column in model.at(rows.x):
        terms, tally = model.likelihood.rows(measured.take(some), eta)
        tallies.append(tally)
        etas[some] = eta
        counts[value.cell] += len(some)
        whitened = np.tensordot(column.values, whiten, 1)
        scores = np.einsum("kq,kqr->kr", terms.slope, whitened)
        gradient += np.ones(len(some)) @ scores
        influences.add(start + some, scores, np.sqrt(terms.curvature)[..., None] * whitened)
    fitted, sums = (
        model.likelihood.link.outputs(etas),
        FinalSums.of(model.likelihood, measured, etas, Tally.total(tallies)),
    )
    return Concluded(
        sums, influences, gradient, squared_misses(rows, fitted), counts[:EXACT], fitted if keeps_fitted else None
    )
