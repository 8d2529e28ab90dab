"""One cell: its nodes, its regression, the error that it may hide, and the nodes that would remove most of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.basis import Factored
from lpigd_dist.interpolation.region import STEPS, Region
from lpigd_dist.interpolation.regression import Regression, regress, unlearnt, usual_decay

REFIT_CHANGE = 2.0  # the values' roughness may change by this factor before the decay is learnt again
UPSET = 10.0  # and by this factor at a trial step
STUCK = 100.0  # a roughness at which the decay is suspected of being far too fast
RESHAPE_GROWTH = 1.35  # frames and cuts are tried again when the nodes have grown by this factor
CUT_PRICE = 2.0  # log-likelihood that a cut has to earn
SETTLED_FRAME = 220  # nodes, beyond which other frames cost more to try than they find
LOST_FREEDOM = 2.0  # fitting the decay makes a few nodes look smoother than the function is
MOST_SURPRISE = 3.0  # a larger miss has already reshaped the decay
SKETCH = 12  # random sums over the sample that stand for the mean squared error while nodes are picked


@dataclass(frozen=True, eq=False)
class Cell:
    region: Region
    nodes: Indices
    regression: Regression
    roughness: float = 0.0  # innovations over spread, when the decay was learnt
    shaped_at: int = 0  # the number of nodes when frames and cuts were last tried
    surprise: float = 1.0  # how far the newest nodes' values missed their prediction, in its own standard deviations
    kept_terms: dict[tuple[int, int], Factored] = field(default_factory=dict)  # by shard

    @cached_property
    def candidate_doubt(self) -> Array:
        """(candidates, terms + nodes): carries white noise to the error at each candidate."""
        return self.regression.basis(self.region.outline).T @ self.regression.doubt

    @cached_property
    def candidate_variance(self) -> Array:
        return np.einsum("ij,ij->i", self.candidate_doubt, self.candidate_doubt)

    def amplitudes(self, values: Array) -> Array:
        """Innovations, scaled so that their sum of squares is the variance of the white noise behind the error."""
        freedom = max(len(values) - 1 - LOST_FREEDOM, 0.5)
        return self.regression.innovations(values) * (min(self.surprise, MOST_SURPRISE) / np.sqrt(freedom))

    def misses(self, new: Indices, values: Array) -> tuple[Array, Array]:
        """At each new site, the squared miss and what was expected. `values` are those of the nodes, then of `new`."""
        known, terms = values[: len(self.nodes)], self.regression.basis(self.region.sites.coordinates(new)).T
        missed = np.sum((terms @ self.regression.coefficients(known) - values[len(self.nodes) :]) ** 2, axis=1)
        variance = np.sum((terms @ self.regression.doubt) ** 2, axis=1) + self.regression.white**2
        size = np.sum(self.regression.innovations(known) ** 2) / max(len(known) - 1 - LOST_FREEDOM, 0.5)
        return missed, variance * size + 1e-26 * np.sum(values**2) / len(values) + 1e-300


def first_cell(region: Region, planned: int) -> Cell:
    """A cell with its most central site as its node, the usual decay, and terms enough to pick `planned` nodes."""
    frame = region.first_frame()
    u = frame(region.outline)
    centre = np.sum((u - np.median(u, axis=0)) ** 2, axis=1).argmin(keepdims=True)
    regression = unlearnt(frame, region.outline[centre], planned)
    return Cell(region, region.candidates[centre], regression)


def least_nodes(region: Region) -> int:
    """Enough for a plane and a little curvature."""
    return min(region.dimension, 8) + 3


def relearned(cell: Cell, nodes: Indices, values: Array, noise: float, surprise: float) -> list[Cell]:
    """The cell on these nodes, or the cells that it is cut into. `values` is (nodes, columns)."""
    region, before = cell.region, cell.regression
    if len(nodes) == len(cell.nodes) and cell.roughness:
        change = _roughness(before, values) / cell.roughness
        if 1 / REFIT_CHANGE < change < REFIT_CHANGE:
            return [cell]
    x = region.sites.coordinates(nodes)
    regression = _regress_from(before, x, values, noise)
    most, shaped_at = region.most_nodes, cell.shaped_at
    if np.ptp(values, axis=0).any() and (
        len(nodes) >= min(RESHAPE_GROWTH * shaped_at, most + 1) or (surprise > 10 and len(nodes) > shaped_at)
    ):
        if shaped_at <= SETTLED_FRAME:
            regression = region.reframed(regression, x, values, noise)
        shaped_at = len(nodes)
        gain, axis, position = region.best_cut(regression, x, values, noise, least_nodes(region))
        if gain > CUT_PRICE or (len(nodes) > most and np.isfinite(gain)):
            return _halves(Cell(region, nodes, regression), axis, position, values, noise, surprise, gain > CUT_PRICE)
    return [Cell(region, nodes, regression, _roughness(regression, values), shaped_at, surprise)]


def adapted(cell: Cell, values: Array, noise: float) -> Cell:
    """The cell, with its decay learnt again if these values are far rougher than those that it knows."""
    if _roughness(cell.regression, values) <= UPSET * cell.roughness:
        return cell
    x, before = cell.region.sites.coordinates(cell.nodes), cell.regression
    return Cell(cell.region, cell.nodes, _regress_from(before, x, values, noise))


def _regress_from(before: Regression, x: Array, values: Array, noise: float) -> Regression:
    """From the last decay, or from the usual one if the values have become too rough for that."""
    frame = before.basis.frame
    found = regress(frame, x, values, noise, before.decay, STEPS)
    if _roughness(found, values) < STUCK:
        return found
    return min(found, regress(frame, x, values, noise, usual_decay(frame), STEPS), key=lambda fit: fit.misfit)


def _halves(
    cell: Cell, axis: int, position: float, values: Array, noise: float, surprise: float, earned: bool
) -> list[Cell]:
    region, frame = cell.region, cell.regression.basis.frame
    below = frame(region.x)[:, axis] < position
    halves = []
    for side in (below, ~below):
        part = Region(region.sites, region.members[side])
        inside = side[np.searchsorted(region.members, cell.nodes)]
        x = region.sites.coordinates(cell.nodes[inside])
        start = regress(frame.around(part.x), x, values[inside], noise, cell.regression.decay, 0)
        halves += relearned(
            Cell(part, cell.nodes[inside], start, shaped_at=0 if earned else int(inside.sum())),
            cell.nodes[inside],
            values[inside],
            noise,
            surprise,
        )
    return halves


def _roughness(regression: Regression, values: Array) -> float:
    return float(np.linalg.norm(regression.innovations(values)) / (np.linalg.norm(values.std(axis=0)) + 1e-300))


@dataclass(frozen=True)
class Stake:
    """What a cell's error costs: |goalᵀ (error of the coefficients)|² + exposure × (mean squared error at a site)."""

    cell: Cell
    goal: Array  # (terms, any)
    exposure: float

    @classmethod
    def pointwise(cls, cell: Cell, exposure: float) -> "Stake":
        return cls(cell, np.zeros((len(cell.regression.basis), 1)), exposure)

    def scaled(self, factor: float) -> "Stake":
        """For an error this many times as large."""
        return Stake(self.cell, self.goal * factor, self.exposure * factor**2)

    def exposed(self, factor: float) -> "Stake":
        return Stake(self.cell, self.goal, self.exposure * factor)

    @property
    def sites_a_node(self) -> float:
        return len(self.cell.region) / len(self.cell.nodes)

    @cached_property
    def _reach(self) -> Array:
        reach = self.cell.regression.doubt.T @ self.goal
        if reach.shape[1] > SKETCH:
            left, sizes, _ = np.linalg.svd(reach, full_matrices=False)
            reach = left[:, :SKETCH] * sizes[:SKETCH] * (np.linalg.norm(sizes) / (np.linalg.norm(sizes[:SKETCH]) or 1))
        return reach

    @cached_property
    def mean_variance(self) -> float:
        cell = self.cell
        unseen = 1 - len(cell.nodes) / len(cell.region)
        return float(cell.candidate_variance[: cell.region.sampled].mean() + unseen * cell.regression.white**2)

    @cached_property
    def cost(self) -> float:
        return float(np.sum((self.cell.regression.doubt.T @ self.goal) ** 2)) + self.exposure * self.mean_variance

    def picks(self, taken: Indices, bonus: Array | float, rng: np.random.Generator) -> Iterator[tuple[float, int]]:
        """Further nodes with the cost that each removes: those already `taken`, then the best, one by one.

        This is a pivoted Cholesky factorisation of the error's covariance over the candidates.
        """
        cell, white = self.cell, self.cell.regression.white**2
        doubt, variance, candidates = cell.candidate_doubt, cell.candidate_variance.copy(), cell.region.candidates
        sample = doubt[: cell.region.sampled]
        sketch = sample.T @ rng.choice([-1.0, 1.0], (len(sample), SKETCH))
        covariance = doubt @ np.hstack([self._reach, sketch * np.sqrt(self.exposure / (len(sample) * SKETCH))])
        unused = ~np.isin(candidates, cell.nodes)
        forced = list(np.flatnonzero(np.isin(candidates, taken)))
        factors = np.zeros((0, len(candidates)))
        blur = 1e-13 * variance.max() + white
        while unused.any():
            gains = np.einsum("ij,ij->i", covariance, covariance) / (np.maximum(variance, 0) + blur)
            merit = gains * bonus if gains.any() else variance
            pick = forced.pop() if forced else int(np.where(unused, merit, -np.inf).argmax())
            yield float(gains[pick]), int(candidates[pick])
            pivot = np.sqrt(max(variance[pick], 0) + blur)
            factor = (doubt @ doubt[pick] - factors[:, pick] @ factors) / pivot
            covariance -= np.outer(factor, covariance[pick] / pivot)
            variance -= factor**2
            factors, unused[pick] = np.vstack([factors, factor]), False
