"""Block Gauss-Newton steps until the shared parameters, the spreads and every group are within the tolerance."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np

from lpigd_dist.calls import Array, Calls, Mask
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.groups.differences import GroupDifferences, SecondDerivatives
from lpigd_dist.solver.groups.exploration import explore, plateau, weak_unknowns
from lpigd_dist.solver.groups.objective import Distances, GroupLocalModel, GroupObjective, Point
from lpigd_dist.solver.groups.simulator import Simulator
from lpigd_dist.solver.groups.steps import TrustRegions
from lpigd_dist.solver.groups.tuning import FEW, MINOR, SAFETY, VARIANCE_GROWTH, WAITS
from lpigd_dist.solver.tuning import TUNING

Outcome = TypeVar("Outcome")
Run = Generator[Calls | None, Any, Outcome]  # It yields None whenever there is a new answer to report.

MOST_STEPS = 300
MOST_SCORINGS = 8  # The variances take no more steps for one Jacobian.


@dataclass(frozen=True)
class Ending:
    status: Literal["converged", "stalled", "budget"]
    reason: str = ""


class GroupSearch:
    def __init__(self, objective: GroupObjective, simulator: Simulator, tolerance: Callable[[], float]) -> None:
        self.objective, self.simulator, self.tolerance = objective, simulator, tolerance
        self.layout, self.walls = objective.layout, objective.bounds
        self.differences = GroupDifferences(simulator, objective.start)
        self.steps_left = np.inf
        self.model: GroupLocalModel | None = None
        self.estimate = Distances(np.inf, np.zeros(1))
        self.point: Point
        self._second: SecondDerivatives | None = None
        self._every = np.ones(len(self.layout.index), bool)
        self._steps = TrustRegions(simulator)
        self._last_scoring, self._scoring_share = np.zeros(0), 1.0
        self._last_move, self._relaxation = np.zeros(0), 1.0

    def begin(self, u: Array, earlier: Point | None = None, insists: bool = True) -> Asking[bool]:
        """Take the values at u, and the variances of an `earlier` point. If it `insists`, a failed call is raised."""
        objective, u = self.objective, np.clip(u, *self.walls)
        while np.isnan(eta := (yield from self.simulator.values([u[self.layout.index]], self._every))[0]).any():
            if not insists:
                return False
            yield from self.simulator.insist()
        variances = objective.first_variances(u)
        self.point = replace(earlier, u=u, eta=eta) if earlier else Point(u, eta, objective.first_scale(eta), variances)
        self._steps, self._last_move, self._relaxation = TrustRegions(self.simulator), np.zeros(0), 1.0
        # A fit that has come near enough for second derivatives would only go astray without them.
        renews, self._second = self._second and not self.simulator.exact.any(), None
        if renews:
            self._second = yield from self.differences.second(u[self.layout.index], eta, self._every)
        return True

    def run(self, target: Callable[[], float], explores: bool = True, most_steps: int = MOST_STEPS) -> Run[Ending]:
        """Step until the estimate is within the `target`."""
        layout, moved, idle, best = self.layout, self._every, 0, np.inf
        rates, before, explored = np.full(layout.groups + 1, 0.5), None, not explores
        for _ in range(most_steps):
            self.simulator.evaluations.reason = "relinearise: the groups have moved"
            yield from self.differences.update(self.point.u[layout.index], self.point.eta, moved)
            yield from self._to_modes(target())
            variances = self.point.variances
            model = self._relaxed((yield from self._sharpened(self._settled(), target(), idle > 1)), variances)
            # Steps that shrink slowly have further to go than the next one says.
            now = np.append(model.distances.groups, model.distances.outer)
            if before is not None:
                stepped = np.append(layout.by_group(moved + 0.0) > 0, moved.all())
                rates = np.where(stepped, np.minimum(now / (before + 1e-300), TUNING.slowest_rate), rates)
            flatness, before = 1 / np.sqrt(1 - rates), now
            remaining = model.distances.times(flatness[-1], flatness[:-1])
            errors = model.derivative_errors.plus(model.noise_errors).plus(Distances(model.staleness, np.zeros(1)))
            self.model, self.estimate = model, remaining.plus(errors)
            yield None
            model = self.model = model if model.tolerance == self.tolerance() else self._model()
            idle, best = idle + 1 if remaining.total > TUNING.slowest_rate * best else 0, min(best, remaining.total)
            ends = self.estimate.total <= (SAFETY if idle < 2 else 1.0) * target()
            ends |= remaining.total < MINOR * min(errors.total, 1.0)
            if not (ends and np.isfinite(errors.total)) and idle < TUNING.patience:
                if self.steps_left <= 0:
                    return Ending("budget", "its iterations are used up")
                self.steps_left -= 1
                self.point, gain = yield from self._steps.take(model, remaining, target())
                moved = layout.using(self.point.u != model.point.u)
                # The marginal likelihood's gain is only predicted, so short steps could seem to gain for ever.
                idle *= gain < (1 / 2 if model.curving else TUNING.least_gain)
                explored &= not explores or gain < TUNING.least_gain
                continue
            if not explored and (found := (yield from explore(model, self.simulator, weak_unknowns(model)))):
                moved, self.point, idle, best = layout.using(found.u != self.point.u), found, 0, np.inf
                self._steps, before = TrustRegions(self.simulator), None
                continue
            if explores and (reason := plateau(model)):
                return Ending("stalled", reason)
            if self.estimate.total <= target():
                if explores and (moved := (yield from self._straddling(model, target()))).any():
                    idle, best, before = 0, np.inf, None
                    continue
                return Ending("converged")
            if errors.total > remaining.total:
                return Ending("stalled", "the oracle is too noisy, or its outputs have too few digits")
            break
        return Ending("stalled", "no step improves the fit")

    def _model(self) -> GroupLocalModel:
        return GroupLocalModel(self.objective, self.point, self.differences, self._second, self.walls, self.tolerance())

    def _straddling(self, model: GroupLocalModel, target: float) -> Asking[Mask]:
        """The cells whose differences were misled by a kink. One within a short difference shifts the answer little."""
        long = self.differences.spans(model.cell_hessian) > MINOR * target
        self.simulator.evaluations.reason = "validate: the differences may reach across a kink"
        z = self.point.u[self.layout.index]
        return (yield from self.differences.straddling(z, self.point.eta, long & self.simulator.exact))

    def _to_modes(self, target: float) -> Asking[None]:
        """The marginal likelihood's gradient holds at the groups' modes, so a few that lag go there first."""
        layout = self.layout
        for _ in range(WAITS if self._second else 0):
            model = self._model()
            own = model.distances.groups
            far = own > max(np.quantile(own, 1 - FEW), model.distances.outer / 5, MINOR * target)
            if not far.any():
                break
            self.point, _ = yield from self._steps.take(model, model.distances, target, far)
            moved = layout.using(self.point.u != model.point.u)
            yield from self.differences.update(self.point.u[layout.index], self.point.eta, moved)

    def _settled(self) -> GroupLocalModel:
        """The model with the noise and the spreads that this Jacobian implies."""
        objective, model = self.objective, self._model()
        highest = np.maximum(objective.first_variances(self.point.u), VARIANCE_GROWTH * self.point.variances)
        for _ in range(MOST_SCORINGS):
            point, settled = self.point, True
            if not objective.rule.known and not objective.scores_noise:
                self.point = replace(point, scale=model.rescaled())
                settled = bool(np.abs(self.point.scale / point.scale - 1).max() < TUNING.scale_drift)
            if objective.is_marginal:
                self._score(model, highest)
            model = model if self.point is point else self._model()
            if objective.is_marginal:
                left = model.lengths(0 * model.gradient, model.scoring.gradient).outer
                settled &= left < max(MINOR * self.tolerance(), model.lengths(model.gradient).total)
            if settled:
                break
        return model

    def _relaxed(self, model: GroupLocalModel, before: Array) -> GroupLocalModel:
        """The groups answer to the variances, which may then swing from step to step. Aitken's factor damps that."""
        if not model.curving:
            return model
        move, last = model.point.variances - before, self._last_move
        self._last_move, r = move, len(move)
        if len(last):
            pull = model.scoring.information[:r, :r] @ (last - move)
            factor = last @ pull / ((last - move) @ pull + 1e-300)
            self._relaxation = float(np.clip(self._relaxation * (factor if factor > 0 else 2.0), 0.1, 1.0))
        if self._relaxation == 1:
            return model
        self.point = replace(model.point, variances=before + self._relaxation * move)
        return self._model()

    def _score(self, model: GroupLocalModel, highest: Array) -> None:
        point, scoring, r = self.point, model.scoring, len(self.point.variances)
        move = scoring.step(self.tolerance(), model.floored, highest)
        if len(last := self._last_scoring):
            # Fisher's information can understate the curvature, and the steps then swing to and fro.
            swings = move @ scoring.information @ last < -last @ scoring.information @ last / 2
            self._scoring_share = max(self._scoring_share / 2, 0.1) if swings else min(self._scoring_share * 1.3, 1.0)
        self._last_scoring, move = move, move * self._scoring_share
        scale = (
            np.maximum(point.scale * np.exp(move[r:] / 2), self.objective.least_scale) if len(move) > r else point.scale
        )
        self.point = replace(point, variances=point.variances + move[:r], scale=scale)

    def _sharpened(self, model: GroupLocalModel, target: float, stuck: bool) -> Asking[GroupLocalModel]:
        """Better derivatives, once their errors matter beside the distance that is left."""
        layout, differences, z = self.layout, self.differences, self.point.u[self.layout.index]
        distance = model.distances.total * (not stuck)
        is_stale = distance < 1 and model.staleness > max(MINOR * target, distance)
        if (is_stale or stuck) and not differences.knows_noise and self.simulator.exact.all():
            self.simulator.evaluations.reason = "measure the noise: short differences would magnify a solver's jumps"
            if (yield from differences.measure_noise(z)) and not is_stale:
                yield from differences.update(z, self.point.eta, self._every)
                model = self._settled()
        if is_stale:
            self.simulator.evaluations.reason = "relinearise: the marginal likelihood needs second derivatives"
            cells = self._every
            if self._second:
                # The cells that have moved least keep theirs, as long as that leaves a minor error.
                squares = np.sort(model.moves**2)
                kept = np.cumsum(squares) / squares.sum() < (0.7 * MINOR * target / model.staleness) ** 2
                cells = model.moves**2 >= squares[np.count_nonzero(kept)]
            self._second = yield from differences.second(z, self.point.eta, cells, self._second)
            model = self._settled()
            distance = model.distances.total * (not stuck)
        errors, bearable = model.derivative_errors, max(2 * MINOR * target, distance / 2)
        # Only a direction that central differences cannot see either is null, unless a group has too few rows.
        null = model.inverse.inner_null.any(axis=(1, 2)) & (model.counts >= len(layout.inner)) & (distance < 1)
        every = errors.outer > bearable or (model.inverse.outer_null.any() and distance < 1)
        coarse = ((errors.groups > bearable) & (errors.total > bearable) | null | every)[layout.cell_group]
        if (coarse := coarse & ~differences.central).any():
            self.simulator.evaluations.reason = "relinearise: forward differences are too coarse"
            differences.central |= coarse
            yield from differences.update(z, self.point.eta, coarse)
            model = self._settled()
        return model
