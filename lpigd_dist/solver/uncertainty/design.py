"""The calls behind a `Surface`: some points in the parameters, each at the same nodes.

The values at the fit's answer are interpolated from the fit's own fine nodes. Only their changes from there are
interpolated at the other points. An error in a change acts on the loss as an error in a Jacobian does, so the fit's
surrogate picks those nodes, with the principal changes in the place of its Jacobian.
"""

from dataclasses import replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.errors import JobError, OracleError
from lpigd_dist.shards import InCoordinator
from lpigd_dist.solver.asking import Asking, alongside
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.evaluations import EvaluationFailed, Evaluations
from lpigd_dist.solver.inference.error_model import ErrorModel
from lpigd_dist.solver.inference.predict import in_stages, nearest_sites
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured
from lpigd_dist.solver.losses.link import OutputLink
from lpigd_dist.solver.losses.scale import ScaleRule
from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.surrogate.adaptive import AdaptiveSimulator
from lpigd_dist.solver.surrogate.protocol import SimulatorData, WantedNodes
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.trajectories import own_sites, shared_sites
from lpigd_dist.solver.tuning import TUNING
from lpigd_dist.solver.uncertainty.deviance import Deviance
from lpigd_dist.solver.uncertainty.noise import OracleNoise
from lpigd_dist.solver.uncertainty.response import Response
from lpigd_dist.solver.uncertainty.surface import Criterion, Surface
from lpigd_dist.solver.uncertainty.tuning import (
    FAR_LOGARITHM,
    FAR_RATIO,
    LEGIBLE,
    NEGLIGIBLE,
    RELATIVE_SHIFT,
    WILD,
    WORST_SHIFT,
)

MOST_PARAMETERS = 30  # The regression and the chains take too long for more.
MOST_POINTS = 700  # A regression costs the cube of its points.
MOST_RETREATS = 6  # A first point that has been shortened so often, to a third each time, will not work at all.
VAST = 10.0  # A likelihood that is widened by more reaches far beyond where a model is nearly linear.
LEAST_FREEDOM = 5.0  # One of several scales that has fewer degrees of freedom could be fitted away.


class Design:
    surface: Surface  # This exists after `start`.

    def __init__(
        self, problem: Problem, method: Method, model: ErrorModel, known: Array | None, integrates_noise: bool
    ) -> None:
        """The parameters start at the fit's answer, and `known` has the inputs of its nodes."""
        assert problem.y is not None
        self.space = space = Space(problem.parameters, problem.prior_covariance)
        if len(space) > MOST_PARAMETERS:
            raise JobError(
                f"The fit has {len(space)} free parameters, and profiles and posteriors take {MOST_PARAMETERS}. "
                "Fix some, or use the result's intervals."
            )
        method = Method(loss=method.loss, seed=method.seed, nodes="all" if method.nodes == "all" else "adaptive")
        self._setting = FitSetting(problem, method, 1, InCoordinator(), space, own_sites(problem, method.seed))
        link = OutputLink.of(LOSSES[method.loss], problem.transform, problem.y.shape[1])
        link = link.stabilised(problem.y, problem.sigma)
        self.model, self.z, self._known, self.rng = model, space.start, known, np.random.default_rng(method.seed)
        self._evaluations = Evaluations(problem, space, link, self._setting.sites)
        self._outputs = OracleOutputs(self._evaluations, link, Measured.of(problem, problem.y, link))
        self._likelihood = Likelihood(link, model.scale)
        rule = ScaleRule.of(problem, link, self._outputs.sizes)
        self._pooling = np.ones((len(model.scale), 1)) if rule.shared or rule.known else np.eye(len(model.scale))
        leverage = model.leverage @ self._pooling
        freedom = np.count_nonzero(self._outputs.measured.root, axis=0) @ self._pooling - leverage
        held = rule.known or link.loss.scale_from != "mean square"
        self.criterion = Criterion(
            space,
            model.dispersion if held else 1.0,
            None if held else leverage * (not integrates_noise),
            np.maximum(LEAST_FREEDOM - freedom, 0.0) * (len(freedom) > 1),
        )
        self.freedom = np.inf if rule.known else max(float(freedom.sum()), 1.0)
        self._points, self._walls = [self.z], list[Array]()
        self._response: Response | None = None
        self.failure: EvaluationFailed | None = None  # This is the last one.
        self.input_error = np.inf  # This is what interpolation across the inputs leaves, in standard errors.
        self.surprise = 1.0  # The last points missed their prediction by this many of its standard deviations.
        self._measure_parameters()

    def _measure_parameters(self) -> None:
        """`axes` (p, p) are a standard error long, or as long as the parameters' own sizes. `far` is (2, p)."""
        space, z, root = self.space, self.z, self.model.information
        lengths = np.linalg.norm(root, axis=0)
        alone = np.divide(1.0, lengths, out=np.zeros(len(z)), where=lengths > 0)  # The others are held for this error.
        sizes = np.where(space.log, 1.0, np.maximum(np.abs(z), np.minimum(10 * alone, space.high - space.low)))
        sizes = np.minimum(np.where(sizes > 0, sizes, 1.0), space.high - space.low)
        self._sizes, self._stretch, self._longest = sizes, 1.0, 1.0
        self._knees = np.where(space.log, 0.0, sizes / 30)
        self._metric = np.vstack([root / self.model.widening.min(), np.diag(2 / sizes)])
        _, stiffness, directions = np.linalg.svd(self._metric * sizes, full_matrices=False)
        self.axes = sizes[:, None] * directions.T / stiffness
        errors = np.linalg.norm(self.model.robust, axis=1)
        reach = np.where(space.log, FAR_LOGARITHM, FAR_RATIO * np.maximum(sizes, errors))
        prior = (
            np.abs(space.prior_mean - z) + 10 * np.linalg.norm(np.linalg.pinv(space.prior_rows * sizes), axis=1) * sizes
        )
        reach, bounds = np.maximum(reach, prior * space.has_prior), np.array([space.low, space.high])
        self.unbounded: Mask = np.isinf(bounds)
        self.far = np.where(self.unbounded, z + np.outer([-1, 1], reach), bounds)

    @property
    def is_spent(self) -> bool:
        """Whether more points are unlikely to help."""
        return len(self._points) > MOST_POINTS or len(self._walls) > 10 + 4 * len(self.z)

    @property
    def obstacle(self) -> str:
        if self.failure:
            return "the oracle fails at parameters that the data allows; mend that, or set bounds"
        if self.model.widening.max() > VAST:
            return "the robust errors allow more than the surrogate can cover; --plain (robust=False) leaves them out"
        return "the outputs are too rough in the parameters, or too noisy"

    def start(self) -> Asking[None]:
        """Call on either side of the answer along each principal axis, and in one direction that mixes them."""
        setting, evaluations, p = self._setting, self._evaluations, len(self.z)
        setting.sites = evaluations.sites = yield from shared_sites(evaluations, setting.method.seed)
        self._surrogate = AdaptiveSimulator(setting, self._outputs.measured)
        first, *stages = in_stages(setting.sites, known := nearest_sites(setting.sites, self._known))
        self._surrogate.include(WantedNodes(first))
        evaluations.reason, wanted = "start: the values at the answer", self._surrogate.wanted()
        yield from evaluations.fetch([(known := np.union1d(known, wanted.values), self.z)])
        inward = np.diag(np.sign(self.space.room(self.z)) / np.linalg.norm(self._metric, axis=0))
        mixed = self.axes @ np.linspace(1.0, 0.6, p) / np.sqrt(p)
        moves = [max(mixed, -mixed, key=lambda move: np.linalg.norm(self._metric @ (self._inside(move) - self.z)))]
        noise = yield from OracleNoise.measure(evaluations, wanted.jacobians, moves[0])
        self._outputs.measured_noise = noise.typical(self._outputs.root(noise.lines))
        self._outputs.noise_level = self._outputs.level(self.z)
        evaluations.reason = "start: the first points around the answer"
        # Near points would show little but a noisy oracle's noise, so the regression then works inward from far ones.
        longest = TUNING.longest_probe / np.abs(self.axes / self._sizes[:, None]).max(axis=0)
        radii = np.maximum(np.minimum(LEGIBLE * noise.share, longest), 2.0)
        self._stretch, axes = float(radii.min()) / 2, (self.axes * radii).T
        self._longest = float(radii.max()) / 2
        moves = [moves[0] * self._stretch, *axes, *-axes, *inward[~self.space.free(self.z)]]
        for _ in range(MOST_RETREATS):
            points = [self._inside(move) for move in moves]
            worked = yield from self._call(points, wanted.jacobians)
            tame = [
                ok and self._rough_length(z, wanted.jacobians) < self._wild
                for z, ok in zip(points, worked, strict=True)
            ]
            self._points += [z for z, ok in zip(points, tame, strict=True) if ok and self._is_new(z)]
            if not (moves := [move / 3 for move, ok in zip(moves, tame, strict=True) if not ok]):
                break
        self._tested = known  # A change that only a few rows show is looked for at all the fit's nodes.
        for stage in stages:
            yield from self._learn_inputs(regresses=False)
            self._surrogate.include(WantedNodes(stage))
        yield from self._learn_inputs()

    def add(self, points: Array) -> Asking[tuple[Array, Array]]:
        """Call at these points. Returns how far the criterion missed at each, and how far it was expected to."""
        before, self._evaluations.reason = self.surface, "refine: more points where the surrogate is least sure"
        new = [z for z in np.unique([self.space.snapped(z) for z in points], axis=0) if self._is_new(z)]
        worked = yield from self._call(new, self._nodes)
        self._walls += [z for z, ok in zip(new, worked, strict=True) if not ok]
        self._points += [z for z, ok in zip(new, worked, strict=True) if ok]
        self._reduce()
        fresh = self.surface.points[len(before.points) :]
        misses = self.surface.observed[len(before.points) :] - before(fresh)[0]
        expected = np.hypot(before.deviation(fresh), NEGLIGIBLE * self.model.widening.min() ** 2)
        lost = np.full(len(new) - len(fresh), np.inf)
        self.surprise = (
            float(np.clip(np.sqrt(np.mean((misses / expected) ** 2)), 1, TUNING.surprising))
            if len(fresh)
            else self.surprise
        )
        return np.r_[misses, lost], np.r_[expected, np.ones(len(lost))]

    def works(self, points: list[Array]) -> Asking[bool]:
        """Call at these points, which the regression is not told of."""
        self._evaluations.reason = "refine: each end is followed by calls of its own"
        return all((yield from self._call(points, self._nodes)))

    def deviance_at(self, points: list[Array]) -> Deviance:
        """Of the answer, and then of these points that have been called."""
        shards = self._weights.rows(self._evaluations[self.z].values, self._changes([self.z, *points]))
        return Deviance.of(self._likelihood, self._outputs.measured, self._pooling, shards)

    def criterion_at(self, z: Array) -> float:
        deviance = self.deviance_at([z])
        return float(self.criterion(deviance, deviance.columns[1:], z[None])[0])

    def refine(self, goal: float) -> Asking[bool]:
        """Add nodes until the `input_error` is within the goal and has been validated. True if that took any."""
        p, unit, refined = len(self.z), self.model.widening.min(), False
        self._evaluations.reason = "refine: more nodes for the changes of the outputs"
        while True:
            data = self._data(self.surface.deviance.lengths)
            error = self._surrogate.error(data, self._weights.reduce(data.values, data.jacobians, self._likelihood))
            # Both rates turn the surrogate's figures, which are sums over the columns, into one parameter's shift.
            absolute, relative = WORST_SHIFT / np.sqrt(p) / unit, RELATIVE_SHIFT * np.sqrt(len(data.whiten) / p)
            self.input_error = float(np.hypot(absolute * error.total, relative * error.relative_jacobian))
            aim = TUNING.aim * max(goal, self.input_error / 5)
            is_coarse = self.input_error > goal and self._surrogate.refine(aim / absolute, aim / relative)
            if not is_coarse and not self._surrogate.validate():
                if refined:
                    self._reduce()
                return refined
            refined = True
            yield from self._learn_inputs(regresses=False)

    @property
    def _wild(self) -> float:
        return float(WILD * (np.sqrt(len(self.z)) + 2) * max(self.model.widening.max(), self._longest))

    def _inside(self, move: Array) -> Array:
        """The point within the bounds that is the fewest standard errors from the end of this move."""
        low, high = self.far - self.z
        if (move < low).any() or (move > high).any():
            lengths = np.linalg.norm(self._metric, axis=0)
            found = scipy.optimize.lsq_linear(
                self._metric / lengths, self._metric @ move, (low * lengths, high * lengths), "bvls"
            )
            move = found.x / lengths
        return self.space.snapped(self.z + move)

    def _is_new(self, z: Array) -> bool:
        return bool(np.linalg.norm((np.array(self._points + self._walls) - z) @ self._metric.T, axis=1).min() > 1e-4)

    def _call(self, points: list[Array], nodes: Indices) -> Asking[list[bool]]:
        def succeeds(z: Array) -> Asking[bool]:
            try:
                yield from self._evaluations.fetch([(nodes, z)])
            except EvaluationFailed as failure:
                self.failure = failure
                return False
            return True

        return (yield from alongside([succeeds(z) for z in points]))

    def _change(self, z: Array, lines: Indices) -> Array:
        return self._evaluations[z].values[lines] - self._evaluations[self.z].values[lines]

    def _importance(self) -> Array:
        """(q,): one over a typical residual."""
        information = 4.0 if self._likelihood.link.loss.scale_from == "nothing" else 1.0
        return np.sqrt(information) * self._outputs.sizes.root / self.model.scale

    def _rough_length(self, z: Array, nodes: Indices) -> float:
        """|Δ|, as the nodes alone show it."""
        change = self._change(z, self._evaluations.sites.lines(nodes)) * self._importance()
        return float(np.sqrt(np.mean(change**2) * np.count_nonzero(self._outputs.measured.root)))

    def _learn_inputs(self, regresses: bool = True) -> Asking[None]:
        """Call every point at the nodes that are wanted, and interpolate from them."""
        wanted = self._surrogate.wanted()
        self._nodes, self._tested = wanted.jacobians, np.union1d(self._tested, wanted.tested)
        yield from self._evaluations.fetch([(wanted.values, self.z)])
        points = self._points[1:]
        tests = self._call(points[:1], np.union1d(self._tested, self._nodes))
        first, others = yield from alongside([tests, self._call(points[1:], self._nodes)])
        self._keep(np.array([True, *first, *others]))
        lengths = np.array([self._rough_length(z, self._nodes) for z in self._points])
        self._weights = self._surrogate.learn(self._data(lengths))
        self._reduce(regresses)

    def _keep(self, chosen: Mask) -> None:
        self._walls += [z for z, kept in zip(self._points, chosen, strict=True) if not kept]
        self._points = [z for z, kept in zip(self._points, chosen, strict=True) if kept]
        if np.linalg.matrix_rank((np.array(self._points) - self.z) @ self._metric.T, 1e-6) < len(self.z):
            raise self.failure or OracleError(
                "The outputs jump at the least change of the parameters, so the likelihood cannot be followed."
            )

    def _changes(self, points: list[Array]) -> NodeTable:
        lines = self._evaluations.sites.lines(self._nodes)
        return NodeTable(lines, np.stack([self._change(z, lines) for z in points], axis=-1))

    def _data(self, lengths: Array) -> SimulatorData:
        """The principal changes, together as large as a Jacobian in standard errors. `lengths` are the |Δ|."""
        changes, importance, p = self._changes(self._points), self._importance(), len(self.z)
        relevance = np.minimum(self._wild / WILD / (lengths + 1e-300), 1.0) ** 2
        relevance *= np.minimum(lengths / (self._stretch - 1 + 1e-9), 1.0) ** 2
        weights = relevance / np.maximum(lengths, 1.0) * np.sqrt(p / np.sum(relevance[1:] ** 2))
        flat = (changes.data * importance[:, None] * weights).reshape(-1, len(weights))
        mix = weights[:, None] * np.linalg.svd(flat, full_matrices=False)[2][: 2 * p].T
        tested = self._evaluations[self._points[1]].values.lines
        return SimulatorData(
            self._evaluations[self.z].values,
            NodeTable(changes.lines, changes.data @ mix),
            NodeTable(tested, self._change(self._points[1], tested)),
            np.eye(mix.shape[1]),
            importance,
            noise=lambda lines: self._outputs.noise(lines, self.z),
            relative_noise=0.0,
            jacobian_noise=float(np.sqrt(2) * np.linalg.norm(mix)),
            near=True,
        )

    def _reduce(self, regresses: bool = True) -> None:
        """Pass over the rows, and regress what that gives on the points."""
        while True:
            deviance = self.deviance_at(self._points[1:])
            # The first points stay, since nothing else spans the parameters.
            tame = (deviance.lengths < self._wild) | (np.arange(len(self._points)) <= 2 * len(self.z) + 1)
            if tame.all():
                break
            self._keep(tame)
        points = np.array(self._points)
        if regresses or self._response is None or len(self._response.values) != len(points):
            self._response = Response.learn(points, deviance.columns, self._knees, self._response)
        response, walls = replace(self._response, values=deviance.columns), np.reshape(self._walls, (-1, len(self.z)))
        self.surface = Surface(self.criterion, deviance, response, points, walls, float(self.model.widening.max()))
