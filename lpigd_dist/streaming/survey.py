"""The first pass over a table: a sample in which nothing rare is missing, and some sums over all rows.

Every choice rests on a seeded hash of a row's inputs or of its number, so that appended rows change little of it.
"""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.inference.error_model import digests
from lpigd_dist.solver.problem import Population, Problem
from lpigd_dist.solver.surrogate.sites import family_codes, hashed
from lpigd_dist.streaming.table import Shard, Table, held_shards, joined, taken

RANDOM_ROWS = 2**16
FAMILY_SITES = 4096  # Each combination of categories has this many sites, or all of its own.
MOST_FAMILY_SITES, FEWEST_FAMILY_SITES = 2**17, 128  # Many combinations share the first, down to the second.
MOST_LEVELS, LEVEL_SITES = 1024, 4096  # The values of an input that has no more share this many sites.
OUTPUT_ROWS = 1024  # An output with gaps has this many rows, or all of its own.
EXTREME_ROWS = 8  # These come from each end of each column. The checks of the data rely on them too.
FAR_ROWS = 256  # These lie furthest from the others, in whatever direction.


class Survey:
    def __init__(self, seed: int) -> None:
        self._seed, self._shards, self._starts = seed, list[Shard](), [0]
        self._sample: Problem | None = None
        self._special = np.zeros(0, bool)  # These rows of the sample were not drawn at random.
        self._sums: list[Array] = []
        self._digests: list[tuple[str, str]] = []
        self._checksums: list[int] = []

    @property
    def rows(self) -> int:
        return self._starts[-1]

    def add(self, shard: Shard, rows: Problem, checksum: int) -> None:
        assert rows.y is not None
        self._shards.append(shard)
        self._starts.append(self.rows + len(rows.x))
        self._checksums.append(checksum)
        present = ~np.isnan(rows.y)
        sigma = present * (1.0 if rows.sigma is None else rows.sigma)
        self._sums.append(np.array([present.sum(axis=0), sigma.sum(axis=0), np.sum(sigma**2, axis=0)]))
        shared = self._sample is not None and "sigma" not in self._sample.by_row  # A sigma of one line counts once.
        self._digests.append(digests(replace(rows, sigma=None) if shared else rows))
        both = rows if self._sample is None else joined([self._sample, rows])
        random, special = _chosen(both, self._seed)
        kept = np.flatnonzero(random | special)
        self._sample, self._special = taken(both, kept), special[kept]

    def table(self, whole: Problem | None = None) -> Table:
        assert self._sample is not None
        measured, total, squares = np.sum(self._sums, axis=0)
        mean, square = total / np.maximum(measured, 1), squares / np.maximum(measured, 1)
        variance = np.where(square - mean**2 > 1e-12 * square, square - mean**2, 0.0)
        first, second = (
            f"{sum(int(each, 16) for each in side) % 2**64:016x}" for side in zip(*self._digests, strict=True)
        )
        population = Population(
            self.rows, measured, np.sqrt([variance, square]), (first, second), tuple(self._checksums)
        )
        shares = np.where(self._special, 1.0, (self.rows - self._special.sum()) / max(np.sum(~self._special), 1))
        return Table(
            self._shards, self._starts[:-1], population, replace(self._sample, population=population), shares, whole
        )


def held_table(problem: Problem, seed: int) -> Table:
    survey = Survey(seed)
    for shard in held_shards(problem):
        survey.add(shard, shard.problem, 0)
    return survey.table(problem)


def checksum(rows: Problem) -> int:
    total = 0
    for array in rows.by_row.values():
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def _chosen(rows: Problem, seed: int) -> tuple[Mask, Mask]:
    """The rows that are drawn at random, and those that are there for what they are."""
    assert rows.row_numbers is not None
    by_row, (random, special) = hashed(rows.row_numbers[:, None].astype(float), seed), np.zeros((2, len(rows.x)), bool)
    random[_least(by_row, RANDOM_ROWS)] = True
    special[np.concatenate(list(_special(rows, hashed(rows.x, seed), by_row)))] = True
    return random, special


def _special(rows: Problem, by_site: np.ndarray, by_row: np.ndarray) -> Iterator[Indices]:
    assert rows.y is not None
    family = family_codes(rows.x[:, list(rows.categorical)])
    count = np.clip(MOST_FAMILY_SITES // (family.max() + 1), FEWEST_FAMILY_SITES, FAMILY_SITES)
    yield _first_sites(family, by_site, int(count))
    continuous = np.ascontiguousarray(np.delete(rows.x.T, rows.categorical, axis=0))
    for column in continuous:
        is_dense = len(np.unique(column[:: len(column) // (4 * MOST_LEVELS) + 1])) > MOST_LEVELS  # This saves a sort.
        if not is_dense and len(levels := np.unique(column)) <= MOST_LEVELS:
            yield _first_sites(np.searchsorted(levels, column), by_site, LEVEL_SITES // len(levels))
    for gaps in np.isnan(rows.y.T):
        if gaps.any():
            yield (present := np.flatnonzero(~gaps))[_least(by_row[present], OUTPUT_ROWS)]
    for column in (*continuous, *rows.y.T, *rows.by_row.get("sigma", np.zeros((0, 0))).T):
        yield from (_least(column, EXTREME_ROWS), _least(-column, EXTREME_ROWS))
    if len(continuous):
        yield _least(-_squared_distances(continuous), FAR_ROWS)


def _least(keys: np.ndarray, count: int) -> Indices:
    """NaN counts as largest."""
    return np.argpartition(keys, count)[:count] if len(keys) > count else np.arange(len(keys))


def _first_sites(strata: Indices, hashes: np.ndarray, count: int) -> Indices:
    """In each stratum, one row of each of the `count` sites with the least hashes. Strata count from 0."""
    bits = np.uint64(int(strata.max() + 1).bit_length())
    shift = np.uint64(64) - bits
    keys = strata.astype(np.uint64) << shift | hashes >> bits
    ordered = np.sort(keys)
    ordered = ordered[np.r_[True, ordered[1:] != ordered[:-1]]]
    starts = np.searchsorted(ordered >> shift, np.arange(strata.max() + 2, dtype=np.uint64))
    rows = np.flatnonzero(keys <= ordered[np.minimum(starts[:-1] + count, starts[1:]) - 1][strata])
    return rows[np.unique(keys[rows], return_index=True)[1]]


def _squared_distances(columns: Array) -> Array:
    """Mahalanobis's, of (d, k) inputs. A row off a plane that holds all the others is very far."""
    centred = columns - columns.mean(axis=1, keepdims=True)
    centred /= np.abs(centred).max(axis=1, keepdims=True) + 1e-300
    variances, axes = np.linalg.eigh(centred @ centred.T)
    whitened = (axes / np.sqrt(np.maximum(variances, 1e-14 * variances.max() + 1e-300))).T @ centred
    return np.einsum("ik,ik->k", whitened, whitened)
