"""How often a fit's 95% intervals hold the true parameters, over repeated data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter
from scipy.special import expit, ndtri

from lpigd_dist.bench.calls.builders import oracle_case
from lpigd_dist.bench.calls.case import Case, Counter, solve
from lpigd_dist.bench.table import text_table
from lpigd_dist.calls import Array
from lpigd_dist.errors import LpigdError
from lpigd_dist.solver.problem import Method

# The promise: each parameter's interval holds the truth in this range of shares.
LEAST_COVERAGE, MOST_COVERAGE = 0.90, 0.98
NORMAL_QUANTILE = float(ndtri(0.975))
# The height, rate and floor of a decay, as true value, start, minimum and maximum; and its usual noise.
SPANS, NOISE = [(2, 1.5, -np.inf, np.inf), (1.3, 1, -np.inf, np.inf), (0.5, 0.7, -np.inf, np.inf)], 0.05
# A count of 1 in the decay's units.
COUNT = 0.25


def _decay(x: Array, t: Array) -> Array:
    return t[0] * np.exp(-t[1] * x[:, 0]) + t[2]


def _measured(n: int, read: Callable[[Array], Array], times: Array | None = None) -> Case:
    """A decay at n times in their order. `read` turns its true values into measurements."""
    case = oracle_case((np.linspace(0, 4, n) if times is None else times)[:, None], _decay, SPANS)
    assert case.near_optimum is not None
    y = read(_decay(case.problem.x, case.near_optimum))[:, None]
    return replace(case, problem=replace(case.problem, y=y, outputs=("level",)))


def _independent(n: int, rng: Generator) -> Case:
    return _measured(n, lambda mean: rng.normal(mean, NOISE))


def _grouped(groups: int, rng: Generator) -> Case:
    """Each group is a run of 40 rows with an offset and a gain of its own, as large as one row's noise."""
    group = np.repeat(np.arange(groups), 40)
    offset, gain = rng.normal(0, NOISE, (2, groups))[:, group]
    times = np.tile(np.linspace(0, 4, 40), groups)
    case = _measured(len(group), lambda mean: rng.normal(mean * (1 + gain) + offset, NOISE), times)
    return replace(case, problem=replace(case.problem, group=group))


def _unequal(n: int, rng: Generator) -> Case:
    """The noise falls 25-fold along the decay, and the fit is not told."""
    return _measured(n, lambda mean: rng.normal(mean, NOISE * mean**2))


def _serial(memory: float, n: int, rng: Generator) -> Case:
    """Stationary AR(1) errors."""
    errors, _ = lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=n), zi=[memory * rng.normal()])
    return _measured(n, lambda mean: mean + NOISE * errors)


def _log_parameter(rng: Generator) -> Case:
    """The rate is known to about a quarter, so its interval is clearly lopsided."""
    case = _measured(40, lambda mean: rng.normal(mean, 6 * NOISE))
    height, rate, floor = case.problem.parameters
    return replace(case, problem=replace(case.problem, parameters=(height, replace(rate, log=True), floor)))


def _poisson(rng: Generator) -> Case:
    case = _measured(200, lambda mean: rng.poisson(mean / COUNT).astype(float))
    return replace(case, oracle=lambda x, t: _decay(x, t) / COUNT, method=Method(loss="poisson"))


def _huber(rng: Generator) -> Case:
    """One reading in ten has ten times the noise."""
    case = _measured(200, lambda mean: rng.normal(mean, NOISE * np.where(rng.random(200) < 0.1, 10, 1)))
    return replace(case, method=Method(loss="huber"))


def _gradient(rng: Generator) -> Case:
    """Logistic regression, with the outcome as the second input."""

    def gradient(x: Array, t: Array) -> Array:
        return (expit(t[0] + t[1] * x[:, :1]) - x[:, 1:]) * x[:, :1] ** np.arange(2)

    dose = rng.uniform(-2, 2, 300)
    x = np.column_stack([dose, rng.random(300) < expit(-0.5 + 1.2 * dose)])
    return oracle_case(x, gradient, [(-0.5, 0.1, -np.inf, np.inf), (1.2, 0.5, -np.inf, np.inf)])


SCENARIOS: dict[str, Callable[[Generator], Case]] = {
    "independent": partial(_independent, 200),
    "few_rows": partial(_independent, 8),
    "5_groups": partial(_grouped, 5),
    "20_groups": partial(_grouped, 20),
    "unequal": partial(_unequal, 200),
    "unequal_few_rows": partial(_unequal, 30),
    **{f"serial_{memory}_{n}": partial(_serial, memory, n) for memory in (0.5, 0.8, 0.9) for n in (200, 2000)},
    "log_parameter": _log_parameter,
    "poisson": _poisson,
    "huber": _huber,
    "gradient": _gradient,
}


@dataclass(frozen=True)
class Repetition:
    """One fit. What it did not give is NaN."""

    misses: Array  # (p,), the answer minus the truth
    intervals: Array  # (p, 2), minus the truth
    stderr: Array  # (p,)


@dataclass(frozen=True)
class Coverage:
    scenario: str
    repeats: int
    missing: int  # fits that did not converge or lacked an interval; they count as not covering
    shares: Sequence[float]  # for each parameter
    stderr_shares: Sequence[float]  # the same for the answer ± 1.96 plain standard errors
    width: float  # the median interval over that which the answers' true scatter would give
    kept: bool  # no share is outside the promised range by over twice its sampling error


def repeat(scenario: str, width: int, seed: int) -> Repetition:
    case = SCENARIOS[scenario](np.random.default_rng(seed))
    truth = case.near_optimum
    assert truth is not None
    nothing = Repetition(np.nan * truth, np.full((len(truth), 2), np.nan), np.nan * truth)
    try:
        found = solve(Counter(case), replace(case.method, seed=seed), width)
    except LpigdError:
        return nothing
    if found.status != "converged":
        return nothing
    intervals = nothing.intervals if found.intervals is None else found.intervals - truth[:, None]
    return Repetition(found.theta - truth, intervals, found.stderr)


def tally(scenario: str, repetitions: Sequence[Repetition]) -> Coverage:
    misses, intervals, stderr = (
        np.array([getattr(each, key) for each in repetitions]) for key in ("misses", "intervals", "stderr")
    )
    low, high, count = intervals[..., 0], intervals[..., 1], len(repetitions)
    shares, plain = ((low <= 0) & (high >= 0)).mean(axis=0), (abs(misses) <= NORMAL_QUANTILE * stderr).mean(axis=0)
    whole, width = ~np.isnan(intervals).any(axis=(1, 2)), np.nan
    if whole.any():
        scatter = np.sqrt(np.mean(misses[whole] ** 2, axis=0))
        width = float(np.median((high - low)[whole] / (2 * NORMAL_QUANTILE * scatter)))
    least, most = (
        share + side * 2 * np.sqrt(share * (1 - share) / count)
        for share, side in ((LEAST_COVERAGE, -1), (MOST_COVERAGE, 1))
    )
    kept = bool(whole.all() and least <= shares.min() and shares.max() <= most)
    return Coverage(scenario, count, int((~whole).sum()), shares.tolist(), plain.tolist(), width, kept)


def table(results: Sequence[Coverage]) -> str:
    def percents(shares: Sequence[float]) -> str:
        return " ".join(f"{100 * share:3.0f}" for share in shares)

    lines = (
        (
            *(c.scenario, c.repeats, c.missing, 100 * float(np.mean(c.shares)), percents(c.shares)),
            *(c.width, c.kept, percents(c.stderr_shares)),
        )
        for c in results
    )
    return text_table("scenario|fits|no interval|covered %|each parameter|width|kept|by 1.96 stderr", lines)
