"""A gradient oracle's fit: the surrogate's gradients, summed over the rows.

The standard errors need a Hessian. Taken a little early, it also gives the last step without a call.
"""

from collections import deque
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.derivatives.hessian import from_changes, hessian_axes, measure_hessian
from lpigd_dist.solver.derivatives.noise import measure_noise
from lpigd_dist.solver.evaluations import LARGEST, EvaluationFailed, Evaluations
from lpigd_dist.solver.fit.exploration import other_decades, other_rows
from lpigd_dist.solver.fit.objective import Iterate, Objective
from lpigd_dist.solver.fit.warm_start import earlier_stencil
from lpigd_dist.solver.grid.surrogate import GridGradients
from lpigd_dist.solver.inference.solution import Evidence
from lpigd_dist.solver.optimize.models import PrincipalAxes, Scatter, correlations
from lpigd_dist.solver.optimize.protocol import TrialStep
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.surrogate.adaptive import AdaptiveGradients
from lpigd_dist.solver.surrogate.basis import FEW_LEVELS
from lpigd_dist.solver.surrogate.protocol import GradientData, GradientSurrogate, GradientWeights, WantedNodes
from lpigd_dist.solver.tuning import TUNING

MOVES = 30  # This many are kept, to tell how flat the loss can be.
SETTLED = 1e-9  # A change of theta by this share of its way so far counts as none.


@dataclass(frozen=True)
class MeasuredHessian:
    z: Array
    matrix: Array  # This is of the summed loss and the prior.
    precise: bool  # It is good enough for standard errors.
    share: float


class GradientObjective(Objective[Scatter]):
    surrogate: GradientSurrogate

    def __init__(self, setting: FitSetting, evaluations: Evaluations, start: Array, steers: bool) -> None:
        """With `steers`, Hessians guide the steps too."""
        super().__init__(setting, evaluations, start)
        self.surrogate = (GridGradients if setting.method.nodes == "grid" else AdaptiveGradients)(setting)
        self._steers = steers and setting.has_covariance and setting.method.epsilon is None
        self._precise = TUNING.hessian_accuracy * np.sqrt(len(setting.problem.x))
        self._sizes, self._noise, self._start = (
            ParameterSizes.of(self.space, start),
            np.outer([0.0, 1.0], np.ones(len(start))),
            start,
        )
        self._moves: deque[tuple[Array, Array]] = deque(maxlen=MOVES)  # Each is a step and its change of the gradient.
        self._levels: list[float] = []  # The rows' gradients were this large after each step.
        self._hessian: MeasuredHessian | None = None
        self._cheapest: GradientWeights | None = None  # These are the first weights that were good enough for one.
        self._data: GradientData | None = None
        self._failed = ""
        self._revived = set[tuple[int, int]]()  # These parameters have been moved over decades, to these sides.
        self._earlier: list[Array] = []  # An earlier fit has called its Hessian's nodes at these points.
        self._stepped = False  # Rows' gradients stay the same as theta moves, until they jump, as a quantile's do.
        self._seen, self._repeats = set[int](), 0  # So many trials in a row have given only gradients seen before.

    def take_over(self) -> None:
        self._earlier, nodes = earlier_stencil(self.evaluations, self.z, len(self.z) + 1)
        self.surrogate.include(WantedNodes(nodes))

    def accept(self, trial: TrialStep) -> None:
        self._moves.append((trial.z - self.z, trial.gradient - self.iterate.model.gradient))
        self._levels.append(float(np.linalg.norm(self._level(trial.z) * self._sizes.least)))
        super().accept(trial)

    def relinearise(self, goal: float) -> Asking[bool]:
        if not self.iterate.wants_derivatives:
            return False
        yield from self.finish()
        return True

    def finish(self) -> Asking[None]:
        if not self.setting.has_covariance or self._serves():
            return
        model, sharp, weights = self.iterate.model, self.iterate.errors.sharp, self._cheapest or self._weights
        response = max(TUNING.first_step * 10, TUNING.legible_change * 10 * model.noise)
        gradient_at = partial(self._summed_at, weights)
        # A gradient that steps changes only as rows cross, which takes long moves and new nodes to see.
        response = TUNING.stepped_response if sharp or self._stepped else response
        if sharp and not self._stepped:
            gradient_at = partial(self._resolved_at, goal=response * TUNING.jacobian_accuracy)
        matrix = yield from measure_hessian(model, gradient_at, self._stiffness(), response, response > 1)
        if matrix is None:
            self._failed = (
                f"The oracle fails right beside the answer, so there are no standard errors. {self.failure or ''}"
            )
        else:
            self._hessian = MeasuredHessian(
                self.z, matrix + self.space.prior_rows.T @ self.space.prior_rows, True, weights.share
            )

    def measure_noise(self) -> Asking[bool]:
        move = (
            hessian_axes(self.iterate.model).mean(axis=0) / self._stiffness()
            if self.setting.has_covariance
            else self._sizes.at(self.z)
        )
        move /= max(np.abs(move / self._sizes.at(self.z)).max() / TUNING.first_step, 1.0)
        found = yield from measure_noise(self.evaluations, self._weights.nodes[-2:], self.z, move)
        before, level = self._noise_at(self.z), self._level(self.z)
        self._noise = self._noise if found is None else np.array([np.sqrt(np.mean(found[0] ** 2, axis=0)), level])
        return bool((np.abs(np.log(self._noise_at(self.z) / before)) > np.log(TUNING.upset_change)).any())

    def explore(self) -> Asking[bool]:
        """A component that is zero at every node may not be at other rows, or some decades away."""
        dead, self.obstacle = (self._level(self.z) < 1 / LARGEST) & ~self.space.has_prior, ""
        if self._hessian and self._serves():  # A parameter that fits every row exactly has no gradient either.
            dead &= np.diag(self._hessian.matrix) * self._sizes.at(self.z) < 1 / LARGEST

        def shows(ids: Indices, z: Array) -> np.ndarray:
            """A change in another component counts too, since it may lead a term's factor away from zero."""
            there, here = (self.evaluations.values(ids, each) for each in (z, self.z))
            changed = np.abs(there - here) > TUNING.nonlinear_miss * self._level(self.z)
            return (np.abs(there[:, dead]).max(axis=1) > 1 / LARGEST) | changed[:, ~dead].any(axis=1)

        if dead.any() and len(
            found := (
                yield from other_rows(self.evaluations, self.setting.sites, self.z, self.z, shows, TUNING.sample_sites)
            )
        ):
            self.surrogate.include(WantedNodes(found, found))
            return True
        for j, side in ((j, side) for side in (0, -1, 1) for j in np.flatnonzero(dead)[: TUNING.noise_nodes]):
            if points := (
                yield from other_decades(
                    self.evaluations, self._sizes, self.z, j, self._weights.nodes[: TUNING.noise_nodes], side, shows
                )
            ):
                self.obstacle = (
                    f"{self.space.names[j]} has no effect here, only decades away; try bounds or another start"
                )
                if (j, side) not in self._revived:
                    self.z, self._sizes, self.obstacle = points[-1], ParameterSizes.of(self.space, points[-1]), ""
                    self._revived.add((j, side))
                    return True
        if self._fades() and not (yield from self._turns_upward()):
            self.obstacle = (
                "the loss only flattens out, as it does for classes that can be separated; add bounds or a prior"
            )
        return False

    def evidence(self) -> Evidence:
        hessian, answer, share = self._hessian, self.iterate.answer, self._weights.share
        evidence = Evidence(
            answer, self.evaluations.sites.x[self._weights.nodes], warnings=(self._failed,) * bool(self._failed)
        )
        if hessian is None or not hessian.precise:
            return evidence
        assert self._data
        matrix, values, x = hessian.matrix / hessian.share, self._data.values, self.setting.problem.x
        free, every = (
            PrincipalAxes.of_hessian(matrix, chosen) for chosen in (self.space.free(answer), answer == answer)
        )
        inner = np.ix_(*[self.space.free(answer)] * 2)
        lowest = np.linalg.eigvalsh(correlations(matrix, np.sqrt(np.abs(np.diag(matrix))))[inner]).min(initial=0)
        saddle = lowest < -TUNING.least_effect
        # Rows that are sorted by a label have lost the order in which they were measured.
        labelled = any(
            0 < np.count_nonzero(steps) < FEW_LEVELS and abs(np.sign(steps).sum()) == np.count_nonzero(steps)
            for steps in np.diff(x, axis=0).T
        )
        # A direction that is flat only because theta has run far along it is an asymptote.
        running = len(self._moves) == MOVES and (every.unidentified & (self._outward().sum(axis=0) > 0.3)).any()
        obstacle = "the gradient is zero here, but this is no minimum; try another start" * bool(saddle or running)
        return replace(
            evidence, free=free, every=every, scatter=self._scatter / np.sqrt(share), ordered=not labelled,
            rows=lambda: ((rows, gradients, None) for rows, gradients in self._weights.rows(values)),
            obstacle=obstacle,
        )  # fmt: skip

    def _look(self) -> Asking[Iterate[Scatter]]:
        first = self._data is None
        model, errors = yield from self._model_at(self.z)
        self._hessian = self._hessian if self._hessian and self._hessian.share == self._weights.share else None
        self.iterate = Iterate(model, self._weights, errors, self.z, model.distance)
        if self._earlier and self._steers and errors.total < 2 * self._precise and not errors.sharp:
            self._adopt_hessian(model)
        self._earlier = []
        error = np.hypot(errors.total, model.distance / (2 + 6 * self.setting.eagerness))
        if error > 4 * self._precise or self._weights.share < 1 or self._stepped:
            self._cheapest = None
        elif error <= self._precise:
            self._cheapest = self._cheapest or self._weights
        current = self._hessian and (self._hessian.z is self.z or self._serves())
        model = replace(model, hessian=self._hessian.matrix if self._hessian and current and self._steers else None)
        due = (
            self._steers
            and self._cheapest is not None
            and not self._serves()
            and not self._failed
            and not (errors.sharp or self._stepped)
        )
        return Iterate(
            model,
            self._weights,
            errors,
            *self._last_step(model),
            wants_derivatives=due,
            suspects_noise=first,
            weak=self._fades(),
        )

    def _model_at(self, z: Array) -> Asking[tuple]:
        self.evaluations.sites = self.surrogate.sites
        yield from self.evaluations.fetch([(self.surrogate.wanted().values, z)])
        values, rows, space = self.evaluations[z].values, len(self.setting.problem.x), self.space
        noise = self._noise_at(z)
        typical = np.sqrt(np.mean(values.data**2, axis=0) * rows) + 1e-150
        whiten = np.diag(1 / typical) if self.setting.has_covariance else np.array(1 / np.linalg.norm(typical))
        # The last scatter is the better unit, unless it is from where the gradients had died out.
        if self._data and np.abs(np.dot(typical, self._data.whiten)).max() < 1e30:
            whiten = self._data.whiten
        self._weights = weights = self.surrogate.learn(GradientData(values, whiten, noise, self.near))
        summed, least = weights.gradient(values), self._least_scatter(z)
        root = np.array(np.linalg.norm(np.maximum(least, typical / np.sqrt(len(z)))))
        if self.setting.has_covariance:
            self._scatter = np.vstack([weights.scatter(values), space.prior_rows])
            root = np.vstack([self._scatter, np.diag(least)])
            root = (
                np.eye(len(z)) * (np.linalg.norm(root) + 1e-150) if self.setting.method.epsilon else root
            )  # The gap follows the plain norm.
        model = Scatter(
            z=z,
            gradient=summed + space.prior_gradient(z),
            space=space,
            sizes=self._sizes.at(z),
            unit=1 / rows / weights.share,
            root=root,
        )
        self._data = GradientData(values, model.whiten if model.whiten.size else whiten, noise, self.near)
        errors = self.surrogate.error(self._data, summed)
        return replace(model, noise=errors.floor), errors

    def _trial(self, z: Array, gradient: bool) -> Asking[TrialStep]:
        """Workers that would idle take a Hessian along, which saves the steps that would learn it."""
        model, nodes, weights, setting = (
            self.iterate.model,
            np.union1d(self.surrogate.wanted().values, self._weights.nodes),
            self._weights,
            self.setting,
        )
        precise = self._cheapest is not None and not self._serves() and setting.eagerness > 0
        weights, moves = (self._cheapest if precise else None) or weights, np.zeros((0, len(z)))
        if (
            self._steers
            and not self.iterate.errors.sharp
            and (precise or len(weights.nodes) * len(z) < TUNING.calls_per_worker * setting.width * setting.eagerness)
        ):
            axes = (
                hessian_axes(model)
                * max(TUNING.first_step * 10, TUNING.legible_change * 10 * model.noise)
                / self._stiffness()
            )
            moves = np.array(
                [
                    self.space.snapped(z + axis / max(np.abs(axis / model.sizes).max() / TUNING.first_step, 1.0)) - z
                    for axis in axes
                ]
            )
        if not (yield from self.evaluations.succeeds([(nodes, z), *((weights.nodes, z + move) for move in moves)])):
            moves = moves[:0]
            yield from self.evaluations.fetch([(nodes, z)])
        if len(moves):
            changes = np.array(
                [weights.gradient(self.evaluations[z + move].values) for move in moves]
            ) - weights.gradient(self.evaluations[z].values)
            sized = np.linalg.norm(changes @ hessian_axes(model).T, axis=1)
            good = precise and TUNING.first_step**2 < sized.min() and sized.max() < 1
            self._hessian = self._from_changes(z, moves, changes, good, weights)
        assert self._data
        found = self._weights.for_trial(replace(self._data, values=self.evaluations[z].values)).gradient(
            self.evaluations[z].values
        )
        found, known = found + self.space.prior_gradient(z), len(self._seen)
        self._seen.update(hash(row.tobytes()) for row in self.evaluations[z].values.data[: TUNING.first_nodes])
        self._repeats = (self._repeats + 1) * (len(self._seen) == known)
        if self._repeats > TUNING.patience and self._steers and not self._stepped:
            # The jump moves through the rows with theta, so no nodes hold from one step to the next.
            self._stepped = True
            self.surrogate.include(WantedNodes(np.arange(len(setting.sites))))
        return TrialStep(z, float((model.gradient + found) @ (z - model.z) / 2), found)

    def _adopt_hessian(self, model: Scatter) -> None:
        """From the earlier fit's points, if the near ones span every direction."""
        weights, tables = self._weights, [self.evaluations[z] for z in (self.z, *self._earlier)]
        tables = [each for each in tables if each.values.holds(weights.nodes).all()]
        moves, changes = np.array([(each.z, weights.gradient(each.values)) for each in tables]).transpose(1, 0, 2)
        moves, changes = moves - moves[0], changes - changes[0]
        near = np.linalg.norm(changes @ model.whiten, axis=1) < 3 * self._precise
        if np.linalg.matrix_rank(changes[near] @ model.whiten, TUNING.first_step / 10) == len(self.z):
            self._hessian = self._from_changes(self.z, moves[near], changes[near], True, weights)

    def _from_changes(
        self, z: Array, moves: Array, changes: Array, precise: bool, weights: GradientWeights
    ) -> MeasuredHessian:
        prior = self.space.prior_rows
        return MeasuredHessian(z, from_changes(moves, changes) + prior.T @ prior, precise, weights.share)

    def _last_step(self, model: Scatter) -> tuple[Array, float]:
        """Newton's step needs no call if the Hessian has foreseen the last move, and no bound gets in the way."""
        space, z = self.space, model.z
        if model.hessian is None or not self._moves or not self._serves() or self.iterate.errors.sharp:
            return z, model.distance
        axes, (move, change) = PrincipalAxes.of_hessian(model.hessian, ~model.held), self._moves[-1]
        end = z - axes.solve(model.gradient)
        held = space.held(end, model.gradient + model.hessian @ (end - z))
        missed = np.linalg.norm((change - model.hessian @ move) @ model.whiten) / (
            np.linalg.norm(change @ model.whiten) + 1e-300
        )
        if axes.null.size or 2 * missed > 1 or ((end < space.low) | (end > space.high) | (held != model.held)).any():
            return z, model.distance
        return end, max(2 * float(missed), TUNING.jacobian_accuracy) * model.distance

    def _serves(self) -> bool:
        """Whether the last Hessian is precise and near enough for standard errors."""
        hessian = self._hessian
        moved = (
            np.linalg.norm(np.dot(hessian.matrix @ (self.z - hessian.z), self.iterate.model.whiten))
            if hessian
            else np.inf
        )
        return bool(hessian and hessian.precise and moved <= 8 * self._precise)

    def _stiffness(self) -> float:
        """The Hessian over the scatter, along the last move. It is 1 for a log-likelihood."""
        whiten = self.iterate.model.whiten
        ratios = (float(np.sum(np.dot(y, whiten) ** 2) / (s @ y)) for s, y in reversed(self._moves) if s @ y > 0)
        return next(ratios, 1.0) or 1.0

    def _outward(self) -> Array:
        """(moves, p): how far each of the last moves has led away from zero, in sizes."""
        moves = np.reshape([move for move, _ in self._moves][-TUNING.patience :], (-1, len(self.z)))
        return moves * self.z / self._sizes.at(self.z) ** 2

    def _fades(self) -> bool:
        """Whether theta keeps running outward, while every row's gradient dies away."""
        outward = self._outward().sum(axis=1)
        levels = self._levels[-TUNING.patience :]
        running = len(outward) == TUNING.patience and min(outward) > 0 and np.mean(outward) > TUNING.unsettled_step
        dying = running and levels[-1] < min(TUNING.least_effect * max(self._levels), *levels[-4:-1], levels[-3] / 2)
        return bool(dying and self.setting.method.epsilon is None)

    def _turns_upward(self) -> Asking[bool]:
        """Whether the loss rises further along the way that theta has been running."""
        way = np.sum([move for move, _ in self._moves][-TUNING.patience :], axis=0)
        beyond = yield from self.trial(self.z + way, gradient=True)
        if turns := beyond is None or beyond.gradient @ way > abs(self.iterate.model.gradient @ way):
            self._moves.clear()
        return bool(turns)

    def _summed_at(self, weights: GradientWeights, z: Array) -> Asking[Array | None]:
        try:
            yield from self.evaluations.fetch([(weights.nodes, z)])
        except EvaluationFailed as failure:
            self.failure = failure
            return None
        return weights.gradient(self.evaluations[z].values)

    def _resolved_at(self, z: Array, goal: float) -> Asking[Array | None]:
        """Through a surrogate of its own, which is refined for this z."""
        other = GradientObjective(self.setting, self.evaluations, z, False)
        other.surrogate.include(WantedNodes(self._weights.nodes))
        other.near = self.near
        try:
            model, errors = yield from other._model_at(z)
            while other.surrogate.refine(goal, 0.0) if errors.total > goal else other.surrogate.validate():
                model, errors = yield from other._model_at(z)
        except EvaluationFailed:
            return None
        return model.gradient - self.space.prior_gradient(z)

    def _level(self, z: Array) -> Array:
        return np.abs(self.evaluations[z].values.data).max(axis=0) + 1e-300

    def _noise_at(self, z: Array) -> Array:
        """(p,): the rounding, or the measured noise, which shrinks along with the gradients."""
        stretch, values = self.space.stretch(z), self.evaluations[z].values.data[: TUNING.sample_sites]
        raw = np.zeros((len(values), len(self.setting.problem.parameters)))
        raw[:, self.space.moving] = values / stretch
        # Gradients of one or two digits are not rounded: they are signs or indicators, as a quantile's are.
        errors = self.evaluations.rounding.noise(raw) * (self.evaluations.rounding.digits > 2)
        rounding = np.sqrt(np.mean(errors[:, self.space.moving] ** 2, axis=0)) * stretch
        return (
            np.maximum(rounding, self._noise[0] * (np.minimum(self._level(z), self._noise[1]) / self._noise[1]))
            + 1e-300
        )

    def _least_scatter(self, z: Array) -> Array:
        """(p,): on exact data the rows' gradients vanish together, so below this they count as zero."""
        values, tolerance = self.evaluations[z].values.data, self.setting.method.tolerance
        least = 1e-14 * np.sqrt(np.mean(values**2, axis=0)) * len(self.setting.problem.x) * np.sqrt(len(z)) / tolerance
        # Only a short move shows how the gradients change here.
        if not self._moves or np.abs(self._moves[-1][0] / self._sizes.at(z)).max() > TUNING.unsettled_step:
            return least
        (move, change), way = self._moves[-1], np.abs(z - self._start)
        settled = np.maximum(
            np.maximum(SETTLED * np.minimum(np.abs(z), way), 1e-14 * way), 10 * self.space.quanta(z) / tolerance
        )
        return np.clip(np.abs(change) / (np.linalg.norm(move / (settled + 1e-150)) + 1e-100), least, 1e10 * LARGEST)

    def _row_gradients(self, table: Evaluations, rows: Indices, points: list[Array]) -> Asking[list[Array]]:
        lines = table.sites.row_line[rows]
        yield from table.fetch([(np.unique(lines), z) for z in points])
        return [table[z].values[lines] for z in points]

    def _tolerance_for(self, epsilon: float) -> float:
        """F - F* ≤ |∇F|² / (2 mu). Without `mu`, a direction that no step has taken may be four times as flat."""
        model = self.iterate.model
        curvatures = [model.unit * (s @ y) / (s @ s) / 4 for s, y in self._moves if s @ y > 0]
        mu = self.setting.method.mu or (min(curvatures) if len(curvatures) >= min(3, len(self.z)) else 0.0)
        least = np.linalg.svd(np.atleast_2d(model.whiten), compute_uv=False).min(initial=1e100)
        return float(np.sqrt(2 * mu * epsilon) * least / model.unit) or TUNING.first_step**2
