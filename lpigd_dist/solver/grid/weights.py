"""The passes over rows on one grid. Its weights are computed once, in shards, for the degree and for its rival.

A gradient oracle's shards collapse to one weight a node. A simulator's are kept; under squared loss the rows that
share a window shrink to the triangular factor of [W y], which holds WᵀW and Wᵀy without squaring their rounding.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy import sparse

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.grid.layout import GridBlock, GridLayout
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured, Sums
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.surrogate.regression import upper_root
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.tuning import TUNING

# Rows are cheaper to keep than to factor, unless they outnumber their window's nodes by this much and have this many
# weights together.
WORTH_FACTORING, LEAST_FACTORED = 3, 4096


class GridWeights:
    """What both kinds of oracle share."""

    share = 1.0
    columns: Indices  # those with a weight in some row
    totals: Array  # (2, columns): their sums over the rows, for the degree and for its rival

    def __init__(self, setting: FitSetting, layout: GridLayout) -> None:
        self.setting, self.layout, self.exact = setting, layout, not len(layout.gridded)

    def for_trial(self, data: object) -> Self:
        """The same, since a grid's weights do not depend on the values."""
        return self

    def _at_rows(self, *tables: NodeTable) -> Iterator[tuple]:
        """GridShard by shard, the rows and each table's interpolated entries."""
        layout, own = self.layout, self.layout.own
        at_nodes = [(layout.spread(table), table.data.shape[1:]) for table in tables]
        for part in layout.cut(np.arange(len(own.rows))):
            lines, line = np.unique(own.row_line[part], return_inverse=True)
            weights = layout.block(lines).weights(layout.grid.degree)
            yield own.rows[part], *((weights @ dense).reshape(-1, *shape)[line] for dense, shape in at_nodes)

    def _add_up(self, parts: list[tuple[Indices, Array]]) -> None:
        columns, sums = (np.concatenate(column, axis=-1) for column in zip(*parts, strict=True))
        self.columns, slot = np.unique(columns, return_inverse=True)
        self.totals = np.array([np.bincount(slot, one_degree) for one_degree in sums])
        self.nodes = self.layout.nodes(self.columns)


class CollapsedWeights(GridWeights):
    """A gradient oracle's: an iteration is one dot product, however many rows there are."""

    def __init__(self, setting: FitSetting, layout: GridLayout) -> None:
        super().__init__(setting, layout)
        mass = np.bincount(layout.own.row_line).astype(float)
        self._blocks = [(layout.block(lines), mass[lines]) for lines in layout.cut(np.arange(len(mass)))]
        self._add_up(setting.shards.map(partial(_collapse, layout.degrees), self._blocks))
        self.near = False  # to the answer, where the scatter has to be up to date
        self._scatter: tuple[Array, Array] | None = None  # the gradients at the nodes, and the root that they gave
        self._iterations, self._scattered_at = 0, 0

    def gradient(self, values: NodeTable, version: int = 0) -> Array:
        """Version 1 is the rival degree's."""
        return self.totals[version] @ values[self.layout.lines(self.columns)]

    def rows(self, values: NodeTable) -> Iterator[tuple[Indices, Array]]:
        return self._at_rows(values)

    def scatter(self, values: NodeTable) -> Array:
        """It takes a pass over the rows, but it only sets the unit of distance, so an old one may serve."""
        self._iterations += 1
        gradients = values[self.layout.lines(self.columns)]
        due = self.near or self._iterations >= 4 * self._scattered_at  # Far from the answer, passes thin out.
        if self._scatter is None or (due and self._stale(gradients, *self._scatter)):
            work = partial(_scatter, self.layout.grid.degree, self.layout.spread(values))
            self._scatter = gradients, upper_root(np.vstack(self.setting.shards.map(work, self._blocks)))
            self._scattered_at = self._iterations
        return self._scatter[1]

    def _stale(self, gradients: Array, before: Array, root: Array) -> bool:
        lengths = np.linalg.norm(root, axis=0) + 1e-150
        whiten = np.linalg.inv(upper_root(np.vstack([root / lengths, 1e-8 * np.eye(len(lengths))]))) / lengths[:, None]
        change = np.sqrt(np.abs(self.totals[0]))[:, None] * (gradients - before) @ whiten
        return bool(np.abs(change).max() > 1 or np.linalg.norm(change, axis=0).max() > TUNING.scale_drift)


def _collapse(degrees: tuple[int, int], piece: tuple[GridBlock, Array]) -> tuple[Indices, Array]:
    return _column_sums([piece[0].weights(degree) for degree in degrees], piece[1])


def _column_sums(weights: list[sparse.csr_array], mass: Array) -> tuple[Indices, Array]:
    used = np.zeros(weights[0].shape[1], bool)
    for matrix in weights:
        used[matrix.indices] = True
    return np.flatnonzero(used), np.array([(mass @ matrix)[used] for matrix in weights])


def _scatter(degree: int, gradients: Array, piece: tuple[GridBlock, Array]) -> Array:
    return upper_root(np.sqrt(piece[1])[:, None] * (piece[0].weights(degree) @ gradients))


@dataclass(frozen=True)
class GridShard:
    versions: list[tuple[sparse.csr_array, Measured]]  # for the degree and for its rival
    column_sums: tuple[Indices, Array]
    factored: tuple[int, Array] | None  # the rows that were there before factoring, and their (q,) Σ 1 / sigma²


class KeptWeights(GridWeights):
    """A simulator's."""

    def __init__(self, setting: FitSetting, layout: GridLayout, measured: Measured) -> None:
        super().__init__(setting, layout)
        own, everything = layout.own, layout.block(layout.own.row_line)
        by_window = np.argsort(_windows(everything), kind="stable")
        blocks = [(layout.block(own.row_line[at]), measured.take(own.rows[at])) for at in layout.cut(by_window)]
        squared = setting.method.loss == "squared" and measured.side is None
        self._shards = setting.shards.keep(partial(_shard, layout.degrees, squared), blocks)
        self._add_up(self._shards.map(lambda shard: shard.column_sums))

    def reduce(
        self, values: NodeTable, columns: NodeTable, likelihood: Likelihood, move: Array | None = None, version: int = 0
    ) -> Sums:
        """Version 1 is the rival degree's."""
        if move is not None:
            values = NodeTable(columns.lines, values[columns.lines] + columns.data[..., : len(move)] @ move)
        at_nodes = np.hstack([self.layout.spread(values), self.layout.spread(columns)])
        return replace(Sums.total(self._shards.map(partial(_reduce, version, at_nodes, likelihood))), detail=likelihood)

    def rows(self, values: NodeTable, jacobians: NodeTable) -> Iterator[tuple[Indices, Array, Array]]:
        return self._at_rows(values, jacobians)


def _windows(block: GridBlock) -> Indices:
    """(k,): the same number for lines whose windows start at the same column."""
    return block.offset + block.stride * block.grid.corners(block.unit)


def _shard(degrees: tuple[int, int], squared: bool, piece: tuple[GridBlock, Measured]) -> GridShard:
    block, measured = piece
    weights, root = [block.weights(degree) for degree in degrees], measured.root
    sums = _column_sums(weights, np.ones(len(root)))
    # Outputs can share one factor only if their sigmas are in the same proportion in every row.
    if not (squared and root.all() and np.allclose(root * root[0, 0], root[:, :1] * root[0], rtol=1e-13, atol=0)):
        return GridShard([(matrix, measured) for matrix in weights], sums, None)
    windows = _windows(block)
    return GridShard(
        [_factored(matrix, measured, windows) for matrix in weights], sums, (len(root), np.sum(root**2, axis=0))
    )


def _factored(weights: sparse.csr_array, measured: Measured, windows: Indices) -> tuple[sparse.csr_array, Measured]:
    """Fewer rows with the same sum of squares, whatever the values at the nodes. `windows` is sorted."""
    _, starts, counts = np.unique(windows, return_index=True, return_counts=True)
    window = np.diff(weights.indptr).max()
    crowded = counts > max(WORTH_FACTORING * window, LEAST_FACTORED / window)
    left = np.repeat(~crowded, counts)
    matrices, parts = [weights[left]], [measured.take(np.flatnonzero(left))]
    for start, stop in zip(starts[crowded], (starts + counts)[crowded], strict=True):
        rows, root = weights[start:stop], measured.root[start:stop]
        columns = np.flatnonzero(np.bincount(rows.indices - rows.indices.min())) + rows.indices.min()
        factor = upper_root(np.hstack([rows[:, columns].toarray(), measured.y[start:stop]]) * root[:, :1] / root[0, 0])
        local = sparse.csr_array(factor[:, : len(columns)])
        matrices.append(
            sparse.csr_array((local.data, columns[local.indices], local.indptr), (len(factor), weights.shape[1]))
        )
        parts.append(Measured(factor[:, len(columns) :], np.tile(root[0], (len(factor), 1))))
    joined = Measured(np.vstack([part.y for part in parts]), np.vstack([part.root for part in parts]))
    return sparse.vstack(matrices, format="csr"), joined


def _reduce(version: int, at_nodes: Array, likelihood: Likelihood, shard: GridShard) -> Sums:
    weights, measured = shard.versions[version]
    k, q = measured.y.shape
    at_rows = weights @ at_nodes
    terms, tally = likelihood.rows(measured, at_rows[:, :q])
    if shard.factored:
        count, weight = np.full(q, shard.factored[0]), shard.factored[1] / likelihood.scale**2
        tally = replace(tally, count=count, inliers=count, weight=weight, curvature=weight)
    return Sums.of(at_rows[:, q:].reshape(k, q, -1), terms.slope, terms.weight, tally)
