"""Rows merged into sites: the distinct places at which the oracle could be called.

A site's reply has one line, or one for each step of a trajectory, and every row reads one line.
Sites come in a seeded random order, so the first few are a fair sample of all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask

EMPTY = np.zeros(0, np.intp)  # no sites
MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, with well-spread bits: 2^64 over the golden ratio


@dataclass(frozen=True)
class Sites:
    x: Array  # (sites, d)
    continuous: Indices  # the columns of x that may be interpolated across
    family: Indices  # (sites,); sites of different families are never interpolated across
    line_start: Indices  # (sites + 1,)
    rows: Indices  # (n,), sorted by line
    row_line: Indices  # (n,), the line of each of `rows`
    along: tuple[Array, ...] | None = None  # the steps of each family's trajectories
    # Every cut that a region has proposed, as a test of coordinates. They lead rows that are no sites to their cells.
    cuts: list[Callable[[Array], Mask]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.x)

    def row_span(self, start: int, stop: int) -> slice:
        """Where the rows of sites start:stop stand in `rows`."""
        return slice(*np.searchsorted(self.row_line, self.line_start[[start, stop]]))

    def coordinates(self, ids: Indices) -> Array:
        chosen = self.x.take(ids, axis=0)
        return chosen if len(self.continuous) == chosen.shape[1] else chosen[:, self.continuous]

    def owners(self, lines: Indices) -> Indices:
        """The site of each of these lines."""
        return lines if self.along is None else np.searchsorted(self.line_start, lines, "right") - 1

    def lines(self, ids: Indices) -> Indices:
        """The lines of these sites, one site after another."""
        if self.along is None:
            return ids
        return spans(self.line_start[ids], self.line_start[ids + 1] - self.line_start[ids])


def spans(starts: Indices, lengths: Indices) -> Indices:
    """The ranges start:start + length, joined."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def merge_rows(x: Array, categorical: tuple[int, ...], seed: int) -> Sites:
    rows, row_site = _shuffled_groups(x, seed)
    distinct = x.take(rows[np.flatnonzero(np.diff(row_site, prepend=-1))], axis=0)
    family = family_codes(distinct[:, list(categorical)])
    return Sites(distinct, _others(x, categorical), family, np.arange(len(distinct) + 1), rows, row_site)


def merge_trajectories(x: Array, categorical: tuple[int, ...], along: Array, group: Indices | None, seed: int) -> Sites:
    """A site for each trajectory. Those with the very same steps and signals form a family."""
    by_trajectory, trajectory = _shuffled_groups(x if group is None else np.column_stack([x, group]), seed)
    ordered = by_trajectory[np.lexsort((along[by_trajectory, 0], trajectory))]
    families: dict[bytes, tuple[int, Array]] = {}
    found: dict[tuple[int, bytes], list[Indices]] = {}
    for rows in np.split(ordered, np.flatnonzero(np.diff(trajectory)) + 1):
        key = x[rows[0], list(categorical)].tobytes() + along[rows].tobytes()
        family, _ = families.setdefault(key, (len(families), along[rows]))
        found.setdefault((family, x[rows[0]].tobytes()), []).append(rows)
    tables = [np.column_stack(repeats) for repeats in found.values()]  # each (lines, trajectories that share the site)
    line_start = np.cumsum([0, *map(len, tables)])
    rows_a_line = np.repeat([table.shape[1] for table in tables], np.diff(line_start))
    return Sites(
        x[[table[0, 0] for table in tables]],
        _others(x, categorical),
        np.array([family for family, _ in found]),
        line_start,
        np.concatenate([table.ravel() for table in tables]),
        np.repeat(np.arange(line_start[-1]), rows_a_line),
        tuple(steps for _, steps in families.values()),
    )


def on_common_steps(x: Array, categorical: tuple[int, ...], along: Array, seed: int) -> Sites:
    """Sites for trajectories without signals, each run over every step that any row has."""
    merged = merge_rows(x, categorical, seed)
    slot = family_codes(np.column_stack([np.unique(column, return_inverse=True)[1] for column in along.T]))
    steps = along[np.unique(slot, return_index=True)[1]]
    row_line = merged.row_line * len(steps) + slot[merged.rows]
    order = np.argsort(row_line, kind="stable")
    return Sites(
        merged.x,
        merged.continuous,
        merged.family,
        merged.line_start * len(steps),
        merged.rows[order],
        row_line[order],
        (steps,) * (merged.family.max() + 1),
    )


def hashed(x: Array, seed: int) -> np.ndarray:
    """(k,): 64 seeded bits for each row, which are the same for equal rows."""
    code = np.full(len(x), np.random.default_rng(seed).integers(2**63), np.uint64)
    for column in x.T:
        code ^= (column + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
        for _ in range(2):
            code ^= code >> np.uint64(32)
            code *= MIXER
    return code


def _shuffled_groups(x: Array, seed: int) -> tuple[Indices, Indices]:
    """The rows with equal ones side by side, and each one's group. Sorting one hash beats sorting d columns."""
    rows = np.argsort(hashed(x, seed), kind="stable")
    differs = np.zeros(len(x), bool)
    for column in x.T:
        differs[1:] |= np.diff(column[rows]) != 0
    return rows, np.cumsum(differs)


def family_codes(columns: Array) -> Indices:
    """A number from 0 for each combination of whole numbers that the rows have."""
    codes = np.zeros(len(columns), np.intp)
    for column in columns.T.astype(np.intp):
        codes = np.unique(codes * (column.max() + 1) + column, return_inverse=True)[1]
    return codes


def _others(x: Array, categorical: tuple[int, ...]) -> Indices:
    return np.setdiff1d(np.arange(x.shape[1]), categorical)
