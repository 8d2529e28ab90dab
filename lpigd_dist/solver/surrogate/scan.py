"""A scan statistic: where the residuals go together, the model may have a feature that no node has met.

Fifty rows that each miss by 0.7 standard deviations miss by 5 together, and looking costs no call. The windows are
runs of neighbours along each input, and boxes in each pair of inputs, at every width from one bin up. A discrete
input has a bin for each value. A window is compared with the larger one around it, so a smooth misfit hides nothing.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import combinations, islice

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.surrogate.sites import EMPTY, Sites

PAIR_BINS = 64  # A pair of inputs has this many bins a side, and one input alone has its square.
MOST_PAIRS = 28  # These are all the pairs of 8 inputs.
GRID = 16 * PAIR_BINS**2  # Few of this many places hold an edge.

Bins = list[tuple[Indices, Indices]]  # These are each input's fine and coarse bins.


class Scan:
    def __init__(self, sites: Sites, edges: list[Array] | None = None) -> None:
        """The `edges` are of each input's bins. Sites come in a random order, so the first ones give the quantiles."""
        self._sites, self.edges = sites, edges or [np.unique(column[: PAIR_BINS**2]) for column in sites.x.T]

    def suspects(self, residuals: Array, nodes: Indices, count: int, tables: Iterable[Array] | None = None) -> Indices:
        """A site in each of the most unusual windows that hold no node. `residuals` is (sites, any), standardised.

        With `tables`, the windows are judged by those, which may sum more rows than there are sites.
        """
        windows, taken = list[tuple[float, Indices, Array, int]](), list(nodes[nodes < len(residuals)])
        tables = binned_sums(self._bins, residuals) if tables is None else tables
        for (bins, shape), table in zip(_views(self._bins, len(residuals)), tables, strict=True):
            windows += _unusual_windows(bins, shape, table, np.array(taken, np.intp), count)
        known = len(taken)
        for score, bins, inside, column in sorted(windows, key=lambda window: -abs(window[0])):
            if len(taken) < known + count and not inside[bins[taken]].any():
                members = np.flatnonzero(inside[bins])
                if len(members):
                    taken.append(members[np.argmax(np.sign(score) * residuals[members, column])])
        return np.array(taken[known:], np.intp) if windows else EMPTY

    def neighbours(self, ids: Indices, count: int, always: bool = False) -> Indices:
        """The sites nearest to these, among those with the same values of the discrete inputs first.

        An effect on one value of such an input fills no corner of a cell, so other validation points would miss it.
        Without such an input they are needed only where no residuals can be scanned, which `always` says.
        """
        if not len(ids):
            return EMPTY
        found, discrete = [EMPTY], [2 * fine.max() < min(len(fine), PAIR_BINS**2) for fine, _ in self._bins]
        for site in ids if always or any(discrete) else ():
            steps = np.array([np.abs(fine - fine[site]) for fine, _ in self._bins])
            spans, other = (
                np.array([fine.max() + 1 for fine, _ in self._bins]),
                self._sites.family != self._sites.family[site],
            )
            alike = np.where(discrete, 1.0, 1 / spans) @ steps + other * PAIR_BINS**2
            # The next values of the discrete inputs show whether the effect ends at this one.
            for distances, most in ((alike, count), (np.where(alike < 1, np.inf, alike), count // 10)):
                found.append(np.argpartition(distances, min(most, len(distances) - 1))[:most])
            # The effect may belong to one discrete input's value alone, whatever the others' are.
            for same in steps[discrete] == 0 if sum(discrete) > 1 else ():
                found.append(np.flatnonzero(same)[: count // 10])
        return np.unique(np.concatenate(found))

    @cached_property
    def _bins(self) -> Bins:
        return binned(self._sites.x, self.edges)


def binned(x: Array, edges: list[Array]) -> Bins:
    fine = (_ranks(each[1:], column) for each, column in zip(edges, x.T, strict=True))
    return [(bins, bins * min(len(each), PAIR_BINS) // len(each)) for bins, each in zip(fine, edges, strict=True)]


def _ranks(edges: Array, values: Array) -> Indices:
    """How many edges each value reaches. A search is slow, so an even grid settles the values far from any edge."""
    if len(values) < GRID or len(edges) < 2:
        return np.searchsorted(edges, values, "right").astype(np.int32)
    of_edges, places = (
        ((np.clip(each, edges[0], edges[-1]) - edges[0]) / (edges[-1] - edges[0]) * GRID).astype(np.intp)
        for each in (edges, values)
    )
    counts = np.bincount(of_edges)
    ranks = np.where(counts > 0, -1, np.cumsum(counts)).astype(np.int32).take(places)
    near = np.flatnonzero(ranks < 0)
    ranks[near] = np.searchsorted(edges, values[near], "right")
    return ranks


def binned_sums(bins: Bins, residuals: Array) -> Iterator[Array]:
    """For each view, a (bins, 1 + any) table of each bin's count and its sums of the residuals."""
    for view, _ in _views(bins, len(residuals)):
        sums = (np.bincount(view, column, PAIR_BINS**2) for column in (None, *residuals.T))
        yield np.stack(list(sums), axis=-1, dtype=float)


def _views(bins: Bins, sites: int) -> Iterator[tuple[Indices, tuple[int, ...]]]:
    """Each site's bin, and the shape of the bins, for every input and then for pairs."""
    yield from ((fine[:sites], (PAIR_BINS**2,)) for fine, _ in bins)
    for (_, one), (_, other) in islice(combinations(bins, 2), MOST_PAIRS):
        yield one[:sites] * PAIR_BINS + other[:sites], (PAIR_BINS, PAIR_BINS)


def _unusual_windows(
    bins: Indices, shape: tuple[int, ...], sums: Array, nodes: Indices, count: int
) -> Iterator[tuple[float, Indices, Array, int]]:
    """The best scores at each width, each with the bins, which of them are in its window, and its column."""
    size, columns = len(sums), sums.shape[1] - 1
    table: Array = np.insert(sums, 1, np.bincount(bins[nodes], minlength=size), axis=1).reshape(*shape, -1)
    window = np.arange(size).reshape(shape)
    while len(table) >= 4:
        around = _repeated(_merged(_merged(table)), 4)
        sizes, shares = table[..., :1], table[..., :1] / np.maximum(around[..., :1], 1)
        scores = (table[..., 2:] - shares * around[..., 2:]) / np.sqrt(np.maximum(sizes * (1 - shares), 0.5))
        scores = (scores * (table[..., 1:2] == 0)).reshape(-1, columns)
        strongest = np.abs(scores).max(axis=1)
        # Noise alone passes this in about one of twenty such tables.
        unusual = np.flatnonzero(strongest**2 > 2 * np.log(np.count_nonzero(sizes) * columns) + 3)
        for best in unusual[np.argsort(-strongest[unusual])[:count]]:
            column = int(np.abs(scores[best]).argmax())
            yield scores[best, column], bins, window.ravel() == best, column
        table = _merged(table)
        window = _repeated(np.arange(table[..., 0].size).reshape(*table.shape[:-1], 1), shape[0] // len(table))[..., 0]


def _merged(table: Array) -> Array:
    """Sums of pairs of neighbouring bins, along every axis but the last."""
    for axis in range(table.ndim - 1):
        table = np.add.reduceat(table, np.arange(0, table.shape[axis], 2), axis)
    return table


def _repeated(table: np.ndarray, times: int) -> np.ndarray:
    for axis in range(table.ndim - 1):
        table = table.repeat(times, axis)
    return table
