"""A range for what the default method will cost, from the job's shape: a few calls cannot tell how rough a model is.

The constants follow the fits of `lpigd bench calls`. Set them anew when the solver's appetite changes.
"""

from dataclasses import dataclass

from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.solver.setting import eagerness
from lpigd_dist.solver.surrogate.sites import Sites

# A smooth model of d inputs typically takes NODES * d ** NODE_GROWTH nodes.
NODES, NODE_GROWTH = 20, 1.5
# Calls at each node: for its values, for each parameter's differences, and for a gradient oracle.
VALUE_CALLS, SLOPE_CALLS, GRADIENT_CALLS = 3.0, 1.3, 12.0
# Calls grow as this power of 1 / tolerance, and by this factor when many workers trade calls for rounds.
TOLERANCE_GROWTH, WIDE_GROWTH = 0.2, 2.0
# Smooth models fall within this factor of the typical count; kinks and jumps cost this much more again.
SPREAD, ROUGH = 4.0, 20.0
ROUNDS = (5, 40)
# Passes over every row that a solver without interpolation makes, each with its differences.
ALL_ROWS_PASSES = (3, 20)


@dataclass(frozen=True)
class Forecast:
    """Pairs are low and high ends."""

    calls: tuple[int, int]
    seconds: tuple[float, float]  # in the oracle, on the workers at hand
    calls_if_rough: int
    seconds_if_rough: float
    all_rows_calls: tuple[int, int]
    no_saving: str | None  # why interpolation will save nothing


def forecast(
    problem: Problem, method: Method, sites: Sites, has_jacobian: bool, seconds: float, width: int
) -> Forecast:
    """`seconds` is one call's."""
    slopes = 0 if has_jacobian or problem.y is None else sum(not each.fixed for each in problem.parameters)
    d = int(sum(sites.x[:, j].min() < sites.x[:, j].max() for j in sites.continuous))
    nodes = (int(sites.family.max()) + 1) * max(1.0, NODES * d**NODE_GROWTH)
    nodes *= (Method().tolerance / method.tolerance) ** TOLERANCE_GROWTH if d else 1
    fewest, most = (len(sites) * (1 + slopes) * passes for passes in ALL_ROWS_PASSES)
    reason = _no_saving(problem, method, sites, nodes)
    typical = nodes * (GRADIENT_CALLS if problem.y is None else VALUE_CALLS + SLOPE_CALLS * slopes)
    typical *= WIDE_GROWTH ** eagerness(width)
    counts = (fewest, most, most) if reason else (typical / SPREAD, typical * SPREAD, typical * SPREAD * ROUGH)
    low, high, rough = (_two_digits(min(count, most) * method.starts) for count in counts)

    def wall(calls: int, rounds: int) -> float:
        return seconds * max(calls / width, min(rounds, calls))

    times = wall(low, ROUNDS[0]), wall(high, ROUNDS[1])
    return Forecast((low, high), times, rough, wall(rough, ROUNDS[1]), (_two_digits(fewest), _two_digits(most)), reason)


def _no_saving(problem: Problem, method: Method, sites: Sites, nodes: float) -> str | None:
    if method.nodes == "all":
        return 'nodes = "all" calls every distinct row'
    if len(sites) > nodes:
        return None
    if problem.has_signals:
        return "each trajectory has its own signals, so each is run"
    noun = "rows" if problem.along is None else "trajectories"
    return f"{len(sites):,} distinct {noun} are no more than the nodes that they would need"


def _two_digits(count: float) -> int:
    return round(float(f"{count:.2g}"))
