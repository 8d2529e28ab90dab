"""What a call asks of a Ray cluster, and how many such calls the cluster has room for."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.workers.machine import available_cpus, gpu_shares
from lpigd_dist.workers.protocol import RunSettings

Resources = Mapping[str, float]

SURVEY_SECONDS = 0.5  # how late a new node is seen; a survey is one small request
FORMING_SECONDS = 10.0  # a head with no CPUs is waiting for its first nodes
RETURN_SECONDS = 60.0  # for a preempted node to be replaced, when it was the last
SILENT_SECONDS = 20.0  # well under the minute after which Ray ends a process that has lost the head
WARN_SECONDS = 30.0  # longer than any start

logger = logging.getLogger(__name__)


def request_of(settings: RunSettings) -> Resources:
    """By Ray's names. Ray shares out parts of one GPU, but only whole ones beyond that."""
    gpus = settings.gpus if settings.gpus < 1 else math.ceil(settings.gpus)
    if reserved := {"CPU", "GPU"} & settings.resources.keys():
        raise JobError(f"`resources` cannot hold {' or '.join(sorted(reserved))}. Use `cpus` and `gpus`.")
    return {
        name: amount for name, amount in {"CPU": settings.cpus, "GPU": gpus, **settings.resources}.items() if amount
    }


def room(request: Resources, nodes: Iterable[Resources]) -> int:
    """Workers that fit. A call cannot span nodes. One that asks for nothing is counted as needing a CPU."""
    # The margin keeps 0.3 / 0.1 from rounding down.
    return sum(
        min(int(node.get(name, 0) / amount + 1e-9) for name, amount in (request or {"CPU": 1}).items())
        for node in nodes
    )


def describe(resources: Resources) -> str:
    return ", ".join(f"{name} = {amount:g}" for name, amount in resources.items())


def unplaceable(request: Resources, nodes: Iterable[Resources]) -> JobError:
    offers = sorted({describe({name: node.get(name, 0) for name in request}) for node in nodes})
    return JobError(
        f"each call needs {describe(request)}, which no Ray node has. The nodes have {'; or '.join(offers)}. "
        "Lower `cpus`, `gpus` or `resources`, or add such a node."
    )


def private_cpus(settings: RunSettings) -> int:
    """CPUs for a private Ray to declare. As on the local backend, `workers` may exceed the machine's."""
    request, cpus = request_of(settings), available_cpus()
    if settings.resources or settings.cpus > cpus:
        raise unplaceable(request, [{"CPU": cpus}])
    if settings.gpus:
        gpu_shares(settings.gpus)  # refuses before the start what would fail after it
    return math.ceil(settings.workers * (settings.cpus or 1)) if settings.workers else cpus


@dataclass(frozen=True)
class Survey:
    time: float
    nodes: Mapping[str, Resources]  # the live ones, by id
    dead: frozenset[str]


class Capacity:
    """The room for workers. It is surveyed from a thread, since a question to a lost head blocks.

    Raises JobError if no node has room for a call.
    """

    def __init__(self, request: Resources, limit: int | None) -> None:
        self._request, self._limit = request, limit
        self._survey = _survey()
        deadline = time.monotonic() + FORMING_SECONDS
        while not self._room():
            nodes = self._survey.nodes.values()
            if any(node.get("CPU") for node in nodes) or time.monotonic() > deadline:
                raise unplaceable(request, nodes)
            time.sleep(SURVEY_SECONDS)
            self._survey = _survey()
        self._had_room = self._had_workers = self._checked = self._heard = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lpigd-ray-survey", daemon=True)
        self._thread.start()

    def width(self) -> int:
        fit = self._room()
        return max(1, min(fit, self._limit or fit))

    def wanted(self) -> int:
        """Actors to ask for. Those beyond the room wait, which makes an autoscaler double the cluster."""
        return min(self._limit, 2 * self.width()) if self._limit else self.width()

    def is_dead(self, node: str) -> bool:
        return node in self._survey.dead

    def is_answering(self) -> bool:
        return time.monotonic() < self._survey.time + SILENT_SECONDS

    def check(self, has_workers: bool) -> None:
        """Raise if the cluster is gone, or has long been without a node for us. Warn of a long wait."""
        now = time.monotonic()
        if now > self._checked + SILENT_SECONDS / 2:
            self._heard = now  # this process was suspended or busy, which says nothing of the head
        self._checked, self._heard = now, max(self._heard, self._survey.time)
        if now > self._heard + SILENT_SECONDS:
            raise WorkerError(f"Ray's head has not answered for {SILENT_SECONDS:g} s. Run the fit again to resume.")
        if has_workers or self._room():
            self._had_room = now
        elif now > self._had_room + RETURN_SECONDS:
            raise WorkerError(
                f"every Ray node with {describe(self._request)} was lost, and none joined in {RETURN_SECONDS:g} s. "
                "Run the fit again to resume."
            )
        if has_workers:
            self._had_workers = now
        elif now > self._had_workers + WARN_SECONDS:
            self._had_workers = math.inf
            logger.warning("Waiting for a Ray node with %s to spare.", describe(self._request))

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2 * SURVEY_SECONDS)

    def _room(self) -> int:
        return room(self._request, self._survey.nodes.values())

    def _watch(self) -> None:
        while not self._closed.wait(SURVEY_SECONDS):
            with contextlib.suppress(Exception):  # the survey's age tells of it
                self._survey = _survey()


def _survey() -> Survey:
    import ray

    nodes = ray.nodes()
    alive = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    return Survey(time.monotonic(), alive, frozenset(node["NodeID"] for node in nodes if not node["Alive"]))
