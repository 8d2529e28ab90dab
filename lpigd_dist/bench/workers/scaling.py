"""Strong and weak scaling with calls that sleep, and what one slow worker costs.

Efficiency is the time that the calls sleep, divided by the workers and by the round's wall time.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from lpigd_dist.bench.table import text_table
from lpigd_dist.bench.workers.rig import Rig, open_rig
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.ray_cluster import connection

# Long rounds are repeated less: their overhead is measured well enough once this time is spent.
ENOUGH_SECONDS = 10.0
# Rounds of one empty call, for a steady median.
ROUND_TRIPS = 21

Kind = Literal["strong", "weak", "straggler"]


@dataclass(frozen=True)
class Workload:
    workers: tuple[int, ...]  # ascending
    calls: int  # in a round; for weak scaling, in a round of the most workers
    seconds: float  # of one call
    slowdown: float  # of the straggler; 1 leaves that measurement out
    rounds: int


@dataclass(frozen=True)
class Speed:
    kind: Kind
    workers: int
    calls: int
    round_seconds: float  # the mean
    slowest_seconds: float
    efficiency: float
    extra_calls: float  # duplicates and retries, a round
    coordinator_seconds_per_call: float  # CPU time. A call of over an eighth of a second is a batch of its own
    round_trip_seconds: float | None = None  # a round of one empty call, journal included
    against_even: float | None = None  # a straggler's round over a round without one


def measure(settings: RunSettings, plan: Workload, folder: Path) -> Iterator[Speed]:
    """Each count of workers is started afresh, and timed once all are up."""
    most, place = plan.workers[-1], settings.on[0]
    # One Ray serves every count.
    with connection(place, lambda: most) if place.partition("://")[0] == "ray" else contextlib.nullcontext():
        for workers in reversed(plan.workers):  # a count that does not fit is refused first
            with open_rig(replace(settings, workers=workers), folder) as rig:
                yield from _points(rig, plan, workers)


def _points(rig: Rig, plan: Workload, workers: int) -> list[Speed]:
    rig.time_round(workers, plan.seconds)
    strong = _point(rig, plan, "strong", workers, plan.calls)
    weak = _point(rig, plan, "weak", workers, workers * math.ceil(plan.calls / plan.workers[-1]))
    round_trip = statistics.median(rig.time_round(1, 0) for _ in range(ROUND_TRIPS))
    points = [strong, weak]
    if workers == plan.workers[-1] and workers > 1 and plan.slowdown > 1:
        rig.time_round(workers, plan.seconds)  # the scheduler has last seen empty calls
        slowed = _point(rig, plan, "straggler", workers, plan.calls)
        points.append(replace(slowed, against_even=slowed.round_seconds / strong.round_seconds))
    return [replace(point, round_trip_seconds=round_trip) for point in points]


def _point(rig: Rig, plan: Workload, kind: Kind, workers: int, calls: int) -> Speed:
    started, cpu = rig.rounds.oracle_calls, time.process_time()
    times: list[float] = []
    while len(times) < plan.rounds and sum(times) < ENOUGH_SECONDS:
        times.append(rig.time_round(calls, plan.seconds, plan.slowdown if kind == "straggler" else 1))
    started, cpu = rig.rounds.oracle_calls - started, time.process_time() - cpu
    mean = statistics.mean(times)
    efficiency = calls * plan.seconds / workers / mean
    return Speed(kind, workers, calls, mean, max(times), efficiency, started / len(times) - calls, cpu / started)


def table(points: Sequence[Speed]) -> str:
    lines = [
        (
            *(p.kind, p.workers, p.calls, p.round_seconds, 100 * p.efficiency, p.against_even),
            *(p.extra_calls, 1000 * p.coordinator_seconds_per_call),
        )
        for p in points
    ]
    header = "scaling|workers|calls|s a round|efficiency %|times as long|extra calls|coordinator's ms a call"
    return text_table(header, lines)


def plot(points: Sequence[Speed], plan: Workload, place: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Calls of {plan.seconds:g} s on {place}", parse_math=False, wrap=True)
    speed, efficiency = figure.subplots(1, 2)
    speed.plot(plan.workers, plan.workers, ":", color="grey", label="ideal")
    styles = {
        "strong": ("o-", f"strong: {plan.calls} calls a round"),
        "weak": ("x--", f"weak: {math.ceil(plan.calls / plan.workers[-1])} calls a worker"),
        "straggler": ("v", f"one worker {plan.slowdown:g} times slower"),
    }
    for kind, (style, label) in styles.items():
        if series := [point for point in points if point.kind == kind]:
            workers = [point.workers for point in series]
            speed.plot(workers, [point.workers * point.efficiency for point in series], style, label=label)
            efficiency.plot(workers, [100 * point.efficiency for point in series], style)
    speed.set(ylabel="speed-up over one worker with no overhead", ylim=(0, None))
    efficiency.set(ylabel="efficiency, %", ylim=(0, 105))
    for axes in (speed, efficiency):
        axes.set(xlabel="workers", xticks=plan.workers)
        axes.grid(alpha=0.3)
    speed.legend()
    figure.savefig(file, dpi=120)
