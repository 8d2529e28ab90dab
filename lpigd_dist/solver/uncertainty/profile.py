"""Profile likelihoods. An end of an interval is the farthest that a parameter goes while the criterion stays low:

    maximise ±z_i  subject to  criterion(z) ≤ its minimum + threshold.

The ends are found on the surrogate, called, and found again. An error e of the criterion moves an end by e over the
profile's slope there. An error γ of its gradient in the other parameters hides a fall of |γ|² / 2.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking, alongside
from lpigd_dist.solver.uncertainty.design import Design
from lpigd_dist.solver.uncertainty.direct import DirectSearch
from lpigd_dist.solver.uncertainty.tuning import INPUT_GOAL, PARAMETER_GOAL, TOLERANCE

MOST_ROUNDS = 60
PATIENCE = 4  # After this many rounds, ends that are within the tolerance are not improved further.
HOPELESS = 0.05  # If the typical end's error is then still this share of the threshold, the surrogate is given up.
CURVE_POINTS = 8  # This many are found on each side.
DIFFERENCE = 1e-4  # This is the step of the surrogate's own differences, in standard errors.
CONFIRMED = 0.15  # An end counts as called if it has since moved by less than this share of its distance.
LOWER = 0.125  # A minimum that is this much lower lies half a standard error away, which no tolerance explains.

Kind = Literal["closed", "bound", "open"]


@dataclass(frozen=True)
class End:
    index: int
    side: int  # This is -1 or 1.
    z: Array
    kind: Kind
    errors: tuple[float, float]  # They come from the parameters and the inputs, in the interval's standard errors.
    probe: Array | None  # A call here would tell most about the gradient, if that is the larger doubt.


@dataclass(frozen=True)
class Profiles:
    status: Literal["converged", "stalled", "running"]
    message: str
    ends: list[End]
    curves: dict[int, Array]  # (points, 2): z_i, and twice the criterion's rise over the widening squared.
    error: float
    lower: tuple[Array, float] | None  # This is a z that is better than the fit's, and its gain in log-likelihood.


class ProfileSearch:
    def __init__(self, design: Design, indices: Indices, level: float) -> None:
        self._design, self._indices, self._best = design, indices, design.z
        self._quantile = float(scipy.special.stdtrit(min(design.freedom, 1e9), (1 + level) / 2))
        squares, freedom = (self._quantile * design.model.widening) ** 2, design.freedom
        # With the noise eliminated, this is the F test.
        self._thresholds = squares / 2 if design.criterion.lost is None else freedom / 2 * np.log1p(squares / freedom)
        self.heights = 2 * self._thresholds / design.model.widening**2  # Each curve's interval ends there.
        self._ends: list[End] = []
        self._called: dict[tuple[int, int], float] = {}  # Each end was last called at this z_i.
        self._direct: list[tuple[Array, float]] = []  # Once the surrogate is given up, each call's z and criterion.
        self._status: Literal["converged", "stalled", "running"] = "running"

    def run(self) -> Asking[None]:
        design, goal = self._design, INPUT_GOAL
        yield from design.start()
        yield from design.refine(goal)
        for done in range(MOST_ROUNDS):
            self._locate()
            if done >= PATIENCE and self._is_hopeless:
                return (yield from self._follow_directly())
            # An oracle's noise sets a floor, below which further points do not bring the error.
            points = [] if done >= PATIENCE and self._is_within(0.9 * TOLERANCE) else self._wanted_points()
            if points and not design.is_spent:
                self._called |= {(end.index, end.side): end.z[end.index] for end in self._ends if self._is_due(end)}
                if len((yield from design.add(np.array(points)))[0]):
                    continue
            # A flat profile turns the same error of the criterion into a larger one of its end.
            worst = max(end.errors[1] for end in self._ends)
            goal = min(goal, design.input_error * INPUT_GOAL / worst) if worst > 1.3 * INPUT_GOAL else goal
            assessed = design.input_error  # New points can raise it, and the ends' errors with it.
            if not (yield from design.refine(goal)) and design.input_error <= 1.05 * assessed:
                break
        self._locate()
        self._status = "converged" if self._is_within(TOLERANCE) else "stalled"

    @property
    def _is_hopeless(self) -> bool:
        doubts = self._design.surface.deviation(np.array([end.z for end in self._ends]))
        shares = doubts / self._thresholds[[end.index for end in self._ends]]
        return bool(np.median(shares) > HOPELESS) and not self._design.failure

    def _follow_directly(self) -> Asking[None]:
        design = self._design
        yield from design.refine(INPUT_GOAL)
        called = list(zip(design.surface.points, design.surface.observed.tolist(), strict=True))
        self._best, self._floor = min(called, key=lambda each: each[1])
        sides = [(end.index, end.side) for end in self._ends]
        searches = (
            DirectSearch(design, index, side, self._floor + self._thresholds[index], self._thresholds[index], called)
            for index, side in sides
        )
        found = dict(zip(sides, (yield from alongside([each.run() for each in searches])), strict=True))
        self._ends, self._direct = [], called
        for (index, side), (z, left) in found.items():
            half, at = abs(z[index] - found[index, -side][0][index]) / 2 + 1e-300, ((side + 1) // 2, index)
            kind: Kind = "closed" if z[index] != design.far[at] else "open" if design.unbounded[at] else "bound"
            errors = self._quantile * min(left / half, 2.0), design.input_error * (kind == "closed")
            self._ends.append(End(index, side, z, kind, errors, None))
        self._status = "converged" if self._error <= TOLERANCE else "stalled"

    def unsure_ends(self, share: float) -> list[Array]:
        """The surrogate's present ends at which its error is at least this share of the threshold."""
        self._locate()
        unit = self._design.model.widening.min() ** 2
        return [
            end.z for end in self._ends if unit * self._doubt(end.z[None])[0] >= share * self._thresholds[end.index]
        ]

    def outcome(self) -> Profiles:
        """The best that is known so far."""
        if not self._ends:
            return Profiles("running", "", [], {}, np.inf, None)
        surface, share = self._design.surface, f"{self._error / self._quantile:.1%} of the interval's half-width"
        message = f"Every end is within an estimated {share}."
        if self._status != "converged":
            message = f"An end may be off by {share}" + f": {self._design.obstacle}" * (self._status == "stalled") + "."
        z, lowest = min(self._direct or zip(surface.points, surface.observed, strict=True), key=lambda each: each[1])
        lower = (z, gain) if (gain := float(surface.observed[0] - lowest)) > self._least_gain else None
        curve = self._lowest_calls if self._direct else self._curve
        curves = {int(index): curve(index) for index in self._indices}
        message += " The curves join the lowest calls, and may lie too high." * bool(self._direct)
        return Profiles(self._status, message, self._ends, curves, self._error, lower)

    @property
    def _error(self) -> float:
        return max(float(np.hypot(*end.errors)) for end in self._ends)

    @property
    def _least_gain(self) -> float:
        return LOWER * float(self._design.model.widening.min()) ** 2

    def _is_within(self, tolerance: float) -> bool:
        return all(map(self._is_confirmed, self._ends)) and self._error <= tolerance

    def _is_confirmed(self, end: End) -> bool:
        called, value = self._called.get((end.index, end.side), np.nan), end.z[end.index]
        return bool(
            abs(called - value) <= CONFIRMED * abs(value - self._best[end.index]) or value == self._design.z[end.index]
        )

    def _is_due(self, end: End) -> bool:
        return not self._is_confirmed(end) or (end.errors[0] > PARAMETER_GOAL and end.probe is None)

    def _wanted_points(self) -> list[Array]:
        surface, points = self._design.surface, [end.z for end in self._ends if self._is_due(end)]
        points += [
            end.probe
            for end in self._ends
            if end.errors[0] > PARAMETER_GOAL and end.probe is not None and (end.index, end.side) in self._called
        ]
        is_lower = self._floor < surface.observed.min() - self._least_gain / 2
        return points + [self._best] * bool(is_lower or self._doubt(self._best[None])[0] > PARAMETER_GOAL)

    def _locate(self) -> None:
        surface, before = self._design.surface, {(end.index, end.side): end.z for end in self._ends}
        self._best = self._minimum(surface.points[surface.observed.argmin()])
        self._floor = float(surface.cautious(self._best[None])[0])
        found: dict[tuple[int, int], Array] = {}
        for index in self._indices.tolist():
            for side in (-1, 1):
                known = np.vstack([self._best, surface.points, *found.values(), before.get((index, side), self._best)])
                found[index, side] = self._farthest(index, side, known)
        self._ends = [self._assessed(index, side, found) for index, side in found]

    def _farthest(self, index: int, side: int, known: Array) -> Array:
        """From the farthest known point that is low enough. Each new start has the axes of the place that it is at."""
        surface, top = self._design.surface, self._floor + self._thresholds[index]
        slack = 0.002 * self._thresholds[index]
        known = known[surface.cautious(known) <= top + slack]
        z, limit = known[np.argmax(side * known[:, index])], self._design.far[(side + 1) // 2, index]
        for _ in range(10):
            if z[index] == limit:
                return self._minimum(z, index)
            axes = self._axes(z)
            length = np.linalg.norm(axes[index])
            aim = -side * axes[index] / length
            found = self._solve(z, axes, lambda u, aim=aim: (aim @ u, aim), top)  # type: ignore[misc]
            found[index] = limit if abs(found[index] - limit) < 1e-6 * length else found[index]
            if not surface.cautious(found[None])[0] <= top + slack:
                found = self._minimum(found, index)
            for _ in range(12):
                if surface.cautious(found[None])[0] <= top + slack:
                    break
                found = self._minimum((z + found) / 2, index)
            else:
                break
            gain = side * (found[index] - z[index])
            z = found if gain > 0 else z
            if gain < 0.003 * length:
                break
        return z

    def _minimum(self, z: Array, held: int | None = None) -> Array:
        axes = self._axes(z, held)
        if not axes.size:
            return z
        found = self._solve(z, axes, self._sloped(z, axes), None)
        return found if np.subtract(*self._design.surface.cautious(np.array([found, z]))) < 0 else z

    def _sloped(self, z: Array, axes: Array) -> Callable[[Array], tuple[float, Array]]:
        """The criterion's rise and its gradient at z + axes u, in widened units. It remembers the last u."""
        steps, unit = DIFFERENCE * np.vstack([0 * z, axes.T, -axes.T]), self._design.model.widening.min() ** 2
        last: dict[bytes, tuple[float, Array]] = {}

        def at(u: Array) -> tuple[float, Array]:
            if (key := u.tobytes()) not in last:
                values = (self._design.surface.cautious(z + axes @ u + steps) - self._design.surface.observed[0]) / unit
                last.clear()
                last[key] = values[0], np.subtract(*np.split(values[1:], 2)) / (2 * DIFFERENCE)
            return last[key]

        return at

    def _solve(self, z: Array, axes: Array, aim: Callable[[Array], tuple[float, Array]], top: float | None) -> Array:
        """Minimise `aim` over z + axes u within the bounds, and with the criterion below `top` if that is given."""
        design, lengths = self._design, np.linalg.norm(axes, axis=1)
        moving = lengths > 0
        lines = np.vstack([axes[moving], -axes[moving]]) / np.tile(lengths[moving], 2)[:, None]
        room = (np.abs(design.far - z)[:, moving] / lengths[moving]).ravel()
        constraints = [{"type": "ineq", "fun": lambda u: lines @ u + room, "jac": lambda u: lines}]
        if top is not None:
            rise, most = self._sloped(z, axes), (top - design.surface.observed[0]) / design.model.widening.min() ** 2
            constraints.append({"type": "ineq", "fun": lambda u: most - rise(u)[0], "jac": lambda u: -rise(u)[1]})
        options = {"ftol": 1e-5, "maxiter": 40}
        u = scipy.optimize.minimize(
            aim, 0 * axes[0], jac=True, method="SLSQP", constraints=constraints, options=options
        ).x
        return np.clip(z + axes @ np.nan_to_num(u), *design.far)

    def _axes(self, z: Array, held: int | None = None) -> Array:
        """(p, free): a standard error long by Gauss-Newton's Hessian at z, and no longer than the points reach."""
        design, surface = self._design, self._design.surface
        steps, spread = DIFFERENCE * design.axes.T, np.ptp(surface.points, axis=0)
        jacobian = np.linalg.solve(2 * steps, surface.changes(z + steps) - surface.changes(z - steps)).T
        root = np.vstack([jacobian, design.space.prior_rows]) / design.model.widening.min()
        free = np.arange(len(z)) != held
        _, sizes, directions = np.linalg.svd(
            np.vstack([root * spread, 3 * np.eye(len(z))])[:, free], full_matrices=False
        )
        axes = np.zeros((len(z), len(sizes)))
        axes[free] = spread[free, None] * directions.T / sizes
        return axes

    def _doubt(self, z: Array) -> Array:
        """The error of the criterion at these points, in widened units."""
        design = self._design
        return (design.surprise * design.surface.deviation(z) + design.surface(z)[1]) / design.model.widening.min() ** 2

    def _assessed(self, index: int, side: int, found: dict[tuple[int, int], Array]) -> End:
        design, z, limit = self._design, found[index, side], self._design.far[(side + 1) // 2, index]
        unit, widening, others = design.model.widening.min(), design.model.widening[index], self._axes(z, index)
        probes = np.clip(z + np.vstack([others.T, -others.T]), *design.far)
        doubts = self._doubt(probes)
        own, hidden = float(self._doubt(z[None])[0]), float(np.sum(doubts**2) / 4)
        errors = np.array([own + hidden, design.input_error * self._quantile * widening / unit]) * unit**2
        # In a Gaussian, an error of the criterion over this is an error of the end in standard errors.
        usual, kind = 2 * self._thresholds[index] / self._quantile, "closed"
        if z[index] == limit:
            kind = "open" if design.unbounded[(side + 1) // 2, index] else "bound"
            spare = self._floor + self._thresholds[index] - design.surface.cautious(z[None])[0]
            errors = np.maximum(np.array([own * unit**2, errors[1]]) - max(spare, 0.0) / 2, 0.0) / usual
        else:
            errors /= max(self._slope(index, side, z, found[index, -side]) / self._quantile, usual / 30)
        return End(index, side, z, kind, (errors[0], errors[1]), probes[doubts.argmax()] if hidden > own else None)  # type: ignore[arg-type]

    def _slope(self, index: int, side: int, z: Array, other: Array) -> float:
        """How much the profile would rise over the interval's half-width, at its slope at this end."""
        design, inner = self._design, z.copy()
        inner[index] -= (step := (z[index] - self._best[index]) / 20)
        # The penalty is left out, or a wall would pass for a steep profile.
        fall = np.subtract(*design.surface(np.array([z, self._minimum(inner, index)]))[0])
        is_open = other[index] == design.far[(1 - side) // 2, index]
        half = abs(z[index] - self._best[index]) if is_open else abs(z[index] - other[index]) / 2
        if design.space.log[index] and side > 0:  # In natural units the upper end moves further than its logarithm.
            half = min(half, -np.expm1(-2 * half) / 2)
        return float(fall / (abs(step) + 1e-300) * half)

    def _lowest_calls(self, index: int) -> Array:
        """The calls within the interval that none further out lies below."""
        low, high = (end.z[index] for end in self._ends if end.index == index)
        places, values = np.transpose(sorted((z[index], value) for z, value in self._direct if low <= z[index] <= high))
        kept = (values == np.minimum.accumulate(values)) | (values == np.minimum.accumulate(values[::-1])[::-1])
        rise = np.maximum(values - self._floor, 0.0) * 2 / self._design.model.widening[index] ** 2
        return np.column_stack([places, rise])[kept]

    def _curve(self, index: int) -> Array:
        design, found = self._design, [self._best]
        for end in (end for end in self._ends if end.index == index and end.z[index] != self._best[index]):
            z = self._best
            for left in range(CURVE_POINTS, 1, -1):
                found.append(z := self._minimum(z + (end.z - z) / left, index))
            found.append(end.z)
        points = np.array(sorted(found, key=lambda z: z[index]))
        rise = np.maximum(design.surface.cautious(points) - self._floor, 0.0)
        return np.column_stack([points[:, index], 2 * rise / design.model.widening[index] ** 2])
