"""Two measurements beside the sweeps: Lemma 4's bound along a run, and the speed of the weights."""

import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.bench.paper.contest import algorithm_1, run_solver
from lpigd_dist.bench.paper.formula import literal_weights
from lpigd_dist.bench.paper.problem import L1, MU, Cusped
from lpigd_dist.solver.grid.formula import Grid, grid_weights
from lpigd_dist.solver.problem import Iteration
from lpigd_dist.theory import inexact_descent_bound

DESCENT_POINTS = (8, 16, 32)  # coarse enough that the interpolation error ends the descent
DESCENT_STEPS = 200  # enough for the bound's error term to take over
TIMED_GRIDS = {1: Grid(32, 3, 0.1), 2: Grid(32, 3, 0.1), 3: Grid(16, 3, 0.15), 4: Grid(12, 3, 0.2)}
FAST_ROWS, LITERAL_ROWS = 20_000, 200  # enough of each to outlast the clock's grain


@dataclass(frozen=True)
class Descent:
    """F - F* and Lemma 4's bound on it, from the start and after each step of Algorithm 1."""

    points: int
    gaps: list[float]
    bounds: list[float]

    @property
    def largest_ratio(self) -> float:
        return float(np.max(np.divide(self.gaps[1:], self.bounds[1:])))


def lemma_4(points: int) -> Descent:
    case = Cusped()
    run = run_solver(case, replace(algorithm_1(case, points), iterations=DESCENT_STEPS))
    thetas = np.array([step.theta for step in run if isinstance(step, Iteration)])
    used = -L1 * np.diff(thetas, axis=0)  # the update (31), solved for the interpolated gradient
    errors = np.linalg.norm(used - case.mean_gradient(thetas[:-1]), axis=1)
    gaps = [case.gap(theta) for theta in thetas]
    return Descent(points, gaps, inexact_descent_bound(gaps[0], errors, L1, MU).tolist())


@dataclass(frozen=True)
class WeightSpeed:
    d: int
    grid: Grid
    rows_a_second: float
    literal_rows_a_second: float
    largest_difference: float


def weight_speed(d: int) -> WeightSpeed:
    grid = TIMED_GRIDS[d]
    options = grid.points, grid.degree, grid.bandwidth
    x = np.random.default_rng(0).uniform(grid.bandwidth, 1 - grid.bandwidth, (FAST_ROWS, d))
    few = x[:LITERAL_ROWS]
    return WeightSpeed(
        d,
        grid,
        len(x) / _seconds(lambda: grid_weights(x, *options)),
        len(few) / _seconds(lambda: literal_weights(few, *options)),
        float(np.abs(grid_weights(few, *options)[1] - literal_weights(few, *options)).max()),
    )


def _seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, repeat=3, number=1))
