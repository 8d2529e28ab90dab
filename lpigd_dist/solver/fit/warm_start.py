"""A fit that repeats an earlier one, with more rows or another loss, goes on from where that one ended."""

from collections.abc import Iterable

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.evaluations import Evaluations
from lpigd_dist.solver.space import ParameterSizes


def earlier_answer(evaluations: Evaluations, paths: Iterable[tuple[Array, Array]]) -> Array | None:
    """The last z of the earlier fits that lead on from this fit's start. Each path is a first and a last theta.

    A fit from another start may have found another minimum, so it does not count.
    """
    space, reached = evaluations.space, [evaluations.space.theta(evaluations.space.start)]
    for first, last in paths:
        if len(first) == len(reached[0]) and np.isclose(first, reached, rtol=1e-14, atol=0).all(axis=1).any():
            reached.append(last)
    z = space.find(reached[-1]) if len(reached) > 1 else None
    return z if z is not None and len(evaluations[z].values.lines) else None


def earlier_stencil(evaluations: Evaluations, z: Array, least: int) -> tuple[list[Array], Indices]:
    """The points near z, and the sites with values at `least` so many of them, which gave the derivatives there."""
    sizes = ParameterSizes.of(evaluations.space, z).at(z)
    near = sorted(evaluations, key=lambda each: float(np.linalg.norm((each.z - z) / sizes)))[: 3 * len(z) + 7]
    called = [evaluations.called(each.z) for each in near]
    ids, counts = np.unique(np.concatenate(called), return_counts=True)
    nodes = np.intersect1d(ids[counts >= least], called[0])
    return [each.z for each, own in zip(near[1:], called[1:], strict=True) if np.isin(nodes, own).all()], nodes
