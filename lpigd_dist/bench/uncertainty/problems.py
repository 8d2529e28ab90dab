"""The problems: generated ones with curved valleys, bounds and barely determined parameters, or a folder's jobs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from lpigd_dist import api
from lpigd_dist.bench.calls import suite
from lpigd_dist.bench.calls.builders import Span, simulator_case
from lpigd_dist.bench.calls.case import Block, Case
from lpigd_dist.calls import Array, Calls
from lpigd_dist.oracles.protocol import Evaluate

ROWS, FREE = 2000, (-np.inf, np.inf)


def _case(
    model: Block,
    box: Sequence[tuple[float, float]],
    spans: Sequence[Span],
    noise: float,
    rng: Generator,
    rows: int = ROWS,
    logs: Sequence[int] = (),
) -> Case:
    """`model` takes the inputs as lines, and `logs` are the places of the `log` parameters."""
    low, high = np.transpose(box)
    x = rng.uniform(low, high, (rows, len(box)))
    case = simulator_case(rng, x, lambda x, theta: model(x.T, theta), spans, noise)
    parameters = tuple(replace(each, log=index in logs) for index, each in enumerate(case.problem.parameters))
    return replace(case, problem=replace(case.problem, parameters=parameters))


# Each span is a true value, a start, a minimum and a maximum.
GENERATED: dict[str, Callable[[Generator], Case]] = {
    # Curved valleys.
    "two_decays": partial(
        _case,
        lambda x, t: t[0] * np.exp(-t[1] * x[0]) + t[2] * np.exp(-t[3] * x[0]),
        [(0, 4)],
        [(1, 1.3, 0, 5), (3, 4, 1.6, 12), (1, 0.8, 0, 5), (0.8, 0.6, 0.05, 1.5)],
        0.06,
    ),
    "power_law": partial(
        _case,
        lambda x, t: t[0] * x[0] ** t[1] + t[2],
        [(1, 3)],
        [(2, 1, 0.2, 20), (0.7, 1, 0.05, 3), (1, 0, *FREE)],
        0.25,
    ),
    "arrhenius": partial(
        _case, lambda x, t: t[0] * np.exp(-t[1] / x[0]), [(300, 330)], [(400, 200, *FREE), (1900, 1700, *FREE)], 0.4
    ),
    "early_growth": partial(
        _case,
        lambda x, t: t[0] * expit(t[1] * (x[0] - t[2])),
        [(0, 5)],
        [(10, 8, 2, 100), (0.8, 1, 0.1, 3), (5.5, 5, 0, 15)],
        0.5,
        logs=[0],
    ),
    # Bounds that cut the posterior.
    "faint_peak": partial(
        _case,
        lambda x, t: t[0] + t[1] * x[0] + t[2] * np.exp(-(((x[0] - 0.4) / 0.1) ** 2)),
        [(0, 1)],
        [(1, 0.5, *FREE), (2, 1, *FREE), (0.008, 0.1, 0, 1)],
        0.1,
    ),
    "pressed": partial(
        _case,
        lambda x, t: t[0] * (t[1] * np.exp(-t[2] * x[0]) + 1 - t[1]),
        [(0, 2)],
        [(3, 2, 0, 10), (1.01, 0.8, 0, 1), (1, 1.5, 0.1, 5)],
        0.2,
    ),
    # A parameter that is barely determined.
    "weak_inhibition": partial(
        _case,
        lambda x, t: t[0] * x[0] / (t[1] + x[0] + x[0] ** 2 / t[2]),
        [(0.1, 5)],
        [(2, 1.5, 0.1, 20), (1, 1.5, 0.05, 20), (150, 50, 5, 5000)],
        0.15,
        logs=[2],
    ),
    "fast_rise": partial(
        _case,
        lambda x, t: t[0] * (np.exp(-t[1] * x[0]) - np.exp(-t[2] * x[0])),
        [(0.5, 8)],
        [(5, 4, 0.5, 20), (0.3, 0.2, 0.02, 1), (7, 4, 1.5, 40)],
        0.4,
        logs=[1, 2],
    ),
    # Few rows, several inputs, more parameters, and a kink.
    "few_rows": partial(
        _case,
        lambda x, t: t[0] * (1 - np.exp(-t[1] * x[0])),
        [(0.5, 7)],
        [(20, 15, 5, 80), (0.4, 0.6, 0.02, 4)],
        1.5,
        rows=12,
    ),
    "heat_transfer": partial(
        _case,
        lambda x, t: t[0] + t[1] * x[0] ** t[2] * x[1] ** t[3] / (1 + t[4] * x[2]),
        [(1, 10), (0.7, 7), (0, 1)],
        [(2, 1, *FREE), (0.6, 1, 0.01, 10), (0.5, 0.6, 0, 2), (0.33, 0.4, 0, 2), (0.3, 0.1, -0.5, 3)],
        0.2,
        rows=4000,
        logs=[1],
    ),
    "ringing": partial(
        _case,
        lambda x, t: t[0] * np.exp(-t[1] * x[0]) * np.cos(t[2] * x[0] + t[3]) + t[4] + t[5] * x[0],
        [(0, 3)],
        [(1, 1.2, 0, 5), (1.2, 1, 0, 5), (3, 3.2, 1, 6), (0.3, 0.2, -2, 2), (0.2, 0, *FREE), (0.1, 0, *FREE)],
        0.3,
    ),
    "threshold": partial(
        _case,
        lambda x, t: t[0] + t[1] * np.maximum(x[0] - t[2], 0),
        [(0, 1)],
        [(1, 0.8, *FREE), (2, 1.5, *FREE), (0.6, 0.5, 0.1, 0.9)],
        0.15,
    ),
}


def cases(folder: Path | None, wanted: Sequence[str] | None, seed: int) -> Iterator[Case]:
    """A job's oracle is open until the next case is asked for."""
    if folder is None:
        for name in suite.choose(wanted, list(GENERATED), "problem"):
            yield replace(GENERATED[name](np.random.default_rng([seed, list(GENERATED).index(name)])), name=name)
        return
    files = suite.job_files(folder)
    for name in suite.choose(wanted, list(files), "job"):
        job = api.load(files[name])
        if job.problem.along is not None:
            with job.oracle.open() as evaluate:
                oracle = partial(_trajectories, evaluate, job.problem.along.shape[1])
                yield Case(name, job.problem, oracle, method=job.method)
        elif job.problem.y is not None:
            yield from (draw(0) for draw in suite.problems(folder, [name]))


def _trajectories(evaluate: Evaluate, columns: int, lines: Array, theta: Array) -> Array:
    """A trajectory ends where the inputs change or the time falls back."""
    ends = np.diff(lines[:, columns:], axis=0).any(axis=1) | (np.diff(lines[:, 0]) < 0)
    runs = np.split(lines, np.flatnonzero(ends) + 1)
    calls = (Calls(run[:1, columns:], theta[None], np.zeros(1, np.intp), (run[:, :columns],)) for run in runs)
    return np.vstack([evaluate(each).values for each in calls])
