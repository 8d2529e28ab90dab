"""A simulator's outputs at every row for one theta, from as few calls as the accuracy allows."""

from dataclasses import replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import Evaluations
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.losses.link import OutputLink
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.surrogate.interpolant import Interpolant
from lpigd_dist.solver.surrogate.refinement import refine_greedily
from lpigd_dist.solver.surrogate.sites import EMPTY, Sites
from lpigd_dist.solver.trajectories import own_sites, shared_sites
from lpigd_dist.solver.tuning import TUNING


def predict(problem: Problem, theta: Array, accuracy: Array, known: Array | None = None) -> Asking[Array]:
    """(n, q) outputs, with a root mean square error below `accuracy` (q,). At 0, every distinct row is called.

    `known` has the inputs of the fit's nodes. They mark the features that it found, so the nearest rows are called.
    """
    fixed = (replace(entry, start=value, fixed=True) for entry, value in zip(problem.parameters, theta, strict=True))
    link = OutputLink.of(LOSSES["squared"], (), len(accuracy))
    evaluations = Evaluations(problem, Space(tuple(fixed)), link, own_sites(problem, 0))
    if (accuracy > 0).all():
        evaluations.sites = yield from shared_sites(evaluations, 0)
    sites, seeds = evaluations.sites, EMPTY
    if known is not None and known.size and known.shape[1] == sites.x.shape[1]:
        low, span = sites.x.min(axis=0), np.ptp(sites.x, axis=0) + 1e-300
        distances, nearest = scipy.spatial.KDTree((sites.x - low) / span, balanced_tree=False).query(
            np.clip((known - low), -span, 2 * span) / span
        )
        seeds = np.unique(nearest[np.isfinite(distances)])
    return (yield from interpolate(evaluations, sites, evaluations.space.start, accuracy, seeds))


def interpolate(evaluations: Evaluations, sites: Sites, z: Array, accuracy: Array, seeds: Indices) -> Asking[Array]:
    """The (n, q) values at z, from the nodes `seeds` and as many more as the `accuracy` needs."""
    first = 3 * TUNING.first_nodes if (accuracy > 0).all() else len(sites)
    interpolant, points = Interpolant(sites, first, 0.0, np.random.default_rng(0)), EMPTY
    interpolant.include(seeds)

    def scaled(values: Array) -> Array:
        return (values / accuracy)[..., None]

    while True:
        yield from evaluations.fetch([(np.union1d(interpolant.wanted, points), z)])
        table = evaluations[z].values
        interpolant.learn(table, scaled, lambda _: 0.0)
        ratios = interpolant.check(table, scaled, 1.0) * TUNING.sharp_margin / np.sqrt(sites.line_start[-1])
        indicators = [
            each.scaled(ratio)
            for each, ratio in zip(interpolant.pointwise_indicators(table, scaled), ratios, strict=True)
        ]
        refine_greedily(interpolant.candidates(indicators, 1.0, EMPTY, 2 * TUNING.growth), 1.0, 0.0)
        if not interpolant.pending:
            interpolant.add_validation_nodes(3 * TUNING.validation_nodes)
            if not len(points := interpolant.validation_points(interpolant.rough)) and not interpolant.pending:
                break
    outputs = np.empty((len(sites.rows), len(accuracy)))
    for rows, values in interpolant.piecewise.rows(table):
        outputs[rows] = values
    return outputs
