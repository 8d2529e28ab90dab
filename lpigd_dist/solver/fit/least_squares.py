"""A simulator's fit: the surrogate's values and Jacobians, summed over the rows into a quadratic model."""

import math
from collections import deque
from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking, alongside
from lpigd_dist.solver.derivatives.calibration import first_probes
from lpigd_dist.solver.derivatives.differences import Differences
from lpigd_dist.solver.derivatives.jacobians import Jacobians, Linearisation, SuppliedJacobians
from lpigd_dist.solver.derivatives.noise import measure_noise
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.evaluations import Evaluations
from lpigd_dist.solver.fit.long_steps import LongSteps, weak_parameters
from lpigd_dist.solver.fit.objective import Iterate, Objective
from lpigd_dist.solver.fit.summation import Summation
from lpigd_dist.solver.fit.warm_start import earlier_stencil
from lpigd_dist.solver.grid.surrogate import GridSimulator
from lpigd_dist.solver.inference.simulator import Summed, simulator_evidence
from lpigd_dist.solver.inference.solution import Evidence
from lpigd_dist.solver.optimize.bundle import aggregated
from lpigd_dist.solver.optimize.models import Quadratic
from lpigd_dist.solver.optimize.protocol import TrialStep
from lpigd_dist.solver.problem import Method
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.surrogate.adaptive import AdaptiveSimulator
from lpigd_dist.solver.surrogate.protocol import SimulatorData, SimulatorSurrogate, WantedNodes
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.tuning import TUNING


class LeastSquares(Objective[Quadratic]):
    surrogate: SimulatorSurrogate

    def __init__(self, setting: FitSetting, outputs: OracleOutputs, start: Array, extrapolates: bool) -> None:
        """With `extrapolates`, the last step needs no call."""
        super().__init__(setting, outputs.evaluations, start)
        self.surrogate = (GridSimulator if setting.method.nodes == "grid" else AdaptiveSimulator)(
            setting, outputs.measured
        )
        self.outputs, self._extrapolates, self._summation = outputs, extrapolates, Summation(setting, outputs)
        self.jacobians: Jacobians = Differences(outputs, ParameterSizes.of(self.space, start))
        self.resized = np.zeros(len(start), bool)  # Long steps have found these parameters a larger size.
        self.revived = np.zeros(len(start), bool)  # They have moved these to where they act, although the loss rose.
        self.before_rise: tuple[Array, float] | None = None  # This is the z that the last one left, and its mean loss.
        self._noise_measured_at = TUNING.noise_nodes  # There were this many nodes with Jacobians then.
        self.summed: Summed | None = None
        self._exploring = self._noise_is_inferred = False
        self._infers_noise = True  # A miss may count as noise without a measurement.
        self._missed = 0.0  # The last misses would show this much noise. It is 0 if that would be harmful.
        self._restarted: Array | None = None  # The differences were last begun anew at this z.
        self._redundant = False  # Some combination of parameters has had no effect. A stale Jacobian would give it one.
        self._cuts: deque[tuple[Array, Array]] = deque(maxlen=len(start) + 3)
        self._rates: deque[float] = deque([0.0], maxlen=2)  # Each step has left this share of itself to the next.
        self._step: Array | None = None  # This led here, if it was the model's whole step.

    @property
    def unexplained(self) -> float:
        """The residuals' variance over that of the data."""
        assert self.summed
        tally, signal = self.summed.sums.tally, self.outputs.sizes.signal / self.summed.likelihood.scale
        return float(tally.squares.sum() / (tally.count @ signal**2 + 1e-300))

    def take_over(self) -> None:
        points, nodes = earlier_stencil(self.evaluations, self.z, len(self.z) + 2)
        self.surrogate.include(WantedNodes(self.evaluations.called(self.z), nodes))
        self._noise_measured_at = max(len(nodes), self._noise_measured_at)
        if isinstance(self.jacobians, Differences) and len(nodes):
            self.jacobians.take_over(self.z, points, nodes)

    def validate(self) -> bool:
        return self.surrogate.validate() | self.jacobians.validate(self.z)

    def relinearise(self, goal: float) -> Asking[bool]:
        yield from ()
        return self.jacobians.improve(self.z, goal, len(self.z))

    def accept(self, trial: TrialStep) -> None:
        model = self.iterate.model
        whole = model.length(trial.z - self.z - model.newton) < model.distance / 10 < TUNING.near / 10
        self._step = trial.z - self.z if whole else None
        super().accept(trial)

    def explore(self) -> Asking[bool]:
        self.careful, model = False, self.iterate.model
        drowned = self.outputs.measured_noise.any() and (model.axes.unidentified & model.root.any(axis=0)).any()
        if self.jumps and drowned:
            self.obstacle = "the outputs jump as the parameters move, so no gradient leads further"
            return False
        if drowned and self._noise_is_inferred:
            # Curvature may have passed for that noise, so no direction is given up before a line has shown it.
            self._noise_is_inferred = self._infers_noise = False
            self.outputs.set_noise(0 * self.outputs.measured_noise, self.z)
            yield from self.measure_noise()
            self.jacobians.restart(self.jacobians.sizes)
            return True
        # Short steps fail, and seem to meet a kink, also where the sizes or the old differences have gone wrong.
        # Those can also feign a minimum at which the model is far worse than a constant.
        is_doubtful = self._is_cramped() or self.unexplained > TUNING.wild_rise**2
        if is_doubtful and (self._restarted is None or model.moved(self._restarted, model.gradient) > 1):
            yield from self.measure_noise()
            self._restarted = self.z
            if self.jumps and not self._cuts:
                return False
            self._cuts.clear()
            own = ParameterSizes.of(self.space, self.z)
            self.jacobians.restart(self.jacobians.sizes.measured(self.resized, own.least, own.origin))
            return True
        self._exploring = True
        moved, self._exploring = (yield from LongSteps(self).take()), False
        return moved

    def measure_noise(self) -> Asking[bool]:
        self._noise_measured_at = max(len(self.jacobian_nodes), self._noise_measured_at)
        model, outputs, nodes = self.iterate.model, self.outputs, self.jacobian_nodes[-TUNING.noise_nodes :]
        move = model.whiten @ np.linspace(1.0, 0.6, len(model.whiten.T)) * max(1.0, model.distance / 100)
        move = move if move.any() else model.sizes
        move = move / max(
            np.abs(move / model.sizes).max() / (10 * TUNING.first_step), 1e-100 if not model.whiten.size else 1.0
        )
        move *= min(np.sqrt(10 * self.tolerance()), 1.0)  # At a fine tolerance even a third derivative would count.
        if (found := (yield from measure_noise(self.evaluations, nodes, self.z, move))) is None:
            return False
        lines, before = self.evaluations.sites.lines(nodes), outputs.measured_at(self.z) / max(outputs.correction, 1.0)
        outputs.set_noise(np.zeros(len(before)), self.z)
        short, noise, rounding = (
            np.sqrt(np.mean((each * outputs.root(lines)) ** 2, axis=0))
            for each in (*found, outputs.noise(lines, self.z))
        )
        # Jumps that alone would exceed the tolerance are no noise that calls could average out.
        if np.sqrt(np.mean((noise / self._summation.likelihood.scale) ** 2) * len(self.z)) > self.tolerance():
            self.jumps, noise = (
                self.jumps or bool(np.linalg.norm(short) < np.linalg.norm(noise) / TUNING.upset_change),
                short,
            )
        # A short line may lie between two jumps of a solver's error, so it cannot show that the noise is gone.
        outputs.set_noise(np.maximum(noise * (noise > TUNING.surprising * rounding), before / 1.5), self.z)
        now, then = (
            np.linalg.norm(np.hypot(each, rounding) / self._summation.likelihood.scale)
            for each in (outputs.measured_noise, before)
        )
        return not then / 2 <= now <= 2 * then

    def takes_jumps_for_noise(self) -> bool:
        if takes := self._missed > TUNING.noise_margin * self.iterate.model.noise:
            self._set_noise(self._missed)
        return takes

    def evidence(self) -> Evidence:
        assert self.summed
        return simulator_evidence(
            self.setting,
            self.summed,
            self._summation.rule,
            self.outputs.measured,
            self._data,
            self.iterate.answer,
            self.evaluations.sites.x[self.summed.weights.nodes],
        )

    def _look(self) -> Asking[Iterate[Quadratic]]:
        z, wanted, before = self.z, self.surrogate.wanted(), self.summed
        if before is None:
            # Only a reply shows whether the simulator has its own Jacobians, but a short round can do without knowing.
            room = TUNING.calls_per_worker * self.setting.width * self.setting.eagerness
            if len(wanted.jacobians) * (len(z) + 2) <= room and not len(self.evaluations[z].values.lines):
                probes = [(wanted.jacobians, point) for point in first_probes(self.jacobians.sizes, z)]
                yield from self.evaluations.succeeds([(wanted.values, z), *probes])
            yield from self.evaluations.fetch([(wanted.values, z)])
            if len(self.evaluations[z].jacobians.lines):
                self.jacobians = SuppliedJacobians(self.outputs, self.jacobians.sizes)
        yield from self.jacobians.fetch(z, wanted)
        self.jacobian_nodes, linearisation = wanted.jacobians, self.jacobians.linearise(z, wanted.jacobians)
        weights = self.surrogate.learn(self._node_data(linearisation))
        self.summed = summed = self._summation.at(
            z, weights, linearisation, self.jacobians.sizes.at(z), self.jacobian_nodes, self.radius
        )
        self._data = self._node_data(linearisation)
        errors = self.surrogate.error(self._data, summed.sums)
        # Values and Jacobians have their own cells, so the loss and its gradient disagree by this much.
        mismatch = errors.from_jacobian + 2 * errors.total * (not weights.exact)
        model = replace(summed.model, mismatch=mismatch)
        self.iterate = Iterate(model, weights, errors, z, model.distance)
        reach = float(np.hypot(model.reach, self.tolerance() / TUNING.near_jacobian_error / 2))
        # Noise is harmless below the loss that the tolerance allows, once the residuals will shrink no further.
        count = summed.sums.tally.count.sum()
        harmless = (
            min(self.tolerance(), TUNING.loosest_validation) ** 2
            / 2
            * (model.distance < min(np.sqrt(count) / 2, TUNING.near))
        )
        jacobian = self.jacobians.assess(model, summed.sums, summed.unit, reach, harmless * self._infers_noise)
        self._missed = jacobian.missed * (jacobian.missed < harmless * self._infers_noise)
        if jacobian.noise:
            self._set_noise(jacobian.noise)
        if (
            before is None
            or len(before.weights.nodes) != len(weights.nodes)
            or abs(summed.unit / before.unit - 1) > TUNING.scale_drift
            or (self._summation.scale_shifts_answer and summed.likelihood is not before.likelihood)
        ):
            self._cuts.clear()
        if self._cuts and _is_local(model):
            model = aggregated(model, self._cuts)
        if self.careful and _is_local(summed.model):
            self._cuts.append((z, summed.model.newton))
        step, self._step = model.root @ (0 * z if self._step is None else self._step), None
        # A step that is short against the derivatives' error shows only how they have changed.
        if np.linalg.norm(step) > jacobian.now / TUNING.surprising:
            self._rates.append(
                float(np.clip(step @ model.root @ model.newton / (step @ step + 1e-300), -1.0, TUNING.slowest_rate))
            )
        # Differences that were taken before the noise was known may be drowned in it, which shows no redundancy.
        if model.distance < 1 or not self.outputs.measured_noise.any():
            self._redundant |= bool((np.count_nonzero(model.axes.null, axis=0) > 1).any())
        # Steps that are slow because the loss is flat lead less far in standard errors than those that chase the noise.
        flatness = float((1 - max(*self._rates, 0.0)) ** (-1.0 if self._summation.scale_shifts_answer else -0.5))
        # A gentle slope may steepen along a long step, so a loose tolerance does not let the fit stop on one.
        caution = 1.0 if _is_local(model) else max(self.setting.method.tolerance / Method.tolerance, 1.0)
        answer, remaining = z, model.distance * flatness * caution
        share = max(*map(abs, self._rates), TUNING.jacobian_accuracy) + errors.relative_jacobian
        # A step changes the estimated noise, and if that moves the minimum, only the next look shows how far.
        share = max(share, TUNING.worth_a_step * self._summation.scale_shifts_answer)
        stepped = flatness * float(np.hypot(jacobian.after_step, share * model.distance))
        if model.bounded_below and not self._summation.rule.known:
            # The residuals that the step leaves set the size of a standard error there.
            stepped /= np.sqrt(max(1 - model.distance**2 / (2 * model.loss + 1e-300), 1e-30))
        short = (
            np.abs(model.newton / model.sizes).max() < TUNING.unsettled_step or model.distance < self.tolerance() / 2
        )
        if self._extrapolates and short and stepped < remaining and not (self._cuts or self.failure or errors.sharp):
            answer, remaining = self.space.snapped(z + model.newton), stepped
        return Iterate(
            model,
            weights,
            errors,
            answer,
            remaining,
            jacobian.now,
            flatness,
            summed.likelihood.mean_loss(summed.sums.tally),
            wants_derivatives=bool(model.axes.null.size or self._redundant) and model.distance < 1,
            # Noise would pass for a rough model, so it is measured whenever that costs little beside the nodes.
            suspects_noise=jacobian.surprised or len(self.jacobian_nodes) > 3 * self._noise_measured_at,
            weak=bool(weak_parameters(model, self.jacobians.sizes).any()) or (self._is_cramped() and not self._cuts),
            jacobian_cost=len(z) * len(self.jacobian_nodes) / len(weights.nodes),
            jacobian_noise=float(
                np.linalg.norm(model.noise_root @ model.whiten) / np.sqrt(max(len(model.whiten.T), 1))
            ),
        )

    def _trial(self, z: Array, gradient: bool) -> Asking[TrialStep]:
        assert self.summed
        summed, wanted, model, eagerness = (
            self.summed,
            self.surrogate.wanted(),
            self.iterate.model,
            self.setting.eagerness,
        )
        asked, gradient = gradient, gradient or self.careful
        nodes = np.union1d(wanted.jacobians, self.jacobian_nodes) if gradient else wanted.jacobians
        # Workers that would idle take probes for the Jacobians that the next round will want.
        probes = max(round(eagerness * len(z)), (self.setting.width - 2) // len(nodes), len(z) * gradient)
        probes *= not self._exploring
        # A probe is no shorter than the next step needs, which keeps it clear of noise that is not yet measured.
        goal = TUNING.jacobian_accuracy * max(
            self.tolerance(), model.distance / TUNING.look_ahead ** (not self.iterate.suspects_noise)
        )
        if probes and self.jacobians.improve(z, goal, probes) and probes >= len(z) and not gradient:
            self.jacobians.validate(z)
        needs = WantedNodes(np.union1d(wanted.values, summed.weights.nodes), nodes, wanted.tested)
        noise = [self.measure_noise()] if eagerness and self.iterate.suspects_noise else []
        yield from alongside([*noise, self.jacobians.fetch(z, needs)])
        values = self.evaluations[z].values
        columns = self.jacobians.linearise(z, nodes).columns if gradient else self._data.jacobians
        there = self._summation.trial(
            summed, z, replace(self._data, values=values), NodeTable(columns.lines, columns.data[..., : len(z)])
        )
        # Unless it has asked for the gradient there, an optimiser compares the trial with its own Jacobians.
        compared = (
            there
            if asked == gradient
            else self._summation.trial(summed, z, replace(self._data, values=values), self._data.jacobians)
        )
        trial = TrialStep(z, there.loss - model.loss, compared.gradient)
        if not trial.rise < TUNING.wild_rise * abs(model.loss):
            self.jacobians.forget(z)
        elif self.careful and _is_local(there):
            self._cuts.append((z, there.newton))
        return trial

    def _set_noise(self, norm: float) -> None:
        """From its norm over all rows, in standard errors."""
        assert self.summed
        each = self.summed.likelihood.scale / np.sqrt(self.summed.sums.tally.count.sum())
        self.outputs.set_noise(norm * each, self.z)
        self._noise_is_inferred = True

    def _is_cramped(self) -> bool:
        """Whether the plain step is too long to ignore, and yet a kink or a tiny trust region holds it back."""
        assert self.summed
        model = self.summed.model
        held = self._cuts or self.radius < min(10 * TUNING.first_step, math.hypot(*model.newton / model.sizes))
        return bool(held and model.distance > self.tolerance())

    def _node_data(self, linearisation: Linearisation) -> SimulatorData:
        z, columns, summed, outputs = self.z, linearisation.columns, self.summed, self.outputs
        jacobians = NodeTable(columns.lines, columns.data[..., : len(z)])
        importance = outputs.sizes.root / outputs.sizes.signal if summed is None else summed.importance
        lengths = np.linalg.norm(jacobians.data * importance[:, None], axis=(0, 1))
        whiten = (
            summed.model.whiten
            if summed and summed.model.whiten.size
            else np.diag(1 / np.where(lengths > 0, lengths, 1.0))
        )
        repeats = self.setting.replicates  # Equal rows share the oracle's error, so it does not average out over them.
        return SimulatorData(
            self.evaluations[z].values, jacobians, linearisation.changes, whiten, importance,
            noise=lambda lines: outputs.noise(lines, z),
            relative_noise=summed.model.noise / np.sqrt(summed.sums.tally.count.sum() / repeats) if summed else 0.0,
            jacobian_noise=float(np.linalg.norm(linearisation.noise_root @ whiten)),
            near=self.near,
        )  # fmt: skip

    def _row_gradients(self, table: Evaluations, rows: Indices, points: list[Array]) -> Asking[list[Array]]:
        sites, sizes, found = table.sites, self.jacobians.sizes, []
        lines, measured = sites.row_line[rows], self.outputs.measured.take(sites.rows[rows])
        steps = np.sign(self.space.room(points[0])) * TUNING.first_step**2 * sizes.at(points[0])
        groups = [[z, *(z + np.diag(steps))] for z in points]
        yield from table.fetch([(np.unique(sites.owners(lines)), z) for group in groups for z in group])
        for group in groups:
            base, *moved = (table[z].values[lines] for z in group)
            slopes = self._summation.likelihood.rows(measured, base)[0].slope
            found.append(np.einsum("kq,pkq->kp", slopes, moved - base) / steps)
        return found

    def _tolerance_for(self, epsilon: float) -> float:
        return float(np.sqrt(2 * epsilon / self.iterate.model.unit))


def _is_local(model: Quadratic) -> bool:
    """A step stands for its gradient only while it is too short for the Jacobian to change along it."""
    return bool(np.abs(model.newton / model.sizes).max() < TUNING.longest_probe)
