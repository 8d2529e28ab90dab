"""Greedy refinement: the next node is the one that removes the most error for its calls."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.surrogate.cell import Cell
from lpigd_dist.solver.surrogate.sites import EMPTY
from lpigd_dist.solver.tuning import TUNING

SKETCH = 12  # This many random sums over a cell's sample stand for its mean squared error while nodes are picked.


@dataclass
class PendingCell:
    """A cell, with the nodes that it has asked for and not yet learnt from."""

    cell: Cell
    validated: bool = False
    sharp: bool = False  # The oracle has kinks or jumps.
    pending: Indices = field(default_factory=lambda: EMPTY)

    @property
    def nearly_all(self) -> bool:
        """Whether it had better take all its sites. Beside a kink any row may matter, so that comes sooner."""
        share = TUNING.nearly_all / (2 if self.sharp else 1)
        return len(self.cell.nodes) + len(self.pending) >= share * len(self.cell.region)

    def add(self, ids: Sequence[int] | Indices) -> None:
        new = {*self.pending.tolist(), *map(int, ids)}.difference(self.cell.nodes.tolist())
        self.pending = np.array(sorted(new), np.intp)


@dataclass(frozen=True)
class Indicator:
    """A cell's error indicator: |goalᵀ (error of the coefficients)|² + exposure × (mean squared error at a site)."""

    cell: Cell
    goal: Array  # (terms, any)
    exposure: float

    @classmethod
    def pointwise(cls, cell: Cell, exposure: float) -> "Indicator":
        return cls(cell, np.zeros((len(cell.regression.basis), 1)), exposure)

    def scaled(self, factor: float) -> "Indicator":
        """For an error this many times as large."""
        return Indicator(self.cell, self.goal * factor, self.exposure * factor**2)

    def exposed(self, factor: float) -> "Indicator":
        return Indicator(self.cell, self.goal, self.exposure * factor)

    @cached_property
    def mean_variance(self) -> float:
        cell = self.cell
        unseen = 1 - len(cell.nodes) / len(cell.region)
        return float(cell.candidate_variance[: cell.region.sampled].mean() + unseen * cell.regression.white**2)

    @cached_property
    def variance(self) -> float:
        return float(np.sum((self.cell.regression.error_root.T @ self.goal) ** 2)) + self.exposure * self.mean_variance

    def picks(self, taken: Indices, bonus: Array | float, rng: np.random.Generator) -> Iterator[tuple[float, int]]:
        """Further nodes, each with the variance that it removes: those already `taken`, then the best, one by one.

        This is a pivoted Cholesky factorisation of the error's covariance over the candidates.
        """
        cell, candidates = self.cell, self.cell.region.candidates
        root, variance = cell.candidate_error_root, cell.candidate_variance.copy()
        sample = root[: cell.region.sampled]
        sketch = sample.T @ rng.choice([-1.0, 1.0], (len(sample), SKETCH))
        covariance = root @ np.hstack(
            [self._goal_root(), sketch * np.sqrt(abs(self.exposure) / (len(sample) * SKETCH))]
        )
        unused = ~np.isin(candidates, cell.nodes)
        forced = list(np.flatnonzero(np.isin(candidates, taken)))
        factors = np.zeros((0, len(candidates)))
        nugget = 1e-13 * variance.max() + cell.regression.white**2
        while unused.any():
            gains = np.einsum("ij,ij->i", covariance, covariance) / (np.maximum(variance, 0) + nugget)
            merit = gains * bonus if gains.any() else variance
            pick = forced.pop() if forced else int(np.where(unused, merit, -np.inf).argmax())
            yield float(gains[pick]), int(candidates[pick])
            pivot = np.sqrt(max(variance[pick], 0) + nugget)
            factor = (root @ root[pick] - factors[:, pick] @ factors) / pivot
            covariance -= np.outer(factor, covariance[pick] / pivot)
            variance -= factor**2
            factors, unused[pick] = np.vstack([factors, factor]), False

    def _goal_root(self) -> Array:
        """What carries white noise to the error of the goal, cut down to its leading directions."""
        root = self.cell.regression.error_root.T @ self.goal
        if root.shape[1] <= SKETCH:
            return root
        left, sizes, _ = np.linalg.svd(root, full_matrices=False)
        return left[:, :SKETCH] * sizes[:SKETCH] * (np.linalg.norm(sizes) / (np.linalg.norm(sizes[:SKETCH]) or 1))


@dataclass
class Candidates:
    """The nodes that one cell could take next."""

    target: PendingCell
    picks: Iterator[tuple[float, int]]
    variance: float  # This is what the cell still adds to the squared error.
    calls: float  # One node costs this many.
    room: int  # The cell grows by no more before it learns again, since its picks rest on what it has learnt.


def refine_greedily(cells: Sequence[Candidates], allowed: float, eagerness: float) -> None:
    """Add the nodes that remove most variance for their calls, until the variance that is left is `allowed`.

    Once a cell has no room for a good node, far worse ones elsewhere wait for the next round, unless workers are idle.
    """
    excess, least = sum(each.variance for each in cells) - allowed, 0.0
    # A cell's whole variance bounds its first gain, so most cells never start to pick.
    queue: list[tuple[float, int, int | None]] = [(-c.variance / c.calls, index, None) for index, c in enumerate(cells)]
    heapq.heapify(queue)
    while queue and excess > 0 and -queue[0][0] >= least:
        rate, index, site = heapq.heappop(queue)
        each = cells[index]
        if site is not None:
            if len(each.target.pending) >= each.room and site not in each.target.pending:
                least = max(least, -rate / TUNING.deferred_gain ** (1 + 2 * eagerness))
                continue
            each.target.add([site])
            removed = each.variance if each.target.nearly_all else min(-rate * each.calls, each.variance)
            each.variance, excess = each.variance - removed, excess - removed
        if not each.target.nearly_all and (pick := next(each.picks, None)):
            heapq.heappush(queue, (-pick[0] / each.calls, index, pick[1]))
