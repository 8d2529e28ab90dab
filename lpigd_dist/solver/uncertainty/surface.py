"""The surrogate of the loss as a function of z, with its error. It takes no pass over the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from lpigd_dist.calls import Array
from lpigd_dist.solver.inference.log_likelihood import rescaling
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.uncertainty.deviance import Deviance
from lpigd_dist.solver.uncertainty.response import Response
from lpigd_dist.solver.uncertainty.tuning import TRUSTED

WALL = 50.0  # This rise keeps every profile and every draw out.
WALL_SHARE = 0.6  # Around a point that failed, the wall reaches this share of the way to the nearest good one.


@dataclass(frozen=True)
class Criterion:
    """Minus the logarithm of likelihood times prior, from the columns of a `Deviance`.

    An estimated noise is eliminated, which leaves (n / 2) log SSE for each scale. A posterior integrates it out, with
    n as the measurements. A profile has n as the degrees of freedom, for that puts its minimum at the fit's.
    """

    space: Space
    dispersion: float
    lost: Array | None  # (scales,): what n lacks of the count. It is None where the scale is held.
    borrowed: Array  # (scales,): a scale with hardly a measurement of its own has so many more at the fit's value.

    def __call__(self, deviance: Deviance, columns: Array, z: Array) -> Array:
        loss, squares = deviance.changes(columns)
        misses = (z - self.space.prior_mean) @ self.space.prior_rows.T
        total = loss.sum(axis=1) / self.dispersion + np.sum(misses**2, axis=1) / 2
        if self.lost is None:
            return total
        count = np.maximum(deviance.count - self.lost + self.borrowed, 1.0)
        # A regression that is far off may give a sum of squares below zero.
        excess = np.minimum(squares + 0.999 * deviance.squares, 0.0)
        mean_square = (deviance.squares + self.borrowed + squares - excess) / count
        return total - excess.sum(axis=1) / 2 + rescaling(mean_square, count)


@dataclass(frozen=True)
class Surface:
    criterion: Criterion
    deviance: Deviance
    response: Response
    points: Array  # (points, p), with the fit's answer first.
    walls: Array  # (any, p): points that failed, or whose outputs are wild.
    widening: float  # No interval is more times as wide as the plain one.

    @cached_property
    def observed(self) -> Array:
        """(points,): the criterion at the points themselves."""
        return self.criterion(self.deviance, self.response.values, self.points)

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """(k,) values of the criterion, and the penalties that keep a search to where it is known.

        A polynomial invents minima where it has no points. Its own squared error, which an expected sum of squares
        contains, fills them. Calls at the edge of what is left then push that edge out.
        """
        place = self.response.place(z)
        terms = self.response.terms(place)
        beyond = np.sum(np.maximum(np.abs(place) - TRUSTED, 0.0) ** 2, axis=1)
        if len(self.walls):
            centres, radii = self._wall_places
            beyond += np.sum(np.maximum(1 - scipy.spatial.distance.cdist(place, centres) / radii, 0.0) ** 2, axis=1)
        penalty = np.sum((terms @ self.response.sketch) ** 2, axis=1) / 2 + WALL * self.widening**2 * beyond
        return self.criterion(self.deviance, terms @ self.response.coefficients, z), penalty

    def cautious(self, z: Array) -> Array:
        return np.add(*self(z))

    def changes(self, z: Array) -> Array:
        """(k, any): the Δs."""
        return self.deviance.split(self._columns(z))[2]

    def deviation(self, z: Array) -> Array:
        """(k,): the standard deviation of the criterion's error, at a fresh call."""
        variance = np.sum(self.response.error_root(z) ** 2, axis=1) + self.response.regression.white**2
        return np.sqrt(variance * np.sum(self._sensitivity(z) ** 2, axis=1))

    def errors(self, z: Array, count: int, rng: np.random.Generator) -> Array:
        """(count, k): random errors of the criterion that the regression allows."""
        root, sensitivity = self.response.error_root(z), self._sensitivity(z)
        shape = root.shape[1], sensitivity.shape[1]
        return np.array([np.einsum("km,km->k", root @ rng.normal(size=shape), sensitivity) for _ in range(count)])

    def _columns(self, z: Array) -> Array:
        return self.response.terms(self.response.place(z)) @ self.response.coefficients

    def _sensitivity(self, z: Array) -> Array:
        """(k, any): errors δg and δΔ change the loss by δg + Δ·δΔ."""
        linear, _, delta = self.deviance.split(self._amplitudes)
        return linear.sum(axis=1) + self.changes(z) @ delta.T

    @cached_property
    def _amplitudes(self) -> Array:
        """Those of the response, in as few lines as carry them."""
        _, sizes, directions = np.linalg.svd(self.response.amplitudes, full_matrices=False)
        return (sizes[:, None] * directions)[sizes >= sizes[0] / 100]

    @cached_property
    def _wall_places(self) -> tuple[Array, Array]:
        centres = self.response.place(self.walls)
        nearest = scipy.spatial.distance.cdist(centres, self.response.place(self.points)).min(axis=1)
        return centres, WALL_SHARE * nearest + 1e-12
