"""Several numbers as functions of z, by the regression that also interpolates across the inputs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.surrogate.basis import MAX_DEGREE, input_frame
from lpigd_dist.solver.surrogate.regression import Regression, regress, usual_decay
from lpigd_dist.solver.surrogate.sites import EMPTY
from lpigd_dist.solver.tuning import TUNING
from lpigd_dist.solver.uncertainty.tuning import TRUSTED, WIDE_RATIO

SETTLED_POINTS = 200  # With more points, other coordinates cost more to try than they find.
SKETCH = 12  # This many random errors of the coefficients stand for their variance where it has to be quick.


@dataclass(frozen=True)
class Coordinates:
    """What a regression's axes are made from."""

    knees: tuple[float, ...]  # Where this is not 0 the coordinate is asinh(z / knee), a logarithm that passes 0.
    turned: bool = True  # The axes are the points' principal ones.

    def __call__(self, z: Array) -> Array:
        knees = np.array(self.knees)
        return np.where(knees > 0, np.arcsinh(z / np.where(knees > 0, knees, 1.0)), z) if knees.any() else z


@dataclass(frozen=True)
class Response:
    coordinates: Coordinates
    regression: Regression
    values: Array  # (points, columns)

    @classmethod
    def learn(cls, points: Array, values: Array, knees: Array, before: "Response | None") -> "Response":
        """In the coordinates that explain the values best. A parameter with a knee may be taken in logarithms."""

        def attempt(coordinates: Coordinates, decay: Array | None) -> Response:
            v = coordinates(points)
            frame = input_frame(v, np.full(v.shape[1], MAX_DEGREE), EMPTY)
            frame = frame.turned(np.atleast_2d(np.cov(frame(v).T)), v) if coordinates.turned else frame
            decay = usual_decay(frame) if decay is None else decay
            return cls(coordinates, regress(frame, v, values, 0.0, decay, TUNING.scoring_steps), values)

        def better(*responses: Response) -> Response:
            return min(responses, key=lambda each: each.regression.misfit)

        best = attempt(
            before.coordinates if before else Coordinates((0.0,) * len(knees)),
            None if before is None else before.regression.decay,
        )
        if len(points) > SETTLED_POINTS:
            return best
        best = better(best, attempt(Coordinates(best.coordinates.knees, not best.coordinates.turned), None))
        wide = (knees > 0) & (np.ptp(points, axis=0) > (WIDE_RATIO - 1) * np.abs(points).min(axis=0))
        flips = [*np.eye(len(knees), dtype=bool)[wide], *([wide] if wide.sum() > 1 else [])]
        for flip in flips:
            now = np.array(best.coordinates.knees)
            flipped = tuple(np.where(flip, np.where(now > 0, 0.0, knees), now).tolist())
            best = better(best, attempt(Coordinates(flipped, best.coordinates.turned), best.regression.decay))
        return best

    def place(self, z: Array) -> Array:
        """(k, p) places in the frame, where the points fill [-1, 1]."""
        return self.regression.basis.frame(self.coordinates(z))

    def terms(self, place: Array) -> Array:
        """(k, terms)"""
        return self.regression.basis.on_cube(np.clip(place, -2 * TRUSTED, 2 * TRUSTED)).T

    @cached_property
    def coefficients(self) -> Array:
        return self.regression.coefficients(self.values)

    @cached_property
    def amplitudes(self) -> Array:
        """(points, columns): a root of the covariance between the columns' errors, at a `variance` of 1."""
        return self.regression.innovations(self.values) / np.sqrt(max(len(self.values) - 1 - TUNING.lost_freedom, 0.5))

    @cached_property
    def sketch(self) -> Array:
        """(terms, SKETCH): the terms times this have a squared norm of about the whole squared error."""
        root = self.regression.error_root
        noise = np.random.default_rng(0).normal(size=(root.shape[1], SKETCH))
        return root @ noise * np.sqrt(np.sum(self.amplitudes**2) / SKETCH)

    def error_root(self, z: Array) -> Array:
        """(k, any): what carries white noise to the error at these points."""
        return self.terms(self.place(z)) @ self.regression.error_root

    def picks(self, z: Array, merit: Array, count: int) -> Indices:
        """The points of most merit, where each takes from the others what it tells of them: a pivoted Cholesky."""
        root, chosen = self.error_root(z), []
        root /= np.linalg.norm(root, axis=1, keepdims=True) + 1e-300
        for _ in range(min(count, len(z))):
            chosen.append(pick := int(np.argmax(merit * np.einsum("ij,ij->i", root, root))))
            root -= np.outer(root @ root[pick], root[pick]) / (root[pick] @ root[pick] + 1e-300)
        return np.unique(chosen)
