"""The polynomials of one cell: products of Chebyshev polynomials, in coordinates that map the cell onto a cube."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Indices

MAX_DEGREE = 48  # along one axis; a function that needs more is better served by a split
FEW_LEVELS = 12  # an input with no more distinct values is discrete: never rotated, and of limited degree
FEW_POINTS = 100  # For fewer, cos(k arccos u) is quicker than the recurrence.
MANY_POINTS = 10_000  # For more, coordinates are laid out axis by axis, as NumPy is slow on short rows.
SHORTEST_RUN = 3  # Terms that come in shorter runs, on average, are quicker to gather.
FLAT = 1e-10  # a rotated axis this much thinner than the widest is rounding error between collinear inputs


@dataclass(frozen=True)
class Frame:
    """u = (t - centre) @ axes - shift, where t is x with logarithms in the columns `logged`."""

    logged: Indices
    centre: Array  # (d,)
    axes: Array  # (d, e)
    shift: Array  # (e,)
    top_degree: Indices  # (e,)
    thinness: Array  # (e,), log of how much less the inputs vary along an axis than along the widest
    rotated: bool = False

    def __call__(self, x: Array) -> Array:
        """(k, d) inputs to (k, e) coordinates."""
        centred = _logged(x, self.logged) - self.centre
        if len(x) > MANY_POINTS:
            return (self.axes.T @ centred.T - self.shift[:, None]).T
        return centred @ self.axes - self.shift

    def around(self, x: Array) -> "Frame":
        """The same directions, stretched so that x fills [-1, 1]."""
        low, high = _extent(self(x))
        half = np.where(high - low > FLAT, (high - low) / 2, 1.0)
        return replace(
            self,
            axes=self.axes / half,
            shift=(self.shift + (low + high) / 2) / half,
            top_degree=np.where(high - low > FLAT, self.top_degree, 0),
        )

    def turned(self, spread: Array, x: Array, thin: bool = False) -> "Frame":
        """Turn the continuous axes to the eigenvectors of `spread` (e, e), largest first.

        With `thin`, the inputs' small extent along an axis is a reason to expect little change along it.
        """
        turning = np.flatnonzero(self.top_degree >= FEW_LEVELS)
        rotation = np.eye(len(self.shift))
        rotation[np.ix_(turning, turning)] = np.linalg.eigh(spread[np.ix_(turning, turning)])[1][:, ::-1]
        frame = replace(self, axes=self.axes @ rotation, shift=self.shift @ rotation, rotated=True)
        low, high = _extent(frame(x))
        thinness = np.zeros(len(self.shift))
        if thin:
            width = np.maximum(high - low, FLAT)[turning]
            thinness[turning] = np.log(width.max() / width)
        return replace(frame, thinness=thinness).around(x)


def input_frame(x: Array, top_degree: Indices, logged: Indices) -> Frame:
    """A frame along the inputs themselves."""
    low, high = _extent(_logged(x, logged))
    half = np.where(high > low, (high - low) / 2, 1.0)
    zeros = np.zeros(len(half))
    return Frame(logged, (low + high) / 2, np.diag(1 / half), zeros, top_degree, zeros)


def useful_degrees(x: Array) -> Indices:
    """For each input, the degree beyond which its polynomials repeat themselves on these rows."""
    degrees = []
    for column in x.T:
        levels = np.unique(column[: 20 * FEW_LEVELS])
        if len(levels) <= FEW_LEVELS:
            levels = np.unique(column)
        degrees.append(len(levels) - 1 if len(levels) <= FEW_LEVELS else MAX_DEGREE)
    return np.array(degrees, np.intp)


@dataclass(frozen=True)
class Factored:
    """A basis at k points, as term t = head[head_of[t]] * tail[tail_of[t]], the tail being one axis's polynomials.

    A pass over millions of rows is limited by memory traffic, and the factors are several times smaller than the terms.
    """

    head: Array
    tail: Array
    head_of: Indices
    tail_of: Indices

    def __len__(self) -> int:
        return self.head.shape[1]

    def times(self, coefficients: Array) -> Array:
        """(terms, columns) coefficients to (k, columns) values."""
        if not self._pays(coefficients.shape[1]):
            return self._terms().T @ coefficients
        table = np.zeros((len(self.tail), coefficients.shape[1], len(self.head)))
        table[self.tail_of, :, self.head_of] = coefficients
        partial = (table.reshape(-1, len(self.head)) @ self.head).reshape(len(self.tail), -1, len(self))
        return np.einsum("tck,tk->ck", partial, self.tail).T

    def sums(self, values: Array) -> Array:
        """(k, columns) values to (terms, columns) sums of each term times the values."""
        if not self._pays(values.shape[1]):
            return self._terms() @ values
        partial = (self.tail[:, None, :] * np.ascontiguousarray(values.T)).reshape(-1, len(self))
        return (partial @ self.head.T).reshape(len(self.tail), -1, len(self.head))[self.tail_of, :, self.head_of]

    def take(self, points: Indices) -> "Factored":
        return replace(self, head=self.head.take(points, axis=1), tail=self.tail.take(points, axis=1))

    def _pays(self, columns: int) -> bool:
        return columns * len(self.tail) < 2 * len(self.head_of)

    def _terms(self) -> Array:
        return self.head[self.head_of] * self.tail[self.tail_of]


@dataclass(frozen=True)
class Basis:
    frame: Frame
    powers: Indices  # (terms, e): each term's degree along each axis, the constant first

    def __len__(self) -> int:
        return len(self.powers)

    def __call__(self, x: Array) -> Array:
        """(terms, k) values of the terms at (k, d) inputs."""
        return self.on_cube(self.frame(x))

    def factored(self, x: Array) -> Factored:
        return self.factored_on_cube(self.frame(x))

    def factored_on_cube(self, u: Array) -> Factored:
        axis, head, head_of = self._without_longest_axis
        tail_of = self.powers[:, axis]
        return Factored(head._by_runs(u), _chebyshev(u[:, axis], tail_of.max()), head_of, tail_of)

    def _by_runs(self, u: Array) -> Array:
        """As `on_cube`. Where sorted terms differ only in one degree, a run of them is one product of two slices."""
        if self._runs is None:
            return self.on_cube(u)
        axis, others, runs = self._runs
        along, terms = _chebyshev(u[:, axis], self.powers[:, axis].max()), np.empty((len(self), len(u)))
        for (start, stop, degree), other in zip(runs, others._by_runs(u), strict=True):
            np.multiply(along[degree : degree + stop - start], other, out=terms[start:stop])
        return terms

    @cached_property
    def _runs(self) -> tuple[int, "Basis", list[tuple[int, int, int]]] | None:
        """The last axis, each run's factor from the other axes, and its start, stop and first degree."""
        if not len(used := np.flatnonzero(self.powers.any(axis=0))):
            return None
        step = np.arange(self.powers.shape[1]) == used[-1]
        starts = np.r_[0, 1 + np.flatnonzero((np.diff(self.powers, axis=0) != step).any(axis=1))]
        if len(starts) > len(self) / SHORTEST_RUN:
            return None
        runs = zip(starts, [*starts[1:], len(self)], self.powers[starts, used[-1]], strict=True)
        return int(used[-1]), Basis(self.frame, self.powers[starts] * ~step), list(runs)

    @cached_property
    def _without_longest_axis(self) -> tuple[int, "Basis", Indices]:
        axis = int(self.powers.max(axis=0).argmax())
        powers, index = np.unique(self.powers * (np.arange(self.powers.shape[1]) != axis), axis=0, return_inverse=True)
        return axis, Basis(self.frame, powers), index.ravel()

    def on_cube(self, u: Array) -> Array:
        degrees, first, *others = self._factors
        if not degrees.any():
            return np.ones((len(self), len(u)))
        if len(u) < FEW_POINTS and np.abs(u).max(initial=0.0) < 1 + 1e-12:
            axes, orders = np.nonzero(np.arange(degrees.max()) < degrees[:, None])
            parts = [np.cos((orders[:, None] + 1) * np.arccos(u.clip(-1, 1)).T[axes])]
        else:
            parts = [_chebyshev(column, degree)[1:] for column, degree in zip(u.T, degrees, strict=True) if degree]
        table = np.concatenate([np.ones((1, len(u))), *parts])
        terms = table[first]
        for factor in others:
            terms *= table[factor]
        return terms

    @cached_property
    def _factors(self) -> tuple[Indices, ...]:
        """The top degrees, then each term's factors as lines of a table. Few axes meet in one term, however many."""
        degrees = self.powers.max(axis=0)
        lines = np.where(self.powers > 0, self.powers + np.cumsum(degrees) - degrees, 0)
        most = max(np.count_nonzero(self.powers, axis=1).max(), 1)
        return degrees, *np.sort(lines, axis=1)[:, -most:].T


def _chebyshev(u: Array, degree: int) -> Array:
    """(degree + 1, k). NumPy's `chebvander` gives the same, but takes twice as long for its copies."""
    table, twice = np.empty((degree + 1, len(u))), 2 * u
    table[0], table[1:2] = 1.0, u
    for before, last, new in zip(table, table[1:], table[2:], strict=False):
        np.multiply(last, twice, new)
        new -= before
    return table


def _logged(x: Array, columns: Indices) -> Array:
    if not len(columns):
        return x
    t = x.copy("K")
    t[:, columns] = np.log(x[:, columns])
    return t


def _extent(u: Array) -> tuple[Array, Array]:
    # Column by column, as NumPy reduces a long, narrow array along its first axis slowly.
    return np.array([column.min() for column in u.T]), np.array([column.max() for column in u.T])
