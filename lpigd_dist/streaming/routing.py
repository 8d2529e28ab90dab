"""An interpolant at rows that are no sites: which cell each falls into, and whether that cell can speak for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.surrogate.basis import FEW_LEVELS, Basis, Factored
from lpigd_dist.solver.surrogate.cell import Cell
from lpigd_dist.solver.surrogate.piecewise import Piecewise
from lpigd_dist.solver.surrogate.sites import Sites, hashed
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.streaming.table import NeedsEveryRow

EXACT = -1  # This stands for a cell where every site is a node.
CHUNK_ROWS = 2048  # The terms of this many rows stay in the processor's cache.
OFF_PLANE = 1e-6  # Rounding moves no row this far along an axis on which a cell has no width.


@dataclass(frozen=True)
class Split:
    """A node of a decision tree, whose leaves are cells."""

    test: Callable[[Array], Mask]
    passed: "Split | int"
    failed: "Split | int"


@dataclass(frozen=True)
class Lookup:
    """Finds rows among some distinct ones."""

    x: Array
    hashes: np.ndarray
    order: Indices

    @classmethod
    def of(cls, x: Array) -> "Lookup":
        order = np.argsort(hashes := hashed(x, 0))
        return cls(x, hashes[order], order)

    def find(self, x: Array) -> Indices:
        """-1 for a row that is not there."""
        at = self.order[np.minimum(np.searchsorted(self.hashes, hashed(x, 0)), len(self.order) - 1)]
        return np.where((self.x.take(at, axis=0) == x).all(axis=1), at, -1)


@dataclass(frozen=True)
class Routes:
    continuous: Indices
    families: Lookup  # This has the categories of each family.
    trees: list[Split | int]

    @classmethod
    def of(cls, cells: Piecewise) -> "Routes":
        sites, cell_of = cells.sites, np.full(len(cells.sites), EXACT)
        for index, cell in enumerate(cells.cells):
            cell_of[cell.region.members] = index
        order = np.argsort(sites.family, kind="stable")
        families = np.split(order, np.flatnonzero(np.diff(sites.family[order])) + 1)
        categories = np.delete(sites.x[[members[0] for members in families]], sites.continuous, axis=1)
        trees = [_tree(sites, members, cell_of) for members in families]
        return cls(sites.continuous, Lookup.of(categories), trees)

    def family(self, x: Array) -> Indices:
        return self.families.find(np.delete(x, self.continuous, axis=1))

    def cells(self, x: Array) -> Indices:
        found, waiting = np.empty(len(x), np.intp), [(self.trees[0], np.arange(len(x)))]
        if len(self.trees) > 1:
            order, runs = _runs(self.family(x))
            waiting = [(self.trees[family], order[run]) for family, run in runs]
        columns = np.ascontiguousarray(x.T[self.continuous])
        while waiting:
            node, rows = waiting.pop()
            if isinstance(node, Split):
                passes = node.test(columns.take(rows, axis=1).T)
                waiting += [(node.passed, rows.compress(passes)), (node.failed, rows.compress(~passes))]
            else:
                found[rows] = node
        return found


def _tree(sites: Sites, members: Indices, cell_of: Indices) -> Split | int:
    """The cuts that led to these members' cells are among those proposed, and they alone go through no cell."""
    cells = cell_of[members]
    if (cells == cells[0]).all():
        return int(cells[0])
    x = sites.coordinates(members)
    few = np.flatnonzero(cells != EXACT)[:500]  # These rule out nearly every other cut, and quickly.
    for test in sites.cuts:
        try:
            with np.errstate(invalid="raise", divide="raise"):
                if _divides_a_cell(test(x[few]), cells[few]) or _divides_a_cell(passes := test(x), cells):
                    continue
        except FloatingPointError:  # It takes a logarithm that only another cell's inputs have.
            continue
        if passes.any() and not passes.all():
            return Split(test, _tree(sites, members[passes], cell_of), _tree(sites, members[~passes], cell_of))
    raise NeedsEveryRow("its cells cannot be told apart")


def _divides_a_cell(passes: Mask, cells: Indices) -> bool:
    one, other = (np.bincount(cells[side] - EXACT, minlength=cells.max() + 2)[1:] for side in (passes, ~passes))
    return bool((one * other).any())


def _runs(labels: Indices) -> tuple[Indices, list[tuple[int, slice]]]:
    """The order that sorts labels from 0, and each label's place in it."""
    order = np.argsort(labels.astype(np.min_scalar_type(labels.max())), kind="stable")
    ends = pairwise(np.r_[0, np.cumsum(np.bincount(labels))].tolist())
    return order, [(label, slice(start, stop)) for label, (start, stop) in enumerate(ends) if stop > start]


@dataclass(frozen=True)
class Polynomial:
    """One cell, without its sites."""

    basis: Basis
    coefficients: Array
    levels: dict[int, Array]  # Its terms can tell only these values of these inputs apart.

    @classmethod
    def of(cls, cell: Cell, coefficients: Array) -> "Polynomial":
        basis, degree = cell.regression.basis, cell.region.top_degree
        discrete = np.flatnonzero((degree < FEW_LEVELS) & (degree >= basis.frame.top_degree)).tolist()
        return cls(basis, coefficients, {column: np.unique(cell.region.x[:, column]) for column in discrete})

    def coordinates(self, x: Array) -> Array:
        u = self.basis.frame(x)
        if not all(np.isin(x[:, column], levels).all() for column, levels in self.levels.items()) or (
            np.abs(u[:, self.basis.frame.top_degree == 0]).max(initial=0.0) > OFF_PLANE
        ):
            raise NeedsEveryRow("an input has a rare value in a place where the sample lacks it")
        return u


@dataclass(frozen=True)
class Interpolated:
    """A function of any x, small enough to be sent along with every shard."""

    routes: Routes
    polynomials: list[Polynomial]
    exact: Lookup
    exact_values: Array

    @classmethod
    def of(cls, cells: Piecewise, routes: Routes, table: NodeTable) -> "Interpolated":
        polynomials = list(map(Polynomial.of, cells.cells, cells.coefficients(table)))
        return cls(routes, polynomials, Lookup.of(cells.sites.x[cells.exact]), table[cells.exact])

    def along(self, direction: Array) -> "Interpolated":
        """For values of the shape (q, columns): their product with a direction in the first columns, as one column."""
        shape, column = self.exact_values.shape[1:], np.zeros((self.exact_values.shape[-1], 1))
        column[: len(direction), 0] = direction
        polynomials = [
            replace(each, coefficients=(each.coefficients.reshape(-1, *shape) @ column)[..., 0])
            for each in self.polynomials
        ]
        return replace(self, polynomials=polynomials, exact_values=self.exact_values @ column)


@dataclass(frozen=True)
class Piece:
    """An interpolant at some rows of one cell."""

    cell: int
    values: Array  # (k, ...)
    terms: Factored | None = None
    reach: Array | None = None  # (k,): this is 1 on the surface of the cell's cube.


def pieces(x: Array, functions: Sequence[Interpolated]) -> Iterator[tuple[Indices, list[Piece]]]:
    """A few rows at a time, which share their cell in each of the functions."""
    with _logarithms():
        cells = [each.routes.cells(x) - EXACT for each in functions]
    shape = [len(each.polynomials) + 1 for each in functions]
    order, runs = _runs(np.ravel_multi_index(cells, shape))
    for label, run in runs:
        rows, both = order[run], np.unravel_index(label, shape)
        at = x.take(rows, axis=0)
        chunks = [_chunks(each, int(cell) + EXACT, at) for each, cell in zip(functions, both, strict=True)]
        for start, *found in zip(range(0, len(rows), CHUNK_ROWS), *chunks, strict=True):
            yield rows[start : start + CHUNK_ROWS], found


@contextmanager
def _logarithms() -> Iterator[None]:
    try:
        with np.errstate(invalid="raise", divide="raise"):
            yield
    except FloatingPointError:
        raise NeedsEveryRow("an input that is positive in the sample is not so in other rows nearby") from None


def _chunks(function: Interpolated, cell: int, x: Array) -> Iterator[Piece]:
    spans = [slice(start, start + CHUNK_ROWS) for start in range(0, len(x), CHUNK_ROWS)]
    if cell == EXACT:
        if (sites := function.exact.find(x)).min() < 0:
            raise NeedsEveryRow("in places the model is too rough to interpolate")
        yield from (Piece(cell, function.exact_values[sites[span]]) for span in spans)
        return
    polynomial, shape = function.polynomials[cell], function.exact_values.shape[1:]
    with _logarithms():
        u = polynomial.coordinates(np.ascontiguousarray(x.T[function.routes.continuous]).T)
    reach = np.abs(u).max(axis=1)
    for span in spans:
        terms = polynomial.basis.factored_on_cube(u[span])
        yield Piece(cell, terms.times(polynomial.coefficients).reshape(len(terms), *shape), terms, reach[span])
