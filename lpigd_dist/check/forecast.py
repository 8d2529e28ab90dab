"""A range for what the default method will cost, from the job's shape: a few calls cannot tell how rough a model is.

The constants are a regression on the random problems of `lpigd bench honesty`. Set them anew when the solver's
appetite changes.
"""

from dataclasses import dataclass

from lpigd_dist.solver.groups.refinement import no_surrogate
from lpigd_dist.solver.groups.simulator import Simulator
from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.solver.setting import eagerness
from lpigd_dist.solver.surrogate.sites import Sites

# A model of d inputs typically takes NODES * d ** NODE_GROWTH nodes, and a gradient oracle this share of them.
NODES, NODE_GROWTH, GRADIENT_NODES = 35, 1.2, 0.4
# A simulator is called at each node for so many Jacobians: fewer while the nodes are few of the rows and come late.
JACOBIANS, ALL_ROWS_JACOBIANS = 2.5, 4.5
GRADIENT_CALLS = 25.0  # This is at each node.
# A start at which some parameter has no effect costs this many times as much.
FLAT_START = 2.5
# Calls grow as this power of 1 / tolerance, and by this factor when many workers trade calls for rounds.
TOLERANCE_GROWTH, WIDE_GROWTH = 0.2, 2.0
# The range reaches so far below the likely count for a smooth model with a good start, and so far above it.
# Kinks and jumps can cost this much more again.
BELOW, ABOVE, ROUGH = 8.0, 4.0, 10.0
ROUNDS = (5, 40)
# A solver without interpolation makes so many passes over every row, each with its differences.
ALL_ROWS_PASSES = (3, 20)
# A fit with groups takes about so many calls on its surrogate. Without one it takes so many Jacobians, and for random
# parameters so many sets of second derivatives.
GROUP_SURROGATE_CALLS, GROUP_JACOBIANS, SECOND_DERIVATIVES = 2000, 9, 2


@dataclass(frozen=True)
class Forecast:
    """Pairs are low and high ends."""

    likely_calls: int
    calls: tuple[int, int]
    seconds: tuple[float, float]  # in the oracle, on the workers at hand
    calls_if_rough: int
    seconds_if_rough: float
    all_rows_calls: tuple[int, int]
    no_saving: str | None  # why interpolation will save nothing


def forecast(
    problem: Problem, method: Method, sites: Sites, has_jacobian: bool, is_flat: bool, seconds: float, width: int
) -> Forecast:
    """`seconds` is one call's. With `is_flat`, some parameter has no effect at the start."""
    slopes = 0 if has_jacobian or problem.y is None else sum(not each.fixed for each in problem.parameters)
    d = int(sum(sites.x[:, j].min() < sites.x[:, j].max() for j in sites.continuous))
    nodes = NODES * d**NODE_GROWTH * (Method().tolerance / method.tolerance) ** TOLERANCE_GROWTH
    nodes = (int(sites.family.max()) + 1) * max(1.0, nodes * (GRADIENT_NODES if problem.y is None else 1))
    reason = _no_saving(problem, method, sites, nodes)

    def typical(share: float) -> float:
        """The calls of a fit whose nodes are this share of the sites."""
        jacobians = JACOBIANS * (ALL_ROWS_JACOBIANS / JACOBIANS) ** share * (FLAT_START if is_flat else 1)
        each = GRADIENT_CALLS if problem.y is None else jacobians * (1 + slopes)
        return share * len(sites) * each * WIDE_GROWTH ** eagerness(width) * method.starts

    middle = typical(1.0 if reason else nodes / len(sites))
    return _around(middle, min(middle * ROUGH, typical(1.0)), len(sites) * (1 + slopes), reason, seconds, width)


def forecast_groups(simulator: Simulator, method: Method, is_flat: bool, seconds: float, width: int) -> Forecast:
    """The same for a fit with `per`, which calls every row once its surrogate proves too coarse."""
    layout, reason = simulator.layout, no_surrogate(simulator, method)
    p, m = len(layout.shared), len(layout.inner)
    second = len(simulator.run_site) * (2 * p + m * p - m * (m + 1) // 2) * bool(layout.random.any())
    exact = GROUP_JACOBIANS * simulator.jacobian_calls + SECOND_DERIVATIVES * second
    middle = (exact if reason else min(GROUP_SURROGATE_CALLS, exact)) * (FLAT_START if is_flat else 1)
    return _around(middle, max(exact, middle), simulator.jacobian_calls, reason, seconds, width)


def _around(middle: float, if_rough: float, jacobian: int, reason: str | None, seconds: float, width: int) -> Forecast:
    """From the likely calls for a smooth model and for a rough one, and those of a Jacobian on all rows."""
    likely, low, high, rough = map(_two_digits, (middle, middle / BELOW, middle * ABOVE, if_rough * ABOVE))
    fewest, most = (_two_digits(jacobian * passes) for passes in ALL_ROWS_PASSES)

    def wall(calls: int, rounds: int) -> float:
        return seconds * max(calls / width, min(rounds, calls))

    times = wall(low, ROUNDS[0]), wall(high, ROUNDS[1])
    return Forecast(likely, (low, high), times, rough, wall(rough, ROUNDS[1]), (fewest, most), reason)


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
    return max(round(float(f"{count:.2g}")), 1)
