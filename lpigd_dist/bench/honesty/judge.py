"""How far an answer lies from its own nearest minimum of the exact model, in standard errors.

The judge only ever goes downhill from the answer, or along level ground, so another local minimum is no fault and a
plateau or a saddle is one. Nothing here uses our solver.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr
from scipy.optimize import lsq_linear, minimize

from lpigd_dist.bench.honesty.deviance import ExactDeviance
from lpigd_dist.bench.honesty.draw import RandomProblem
from lpigd_dist.calls import Array

# A fall of the deviance that is not worth a step: a distance of 0.0003 standard errors.
SETTLED = 1e-7
# Ground counts as level while the deviance rises by less than this, the square of the usual tolerance.
LEVEL = 0.01
# A direction is flat if its standard error exceeds this many times the parameters' own sizes.
FLAT = 30
# An answer that needs more steps, passes over the noise or escapes from plateaus is far away in any case.
MOST_STEPS, MOST_PASSES, MOST_ESCAPES = 200, 40, 3
# A relative change of the noise's scales that moves the optimum by far less than any tolerance.
STEADY = 3e-4
# Levenberg and Marquardt's dampings, tried in turn, for a Jacobian whose columns have a length of at most 1.
DAMPINGS = 10.0 ** np.arange(-16, 5)
# The factors by which a parameter is moved on a plateau: three to a decade, over more than any unit spans.
# The first few are near 1, so that a pole beside a true minimum is not leapt over.
FACTORS = np.r_[1 + 100.0 ** np.arange(-5, 0), 1.1, 10 ** (np.arange(1, 91) / 3)]
# In standard errors: the first simplex at a kink.
SIMPLEX = 0.02
# A log parameter that has run off is held here, short of where its value would become 0 or infinite.
LARGEST_LOG = 600


@dataclass(frozen=True)
class Judgement:
    error: float  # in standard errors
    theta: Array  # the minimum
    plateau: bool  # the way there led over level ground
    flat: bool  # the data leaves some direction at that minimum undetermined


def judge(problem: RandomProblem, theta: Array, scales: Array | None = None) -> Judgement:
    """The noise is estimated along with the minimum, unless its `scales` are given."""
    with np.errstate(all="ignore"):
        return _Descent(problem, scales).judge(theta)


class _Descent:
    def __init__(self, problem: RandomProblem, scales: Array | None) -> None:
        assert problem.exact.near_optimum is not None
        self.problem, self.case, self.deviance = problem, problem.exact, ExactDeviance(problem.exact)
        self.truth, self.holds_scales = self.case.searched(problem.exact.near_optimum), scales is not None
        logged = np.isin(self.case.free, self.case.logged)
        self.bounds = [np.where(logged, np.clip(side, -LARGEST_LOG, LARGEST_LOG), side) for side in self.case.bounds]
        self.steps = 0
        if scales is not None:
            self.deviance.scales = scales

    def judge(self, theta: Array) -> Judgement:
        answer, deviance = np.clip(self.case.searched(theta), *self.bounds), self.deviance
        if not self.holds_scales:
            deviance.scales = deviance.estimated_scales(answer)
        if not np.isfinite(deviance(answer)):
            return Judgement(np.inf, theta, False, False)
        z, plateau = self._settle(answer), False
        for _ in range(MOST_ESCAPES):
            lower = min(self._escapes(z), key=deviance, default=z)
            if deviance(lower) > deviance(z) - LEVEL / 10:
                break
            z, plateau = self._settle(lower), True
        error = float(np.sqrt(max(deviance(answer) - deviance(z), 0)))
        if not self.problem.case.is_simulator and error < 1 and not plateau:
            error = self._sandwich_distance(answer, z, error)
        return Judgement(error, self.case.natural(z), plateau, len(self._flat_directions(z)) > 0)

    def _settle(self, z: Array) -> Array:
        """Take turns at the minimum for the noise's scales, and at the scales for that minimum."""
        for _ in range(MOST_PASSES):
            z, jacobian = self._descend(z)
            if self.holds_scales:
                break
            leverages = (_orthonormal(jacobian) ** 2).sum(axis=1)
            before, self.deviance.scales = self.deviance.scales, self.deviance.estimated_scales(z, leverages)
            if np.allclose(self.deviance.scales, before, rtol=STEADY, atol=0):
                break
        return self._along_kinks(z) if self.problem.kinked else z

    def _descend(self, z: Array) -> tuple[Array, Array]:
        """Levenberg and Marquardt's method within the bounds. It returns the last Jacobian too."""
        (low, high), p = self.bounds, len(z)
        while True:
            residuals, jacobian = self.deviance.residuals(z), self._jacobian(z)
            self.steps += 1
            unit = np.minimum(1 / np.linalg.norm(jacobian, axis=0), self._reach(z))
            (reduced,), here = qr(np.column_stack([jacobian * unit, residuals]), mode="r"), residuals @ residuals
            slope, pull = reduced[:p, :p], reduced[:p, p]
            for damping in DAMPINGS:
                system = np.vstack([slope, np.sqrt(damping) * np.eye(p)]), np.append(-pull, np.zeros(p))
                step = lsq_linear(*system, ((low - z) / unit, (high - z) / unit), "bvls").x
                promised = -(slope @ step) @ (2 * pull + slope @ step)
                if not promised > SETTLED + 1e-13 * here:
                    return z, jacobian
                trial = np.clip(z + unit * step, low, high)
                if here - self.deviance(trial) > promised / 10:
                    z = trial
                    break
            if z is not trial or self.steps > MOST_STEPS:
                return z, jacobian

    def _reach(self, z: Array) -> Array:
        """For each parameter, a change that is large for it."""
        return np.maximum(self.problem.sizes, abs(z - self.truth))

    def _jacobian(self, z: Array) -> Array:
        """Central differences, each shortened until it moves the residuals by a small part of the noise."""
        here, columns = self.deviance.residuals(z), []
        small = max(0.1, 1e-6 * float(np.linalg.norm(here)))
        for j, (step, shortest) in enumerate(zip(1e-5 * self._reach(z), 16 * np.spacing(abs(z)) + 1e-200, strict=True)):
            while True:
                move = max(step, shortest) * (np.arange(len(z)) == j)
                (above, upper), (below, lower) = (self._beside(z, here, side * move) for side in (1, -1))
                change = max(np.linalg.norm(upper - here), np.linalg.norm(lower - here))
                if change <= small or step <= shortest:
                    break
                step *= max(0.3 * small / change, 1e-3)
            columns.append((upper - lower) / (above[j] - below[j]) if above[j] > below[j] else 0 * here)
        return np.column_stack(columns)

    def _beside(self, z: Array, here: Array, move: Array) -> tuple[Array, Array]:
        """A neighbour and its residuals, or z itself where the model has none there."""
        there = np.clip(z + move, *self.bounds)
        residuals = self.deviance.residuals(there)
        return (there, residuals) if np.isfinite(residuals @ residuals) else (z, here)

    def _axes(self, z: Array) -> tuple[Array, Array]:
        """The principal directions, one to a line and as long as the reach, and the residuals' change along each."""
        reach = self._reach(z)
        _, changes, directions = np.linalg.svd(self._jacobian(z) * reach, full_matrices=False)
        return directions * reach, changes

    def _flat_directions(self, z: Array) -> Array:
        directions, changes = self._axes(z)
        return directions[changes < 1 / FLAT]

    def _along_kinks(self, z: Array) -> Array:
        """Steps that need a Jacobian stop at a kink, short of the minimum on it. Nelder and Mead's simplex goes on."""
        directions, changes = self._axes(z)
        whiten = directions / np.maximum(changes, 1)[:, None]

        def at(u: Array) -> Array:
            return np.clip(z + u @ whiten, *self.bounds)

        simplex = SIMPLEX * np.eye(len(z) + 1, len(z))
        options = {"initial_simplex": simplex, "xatol": SIMPLEX / 10, "fatol": 100 * SETTLED}
        return at(minimize(lambda u: self.deviance(at(u)), simplex[-1], method="Nelder-Mead", options=options).x)

    def _escapes(self, z: Array) -> Iterator[Array]:
        """Points that can be reached over level ground: by one parameter over decades, or off a saddle."""
        level, theta, truth = self.deviance(z), self.case.natural(z), self.case.natural(self.truth)
        for j, index in enumerate(self.case.free):
            # From beyond 15 decades of its true value, a parameter starts its walk at that edge.
            edge = np.clip(abs(theta[index]), *abs(truth[index]) * np.array([1e-15, 1e15]))
            outward = np.sign(theta[index]) * edge * np.array([FACTORS, 1 / FACTORS])
            ways = outward if theta[index] else np.outer([edge, -edge], FACTORS)
            for values in ways:
                lowest, best = level, z
                for value in values:
                    moved = self.case.searched(np.where(np.arange(len(theta)) == index, value, theta))
                    there = np.clip(moved, *self.bounds)
                    height = self.deviance(there)
                    if height < lowest:
                        lowest, best = height, there
                    if height > lowest + LEVEL or there[j] != moved[j]:
                        break
                yield best
        flat = self._flat_directions(z)
        if len(flat):
            for mix in np.random.default_rng(0).normal(size=(2, len(flat))):
                for length in (1e-2, 1e-4, 1e-6):
                    there = np.clip(z + length * mix @ flat, *self.bounds)
                    if self.deviance(there) < level + LEVEL:
                        yield self._descend(there)[0]
                        break

    def _sandwich_distance(self, answer: Array, z: Array, otherwise: float) -> float:
        """A gradient oracle's unit: √(gᵀC⁻¹g), for the sum g of the rows' gradients and their scatter C.

        At a bound or in a flat valley the gradient does not measure the distance, and the deviance stands in.
        """
        low, high = self.bounds
        if ((z <= low) | (z >= high)).any() or len(self._flat_directions(z)):
            return otherwise
        scores = self._jacobian(answer) * self.deviance.residuals(answer)[:, None]
        return float(np.linalg.norm(_orthonormal(scores).sum(axis=0)))


def _orthonormal(columns: Array) -> Array:
    """A basis of the columns' span, whatever their units."""
    lengths = np.linalg.norm(columns, axis=0)
    basis, values, _ = np.linalg.svd(columns / np.where(lengths > 0, lengths, 1), full_matrices=False)
    return basis[:, values > 1e-10]
