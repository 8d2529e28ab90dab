"""The usual ways to fit with fewer calls. Each offers ladders of stand-ins for the rows, from small to large."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from math import prod

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander
from scipy.interpolate import BarycentricInterpolator
from scipy.linalg import orth, qr
from scipy.optimize import nnls
from scipy.spatial import KDTree

from lpigd_dist.bench.calls.axes import Model, UnitBox, boxes, degree_sequences
from lpigd_dist.bench.calls.baseline import StandIn
from lpigd_dist.calls import Array, Indices

# The ratio between sizes where any size is possible: finer than any search.
GROWTH = 1.02
# Lloyd's iterations; more of them hardly change the bins' error.
LLOYD_ITERATIONS = 8
# Finding a coreset takes time cubic in its moments, and minutes beyond this.
MOST_MOMENTS = 1500
# Numbers in one factor of the Chebyshev weights: 400 MB.
MOST_WEIGHTS = 50_000_000


@dataclass(frozen=True, eq=False)
class Rung:
    """A stand-in of at most `size` nodes, which is built only if it is tried."""

    size: int
    build: Callable[[], StandIn]


Ladder = list[Rung]


def subsamples(rows: StandIn, model: Model) -> list[Ladder]:
    n = len(rows.nodes)
    order = np.random.default_rng(0).permutation(n)

    def first(size: int) -> StandIn:
        return _reweighted(rows, order[:size], np.full(size, n / size))

    return [[Rung(size, partial(first, size)) for size in _sizes(16, n)]]


def kmeans_bins(rows: StandIn, model: Model) -> list[Ladder]:
    """Each bin's centre stands for its rows, with their total weight and their mean outputs."""
    sizes = _sizes(8, len(np.unique(rows.nodes, axis=0)))
    return [[Rung(size, partial(_bins, rows, box, size)) for size in sizes] for box in boxes(rows.nodes, model)]


def coresets(rows: StandIn, model: Model) -> list[Ladder]:
    """Reweighted rows with the same sums as all rows of each polynomial in x, and of it times each output."""
    factors = orth(rows.weights[:, None] if rows.y is None else np.hstack([rows.weights, rows.weights * rows.y]))
    most_terms = min(MOST_MOMENTS, len(rows.nodes)) // factors.shape[1]

    def rungs(box: UnitBox, sequence: Iterator[Indices]) -> Iterator[Rung]:
        for degrees in sequence:
            powers = _powers(degrees, box.highest_degrees, most_terms)
            if powers is None:
                return
            yield Rung(len(powers) * factors.shape[1], partial(_coreset, rows, box, powers, factors))

    return [list(rungs(box, each)) for box in boxes(rows.nodes, model) for each in degree_sequences(box, model)]


def chebyshev_surrogates(rows: StandIn, model: Model) -> list[Ladder]:
    """Interpolation in x on a tensor grid of Chebyshev points. An input with few values keeps those."""
    n, d = rows.nodes.shape

    def rungs(box: UnitBox, sequence: Iterator[Indices]) -> Iterator[Rung]:
        for degrees in sequence:
            sizes = (degrees + 1).tolist()
            if prod(sizes) > n or n * max(prod(sizes[: d // 2]), prod(sizes[d // 2 :])) > MOST_WEIGHTS:
                return
            yield Rung(prod(sizes), partial(_surrogate, rows, box, sizes))

    return [list(rungs(box, each)) for box in boxes(rows.nodes, model) for each in degree_sequences(box, model)]


def polynomials(rows: StandIn, model: Model) -> list[Ladder]:
    """Interpolation by a polynomial of bounded total degree, through as many rows as it has terms."""
    n = len(rows.nodes)

    def rungs(box: UnitBox, sequence: Iterator[Indices]) -> Iterator[Rung]:
        for degrees in sequence:
            powers = _powers(degrees, box.highest_degrees, min(MOST_MOMENTS, n, MOST_WEIGHTS // n))
            if powers is None:
                return
            yield Rung(len(powers), partial(_through_rows, rows, box, powers))

    return [list(rungs(box, each)) for box in boxes(rows.nodes, model) for each in degree_sequences(box, model)]


SHORTCUTS: dict[str, Callable[[StandIn, Model], list[Ladder]]] = {
    "subsample": subsamples,
    "kmeans": kmeans_bins,
    "coreset": coresets,
    "chebyshev": chebyshev_surrogates,
    "polynomial": polynomials,
}


def _sizes(first: int, last: int) -> list[int]:
    steps = int(np.log(max(last / first, 1)) / np.log(GROWTH))
    return sorted({min(round(first * GROWTH**step), last) for step in range(steps + 1)} | {last})


def _bins(rows: StandIn, box: UnitBox, size: int) -> StandIn:
    scale = np.maximum(box.rows.std(axis=0), np.finfo(float).eps)
    points = box.rows / scale
    centres = np.random.default_rng(0).permutation(np.unique(points, axis=0))[:size]
    # SciPy's kmeans2 compares every row with every centre, which is too slow for thousands of bins.
    for _ in range(LLOYD_ITERATIONS):
        _, bins = np.unique(KDTree(centres).query(points)[1], return_inverse=True)
        centres = _sums(bins, points) / np.bincount(bins)[:, None]
    weights = _sums(bins, rows.weights)
    y = None if rows.y is None else _sums(bins, rows.weights * rows.y) / np.where(weights > 0, weights, 1)
    return StandIn(box.inputs(centres * scale), weights, y)


def _powers(degrees: Indices, highest: Indices, most: int) -> Indices | None:
    """(terms, d): the powers a with Σ a / degrees ≤ 1; None if there are more than `most`.

    A discrete input that has reached its highest degree counts as one of the largest degree.
    """
    powers, shares = np.zeros((1, 0), dtype=np.intp), np.zeros(1)
    for degree, reach in zip(degrees, np.where(degrees == highest, degrees.max(), degrees), strict=True):
        totals = shares[:, None] + np.arange(degree + 1) / max(reach, 1)
        term, power = np.nonzero(totals.round(9) <= 1)
        if len(term) > most:
            return None
        powers, shares = np.column_stack([powers[term], power]), totals[term, power]
    return powers


def _coreset(rows: StandIn, box: UnitBox, powers: Indices, factors: Array) -> StandIn:
    moments = partial(_moments, _chebyshev_columns(box, powers), powers, factors)
    return _reweighted(rows, *_recombine(moments, len(box.rows), len(powers) * factors.shape[1]))


def _through_rows(rows: StandIn, box: UnitBox, powers: Indices) -> StandIn:
    """Pivoted QR picks the rows at which the terms differ most, which keeps the weights small."""
    basis = orth(_terms(_chebyshev_columns(box, powers), powers, np.arange(len(box.rows))))
    chosen = qr(basis.T, mode="r", pivoting=True)[1][: basis.shape[1]]
    weights = np.linalg.solve(basis[chosen].T, basis.T).T
    if rows.y is None:
        return StandIn(rows.nodes[chosen], rows.weights @ weights)
    return StandIn(rows.nodes[chosen], rows.weights, rows.y, partial(np.matmul, weights))


def _surrogate(rows: StandIn, box: UnitBox, sizes: list[int]) -> StandIn:
    n, d = box.rows.shape
    axes = [values if len(values) <= size else chebpts1(size) for values, size in zip(box.levels, sizes, strict=True)]
    bases = [_lagrange(axis, column) for axis, column in zip(axes, box.rows.T, strict=True)]
    # A row's weights are the outer product of these two halves, which is never formed.
    left, right = (reduce(_row_products, half, np.ones((n, 1))) for half in (bases[: d // 2], bases[d // 2 :]))
    nodes = box.inputs(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, d))
    if rows.y is None:
        return StandIn(nodes, ((left.T * rows.weights) @ right).ravel())
    return StandIn(nodes, rows.weights, rows.y, partial(_interpolate, left, right))


def _reweighted(rows: StandIn, chosen: Indices, multiples: Array) -> StandIn:
    return StandIn(
        rows.nodes[chosen], (rows.weights[chosen].T * multiples).T, None if rows.y is None else rows.y[chosen]
    )


def _sums(bins: Indices, values: Array) -> Array:
    totals = np.zeros((bins.max() + 1, *values.shape[1:]))
    np.add.at(totals, bins, values)
    return totals


def _chebyshev_columns(box: UnitBox, powers: Indices) -> list[Array]:
    """For each input, its Chebyshev polynomials at the rows: d of (n, degree + 1)."""
    pairs = zip(box.rows.T, powers.max(axis=0), strict=True)
    return [np.ascontiguousarray(chebvander(column, degree)) for column, degree in pairs]


def _terms(by_input: list[Array], powers: Indices, chosen: Indices) -> Array:
    """(chosen, terms): each product of the inputs' polynomials."""
    return reduce(np.multiply, (each[chosen][:, power] for each, power in zip(by_input, powers.T, strict=True)))


def _moments(by_input: list[Array], powers: Indices, factors: Array, chosen: Indices, multiples: Array) -> Array:
    """Sums over the chosen rows of each term times each factor (n, f)."""
    return (_terms(by_input, powers, chosen).T @ (factors[chosen] * multiples[:, None])).ravel()


def _recombine(moments: Callable[[Indices, Array], Array], n: int, size: int) -> tuple[Indices, Array]:
    """Carathéodory's theorem, halving the rows each pass: of 2 * size groups, `size` keep `size` moments."""
    chosen, multiples = np.random.default_rng(0).permutation(n), np.ones(n)
    while True:
        groups = np.array_split(np.arange(len(chosen)), min(2 * size, len(chosen)))
        basis = orth(np.array([moments(chosen[group], multiples[group]) for group in groups]))
        kept = nnls(basis.T, basis.sum(axis=0), maxiter=30 * len(groups))[0]
        multiples = multiples * np.repeat(kept, [len(group) for group in groups])
        single_rows = len(groups) == len(chosen)
        chosen, multiples = chosen[multiples > 0], multiples[multiples > 0]
        if single_rows:
            return chosen, multiples


def _lagrange(nodes: Array, at: Array) -> Array:
    """(n, m): the weight of each node at each point."""
    return np.ones((len(at), 1)) if len(nodes) == 1 else BarycentricInterpolator(nodes, np.eye(len(nodes)))(at)


def _row_products(first: Array, second: Array) -> Array:
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)


def _interpolate(left: Array, right: Array, values: Array) -> Array:
    grids = values.T.reshape(-1, left.shape[1], right.shape[1])
    return np.column_stack([np.einsum("na,na->n", left, right @ grid.T) for grid in grids])
