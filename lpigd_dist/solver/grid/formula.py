"""The paper's interpolation weights w* on the uniform grid {1/m, ..., 1}^d.

With u = (y - x)/h for a node y and U(u) = [u^s / s!] over |s| <= l, the paper defines

    B(x)    = (mh)^-d  sum_y U(u) U(u)^T prod_j K(u_j)
    w*_y(x) = first entry of (mh)^-d B(x)^-1 U(u) prod_j K(u_j)

That is a weighted least-squares fit evaluated at x, so any basis of the same polynomials gives the same weights.
The window is a box and the kernel a product. If P_0, ..., P_l are orthonormal under K on one axis's window, their
products are therefore orthonormal on the whole window, B is the identity, and

    w*_y(x) = sum over |s| <= l of prod_j K(y_j) P_sj(y_j) P_sj(x_j)

Within h of the cube's faces, where the paper has no data, the window is centred at clip(x, h, 1 - h).
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from lpigd_dist.calls import Array, Indices
from lpigd_dist.errors import JobError

# K on [-1, 1]. The paper needs 0 < b <= K <= c there, which rules out kernels that vanish at the ends.
KERNELS: dict[str, Callable[[Array], Array]] = {
    "box": np.ones_like,
    "gaussian": lambda u: np.exp(-2 * u**2),
}

MAX_DEGREE = 20  # beyond it, rounding swamps a polynomial through evenly spaced nodes
MAX_NODES = 10_000_000  # every iteration calls every node, so a larger grid is no shortcut
MAX_WEIGHTS = 500_000_000  # 6 GB as a sparse array
CHUNK_WEIGHTS = 2**17  # weights computed at a time: the work arrays then stay in the CPU's cache
ROUNDING = 1e-9  # lets 2mh = 3.9999999999999996 count as 4


@dataclass(frozen=True)
class Grid:
    """The paper's m, l, h and K."""

    points: int
    degree: int
    bandwidth: float
    kernel: str = "box"

    def __post_init__(self) -> None:
        if self.kernel not in KERNELS:
            raise JobError(f"kernel is {self.kernel!r}; choose one of {', '.join(KERNELS)}.")
        if not isinstance(self.degree, Integral) or not 0 <= self.degree <= MAX_DEGREE:
            raise JobError(f"degree is {self.degree!r}; it must be a whole number from 0 to {MAX_DEGREE}.")
        if not isinstance(self.points, Integral) or self.points <= self.degree:
            raise JobError(f"points is {self.points!r}; it must be a whole number above the degree, {self.degree}.")
        if not 0 < self.bandwidth <= 0.5:
            raise JobError(f"bandwidth is {self.bandwidth!r}; it must be above 0 and at most 0.5.")
        if self.window <= self.degree:
            raise JobError(
                f"With points = {self.points} and bandwidth = {self.bandwidth:g} a window holds {self.window} nodes "
                f"on each axis, and degree {self.degree} needs {self.degree + 1}. Raise bandwidth to "
                f"{math.ceil(5e3 * (self.degree + 1) / self.points) / 1e4:g}, raise points, or lower degree."
            )

    @property
    def window(self) -> int:
        """The nodes that a window holds on each axis. Some windows hold one more."""
        return math.floor(2 * self.points * self.bandwidth + ROUNDING)

    def size(self, d: int) -> int:
        return int(self.points) ** d

    def positions(self, d: int) -> Indices:
        """(m^d, d): each node's place on each axis, from 0, the last axis counting fastest."""
        return np.arange(self.size(d))[:, None] // self._strides(d) % self.points

    def corners(self, x: Array) -> Indices:
        """(n,): the first node of each row's window."""
        return self._window(x)[0] @ self._strides(x.shape[1])

    def weights(self, x: Array) -> sparse.csr_array:
        """(n, m^d): w* for the rows x, (n, d), of the unit cube."""
        rows = max(1, CHUNK_WEIGHTS // (self.window + 1) ** x.shape[1])
        chunks = [self._chunk(x[start : start + rows]) for start in range(0, len(x), rows)]
        if not chunks:
            return sparse.csr_array((0, self.size(x.shape[1])))
        values, columns, counts = map(np.concatenate, zip(*chunks, strict=True))
        starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
        return sparse.csr_array((values, columns, starts), shape=(len(x), self.size(x.shape[1])))

    def _chunk(self, x: Array) -> tuple[Array, np.ndarray, Indices]:
        """These rows' nonzero weights, their columns, and how many each row has."""
        axes = [self._axis_terms(column) for column in x.T]
        weights = _sum_of_products([terms for _, terms in axes], len(x))
        corner, offsets = np.zeros(len(x), np.intp), np.zeros(1, np.intp)
        for first, terms in axes:
            corner = corner * self.points + first
            offsets = np.add.outer(offsets * self.points, np.arange(terms.shape[1])).ravel()
        used = weights != 0
        columns = np.add.outer(corner.astype(np.int32), offsets.astype(np.int32))
        return weights[used], columns[used], np.count_nonzero(used, axis=1)

    def _strides(self, d: int) -> Indices:
        return self.points ** np.arange(d - 1, -1, -1)

    def _centre(self, x: Array) -> Array:
        return np.clip(x, self.bandwidth, 1 - self.bandwidth)

    def _window(self, x: Array) -> tuple[Indices, Indices]:
        """The first and last node, counted from 0, with |u| <= 1. The formula's own comparison settles a tie."""
        m, h, centre = self.points, self.bandwidth, self._centre(x)
        first, last = np.rint(m * (centre - h)), np.rint(m * (centre + h))
        first += (first / m - centre) / h < -1
        last -= ((last / m - centre) / h > 1) & (x <= centre)  # a row beyond 1 - h needs the node at 1
        # Rounding can lose both ends of a window that has no node to spare.
        first = np.clip(first, 1, m - self.degree)
        last = np.clip(last, first + self.degree, m)
        return first.astype(np.intp) - 1, last.astype(np.intp) - 1

    def _axis_terms(self, x: Array) -> tuple[Indices, Array]:
        """Each row's first node on one axis, (n,), and K(y) P_k(y) P_k(x) for its window, (l + 1, window, n)."""
        centre = self._centre(x)
        first, last = self._window(x)
        nodes = first + np.arange((last - first).max() + 1)[:, None]
        # x rides along as one more point, of weight zero, so that the recurrence evaluates P_k there too.
        u = (np.vstack([(nodes + 1) / self.points, x]) - centre) / self.bandwidth
        kernel = KERNELS[self.kernel](u[:-1]) * (nodes <= last)
        terms = np.empty((self.degree + 1, *kernel.shape))
        previous, current, previous_norm = np.zeros_like(u), np.ones_like(u), 1.0
        for k, term in enumerate(terms):  # Stieltjes' three-term recurrence, for monic polynomials
            weighted = kernel * current[:-1]
            norm = np.einsum("wn,wn->n", weighted, current[:-1])
            np.multiply(weighted, current[-1] / norm, out=term)
            if k < self.degree:
                raised = u * current
                raised -= np.einsum("wn,wn->n", weighted, raised[:-1]) / norm * current
                raised -= norm / previous_norm * previous
                previous, current, previous_norm = current, raised, norm
        return first, terms


def _sum_of_products(axes: list[Array], n: int) -> Array:
    """(n, window^d): the sum over |s| <= l of the outer products of axes[j][s_j], each axis (l + 1, window, n)."""
    if not axes:
        return np.ones((n, 1))
    # within[t] is that sum over the axes taken so far, for |s| <= t.
    within = np.array(list(itertools.accumulate(axes[-1])))  # np.cumsum is ten times slower along this axis
    if len(axes) == 1:
        return within[-1].T
    for terms in axes[-2:0:-1]:
        products = [np.einsum("kan,kbn->abn", terms[: t + 1], within[t::-1]) for t in range(len(terms))]
        within = np.reshape(products, (len(terms), -1, n))
    return (axes[0].T.copy() @ within[::-1].transpose(2, 0, 1).copy()).reshape(n, -1)


def grid_weights(
    x: ArrayLike, points: int = 32, degree: int = 3, bandwidth: float = 0.1, kernel: str = "box"
) -> tuple[Array, sparse.csr_array]:
    """The paper's grid and its interpolation weights w*, so that `weights @ g(nodes)` approximates `g(x)`.

    x is (n, d) or (n,), in the unit cube. Returns the nodes, (points**d, d), and a sparse (n, points**d) array.
    """
    grid = Grid(points, degree, bandwidth, kernel)
    rows = _unit_rows(x)
    n, d = rows.shape
    if grid.size(d) > MAX_NODES:
        raise JobError(f"A grid of {points}^{d} nodes is above the limit of {MAX_NODES:,}. Lower points.")
    if n * (grid.window + 1) ** d > MAX_WEIGHTS:
        raise JobError(
            f"{n:,} rows with up to {(grid.window + 1) ** d:,} weights each are above the limit of {MAX_WEIGHTS:,} "
            "weights. Lower bandwidth, or pass fewer rows at a time."
        )
    return (grid.positions(d) + 1) / points, grid.weights(rows)


def _unit_rows(x: ArrayLike) -> Array:
    try:
        rows = np.asarray(x, dtype=float)
    except (TypeError, ValueError) as error:
        raise JobError(f"x must be an array of numbers: {error}") from None
    if rows.ndim not in (1, 2):
        raise JobError(f"x has shape {rows.shape}; it must be (n,) or (n, d).")
    rows = rows[:, None] if rows.ndim == 1 else rows
    inside = (rows >= 0) & (rows <= 1)
    if not inside.all():
        i, j = np.argwhere(~inside)[0]
        raise JobError(f"x[{i}, {j}] is {rows[i, j]}; x must lie in the unit cube. Scale each input to [0, 1].")
    return rows
