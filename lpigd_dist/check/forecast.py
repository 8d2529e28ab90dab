"""A range for what a fit will cost, from the job's shape alone: a few calls cannot tell how rough a model is."""

import math
from dataclasses import dataclass

from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.solver.problem import Method, Problem

# Each pair is an easy fit's and a hard one's, set against real fits of smooth and of kinked models.
DEGREES = (2, 6)  # of the polynomial whose terms the nodes number
CELLS = (1, 4)  # for each of up to two inputs
JACOBIANS = (1.0, 6.0)  # taken at all nodes, in effect
PASSES = (2.0, 10.0)  # over the nodes, for values
ROUNDS = (10, 100)
# Iterations of a solver that calls every row.
ALL_ROWS_ITERATIONS = (4, 20)
DEFAULT_TOLERANCE = Method().tolerance


@dataclass(frozen=True)
class Forecast:
    """Low and high ends."""

    calls: tuple[int, int]
    seconds: tuple[float, float]  # in the oracle, on the workers at hand
    all_rows_calls: tuple[int, int]
    no_saving: str | None  # why interpolation will save nothing


def forecast(
    problem: Problem, method: Method, sites: Sites, has_jacobian: bool, seconds: float, width: int
) -> Forecast:
    free = sum(not parameter.fixed for parameter in problem.parameters)
    slopes = 0 if has_jacobian or problem.y is None else free
    d, families = _varying(sites), int(sites.family.max()) + 1
    nodes = [
        min(len(sites), families * math.comb(d + k, d) * c ** min(d, 2)) for k, c in zip(DEGREES, CELLS, strict=True)
    ]
    all_rows = [len(sites) * (1 + slopes) * count for count in ALL_ROWS_ITERATIONS]
    calls = [n * (passes + slopes * jacobians) for n, passes, jacobians in zip(nodes, PASSES, JACOBIANS, strict=True)]
    reason = _no_saving(problem, method, sites, nodes[0], d)
    if reason:
        calls = list(all_rows)
    low, high = (_two_digits(count * method.starts) for count in calls)
    times = [
        seconds * max(count / width, min(rounds, count)) for count, rounds in zip((low, high), ROUNDS, strict=True)
    ]
    return Forecast((low, high), (times[0], times[1]), (_two_digits(all_rows[0]), _two_digits(all_rows[1])), reason)


def _varying(sites: Sites) -> int:
    return sum(sites.x[:, j].min() < sites.x[:, j].max() for j in sites.continuous)


def _no_saving(problem: Problem, method: Method, sites: Sites, fewest_nodes: int, d: int) -> str | None:
    if method.nodes == "all":
        return 'nodes = "all" calls every distinct row'
    if len(sites) > 2 * fewest_nodes:
        return None
    if problem.along is not None and problem.along.shape[1] > 1:
        return "each trajectory has its own signals, so each is run"
    return f"{len(sites):,} distinct rows are hardly more than the nodes that {d} inputs need"


def _two_digits(count: float) -> int:
    return round(float(f"{count:.2g}"))
