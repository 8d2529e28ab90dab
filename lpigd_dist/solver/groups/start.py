"""Where a fit with groups begins: one z for all rows, with each parameter's size and the oracle's noise there."""

from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array, Calls, Indices
from lpigd_dist.errors import OracleError
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.derivatives.calibration import Calibration
from lpigd_dist.solver.derivatives.noise import measure_noise
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.driver import Solver
from lpigd_dist.solver.groups.tuning import FIRST_REACH, LEAST_REACH, NOISE_LINE, POOLED_JACOBIANS, POOLED_SHARE
from lpigd_dist.solver.problem import Method
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.tuning import TUNING


@dataclass(frozen=True)
class Start:
    z: Array
    outputs: OracleOutputs
    sizes: ParameterSizes
    steps: Array  # (p,): first differences, and 0 for a parameter that has shown no effect.
    noise: Array  # (n, q): the oracle's own error in η.
    reach: Array  # (p,): how far from z the groups are first looked for.


def find_start(outputs: OracleOutputs, method: Method, width: int, pooling_is_cheap: bool) -> Asking[Start]:
    """From a poor start each group would run to a plateau of its own, so all rows are first fitted as one group."""
    evaluations, sites, z = outputs.evaluations, outputs.evaluations.sites, outputs.evaluations.space.start
    evaluations.reason = "start: each parameter's size, and the oracle's noise"
    ids = np.arange(min(int(np.searchsorted(sites.line_start, 2 * TUNING.noise_nodes)), len(sites)))
    yield from evaluations.fetch([(ids, z)])
    pools = pooling_is_cheap or method.starts > 1 or _is_poor(outputs, ids, z)
    if pools:
        z = yield from _pooled(outputs, method, width, hurried=True)
    calibration = yield from _calibrate(outputs, ids, z)
    if not calibration.steps.all():
        z = yield from _pooled(outputs, method, width, hurried=False, z=z)
        calibration = yield from _calibrate(outputs, ids, z)
    lines, sizes = sites.lines(ids), calibration.sizes
    noise = outputs.noise(lines, z)
    move = NOISE_LINE * sizes.at(z) * np.linspace(1.0, 0.6, len(z))
    if found := (yield from measure_noise(evaluations, ids[: len(ids) // 2 + 1], z, move)):
        noise[: len(found[1])] = np.maximum(noise[: len(found[1])], found[1])
        noise, lines = noise[: len(found[1])], lines[: len(found[1])]
    typical = np.sqrt(np.mean((noise * outputs.root(lines)) ** 2, axis=0))
    root = outputs.measured.linked(outputs.link).root
    reach = FIRST_REACH * sizes.at(z)
    if pooling_is_cheap and calibration.steps.all():
        explaining = yield from _explaining_changes(outputs, ids, z, calibration.steps)
        reach = np.clip(TUNING.surprising * explaining, LEAST_REACH * sizes.at(z), reach)
    return Start(z, outputs, sizes, calibration.steps, typical / np.where(root > 0, root, np.inf), reach)


def _explaining_changes(outputs: OracleOutputs, ids: Indices, z: Array, steps: Array) -> Asking[Array]:
    """(p,): the change of each parameter whose effect is as large as the residuals. The groups differ by no more."""
    evaluations, space, lines = outputs.evaluations, outputs.evaluations.space, outputs.evaluations.sites.lines(ids)
    points = np.array([space.snapped(z + move) for move in np.diag(np.copysign(steps, space.room(z)))])
    if not (yield from evaluations.succeeds([(ids, each) for each in points])):
        return np.full(len(z), np.inf)
    measured, eta = outputs.at(lines), evaluations[z].values[lines]
    weights = measured.root / outputs.sizes.signal
    effects = np.array([np.linalg.norm((evaluations[each].values[lines] - eta) * weights) for each in points])
    return np.asarray(np.abs(np.diag(points - z)) * np.linalg.norm((eta - measured.y) * weights) / (effects + 1e-150))


def _is_poor(outputs: OracleOutputs, ids: Indices, z: Array) -> bool:
    """Whether the start leaves over half of the variation at these sites unexplained."""
    lines = outputs.evaluations.sites.lines(ids)
    measured, eta = outputs.at(lines), outputs.evaluations[z].values[lines]
    misses, variation = (
        each * measured.root / outputs.sizes.signal for each in (eta - measured.y, measured.y - outputs.sizes.centre)
    )
    return bool(np.abs(misses).sum() > np.abs(variation).sum() / 2)


def _calibrate(outputs: OracleOutputs, ids: Indices, z: Array) -> Asking[Calibration]:
    every = np.ones(len(z), bool)
    yield from outputs.evaluations.fetch([(ids, z)])
    calibration = Calibration(outputs, ParameterSizes.of(outputs.evaluations.space, z), ids, z)
    yield from calibration.run(every, ~every)
    return calibration


def _pooled(outputs: OracleOutputs, method: Method, width: int, hurried: bool, z: Array | None = None) -> Asking[Array]:
    """A `hurried` fit ends once a step could explain next to nothing of the residuals."""
    problem, space = outputs.evaluations.problem, outputs.evaluations.space
    theta = space.theta(space.start if z is None else z)
    parameters = tuple(
        replace(each, start=start, per=None, random=False)
        for each, start in zip(problem.parameters, theta.tolist(), strict=True)
    )
    method = replace(method, tolerance=1.0, iterations=None, starts=method.starts if z is None else 1)
    solver = Solver(replace(problem, parameters=parameters, groupings=()), method, width)
    left = POOLED_JACOBIANS * method.starts * len(outputs.evaluations.sites) * (len(space) + 1)
    enough = POOLED_SHARE * np.sqrt(len(problem.x)) * (hurried and method.starts == 1)
    steps, replies = solver.steps(), None
    try:
        while left > 0:
            step = steps.send(replies)
            if isinstance(step, Calls):
                left, replies = left - len(step), (yield step)
            elif step.error_estimate is not None and step.error_estimate < enough:
                break
            else:
                replies = None
    except (StopIteration, OracleError):
        pass  # What the oracle cannot do for all rows at once, it may do for each group.
    found = space.find(solver.solution().theta)
    return space.start if found is None else space.snapped(found)
