"""Which unknown each row uses for each parameter.

The unknowns are one vector u. The column with the most values, or the one that is random, is the inner one: its G
groups have m unknowns each, which come last in u and are eliminated group by group. The outer unknowns come first.
They are the shared parameters, the typical values of random ones, and the values for any other column.
A cell is a set of rows that agree in every column, and so in the whole z.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.errors import JobError
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.space import Space

NAMED_GROUPS = 8  # A message lists no more labels.
MOST_OUTER = 1000  # Each step factors a dense matrix of this order several times.
MOST_COUPLINGS = 2 * 10**7  # The inner unknowns times the outer ones are held in memory.


class Layout:
    def __init__(self, problem: Problem, space: Space) -> None:
        moving = [problem.parameters[index] for index in space.moving]
        by_column = {each.column: each for each in problem.groupings}
        self.groupings = [by_column[each.per] if each.per else None for each in moving]
        self.shared = np.array([each.per is None for each in moving])
        self.random = np.array([each.random for each in moving])
        counts = np.array([len(each.labels) if each else 1 for each in self.groupings])
        same = np.array([[one.per == other.per for other in moving] for one in moving]) & ~self.shared
        chosen = self.random.argmax() if self.random.any() else (same @ counts).argmax()
        self.inner, self.grouping = np.flatnonzero(same[chosen]), by_column[moving[chosen].per or ""]
        self.groups = len(self.grouping.labels)
        counts[self.inner] = self.random[self.inner]
        self.outer = int(counts.sum())
        if self.outer > MOST_OUTER or self.outer * self.groups * len(self.inner) > MOST_COUPLINGS:
            raise JobError(
                f"Beside the values per {self.grouping.column}, this fit has {self.outer:,} others, which is too many. "
                "Use `per` with fewer columns, or with fewer labels."
            )
        self.first = np.cumsum(counts) - counts  # (p,): where a parameter's outer unknowns begin.
        self.owner = np.r_[np.repeat(np.arange(len(space)), counts), np.tile(self.inner, self.groups)]
        self.row_cell = joint_codes([each.codes for each in problem.groupings])
        row = np.unique(self.row_cell, return_index=True)[1]
        self.cell_group, self.row_group = self.grouping.codes[row], self.grouping.codes
        self.index = self.first + np.column_stack([each.codes[row] if each else 0 * row for each in self.groupings])
        self.index[:, self.inner] = self.split(np.arange(len(self.owner)))[1][self.cell_group]  # (cells, p), into u.
        self.drawn = self.random[self.inner]  # (m,)
        self.typical = self.first[self.random]  # The places of the random parameters' typical values.
        self._cell_rows, self._group_cells = _summing(self.row_cell), _summing(self.cell_group)
        self.rows_of_cell = np.bincount(self.row_cell)

    def __len__(self) -> int:
        return len(self.owner)

    def split(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of the outer part and of the (G, m) inner part."""
        return u[: self.outer], u[self.outer :].reshape(self.groups, -1)

    def joined(self, outer: np.ndarray | float, inner: np.ndarray | float) -> np.ndarray:
        return np.r_[np.broadcast_to(outer, self.outer), np.broadcast_to(inner, (self.groups, len(self.inner))).ravel()]

    def places(self, parameter: int) -> Indices:
        """Where its value for each label stands in u."""
        return np.unique(self.index[:, parameter])

    def by_cell(self, rows: Array) -> Array:
        """(n, ...) to sums over each cell."""
        return (self._cell_rows @ rows.reshape(len(rows), -1)).reshape(-1, *rows.shape[1:])

    def by_group(self, cells: Array) -> Array:
        """(cells, ...) to sums over each inner group."""
        return (self._group_cells @ cells.reshape(len(cells), -1)).reshape(-1, *cells.shape[1:])

    def by_unknown(self, cells: Array) -> Array:
        """(cells, p) to sums over the cells that use each unknown."""
        return np.bincount(self.index.ravel(), cells.ravel(), len(self)).astype(float)

    def products(self, left: Array, right: Array) -> Array:
        """(n, q, a) and (n, q, b) to each cell's (a, b) sum of products."""
        columns = np.moveaxis(left, -1, 0)
        return np.stack([self.by_cell(np.einsum("nq,nqb->nb", each, right)) for each in columns], axis=1)

    def using(self, unknowns: Mask) -> Mask:
        """The cells that use any of these."""
        return np.asarray(unknowns[self.index].any(axis=1))

    def means(self, counted: Mask | None = None) -> Array:
        """(len(u), p): what turns u into typical values, from the `counted` unknowns of any that has some."""
        member = self.owner[:, None] == np.arange(len(self.shared))
        member[self.outer :, self.random] = False
        if counted is not None:
            member &= counted[:, None] | ~(counted @ member)
        return member / member.sum(axis=0)


def split_by_groups(problem: Problem) -> Problem:
    """The same problem, in which no trajectory has rows of two groups."""
    if problem.along is None:
        return problem
    own = [] if problem.group is None or problem.observable else [problem.group]
    return replace(problem, group=joint_codes([*(each.codes for each in problem.groupings), *own]))


def listed(column: str, labels: Sequence[str]) -> str:
    more = f" and {len(labels) - NAMED_GROUPS:,} more" * (len(labels) > NAMED_GROUPS)
    return f"{column} {', '.join(labels[:NAMED_GROUPS])}{more}"


def joint_codes(columns: list[Indices]) -> Indices:
    """Codes from 0 that are equal where those of all columns are."""
    return np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()


def _summing(codes: Indices) -> "scipy.sparse.csr_array":
    return scipy.sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
