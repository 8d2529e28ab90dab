"""What a call asks of a Ray cluster, and how many such calls the cluster has room for."""

import contextlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.workers.machine import available_cpus, gpu_shares
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.ray_autoscaler import Demand, is_launching

Resources = Mapping[str, float]

SURVEY_SECONDS = 0.5  # how late a new node is seen; a survey is two small requests
FORMING_SECONDS = 20.0  # for a first node to join, or an autoscaler, which looks every 5 s, to begin launching one
REPORT_SECONDS = 2.0  # for an autoscaler to hear that a demand is withdrawn: nodes report theirs once a second
LAUNCH_SECONDS = 1800.0  # for an autoscaler's node to boot and fetch its image
RETURN_SECONDS = 60.0  # for a preempted node to be replaced, when it was the last
SILENT_SECONDS = 20.0  # well under the minute after which Ray ends a process that has lost the head
WARN_SECONDS = 30.0  # longer than any start
MARGIN = 1e-9  # keeps 0.3 / 0.1 from rounding down
# Ray gives a fraction of these out of one device, and never joins what is left of several.
DEVICES = ("GPU", "TPU", "NPU", "HPU", "RBLN", "neuron_cores")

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
    return sum(
        min(_shares(name, node.get(name, 0), amount) for name, amount in (request or {"CPU": 1}).items())
        for node in nodes
    )


def _shares(name: str, total: float, amount: float) -> int:
    whole, rest = divmod(total, 1) if name in DEVICES and amount < 1 else (0, total)
    return int(whole) * int(1 / amount + MARGIN) + int(rest / amount + MARGIN)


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
    free: Resources  # summed over the nodes


class Capacity:
    """The room for workers. It is surveyed from a thread, since a question to a lost head blocks.

    Raises JobError if no node has room for a call, and none is coming.
    """

    def __init__(self, request: Resources, limit: int | None, can_grow: bool) -> None:
        self._request, self._limit = request, limit
        self._survey = _survey()
        self._demand: Demand | None = None
        self._launch_seen = -math.inf
        self._has_warned = self._starved = False
        if not self._room() and can_grow:
            self._await_room()
        if not self._room():
            raise unplaceable(request, self._survey.nodes.values())
        self._had_room = self._had_workers = self._checked = self._heard = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lpigd-ray-survey", daemon=True)
        self._thread.start()

    def width(self) -> int:
        fit = self._room()
        return max(1, min(fit, self._limit or fit))

    def vacancies(self, taken: list[str | None]) -> list[str | None]:
        """The nodes on which to ask for further actors, given those of the present ones. None is any node.

        An actor that waits for room makes an autoscaler add one. With a limit we want that, and double the cluster
        until it is reached. Without one it would never end, so each actor is for a node that is there already.
        """
        if self._limit:
            return [None] * (min(self._limit, 2 * self.width()) - len(taken))
        rooms = Counter[str | None]({name: room(self._request, [node]) for name, node in self._survey.nodes.items()})
        return list((rooms - Counter(taken)).elements())

    def most_free(self) -> int:
        """No more workers than this fit beside what is running now."""
        return room(self._request, [self._survey.free])

    def is_dead(self, node: str) -> bool:
        return node in self._survey.dead

    def is_answering(self) -> bool:
        return time.monotonic() < self._survey.time + SILENT_SECONDS

    def check(self, has_workers: bool, crowded_out: bool) -> None:
        """Raise if the cluster is gone, or has long been without a node for us. Warn of a long wait.

        `crowded_out` says that other jobs fill every node. If that lasts, an autoscaler is asked for one more.
        """
        now = time.monotonic()
        if now > self._checked + SILENT_SECONDS / 2:
            self._heard = now  # this process was suspended or busy, which says nothing of the head
        self._checked, self._heard = now, max(self._heard, self._survey.time)
        if now > self._heard + SILENT_SECONDS:
            raise WorkerError(f"Ray's head has not answered for {SILENT_SECONDS:g} s. Run the fit again to resume.")
        if has_workers or self._room():
            self._had_room = now
        elif now > self._deadline(self._had_room, RETURN_SECONDS):
            raise WorkerError(
                f"every Ray node with {describe(self._request)} was lost, and none joined in {RETURN_SECONDS:g} s. "
                "Run the fit again to resume."
            )
        if has_workers:
            self._had_workers, self._has_warned, self._starved = now, False, False
        elif now > self._had_workers + WARN_SECONDS:
            self._starved |= crowded_out
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Waiting for a Ray node with %s to spare.", describe(self._request))

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2 * SURVEY_SECONDS)
        if self._demand and self.is_answering():
            self._demand.withdraw()

    def _await_room(self) -> None:
        start, has_warned = time.monotonic(), False
        try:
            while not self._room() and time.monotonic() < self._deadline(start, FORMING_SECONDS):
                time.sleep(SURVEY_SECONDS)
                self._refresh()
                if self._launch_seen > start and not has_warned and not self._room():
                    has_warned = True
                    logger.warning("Waiting for the autoscaler to add a Ray node with %s.", describe(self._request))
        finally:
            self._ask_for_node(False)

    def _deadline(self, start: float, patience: float) -> float:
        """When to stop waiting for a node. Patience does not run out while an autoscaler is launching one."""
        return min(max(start, self._launch_seen) + patience, start + LAUNCH_SECONDS)

    def _refresh(self) -> None:
        survey = _survey()
        fit = room(self._request, survey.nodes.values())
        if fit > self._room():
            self._had_workers, self._starved = time.monotonic(), False
        # Before any actor is sent to a new node: a demand that lost that node to it would bring another.
        self._ask_for_node(self._starved or not fit)
        self._survey = survey
        if not self._room() and is_launching() is not False:
            self._launch_seen = time.monotonic()

    def _ask_for_node(self, needed: bool) -> None:
        if needed and not self._demand:
            self._demand = Demand(self._request)
        elif self._demand and not needed:
            self._demand.withdraw()
            self._demand = None
            time.sleep(REPORT_SECONDS)

    def _room(self) -> int:
        return room(self._request, self._survey.nodes.values())

    def _watch(self) -> None:
        while not self._closed.wait(SURVEY_SECONDS):
            with contextlib.suppress(Exception):  # the survey's age tells of it
                self._refresh()


def _survey() -> Survey:
    import ray

    nodes = ray.nodes()
    alive = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    dead = frozenset(node["NodeID"] for node in nodes if not node["Alive"])
    return Survey(time.monotonic(), alive, dead, ray.available_resources())
