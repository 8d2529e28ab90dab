"""A zero gradient may be a saddle, a plateau or an asymptote, which only long steps can tell from a minimum."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.asking import Asking, alongside
from lpigd_dist.solver.fit.exploration import DECADES, other_decades, other_rows
from lpigd_dist.solver.optimize.models import Quadratic
from lpigd_dist.solver.optimize.protocol import TrialStep
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.surrogate.protocol import WantedNodes
from lpigd_dist.solver.tuning import TUNING

if TYPE_CHECKING:
    from lpigd_dist.solver.fit.least_squares import LeastSquares


def weak_parameters(model: Quadratic, sizes: ParameterSizes, priors: bool = True) -> Mask:
    """Those whose whole size is worth next to nothing to the data and the `priors`, with the others held."""
    lengths = np.linalg.norm(model.root[: len(model.root) - model.space.has_prior.sum() * (not priors)], axis=0)
    drowned = lengths <= TUNING.noise_margin * np.linalg.norm(model.noise_root, axis=0)
    return drowned | (lengths * sizes.at(model.z) < TUNING.least_effect)


class LongSteps:
    def __init__(self, objective: "LeastSquares") -> None:
        self._objective, self._evaluations, self._space, self._z = (
            objective,
            objective.evaluations,
            objective.space,
            objective.z,
        )
        self._model, self._sizes, self._nodes = (
            objective.iterate.model,
            objective.jacobians.sizes,
            objective.jacobian_nodes,
        )
        self._weak = weak_parameters(self._model, self._sizes, priors=False)
        self._faint = False  # Some move has had an effect, however small.
        null = self._model.axes_over(~self._weak & self._space.free(self._z)).null.T
        self._null = null / np.abs(null / self._sizes.at(self._z)).max(axis=1, keepdims=True)
        self._follow = self._model.axes_over(~self._weak & ~self._model.held).whiten
        self._together = (
            self._sizes.at(self._z)
            * self._weak
            * np.sign(self._space.room(self._z))
            * np.linspace(1, 0.6, len(self._z))
        )

    def take(self) -> Asking[bool]:
        """True if z has moved or nodes were added. Otherwise the objective's `obstacle` says if this is no minimum."""
        self._objective.obstacle = ""
        looks = self._at_other_rows, self._over_decades, self._along_null_directions, self._along_the_step
        for look in (self._back_if_worse, *looks):
            if (yield from look()):
                return True
        if self._weak.all() and not self._objective.obstacle:
            self._objective.obstacle = "no parameter changes the outputs here; try another start"
        if self._is_mostly_flat() and not self._objective.obstacle:
            self._objective.obstacle = "the fit is poor, and most parameters are undetermined here; try another start"
        return False

    def _is_mostly_flat(self) -> bool:
        """Whether the fit is poor and so many parameters are undetermined that long steps cannot cover them."""
        axes, is_poor = self._model.axes, self._objective.unexplained > TUNING.nonlinear_miss
        is_wide = axes.null.shape[1] > 1 or axes.unidentified.sum() > 2
        return bool(is_poor and is_wide and axes.unidentified.mean() >= 1 / 2)

    def _back_if_worse(self) -> Asking[bool]:
        """A long step uphill has to have led lower in the end."""
        objective = self._objective
        before, objective.before_rise = objective.before_rise, None
        if before is None or (objective.iterate.mean_loss or 0.0) <= before[1]:
            return False
        trial = yield from objective.trial(before[0])
        return trial is not None and self._jump(trial)

    def _at_other_rows(self) -> Asking[bool]:
        """A null direction is followed only so far that its curvature does not show."""
        objective, nodes = self._objective, self._nodes
        weak, null = TUNING.longest_probe / 2 * self._together, TUNING.first_step * self._null.sum(axis=0)
        for move, count in ((weak, TUNING.sample_sites), (null, TUNING.rim_sites)):
            moved = self._space.snapped(self._z + move)
            if (
                move.any()
                and len(nodes) < len(objective.setting.sites)
                and (yield from self._evaluations.succeeds([(nodes, moved)]))
            ):
                shows = partial(self._shows, least=TUNING.legible_change * self._effects(nodes, moved).max())
                # The values' own nodes come first, as the residuals may have led one to a rare effect.
                own = np.setdiff1d(objective.iterate.weights.nodes, nodes)
                works = len(own) and (yield from self._evaluations.succeeds([(own, moved)]))
                if not (works and len(found := own[shows(own, moved)][: TUNING.first_nodes])):
                    sites = objective.setting.sites
                    found = yield from other_rows(self._evaluations, sites, self._z, moved, shows, count)
                if len(found := np.setdiff1d(found, nodes)):
                    objective.surrogate.include(WantedNodes(found, found))
                    return True
        return False

    def _over_decades(self) -> Asking[bool]:
        """Toward zero comes first, because a huge value can keep a simulator running for ever."""
        objective, space, z, nodes = self._objective, self._space, self._z, self._nodes[: TUNING.noise_nodes]
        self._faint, spare = False, np.setdiff1d(objective.iterate.weights.nodes, nodes)
        weak, found = weak_parameters(self._model, self._sizes), dict[int, list[Array]]()
        for sides in ((0,), (-1, 1)):
            points: list[Array] = []
            ways = [(j, side) for j in np.flatnonzero(weak).tolist() if j not in found for side in sides]
            searches = [
                other_decades(self._evaluations, self._sizes, z, j, nodes, side, self._shows, spare) for j, side in ways
            ]
            for (j, _), some in zip(ways, (yield from alongside(searches)), strict=True):
                if some:
                    found[j], points = [*found.get(j, []), some[0]], points + some
            if best := (yield from self._best(points)):
                return self._jump(best)
        # One that acts on both sides was only given too small a size.
        spans = np.array(
            [abs(found[j][0][j] - found[j][1][j]) if len(found.get(j, ())) > 1 else 0.0 for j in range(len(z))]
        )
        if (resized := (spans > 0) & (spans * 10 > self._sizes.least) & ~objective.resized).any():
            objective.resized |= resized
            objective.jacobians.restart(self._sizes.measured(resized, 10 * spans, z))
            return True
        # Factors of a product that are all zero act only together.
        zeros = TUNING.longest_probe * self._together * (z == 0)
        moves = [zeros * 10.0**decade for decade in DECADES if np.count_nonzero(zeros) > 1]
        if not found and weak.sum() > 1:
            # So may the parameters of a term that has died out on the way from the start.
            moves += [TUNING.longest_probe * self._together * weak, (space.start - z) * weak]
        for move in moves:
            together = space.snapped(z + move)
            works = yield from self._evaluations.succeeds([(self._nodes, together)])
            if works and self._shows(self._nodes, together).any():
                found = {j: [] for j in np.flatnonzero(move).tolist()}
                if trial := (yield from objective.trial(together)):
                    return self._jump(trial)
        # The best value of a threshold may lie between the decades, and steps from its acting side will find it.
        dead = np.linalg.norm(self._model.root, axis=0) * self._sizes.at(z) < TUNING.least_effect
        for j in (j for j in found if found[j] and dead[j] and not objective.revived[j]):
            objective.revived[j] = True
            trials = yield from alongside([objective.trial(point) for point in found[j]])
            trial = min(filter(None, trials), key=lambda each: each.rise, default=None)
            if trial and trial.rise < TUNING.wild_rise**2 * abs(self._model.loss):
                objective.before_rise = z, objective.iterate.mean_loss or 0.0
                return self._jump(trial)
        # Each of several may act only faintly until the others have moved too, as a line's height and width do.
        if found or (self._faint and weak.sum() > 1):
            names = ", ".join(space.names[j] for j in found or np.flatnonzero(weak).tolist())
            objective.obstacle = (
                f"changing {names} has no effect here, but does further away; try bounds or another start"
            )
        return False

    def _along_null_directions(self) -> Asking[bool]:
        """A product or a ratio stays the same along a straight line in logarithms."""
        z, relative, points = self._z, ~self._space.log & (self._z != 0), []
        for direction in (*self._null, *-self._null):
            rates = direction / np.where(relative, z, 1.0)
            rates = rates / np.abs(rates).max() * np.log(10)
            points += [
                z + TUNING.longest_probe * direction,
                *(np.where(relative, z * np.exp(rates * k), z + rates * k) for k in DECADES[1:]),
            ]
        # Noise can drown the slope of a curved valley, whose floor a straight move leaves.
        floors = yield from alongside([self._on_the_floor(point) for point in points[:: len(DECADES)]])
        best = yield from self._best([*points, *floors])
        return best is not None and self._jump(best)

    def _on_the_floor(self, point: Array) -> Asking[Array]:
        """The point once the other parameters have followed, by chord steps on the old Jacobians."""
        left = np.inf
        while trial := (yield from self._objective.trial(point)):
            self._objective.jacobians.forget(trial.z)
            before, left = left, np.sum((pull := trial.gradient @ self._follow) ** 2) / 2
            if not TUNING.least_gain / TUNING.jacobian_accuracy < left < before / 4:
                break
            point = trial.z - self._follow @ pull
        return point

    def _along_the_step(self) -> Asking[bool]:
        """If the last step is short in standard errors but long for a parameter, the loss has to rise beyond it."""
        objective, model, space = self._objective, self._model, self._space
        relative = np.abs(model.newton / self._sizes.at(self._z))
        if relative.max() < TUNING.unsettled_step or not 0 < model.distance < 1:
            return False
        trial = yield from objective.trial(self._z + model.newton * min(2 / model.distance, 100 / relative.max()))
        if trial is None or trial.rise > -model.decrease(trial.z - self._z) / 100 > 0:
            return False
        if (space.free(self._z) & ~space.free(trial.z)).any() or trial.rise < -self._least_gain():
            objective.accept(trial)
            return True
        if trial.rise < TUNING.least_gain:
            names = ", ".join(space.named(relative > relative.max() / 3))
            objective.obstacle = (
                f"the loss only flattens out along {names}, as it does for classes that can be separated; "
                "add bounds or a prior"
            )
        return False

    def _best(self, points: list[Array]) -> Asking[TrialStep | None]:
        """The lowest of these, if it is a real gain once the other parameters have followed."""
        best, lowest, nodes = None, -self._least_gain(), self._objective.iterate.weights.nodes
        yield from self._evaluations.succeeds(
            [(nodes, self._space.snapped(point)) for point in points]
        )  # In one round.
        for point in points:
            if trial := (yield from self._objective.trial(point)):
                self._objective.jacobians.forget(trial.z)
                # The old Jacobians tell only roughly what the others can make up for.
                rise = trial.rise - (1 - TUNING.jacobian_accuracy) * np.sum((trial.gradient @ self._follow) ** 2) / 2
                best, lowest = (trial, rise) if rise < lowest else (best, lowest)
        self._objective.failure = None
        return best

    def _jump(self, trial: TrialStep) -> bool:
        moved, fresh = trial.z != self._z, ParameterSizes.of(self._space, trial.z)
        self._objective.accept(trial)
        self._objective.jacobians.restart(self._sizes.measured(moved, fresh.least, fresh.origin))
        return True

    def _least_gain(self) -> float:
        model = self._model
        own = np.sum((model.gradient @ self._follow) ** 2) / 2
        return float(own + model.slack(0 * self._z) + TUNING.least_gain + min(model.mismatch, 1.0) ** 2)

    def _effects(self, ids: Indices, z: Array) -> Array:
        """For each site, what the change to z would come to in standard errors if every row had it."""
        objective, lines = self._objective, self._evaluations.sites.lines(ids)
        assert objective.summed
        change = np.abs(self._evaluations.values(ids, z) - self._evaluations.values(ids, self._z))
        change *= (
            (change > TUNING.beyond_noise * objective.outputs.noise(lines, self._z))
            * objective.outputs.root(lines)
            / objective.summed.likelihood.scale
        )
        starts = np.searchsorted(lines, self._evaluations.sites.line_start[ids])
        return np.maximum.reduceat(np.linalg.norm(change, axis=1), starts) * np.sqrt(objective.setting.problem.rows)

    def _shows(self, ids: Indices, z: Array, least: float = TUNING.least_effect * 10) -> Mask:
        effects = self._effects(ids, z)
        self._faint |= bool(effects.any())
        return effects > least
