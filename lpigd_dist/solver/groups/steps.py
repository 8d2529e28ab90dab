"""Gauss-Newton steps within bounds, with a trust region for each group and one for the outer unknowns."""

from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.groups.blocks import PRIOR_WEIGHT, Blocks, apply, diagonals, pseudo_inverse
from lpigd_dist.solver.groups.layout import Layout
from lpigd_dist.solver.groups.objective import Distances, GroupLocalModel, Point
from lpigd_dist.solver.groups.simulator import Simulator
from lpigd_dist.solver.groups.tuning import FIRST_RADIUS, LAGGING, MINOR
from lpigd_dist.solver.optimize.gauss_newton import ENOUGH, GOOD, POOR
from lpigd_dist.solver.tuning import TUNING

PASSES = 6  # A step's damping and active bounds are revised this often at the most.
MOST_TRIALS = 12  # By then the trust region has shrunk a hundred thousand times.
MOST_RETRIES = 3  # Then the outer step is to blame for the groups that are still worse off.


@dataclass(frozen=True)
class _Trial:
    u: Array
    eta: Array
    falls: Array  # (G + 1,): of each group's loss, and of the outer unknowns' own terms.


class TrustRegions:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._layout = simulator, simulator.layout
        self._radii = np.full(self._layout.groups + 1, FIRST_RADIUS)
        self._waits = 0  # The others have waited for lagging groups this often.

    def take(
        self, model: GroupLocalModel, remaining: Distances, target: float, alone: Mask | None = None
    ) -> Asking[tuple[Point, float]]:
        """The next point, and the fall of the loss. Groups may move `alone`, as they do once most have settled."""
        layout, point, fixed = self._layout, model.point, model.held
        self._simulator.evaluations.reason = f"step: the optimum is {remaining.total:.2g} standard errors away"
        if remaining.outer < 2 * MINOR * target < remaining.total:
            fixed = fixed | layout.joined(True, remaining.groups[:, None] < 2 * MINOR * target)
        # A few groups that are far from their own optimum would mislead what all share, so they go first.
        own = model.distances.groups
        far = (own > LAGGING * max(np.median(own), 1 / TUNING.surprising)) & (self._radii[:-1] > FIRST_RADIUS / 10)
        if alone is None and far.any() and own[far] @ own[far] > own @ own / 2 and self._waits < TUNING.patience:
            alone, self._waits = far, self._waits + 1
        if alone is not None:
            fixed = model.held | layout.joined(True, ~alone[:, None])
        hessian = model.hessian
        if model.curving and layout.split(fixed)[0].all():
            convex = model.curving.convex[:, None, None]
            hessian = replace(hessian, inner=np.where(convex, model.curving.hessian, hessian.inner))
        # The outer region holds for the root mean square of a parameter's values.
        counts = np.bincount(layout.owner[: layout.outer], minlength=len(layout.shared))[layout.owner]
        sizes = model.sizes * layout.joined(np.sqrt(layout.split(counts)[0]), 1.0)
        walls = model.walls[0] - point.u, model.walls[1] - point.u
        # The loss may seem to rise by this much through the oracle's noise, or through rounding.
        squares = layout.by_group(layout.by_cell(np.sum((model.terms.slope * model.noise_at_rows) ** 2, axis=1)))
        slack = TUNING.surprising * np.sqrt(2 * squares) + (MINOR * target) ** 2 / 1000
        here = trial = _Trial(point.u, point.eta, np.zeros(layout.groups + 1))
        move, held, retries = np.zeros(len(layout)), fixed, 0
        for _ in range(MOST_TRIALS):
            tried = move
            move = trust_region_step(hessian, model.gradient, model.error, sizes, self._radii, walls, held, move)
            u = np.select([move <= walls[0], move >= walls[1]], list(model.walls), point.u + move)
            trial = yield from self._try(model, np.where((move == tried) & (retries > 0), trial.u, u), trial)
            lengths = step_lengths(layout, move, sizes)
            inner = layout.split(move)[1]
            bend = np.sum(inner * apply(hessian.inner - model.hessian.inner, inner), axis=1) / 2
            predicted = model.known_falls(point.u + move) - np.append(model.change(move) + bend, 0.0)
            if lengths[-1] and not retries and trial.falls.sum() + np.linalg.norm(slack) < POOR * predicted.sum():
                trial = yield from self._corrected(model, trial, lengths[:-1])
            # A group answers for its own step, and for a share of the one that all take together.
            miss, total = (predicted - trial.falls)[:-1], max(predicted.sum(), 1e-50)
            due = np.abs(predicted[:-1]) + total / layout.groups * (lengths[-1] > 0) + 1e-50
            whole = 1 - max(miss.sum() - np.linalg.norm(slack), 0.0) / total
            gains = np.append(1 - np.maximum(miss - slack, 0.0) / due, whole)
            worse = (gains[:-1] < 0) & (trial.falls[:-1] < 0) & (lengths[:-1] > 0)
            if worse.any() and (not lengths[-1] or (worse.mean() <= 0.5 and retries < MOST_RETRIES)):
                self._adapt(np.append(worse, False), lengths, gains)
                held, retries = fixed | ~layout.joined(False, worse[:, None]), retries + 1
                continue
            taken = whole > ENOUGH and predicted.sum() > -np.linalg.norm(slack)
            # A group that has hardly moved may miss through the outer step alone, which says little of its region.
            self._adapt(lengths > 0, np.maximum(lengths, lengths[-1]), gains if taken else np.minimum(gains, 0.0))
            if taken:
                break
            move, held, retries = 0 * move, fixed, 0
        else:
            # Groups that no step helps stay where they are, and hold no other back.
            trial = here if lengths[-1] else self._better(trial, here)
        return replace(point, u=trial.u, eta=trial.eta), float(trial.falls.sum())

    def _adapt(self, chosen: Mask, lengths: Array, gains: Array) -> None:
        """`gauss_newton.next_radius` for many regions at once."""
        radii, change = self._radii, TUNING.radius_change
        shrunk = np.maximum(np.minimum(lengths, radii) / np.where(gains > 0, 2.0, change), 1e-14)
        grown = np.maximum(radii, change * lengths)
        self._radii = np.select([chosen & (gains < POOR), chosen & (gains > GOOD)], [shrunk, grown], radii)

    def _try(self, model: GroupLocalModel, u: Array, last: _Trial) -> Asking[_Trial]:
        """Only the cells that differ from the `last` trial are called."""
        layout = self._layout
        u[layout.index] = self._simulator.snapped(u[layout.index])
        cells = layout.using(u != last.u)
        found = (yield from self._simulator.values([u[layout.index]], cells))[0]
        eta = np.where(cells[layout.row_cell, None], found, last.eta)
        return _Trial(u, eta, model.known_falls(u) + np.append(layout.by_group(model.falls(eta)), 0.0))

    def _corrected(self, model: GroupLocalModel, trial: _Trial, lengths: Array) -> Asking[_Trial]:
        """An outer step along a curved valley leaves its floor. The old Jacobian brings each group back down."""
        layout = self._layout
        move = -apply(model.inverse.inner, layout.split(model.gradient_at(trial.u, trial.eta))[1])
        move *= (np.linalg.norm(move / layout.split(model.sizes)[1], axis=1) < lengths)[:, None]
        other = yield from self._try(model, np.clip(trial.u + layout.joined(0.0, move), *model.walls), trial)
        return self._better(trial, other)

    def _better(self, one: _Trial, other: _Trial) -> _Trial:
        """Of two trials with the same outer unknowns, each group's lower one."""
        layout, first = self._layout, one.falls[:-1] > other.falls[:-1]
        u = np.where(layout.joined(False, first[:, None]), one.u, other.u)
        return _Trial(
            u, np.where(first[layout.row_group, None], one.eta, other.eta), np.maximum(one.falls, other.falls)
        )


def trust_region_step(
    hessian: Blocks,
    gradient: Array,
    error: Array,
    sizes: Array,
    radii: Array,
    walls: tuple[Array, Array],
    fixed: Mask,
    move: Array,
) -> Array:
    """Levenberg and Marquardt's step.

    A group follows the outer step by -K x, and makes a step of its own. The two do not interact in the model, so each
    has its own region, and a group that can hardly move holds no other back.

    `radii` (G + 1,), the outer one last, are in units of the `sizes`.
    The `fixed` unknowns make the given `move`, and one that would cross its wall stops there.
    """
    layout, (low, high) = hessian.layout, walls
    least, damping = TUNING.least_effect / sizes, np.zeros(layout.groups)
    outer_sizes, inner_sizes = layout.split(sizes)
    for _ in range(PASSES):
        damped = hessian.plus(layout.joined(0.0, damping[:, None]) / sizes**2 + (2 * least) ** 2)
        inverse, (outer_free, free) = damped.inverse(~fixed, error, least), layout.split(~fixed)
        outer_floor, floor = layout.split(inverse.floor)
        given, pull = layout.split(move * fixed), gradient + hessian.times(move * fixed)
        x = layout.split(-inverse.solve(pull))[0][None]
        x = _shortened(inverse.schur[None], x, outer_free[None], outer_floor[None], outer_sizes[None], radii[-1:])[0]
        own = -apply(inverse.inner, layout.split(gradient)[1] + apply(hessian.inner, given[1]))
        follow = -inverse.gain @ (x + given[0])
        own = _shortened(damped.inner, own, free, floor, inner_sizes, radii[:-1])
        move = np.where(fixed, move, layout.joined(x, own + follow))
        # A group that its rows hardly determine would follow much further than the others.
        lengths = np.linalg.norm(follow / inner_sizes, axis=1)
        limits = np.maximum(radii[:-1], min(TUNING.radius_change * np.median(lengths), max(radii[-1], 1.0)))
        long = lengths > 2 * limits
        damping[long] += _damping(damped.inner[long], follow[long], free[long], inner_sizes[long], limits[long])
        crossing = ~fixed & ((move < low) | (move > high)) & ~layout.joined(False, long[:, None])
        if not long.any() and not crossing.any():
            break
        # The groups' room depends on the outer step, so that is settled first.
        crossing &= layout.joined(True, not layout.split(crossing)[0].any())
        fixed, move = fixed | crossing, np.clip(move, low, high)
    return np.clip(move, low, high)


def step_lengths(layout: Layout, move: Array, sizes: Array) -> Array:
    """(G + 1,): each group's, and then that of the outer unknowns."""
    outer, inner = layout.split(move / sizes)
    return np.append(np.linalg.norm(inner, axis=1), np.linalg.norm(outer))


def _shortened(matrices: Array, moves: Array, free: Mask, floor: Array, sizes: Array, radii: Array) -> Array:
    """These Newton steps, damped where they are longer than their radius."""
    long, moves = np.linalg.norm(moves / sizes, axis=1) > 1.2 * radii, moves.copy()
    damping = _damping(matrices[long], moves[long], free[long], sizes[long], radii[long])
    damped = matrices[long] + diagonals(damping[:, None] / sizes[long] ** 2)
    inverse = pseudo_inverse(damped, free[long], floor[long] / np.sqrt(PRIOR_WEIGHT))[0]
    moves[long] = apply(inverse, apply(matrices[long], moves[long]))
    return moves


def _damping(matrices: Array, moves: Array, free: Mask, sizes: Array, radii: Array) -> Array:
    """What shortens each of these Newton steps to its radius, by Newton's method on 1 / length (Moré, 1978)."""
    scale = sizes * free
    values, vectors = np.linalg.eigh(matrices * scale[:, :, None] * scale[:, None, :])
    values = np.maximum(values, 1e-15 * values[:, -1:] + 1e-30)
    pulls, damping = values * np.einsum("gij,gi->gj", vectors, moves * free / sizes), np.zeros((len(moves), 1))
    for _ in range(10):
        squares = (pulls / (values + damping)) ** 2 + 1e-200
        excess = np.maximum(np.sqrt(squares.sum(axis=1)) / radii - 1, 0.0)
        damping += (excess * squares.sum(axis=1) / np.sum(squares / (values + damping), axis=1))[:, None]
    return damping[:, 0]
