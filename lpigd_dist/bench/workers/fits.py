"""Whole fits whose calls take uneven times, which leaves workers waiting at the end of each round."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lpigd_dist import api
from lpigd_dist.bench.calls.case import Case
from lpigd_dist.bench.table import text_table
from lpigd_dist.bench.workers.sleeper import Delayed


@dataclass(frozen=True)
class TimedFit:
    problem: str
    workers: int
    status: str
    calls: int
    rounds: int
    seconds: float  # wall time, the workers' start included
    overhead_seconds: float  # the same fit with calls that take no time
    busy: float  # the calls times their mean length, over the workers times the wall time


def time_fit(case: Case, seconds: float, spread: float, workers: int, **run: Any) -> TimedFit:
    """A call sleeps for a lognormal time with this mean, and this standard deviation of its logarithm."""
    problem = case.problem
    parameters = {
        each.name: {"start": each.start, "min": each.min, "max": each.max, "log": each.log}
        for each in problem.parameters
    }
    instant, timed = (
        api.fit(
            Delayed(case.oracle, mean, spread), problem.x, problem.y, parameters, problem.sigma, workers=workers, **run
        )
        for mean in (0, seconds)
    )
    busy = timed.oracle_calls * seconds / workers / timed.seconds
    counts = timed.oracle_calls, timed.rounds
    return TimedFit(case.name, workers, timed.status, *counts, timed.seconds, instant.seconds, busy)


def table(fits: Sequence[TimedFit]) -> str:
    lines = (
        (f.problem, f.workers, f.status, f.calls, f.rounds, f.seconds, f.overhead_seconds, 100 * f.busy) for f in fits
    )
    return text_table("problem|workers|status|calls|rounds|seconds|with instant calls|busy %", lines)
