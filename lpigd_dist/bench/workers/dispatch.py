"""A round of empty calls on our backends, journal included, beside one Ray task or one UM-Bridge request a call."""

import contextlib
import functools
import importlib.util
import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lpigd_dist.bench.table import text_table
from lpigd_dist.bench.workers.peers import TimeRound, ray_tasks, umbridge_requests
from lpigd_dist.bench.workers.rig import open_rig
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.ray_cluster import private_ray

PLACES = ("local", "ray", "grpc")
RAY_TASKS, UMBRIDGE = "one Ray task a call", "one UM-Bridge request a call"
# Rounds in a row for each path, of which the first is not timed: it wakes processes and fills caches.
TURN = 5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dispatch:
    """Seconds a round. The speed-ups are of medians, and None for a peer or against one that is not installed."""

    path: str
    median: float
    fastest: float
    slowest: float
    against_ray_tasks: float | None
    against_umbridge: float | None


def measure(places: Sequence[str], calls: int, workers: int, turns: int, folder: Path) -> list[Dispatch]:
    """The paths take turns, so that a change in the machine's load falls on all of them."""
    with contextlib.ExitStack() as stack:
        paths = _open_paths(stack, places, workers, folder)
        times: dict[str, list[float]] = {name: [] for name in paths}
        for _ in range(turns):
            for name, time_round in paths.items():
                times[name] += [time_round(calls) for _ in range(TURN)][1:]
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}

    def against(peer: str, name: str) -> float | None:
        return medians[peer] / medians[name] if name in places and peer in medians else None

    return [
        Dispatch(name, medians[name], min(seconds), max(seconds), against(RAY_TASKS, name), against(UMBRIDGE, name))
        for name, seconds in times.items()
    ]


def _open_paths(stack: contextlib.ExitStack, places: Sequence[str], workers: int, folder: Path) -> dict[str, TimeRound]:
    # Our actors hold their CPUs throughout, and the tasks get as many.
    stack.enter_context(private_ray(cpus=workers * (1 + ("ray" in places))))
    paths: dict[str, TimeRound] = {}
    for place in places:
        rig = stack.enter_context(open_rig(RunSettings(on=(place,), workers=workers), folder))
        paths[place] = functools.partial(rig.time_round, seconds=0)
    paths[RAY_TASKS] = ray_tasks()
    if importlib.util.find_spec("umbridge"):
        paths[UMBRIDGE] = stack.enter_context(umbridge_requests(workers))
    else:
        logger.warning("UM-Bridge is left out, because the `umbridge` extra is not installed.")
    return paths


def table(results: Sequence[Dispatch]) -> str:
    lines = [
        (r.path, 1000 * r.median, 1000 * r.fastest, 1000 * r.slowest, r.against_ray_tasks, r.against_umbridge)
        for r in results
    ]
    return text_table("path|median ms|fastest|slowest|times faster than Ray tasks|than UM-Bridge", lines)
