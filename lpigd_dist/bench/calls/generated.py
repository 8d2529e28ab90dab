"""The built-in problems by name. Each is a function of a seed, which draws its rows and their noise."""

from dataclasses import replace

import numpy as np

from lpigd_dist.bench.calls import held_out_set, one_run_set, tuning_set
from lpigd_dist.bench.calls.case import Case
from lpigd_dist.solver.problem import Method

HELD_OUT = {build.__name__: build for build in held_out_set.PROBLEMS}
TUNING = {build.__name__: build for build in tuning_set.PROBLEMS}
ONE_RUN = {build.__name__: build for build in one_run_set.PROBLEMS}
SETS = {"tuning": list(TUNING), "held_out": list(HELD_OUT), "one_run": list(ONE_RUN)}
GENERATED = HELD_OUT | TUNING | ONE_RUN


def generate(name: str, seed: int = 0) -> Case:
    return replace(GENERATED[name](np.random.default_rng(seed)), name=name, method=Method(seed=seed))
