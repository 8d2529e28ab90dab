"""The usual ways to fit with fewer calls. Each yields stand-ins for the rows, from small to large."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import combinations_with_replacement, count
from math import comb, prod

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander
from scipy.interpolate import BarycentricInterpolator
from scipy.linalg import orth
from scipy.optimize import nnls
from scipy.spatial import KDTree
from scipy.stats import skew

from lpigd_dist.bench.calls.baseline import StandIn
from lpigd_dist.calls import Array, Indices

# The ratio between sizes tried: the best size is missed by at most this factor.
GROWTH = 1.3
# Lloyd's iterations; more of them hardly change the bins' error.
LLOYD_ITERATIONS = 8
# Finding a coreset takes time cubic in its moments, and minutes beyond this.
MOST_MOMENTS = 1500
# Numbers in one factor of the Chebyshev weights: 400 MB.
MOST_WEIGHTS = 50_000_000


class UnitBox:
    """Maps the inputs onto [-1, 1], in logarithms where that makes a positive input much less skewed."""

    def __init__(self, x: Array) -> None:
        self.logged = np.array([_is_skewed(column) for column in x.T])
        straight = x.copy()
        straight[:, self.logged] = np.log(x[:, self.logged])
        half = np.ptp(straight, axis=0) / 2
        self.centre, self.half = straight.min(axis=0) + half, np.where(half > 0, half, 1.0)
        self.rows = (straight - self.centre) / self.half

    def inputs(self, points: Array) -> Array:
        x = self.centre + self.half * points
        x[:, self.logged] = np.exp(x[:, self.logged])
        return x


def subsamples(rows: StandIn) -> Iterator[StandIn]:
    n = len(rows.nodes)
    order = np.random.default_rng(0).permutation(n)
    for size in _sizes(16, n, growth=2):
        yield _reweighted(rows, order[:size], np.full(size, n / size))


def kmeans_bins(rows: StandIn) -> Iterator[StandIn]:
    """Each bin's centre stands for its rows, with their total weight and their mean outputs."""
    box = UnitBox(rows.nodes)
    scale = np.maximum(box.rows.std(axis=0), np.finfo(float).eps)
    points = box.rows / scale
    distinct = np.random.default_rng(0).permutation(np.unique(points, axis=0))
    for size in _sizes(8, len(distinct)):
        centres = distinct[:size]
        # SciPy's kmeans2 compares every row with every centre, which is too slow for thousands of bins.
        for _ in range(LLOYD_ITERATIONS):
            _, bins = np.unique(KDTree(centres).query(points)[1], return_inverse=True)
            centres = _sums(bins, points) / np.bincount(bins)[:, None]
        weights = _sums(bins, rows.weights)
        y = None if rows.y is None else _sums(bins, rows.weights * rows.y) / np.where(weights > 0, weights, 1)
        yield StandIn(box.inputs(centres * scale), weights, y)


def coresets(rows: StandIn) -> Iterator[StandIn]:
    """Reweighted rows with the same sums as all rows of each polynomial in x, and of it times each output."""
    points = UnitBox(rows.nodes).rows
    d = points.shape[1]
    factors = orth(rows.weights[:, None] if rows.y is None else np.hstack([rows.weights, rows.weights * rows.y]))
    for degree in _sizes(1, MOST_MOMENTS, growth=1.12):
        if comb(degree + d, d) * factors.shape[1] > min(MOST_MOMENTS, len(points)):
            return
        powers = [
            np.bincount(axes, minlength=d + 1)[:d] for axes in combinations_with_replacement(range(d + 1), degree)
        ]
        moments = partial(_moments, chebvander(points, degree), np.array(powers), factors)
        yield _reweighted(rows, *_recombine(moments, len(points), len(powers) * factors.shape[1]))


def chebyshev_surrogates(rows: StandIn) -> Iterator[StandIn]:
    """Interpolation in x on a tensor grid of Chebyshev points. An input with few values keeps those."""
    box = UnitBox(rows.nodes)
    n, d = box.rows.shape
    levels = [np.unique(column) for column in box.rows.T]
    for points in _sizes(2, max(map(len, levels)), growth=GROWTH ** (1 / d)):
        axes = [values if len(values) <= points else chebpts1(points) for values in levels]
        sizes = [len(axis) for axis in axes]
        if prod(sizes) > n or n * max(prod(sizes[: d // 2]), prod(sizes[d // 2 :])) > MOST_WEIGHTS:
            return
        bases = [_lagrange(axis, column) for axis, column in zip(axes, box.rows.T, strict=True)]
        # A row's weights are the outer product of these two halves, which is never formed.
        left, right = (reduce(_row_products, half, np.ones((n, 1))) for half in (bases[: d // 2], bases[d // 2 :]))
        nodes = box.inputs(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, d))
        if rows.y is None:
            yield StandIn(nodes, ((left.T * rows.weights) @ right).ravel())
        else:
            yield StandIn(nodes, rows.weights, rows.y, partial(_interpolate, left, right))


SHORTCUTS: dict[str, Callable[[StandIn], Iterator[StandIn]]] = {
    "subsample": subsamples,
    "kmeans": kmeans_bins,
    "coreset": coresets,
    "chebyshev": chebyshev_surrogates,
}


def _is_skewed(column: Array) -> bool:
    return bool(0 < column.min() < column.max() and abs(skew(np.log(column))) + 0.5 < skew(column))


def _sizes(first: int, last: int, growth: float = GROWTH) -> Iterator[int]:
    previous = 0
    for power in count():
        size = min(round(first * growth**power), last)
        if size > previous:
            yield size
        if size == last:
            return
        previous = size


def _reweighted(rows: StandIn, chosen: Indices, multiples: Array) -> StandIn:
    return StandIn(
        rows.nodes[chosen], (rows.weights[chosen].T * multiples).T, None if rows.y is None else rows.y[chosen]
    )


def _sums(bins: Indices, values: Array) -> Array:
    totals = np.zeros((bins.max() + 1, *values.shape[1:]))
    np.add.at(totals, bins, values)
    return totals


def _moments(polynomials: Array, powers: Indices, factors: Array, chosen: Indices, multiples: Array) -> Array:
    """Sums over the chosen rows of each product of polynomials (n, d, degree + 1), times each factor (n, f)."""
    products = polynomials[chosen][:, np.arange(powers.shape[1]), powers].prod(axis=2)
    return (products.T @ (factors[chosen] * multiples[:, None])).ravel()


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
