"""What a fit with groups costs as their number grows. Run it with `python -m lpigd_dist.bench.groups`."""

import time
from itertools import product

import numpy as np

from lpigd_dist import system
from lpigd_dist.api import fit
from lpigd_dist.bench.table import text_table
from lpigd_dist.calls import Array
from lpigd_dist.solver.problem import Grouping, Parameter, Problem

TRUTH = np.array([2.0, 0.6, 0.1, 0.3])


def decay(x: Array, t: Array) -> Array:
    """It takes one theta, or one for each row."""
    return t[..., 0] * np.exp(-t[..., 1] * x[:, 0] * (1 + t[..., 2] * x[:, 0])) + t[..., 3]


def decays(groups: int, random: bool = False, seed: int = 0, rows: int = 12) -> Problem:
    """Each group has its own height and rate, and its own times."""
    rng, codes = np.random.default_rng(seed), np.repeat(np.arange(groups), rows)
    x = ((np.tile(np.arange(rows), groups) + rng.random(len(codes))) / rows * 5)[:, None]
    thetas = TRUTH * np.exp(rng.normal(0, [0.25, 0.25, 0, 0], (groups, 4)))
    y = decay(x, thetas[codes]) + rng.normal(0, 0.03, len(codes))
    own = (Parameter(name, start, log=True, per="g", random=random) for name, start in (("height", 1.5), ("rate", 0.4)))
    parameters = *own, Parameter("bend", 0.05), Parameter("floor", 0.2)
    grouping = Grouping("g", tuple(map(str, range(groups))), codes)
    return Problem(x, parameters, ("t",), ("y",), y[:, None], groupings=(grouping,))


def measure(groups: int, random: bool) -> tuple[object, ...]:
    """A whole fit in this process, so its CPU time includes the simulator's."""
    problem, began = decays(groups, random), time.process_time()
    assert problem.y is not None
    table = {"g": problem.groupings[0].codes, "t": problem.x[:, 0], "y": problem.y[:, 0]}
    own = {"log": True, "per": "g", "random": random}
    parameters = {each.name: {"start": each.start, **(own if each.per else {})} for each in problem.parameters}
    result = fit(decay, table, "y", parameters, vectorized=True, on="inline")
    seconds, peak = time.process_time() - began, system.peak_memory() >> 20
    return groups, random, result.status, result.oracle_calls, seconds, peak


if __name__ == "__main__":
    # The peak is the whole process's so far, so the fits run from the smallest to the largest.
    lines = [measure(groups, random) for groups, random in product((100, 1000, 10_000), (False, True))]
    print(text_table("groups|random|status|calls|CPU s|peak MiB", lines))
