"""`lpigd demo`: fit a reactor's kinetics to generated batches, and compare the cost with a fit on all rows."""

import timeit
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from lpigd_dist.api import make_job
from lpigd_dist.calls import Array
from lpigd_dist.examples.demo_reactor import simulate, simulate_many
from lpigd_dist.job.job import Job
from lpigd_dist.report.result import Result
from lpigd_dist.text import duration

ROWS = 100_000
NOISE = 0.02
SAMPLE = 300  # rows enough for SciPy to take the steps that it takes on all of them
TRUTH = {"formation_rate": 0.08, "formation_energy": 55.0, "decay_rate": 0.025, "decay_energy": 70.0}
PARAMETERS = {
    "formation_rate": {"start": 0.04, "min": 0.001, "max": 0.3, "log": True},
    "formation_energy": {"start": 40.0, "min": 10.0, "max": 100.0},
    "decay_rate": {"start": 0.05, "min": 0.001, "max": 0.3, "log": True},
    "decay_energy": {"start": 50.0, "min": 10.0, "max": 100.0},
}
INTRODUCTION = f"Fitting 4 kinetic constants of a batch reactor to {ROWS:,} generated yields. Each call solves an ODE."


def measurements(rows: int) -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    x = random.uniform([320, 2], [350, 40], (rows, 2))
    return x, simulate_many(x, np.array(list(TRUTH.values()))) + random.normal(0, NOISE, rows)


def job(**options: Any) -> Job:
    names = {"inputs": ["jacket", "minutes"], "outputs": ["yield"]}
    return replace(make_job("simulate", simulate, *measurements(ROWS), PARAMETERS, names | options), name="demo")


def passes_of_scipy(x: Array, y: Array) -> int:
    """How many times `least_squares` runs every row, from the same start and within the same bounds."""
    passes = 0

    def residuals(theta: Array) -> Array:
        nonlocal passes
        passes += 1
        return simulate_many(x, theta) - y

    start, low, high = ([entry[key] for entry in PARAMETERS.values()] for key in ("start", "min", "max"))
    least_squares(residuals, start, bounds=(low, high), x_scale="jac")
    return passes


def comparison(result: Result) -> str:
    x, y = measurements(SAMPLE)
    passes = passes_of_scipy(x, y)
    seconds = timeit.timeit(lambda: [simulate(row, result.theta) for row in x], number=1) / SAMPLE
    made, all_rows = result.oracle_calls + result.replayed_calls, passes * result.rows
    truth = ", ".join(f"{name} {value:g}" for name, value in TRUTH.items())
    return (
        f"The rows were generated with {truth}.\n\n"
        f"  this fit     {made:>10,} calls  {duration(made * seconds):>12} in the simulator\n"
        f"  on all rows  {all_rows:>10,} calls  {duration(all_rows * seconds):>12}\n\n"
        f"That is {all_rows / made:,.0f} times fewer calls. "
        f"All rows are counted {passes} times, as often as SciPy's least_squares runs {SAMPLE} of them."
    )
