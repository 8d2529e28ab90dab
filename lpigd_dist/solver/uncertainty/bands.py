"""Predictions with 95% bands: by the delta method with the robust covariance, or from draws of a posterior."""

from dataclasses import dataclass

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import EvaluationFailed, Evaluations
from lpigd_dist.solver.inference.error_model import ErrorModel
from lpigd_dist.solver.inference.predict import Interpolated, refined
from lpigd_dist.solver.inference.solution import LEVEL
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.losses.link import OutputLink
from lpigd_dist.solver.surrogate.sites import EMPTY
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.tuning import TUNING
from lpigd_dist.solver.uncertainty.noise import OracleNoise
from lpigd_dist.solver.uncertainty.response import Response
from lpigd_dist.solver.uncertainty.tuning import LEGIBLE

ACCURACY = 0.05  # The changes are interpolated to this share of their size, which moves a band's cover by under 1%.
STEP, LONGEST_STEP = 0.5, 0.05  # A difference takes this share of a standard error, and at most that of a parameter.
MOST_TESTED = 1000  # One change is called at no more of the values' nodes.
MOST_POINTS = 400
MOST_RETREATS = 3  # Differences at which the oracle fails are shortened so often, to a quarter each time.
MOST_NUMBERS = 5 * 10**7  # With many rows, fewer draws are used, so that rows times draws stay near this.
LEAST_DRAWS, MOST_DRAWS = 500, 4000
TAILS = (1 - LEVEL) / 2, (1 + LEVEL) / 2


@dataclass(frozen=True)
class Spread:
    """Of the model's value. Each is (n, q)."""

    stderr: Array
    low: Array
    high: Array
    error: float = 0.0  # The regression on the draws misses by this share of the standard error.


def linear_spread(
    evaluations: Evaluations, values: Interpolated, order: list[int], model: ErrorModel
) -> Asking[Spread]:
    """`order` has the places of the free parameters among the model's."""
    space, centres, root, freedom = evaluations.space, values.at_rows(), model.robust, model.freedom
    if (model.widening == 1).all():
        # The residuals bear the plain covariance out. It is then a floor, and has far more degrees of freedom.
        _, sizes, turn = np.linalg.svd(model.information @ root, full_matrices=False)
        root, freedom = root @ turn.T / np.clip(sizes, 1e-9, 1.0), float(model.noise_freedom.min())
    found = yield from directional_changes(evaluations, values, bounded(root[order], space.high - space.low))
    stderr = np.empty(centres.shape)
    for rows, columns in found.cells.rows(found.table):
        stderr[rows] = np.linalg.norm(columns, axis=2)
    return student_spread(centres, stderr, freedom, model)


def bounded(root: Array, width: Array) -> Array:
    """Nothing that stays within its bounds has a standard deviation above half their distance. It is (..., p, r)."""
    identity = np.broadcast_to(np.eye(root.shape[-1]), (*root.shape[:-2], *root.shape[-1:] * 2))
    _, sizes, turn = np.linalg.svd(np.concatenate([identity, 2 * root / width[:, None]], -2), full_matrices=False)
    return root @ turn.mT / sizes[..., None, :]


def directional_changes(evaluations: Evaluations, values: Interpolated, root: Array) -> Asking[Interpolated]:
    """The Jacobian times `root`. Differences are central, since a curved valley's second order can exceed its first."""
    space, z = evaluations.space, evaluations.space.start
    sizes = np.where(space.log, 1.0, np.maximum(np.abs(z), np.linalg.norm(root, axis=1)))
    sizes = np.minimum(sizes, space.high - space.low)[:, None] + 1e-300
    axes = root @ np.linalg.svd(root / sizes, full_matrices=False)[2].T
    longest = LONGEST_STEP / (np.abs(axes / sizes).max(axis=0) + 1e-300)
    mixture = np.minimum(STEP, longest) * np.linspace(1.0, 0.6, len(longest)) / np.sqrt(len(longest))
    noise = yield from OracleNoise.measure(evaluations, values.cells.nodes, axes @ mixture)
    moves, retreats = axes * np.minimum(STEP * max(LEGIBLE * noise.share, 1.0), longest), 0
    while True:
        reach = np.abs(moves).max(axis=1)
        centre = np.clip(z, space.low + reach, space.high - reach)
        points = np.array([space.snapped(centre + side * move) for side in (1, -1) for move in moves.T])
        # A format may have rounded the steps, so the changes are solved for those that were taken.
        mix = np.linalg.lstsq(np.subtract(*np.split(points, 2)).T / sizes, root / sizes, rcond=1e-13)[0]
        try:
            return (yield from _changes(evaluations, values, points, np.vstack([mix, -mix]), noise.typical()))
        except EvaluationFailed:
            if retreats == MOST_RETREATS:
                raise
            moves, retreats = moves / 4, retreats + 1


def student_spread(centres: Array, stderr: Array, freedom: float, model: ErrorModel) -> Spread:
    """The band is even on the scale that was fitted."""
    link, reach = link_of(model), scipy.special.stdtrit(freedom, TAILS[1]) * stderr
    inside, (least, most) = _within(link, centres), (_linked(link, centres * 0 + end) for end in (-np.inf, np.inf))
    with np.errstate(over="ignore"):
        eta, half = _linked(link, inside), reach * link.rate(inside)
        low, high = (link.outputs(np.clip(eta + side * half, least, most)) for side in (-1, 1))
    plain = inside != centres  # The transform cannot take such a value.
    return Spread(stderr, np.where(plain, centres - reach, low), np.where(plain, centres + reach, high))


def drawn_spread(evaluations: Evaluations, values: Interpolated, draws: Array) -> Asking[Spread]:
    """From (k, p) draws of z. Some of them are called, and a regression gives the changes at the others."""
    space, rng, (_, p) = evaluations.space, np.random.default_rng(0), draws.shape
    numbers = int(evaluations.sites.line_start[-1]) * values.table.data.shape[1]
    draws = rng.permutation(draws)[: np.clip(MOST_NUMBERS // numbers, LEAST_DRAWS, MOST_DRAWS)]
    whitened = np.linalg.svd((draws - draws.mean(axis=0)) / (draws.std(axis=0) + 1e-300), full_matrices=False)[0]
    chosen = np.unique(np.r_[whitened.argmin(axis=0), whitened.argmax(axis=0), np.arange(min(3, len(draws)))])
    knees, response, error = np.where(space.log, 0.0, np.abs(draws).mean(axis=0) / 30), None, np.inf
    nodes, noise = EMPTY, (yield from OracleNoise.measure(evaluations, values.cells.nodes, draws[0] - space.start))
    while True:
        points = np.array([space.start, *map(space.snapped, draws[chosen])])
        mix = np.vstack([-np.ones(len(chosen)), np.eye(len(chosen))])
        found = yield from _changes(evaluations, values, points, mix, noise.typical(), nodes)
        nodes = found.cells.nodes
        changes = np.moveaxis(found.table.data, 2, 0)
        sizes = np.sqrt(np.mean(changes**2, axis=(0, 1))) + 1e-300
        columns = np.vstack([np.zeros(changes[0].size), (changes / sizes).reshape(len(chosen), -1)])
        if response is not None:
            known, before = len(response.values), response
            guessed = before.terms(before.place(points[known:])) @ before.regression.coefficients(columns[:known])
            error = float(np.sqrt(np.mean((guessed - columns[known:]) ** 2)))
        response = Response.learn(points, columns, knees, response)
        others = np.setdiff1d(np.arange(len(draws)), chosen)
        if error < ACCURACY + 2 * noise.share or len(points) > MOST_POINTS or not len(others):
            break
        # Half are at random, as the farthest draws alone would overstate the error of the quantiles.
        count, others = max(p, len(points) // 6, 2), others[:1000]
        merit = np.sum(response.error_root(draws[others]) ** 2, axis=1)
        chosen = np.r_[chosen, np.union1d(others[response.picks(draws[others], merit, count // 2)], others[:count])]
    weights = response.terms(response.place(draws)) @ response.regression.coefficients(np.eye(len(points)))
    centres = values.at_rows()
    stderr, low, high = np.empty((3, *centres.shape))
    for rows, part in found.cells.rows(found.table):
        for j in range(centres.shape[1]):
            for block in np.array_split(np.arange(len(rows)), -(-len(rows) // 512)):
                drawn, at = part[block, j] @ weights[:, 1:].T, (rows[block], j)
                stderr[at], (low[at], high[at]) = drawn.std(axis=1), centres[at] + np.quantile(drawn, TAILS, axis=1)
    return Spread(stderr, low, high, error if len(others) else 0.0)


def measurement_band(values: Array, spread: Spread, sigma: Array, model: ErrorModel) -> tuple[Array, Array]:
    """Each side of the model's band, and the noise, added in squares on the scale that was fitted."""
    link = link_of(model)
    if link.loss.scale_from == "nothing":
        return link.loss.quantiles(_within(link, values), spread.stderr, TAILS)
    eta, *ends = (_linked(link, each) for each in (values, spread.low, spread.high))
    noise = scipy.special.stdtrit(model.noise_freedom, TAILS[1]) * model.noise * sigma
    least = _linked(link, values * 0 - np.inf)
    with np.errstate(over="ignore"):
        low, high = (
            link.outputs(np.maximum(eta + side * np.hypot(end - eta, noise), least))
            for side, end in zip((-1, 1), ends, strict=True)
        )
    return np.minimum(low, spread.low), np.maximum(high, spread.high)


def link_of(model: ErrorModel) -> OutputLink:
    return OutputLink.of(LOSSES[model.loss], model.transform, len(model.scale))


def _within(link: OutputLink, outputs: Array) -> Array:
    low, high = link.loss.domain
    return np.clip(outputs, np.where(link.logged, 1e-300, np.where(link.rooted, 0.0, low)), high)


def _linked(link: OutputLink, outputs: Array) -> Array:
    return link.linked(link.transformed(_within(link, outputs)))[0]


def _changes(
    evaluations: Evaluations, values: Interpolated, points: Array, mix: Array, noise: Array, seeds: Indices = EMPTY
) -> Asking[Interpolated]:
    """The values at the points times `mix` (points, columns). They never get more nodes than the values have."""
    sites, fine, z = evaluations.sites, values.cells.nodes, evaluations.space.start
    evaluations.reason, most = "the bands: how the outputs change with the parameters", len(fine)

    of_mixed, of_all = np.sqrt(2) * noise, np.linalg.norm(mix) * noise

    def allowed(data: Array, noise: Array) -> Array:
        size = np.sqrt(np.sum(data.reshape(*data.shape[:2], -1) ** 2, axis=2).mean(axis=0))
        return ACCURACY * size + TUNING.surprising * noise + 1e-150

    def read(nodes: Indices) -> Asking[tuple[NodeTable, Array]]:
        yield from evaluations.fetch([(nodes, each) for each in points])
        data = np.stack([evaluations.values(nodes, each) for each in points], axis=-1) @ mix
        return NodeTable(sites.lines(nodes), data), allowed(data, of_all)

    def read_mixed(nodes: Indices) -> Asking[tuple[NodeTable, Array]]:
        nodes = np.union1d(nodes, np.sort(fine)[:MOST_TESTED])
        yield from evaluations.fetch([(nodes, mixed), (nodes, z)])
        data = evaluations.values(nodes, mixed) - evaluations.values(nodes, z)
        return NodeTable(sites.lines(nodes), data), allowed(data, of_mixed)

    if not len(seeds) and len(sites) > TUNING.few_sites:
        # A change that only a few rows show is looked for at the values' nodes, with one move of all the parameters.
        # That stands in for a validation, whose every node would cost all the points.
        half = points[: (len(points) + 1) // 2] - z
        mixed = evaluations.space.snapped(z + np.average(half, axis=0, weights=np.linspace(1.0, 0.6, len(half))))
        seeds = (yield from refined(sites, read_mixed, TUNING.first_nodes, EMPTY, most, False, of_mixed)).cells.nodes
    elif len(seeds):
        most = len(seeds)  # More points have no need of more nodes.
    return (yield from refined(sites, read, TUNING.first_nodes, seeds, most, False, of_all))
