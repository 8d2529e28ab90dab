"""One cell: its nodes, its regression, and when it is learnt again or cut in two."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.surrogate.basis import Factored, Frame
from lpigd_dist.solver.surrogate.region import Region
from lpigd_dist.solver.surrogate.regression import Regression, prior_regression, regress, usual_decay
from lpigd_dist.solver.tuning import TUNING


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
    def candidate_error_root(self) -> Array:
        """(candidates, terms + nodes): carries white noise to the error at each candidate."""
        return self.regression.basis(self.region.candidate_x).T @ self.regression.error_root

    @cached_property
    def candidate_variance(self) -> Array:
        return np.einsum("ij,ij->i", self.candidate_error_root, self.candidate_error_root)

    def amplitudes(self, values: Array) -> Array:
        """Innovations, scaled so that their sum of squares is the variance of the white noise behind the error."""
        freedom = max(len(values) - 1 - TUNING.lost_freedom, 0.5)
        return self.regression.innovations(values) * (min(self.surprise, TUNING.surprising) / np.sqrt(freedom))

    def misses(self, new: Indices, values: Array) -> tuple[Array, Array]:
        """At each new site, the squared miss and what was expected. `values` are those of the nodes, then of `new`."""
        known, terms = values[: len(self.nodes)], self.regression.basis(self.region.sites.coordinates(new)).T
        missed = np.sum((terms @ self.regression.coefficients(known) - values[len(self.nodes) :]) ** 2, axis=1)
        variance = np.sum((terms @ self.regression.error_root) ** 2, axis=1) + self.regression.white**2
        size = np.sum(self.regression.innovations(known) ** 2) / max(len(known) - 1 - TUNING.lost_freedom, 0.5)
        return missed, variance * size + 1e-26 * np.sum(values**2) / len(values) + 1e-300


def first_cell(region: Region, planned: int) -> Cell:
    """A cell with its most central site as its node, the usual decay, and terms enough to pick `planned` nodes."""
    frame = region.first_frame()
    u = frame(region.candidate_x)
    centre = np.sum((u - np.median(u, axis=0)) ** 2, axis=1).argmin(keepdims=True)
    regression = prior_regression(frame, region.candidate_x[centre], planned)
    return Cell(region, region.candidates[centre], regression)


def least_nodes(region: Region) -> int:
    """Enough for a plane and a little curvature."""
    return min(region.dimension, 8) + 3


def relearned(cell: Cell, nodes: Indices, values: Array, noise: float, surprise: float) -> list[Cell]:
    """The cell on these nodes, or the cells that it is cut into. `values` is (nodes, columns)."""
    region, before = cell.region, cell.regression
    if len(nodes) == len(cell.nodes) and cell.roughness:
        change = _roughness(before, values) / cell.roughness
        if 1 / TUNING.refit_change < change < TUNING.refit_change:
            return [cell]
    x = region.sites.coordinates(nodes)
    regression = _regress_from(before, x, values, noise)
    most, shaped_at = region.most_nodes, cell.shaped_at
    if np.ptp(values, axis=0).any() and (
        len(nodes) >= min(TUNING.reshape_growth * shaped_at, most + 1)
        or (surprise > TUNING.upset_change and len(nodes) > shaped_at)
    ):
        if level := region.odd_level(regression, x, values, noise):
            return _parts(
                Cell(region, nodes, regression), region.x[:, level[0]] == level[1], None, values, noise, surprise, True
            )
        if shaped_at <= TUNING.most_cell_nodes // 2:
            regression = region.reframed(regression, x, values, noise)
        shaped_at = len(nodes)
        gain, axis, position = region.best_cut(regression, x, values, noise, least_nodes(region))
        if gain > TUNING.shape_price or (len(nodes) > most and np.isfinite(gain)):
            frame = regression.basis.frame
            return _parts(
                Cell(region, nodes, regression),
                frame(region.x)[:, axis] < position,
                frame,
                values,
                noise,
                surprise,
                gain > TUNING.shape_price,
            )
    return [Cell(region, nodes, regression, _roughness(regression, values), shaped_at, surprise)]


def adapted(cell: Cell, values: Array, noise: float) -> Cell:
    """The cell, with its decay learnt again if these values are far rougher than those that it knows."""
    if _roughness(cell.regression, values) <= TUNING.upset_change * cell.roughness:
        return cell
    x, before = cell.region.sites.coordinates(cell.nodes), cell.regression
    return Cell(cell.region, cell.nodes, _regress_from(before, x, values, noise))


def _regress_from(before: Regression, x: Array, values: Array, noise: float) -> Regression:
    """From the last decay, or from the usual one if the values have become too rough for that."""
    frame = before.basis.frame
    found = regress(frame, x, values, noise, before.decay, TUNING.scoring_steps)
    if _roughness(found, values) < TUNING.upset_change**2:
        return found
    return min(
        found, regress(frame, x, values, noise, usual_decay(frame), TUNING.scoring_steps), key=lambda fit: fit.misfit
    )


def _parts(
    cell: Cell, first: Mask, frame: Frame | None, values: Array, noise: float, surprise: float, earned: bool
) -> list[Cell]:
    """The cells of the `first` members and of the others. Without a `frame` they learn their shapes anew."""
    region, parts = cell.region, []
    for side in (first, ~first):
        part, inside = Region(region.sites, region.members[side]), side[np.searchsorted(region.members, cell.nodes)]
        nodes, own = cell.nodes[inside], frame.around(part.x) if frame else part.plain_frame
        start = regress(
            own,
            region.sites.coordinates(nodes),
            values[inside],
            noise,
            cell.regression.decay if frame else usual_decay(own),
            0,
        )
        parts += relearned(
            Cell(part, nodes, start, shaped_at=0 if earned else len(nodes)), nodes, values[inside], noise, surprise
        )
    return parts


def _roughness(regression: Regression, values: Array) -> float:
    return float(np.linalg.norm(regression.innovations(values)) / (np.linalg.norm(values.std(axis=0)) + 1e-300))
