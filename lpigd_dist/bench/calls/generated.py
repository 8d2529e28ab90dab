"""The built-in problems by name. Each is a function of a seed, which draws its rows and their noise."""

from dataclasses import replace

import numpy as np

from lpigd_dist.bench.calls import held_out_set, tuning_set
from lpigd_dist.bench.calls.case import Case
from lpigd_dist.solver.problem import Method

HELD_OUT = {build.__name__: build for build in held_out_set.PROBLEMS}
TUNING = {build.__name__: build for build in tuning_set.PROBLEMS}
SETS = {"tuning": list(TUNING), "held_out": list(HELD_OUT)}
GENERATED = HELD_OUT | TUNING


def generate(name: str, seed: int = 0) -> Case:
    return replace(GENERATED[name](np.random.default_rng(seed)), name=name, method=Method(seed=seed))
