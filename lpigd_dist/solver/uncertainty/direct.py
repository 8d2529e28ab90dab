"""The end of a profile, found with calls alone, for where one regression cannot cover all that the data allows.

This is sequential quadratic programming with a Gauss-Newton model in a trust region. A fresh Jacobian costs p points,
so Broyden's update lets each serve for several steps.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from lpigd_dist.calls import Array
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.uncertainty.design import Design

# Lengths are shares of the range that the parameters have been called over. Rises are shares of the threshold.
DIFFERENCE = 0.005  # This is long against a solver's noise.
FIRST_RADIUS = 0.2
SETTLED = 0.005  # A fresh Jacobian that promises no more has found the end.
OVERSHOOT = 0.2  # A step may rise this far above the threshold, since the next one comes back.
GOOD_MISS = 0.05  # The radius grows while the model misses by less, and shrinks once it misses by three times that.
MOST_JACOBIANS = 10
STEPS = 4  # A Jacobian serves for this many.

Model = tuple[Array, Callable[[Array], Array]]  # This is a point, and the criterion at (k, p) moves from it.


@dataclass
class DirectSearch:
    """Maximise side × z[index], with the criterion at most `top`. `called` gains each (z, criterion)."""

    design: Design
    index: int
    side: int
    top: float
    threshold: float
    called: list[tuple[Array, float]]

    def run(self) -> Asking[tuple[Array, float]]:
        """The end, and how far it may be off in z[index]."""
        design, self._span = self.design, np.ptp(self.design.surface.points, axis=0)
        limit, (z, value) = design.far[(self.side + 1) // 2, self.index], self._farthest()
        radius, left = FIRST_RADIUS, np.inf
        for _ in range(MOST_JACOBIANS):
            if (best := self._farthest()[0])[self.index] == limit:
                return best, 0.0
            steps = DIFFERENCE * self._span * np.where(z - design.far[0] < design.far[1] - z, 1, -1)
            points, accepted = [z, *map(design.space.snapped, z + np.diag(steps))], list[bool]()
            if not (yield from design.works(points[1:])):
                break
            model = self._model(points, accepted)
            # The gain is judged over a fair distance, or a small radius would pass for an end.
            left = abs(self._step(model, max(radius, FIRST_RADIUS))[0] - z)[self.index]
            if left < SETTLED * self._span[self.index] and z[self.index] != limit:
                break
            for _ in range(STEPS):
                trial, expected = self._step(model, radius)
                length = np.abs((trial - z) / self._span).max()
                if length < DIFFERENCE / 10 or not (yield from design.works([trial])):
                    radius = max(length / 3, DIFFERENCE)
                    break
                self.called.append((trial, found := design.criterion_at(trial)))
                if trial[self.index] == limit and found <= self.top:
                    return trial, 0.0
                miss = (found - expected) / self.threshold
                radius = length / 2 if miss > 3 * GOOD_MISS else max(radius, 2 * length * (abs(miss) < GOOD_MISS))
                points.append(trial)
                accepted.append(
                    found <= max(self.top + OVERSHOOT * self.threshold * min(length / FIRST_RADIUS, 1), value)
                )
                z, value = (trial, found) if accepted[-1] else (z, value)
                model = self._model(points, accepted)
        best = self._farthest()[0]
        if self.side * (best - z)[self.index] > left:  # Another end's search has come further.
            return best, 0.0 if best[self.index] == limit else np.inf
        return z, float(left)

    def _farthest(self) -> tuple[Array, float]:
        return max(
            (each for each in self.called if each[1] <= self.top), key=lambda each: self.side * each[0][self.index]
        )

    def _model(self, points: list[Array], accepted: list[bool]) -> Model:
        """From a point, its p differences, and the steps since."""
        deviance, p = self.design.deviance_at(points), len(self._span)
        u, columns = np.array(points) / self._span, deviance.columns[1:]
        jacobian, at = np.linalg.lstsq(u[1 : p + 1] - u[0], columns[1 : p + 1] - columns[0])[0], 0
        for index, is_accepted in enumerate(accepted, p + 1):
            move = u[index] - u[at]
            jacobian = jacobian + np.outer(move, columns[index] - columns[at] - move @ jacobian) / (move @ move)
            at = index if is_accepted else at

        def criterion(moves: Array) -> Array:
            return self.design.criterion(deviance, columns[at] + moves @ jacobian, points[at] + moves * self._span)

        return points[at], criterion

    def _step(self, model: Model, radius: float) -> tuple[Array, float]:
        """The model's end within the radius, or its lowest point there if that is too high. Also its value."""
        (z, criterion), far, p = model, self.design.far, len(self._span)
        bounds, aim = np.clip((far - z) / self._span, -radius, radius).T, -self.side * np.eye(p)[self.index]

        def spare(move: Array) -> float:
            return float(self.top - criterion(move[None])[0]) / self.threshold

        move = scipy.optimize.minimize(lambda u: -spare(u), np.zeros(p), method="SLSQP", bounds=bounds).x
        if spare(move) > 0:
            # Among equally far points the lowest is taken, which at a bound leaves the model room to be wrong.
            move = scipy.optimize.minimize(
                lambda u: aim @ u - SETTLED * spare(u),
                move,
                method="SLSQP",
                bounds=bounds,
                constraints={"type": "ineq", "fun": spare},
                options={"ftol": 1e-8},
            ).x
        trial = z + move * self._span
        for limit in far:
            trial = np.where(np.abs(trial - limit) < 1e-6 * self._span, limit, trial)
        return self.design.space.snapped(np.clip(trial, *far)), float(criterion(move[None])[0])
