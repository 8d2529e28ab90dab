"""A simulator's outputs at every row for one theta, from as few calls as the accuracy allows."""

from collections.abc import Callable
from dataclasses import dataclass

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
from lpigd_dist.solver.surrogate.piecewise import Piecewise
from lpigd_dist.solver.surrogate.refinement import refine_greedily
from lpigd_dist.solver.surrogate.sites import EMPTY, Sites
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.trajectories import own_sites, shared_sites
from lpigd_dist.solver.tuning import TUNING

FIRST_STAGE = 100  # So many nodes are quickly learnt at once.

# This makes the calls at some nodes, and gives a (lines, q, ...) table and each output's allowed error.
Reader = Callable[[Indices], Asking[tuple[NodeTable, Array]]]


@dataclass(frozen=True)
class Interpolated:
    cells: Piecewise
    table: NodeTable

    def at_rows(self) -> Array:
        values = np.empty((len(self.cells.sites.rows), *self.table.data.shape[1:]))
        for rows, part in self.cells.rows(self.table):
            values[rows] = part
        return values


def plain_evaluations(problem: Problem) -> Evaluations:
    """A table of the outputs as the oracle returns them."""
    link = OutputLink.of(LOSSES["squared"], (), len(problem.outputs))
    return Evaluations(problem, Space(problem.parameters), link, own_sites(problem, 0))


def at_start(evaluations: Evaluations, accuracy: Array, known: Array | None) -> Asking[Interpolated]:
    """The values at the parameters' starts, with an RMS error below `accuracy` (q,). At 0, every site is called.

    `known` has the inputs of the fit's nodes. They mark the features that it found, so the nearest rows are called.
    """
    if (accuracy > 0).all():
        evaluations.sites = yield from shared_sites(evaluations, 0)
    sites = evaluations.sites
    return (yield from _at(evaluations, sites, evaluations.space.start, accuracy, nearest_sites(sites, known)))


def interpolate(evaluations: Evaluations, sites: Sites, z: Array, accuracy: Array, seeds: Indices) -> Asking[Array]:
    """The (n, q) values at z, from the nodes `seeds` and as many more as the `accuracy` needs."""
    return (yield from _at(evaluations, sites, z, accuracy, seeds)).at_rows()


def _at(evaluations: Evaluations, sites: Sites, z: Array, accuracy: Array, seeds: Indices) -> Asking[Interpolated]:
    def read(nodes: Indices) -> Asking[tuple[NodeTable, Array]]:
        yield from evaluations.fetch([(nodes, z)])
        return evaluations[z].values, accuracy

    return (yield from refined(sites, read, 3 * TUNING.first_nodes if (accuracy > 0).all() else len(sites), seeds))


def nearest_sites(sites: Sites, known: Array | None) -> Indices:
    if known is None or not known.size or known.shape[1] != sites.x.shape[1]:
        return EMPTY
    low, span = sites.x.min(axis=0), np.ptp(sites.x, axis=0) + 1e-300
    tree = scipy.spatial.KDTree((sites.x - low) / span, balanced_tree=False)
    distances, nearest = tree.query(np.clip((known - low), -span, 2 * span) / span)
    return np.unique(nearest[np.isfinite(distances)])


def in_stages(sites: Sites, nodes: Indices) -> list[Indices]:
    """Ever more of these nodes. A cell is then cut while it is small, as a regression costs the cube of its nodes."""
    stages = [np.sort(nodes)]  # Sites are in random order, so the first are a fair sample.
    while len(stages[0]) > FIRST_STAGE and len(nodes) < TUNING.nearly_all * len(sites):
        stages.insert(0, stages[0][: round(len(stages[0]) / (1 + TUNING.growth))])
    return stages


def refined(
    sites: Sites,
    read: Reader,
    first: int,
    seeds: Indices,
    most: float = np.inf,
    validates: bool = True,
    noise: Array | float = 0.0,
) -> Asking[Interpolated]:
    """From `first` nodes and the `seeds`, and as many more as the accuracy needs, until there are `most`.

    `noise` (q,) is the norm of the oracle's own error in each line of the table.
    """
    interpolant, points = Interpolant(sites, first, 0.0, np.random.default_rng(0)), EMPTY

    def scaled(values: Array) -> Array:
        return values.reshape(*values.shape[:3], -1) / accuracy[:, None]

    def noise_at(nodes: Indices) -> float:
        return float(np.linalg.norm(noise / accuracy) * np.sqrt(len(sites.lines(nodes)) / len(nodes)))

    for stage in in_stages(sites, seeds):
        interpolant.include(stage)
        if len(stage) < len(seeds):
            table, accuracy = yield from read(np.union1d(interpolant.wanted, seeds))
            interpolant.learn(table, scaled, noise_at)
    while True:
        table, accuracy = yield from read(np.union1d(interpolant.wanted, points))
        interpolant.learn(table, scaled, noise_at)
        if len(interpolant.piecewise.nodes) >= most:
            break
        ratios = interpolant.check(table, scaled, 1.0) * TUNING.sharp_margin / np.sqrt(sites.line_start[-1])
        indicators = [
            each.scaled(ratio)
            for each, ratio in zip(interpolant.pointwise_indicators(table, scaled), ratios, strict=True)
        ]
        refine_greedily(interpolant.candidates(indicators, 1.0, EMPTY, 2 * TUNING.growth), 1.0, 0.0)
        if not interpolant.pending:
            if not validates:
                break
            interpolant.add_validation_nodes(3 * TUNING.validation_nodes)
            if not len(points := interpolant.validation_points(interpolant.rough)) and not interpolant.pending:
                break
    return Interpolated(interpolant.piecewise, table)
