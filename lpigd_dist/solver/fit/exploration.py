"""Where a parameter has next to no effect, it may have one at other rows, or some decades away."""

from collections.abc import Callable

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import Evaluations
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.surrogate.sites import EMPTY, Sites
from lpigd_dist.solver.tuning import TUNING

# These decades are tried in turn. A start of 0 or 1 says nothing of a size, so only it gets the last ones.
DECADES, FURTHER_DECADES = (0, 1, 2, 3, 5, 8, 12), (17, 23, 30, 38, 47, 57)

# This says which of some sites show an effect between the current z and another.
Shows = Callable[[Indices, Array], np.ndarray]


def spread_sites(sites: Sites, count: int) -> Indices:
    """A systematic sample, which meets every combination of discrete inputs that has a share of 1 / count."""
    x = sites.x[: count * 100]
    levels = [len(np.unique(column)) for column in x.T]
    order = np.lexsort([*x.T[np.argsort(levels)[::-1]], sites.family[: len(x)]])
    return np.unique(order[np.linspace(0, len(order) - 1, count).astype(np.intp)])


def other_rows(
    evaluations: Evaluations, own: Sites, z: Array, moved: Array, shows: Shows, count: int
) -> Asking[Indices]:
    """Some sites at which this move has an effect, from ever larger samples of up to `count`."""
    sample = np.random.default_rng(0).permutation(spread_sites(own, count))
    for ids in map(np.sort, np.split(sample, len(sample) // np.array([16, 4, 2]))):
        if (
            len(ids)
            and (yield from evaluations.succeeds([(ids, z), (ids, moved)]))
            and (found := shows(ids, moved)).any()
        ):
            return ids[found][: TUNING.first_nodes]
    return EMPTY


def other_decades(
    evaluations: Evaluations,
    sizes: ParameterSizes,
    z: Array,
    j: int,
    ids: Indices,
    side: int,
    shows: Shows,
    spare: Indices = EMPTY,
) -> Asking[list[Array]]:
    """The first few decades at which parameter j has an effect: up (side 1), down (-1), or back (0).

    Back is toward zero, or toward the start for a logarithm. If no decade shows at `ids`, the farthest is tried at the
    `spare` sites, since the parameter may act on a few rows only.
    """
    space, last, way = sizes.space, -1.0, (z[j] - sizes.space.start[j]) / np.log(10)

    def point(decade: float) -> Array:
        moved = z.copy()
        if space.log[j]:
            moved[j] += (side * (decade + 0.5) if side else -np.sign(way) * min(decade + 0.5, abs(way))) * np.log(10)
        else:
            moved[j] = moved[j] + side * sizes.at(z)[j] * 10.0**decade if side else moved[j] / 3 / 10.0**decade
        return space.snapped(moved)

    further = FURTHER_DECADES * bool(z[j] == 0 or space.start[j] in (0, 1))
    for decade in (*DECADES, *further, *[abs(way)] * bool(space.log[j] and not side and abs(way) > DECADES[-1])):
        if not (yield from evaluations.succeeds([(ids, point(decade))])):
            break
        if shows(ids, point(decade)).any():
            # A threshold's best value lies just beyond where it begins to act.
            tried = np.union1d(np.linspace(last, decade, 5)[1:], np.arange(last + 1, decade + 4))
            return list(
                {
                    point(each).tobytes(): point(each) for each in tried[np.argsort(tried != decade, kind="stable")]
                }.values()
            )
        last = decade
    if last >= 0 and len(spare) and (yield from evaluations.succeeds([(spare, point(last))])):
        affected = spare[shows(spare, point(last))][: TUNING.first_nodes]
        if len(affected):
            return (yield from other_decades(evaluations, sizes, z, j, affected, side, shows))
    return []
