"""The Ray backend: an actor for each worker, on a private Ray or on a cluster that may grow and shrink."""

import contextlib
import itertools
import logging
import pickle
import queue
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lpigd_dist.calls import Calls
from lpigd_dist.errors import LpigdError, WorkerError
from lpigd_dist.oracles.protocol import Oracle
from lpigd_dist.workers.local import SET_UP_ATTEMPTS
from lpigd_dist.workers.process import CLOSE_SECONDS, Crashed
from lpigd_dist.workers.protocol import Died, Finished, RunSettings
from lpigd_dist.workers.ray_actor import THREADS, Actor, Arrival, Assignment, Report, release
from lpigd_dist.workers.ray_autoscaler import ray_options
from lpigd_dist.workers.ray_capacity import Capacity, private_cpus, request_of
from lpigd_dist.workers.ray_cluster import connection, is_private
from lpigd_dist.workers.ray_shards import Handle, RayShards

# How often the cluster's size is followed, and a busy worker's prints are fetched.
TEND_SECONDS, PRINTS_SECONDS = 0.25, 2.0
# An actor that takes longer to kill its worker process is frozen itself.
INTERRUPT_SECONDS = 10.0
# The pause before a full node is tried again doubles up to this.
LONGEST_PAUSE_SECONDS = 8.0

logger = logging.getLogger(__name__)


@dataclass
class _Slot:
    """A worker. Its name outlives its processes and its actors."""

    name: str
    node: str | None  # where its actors must be, if that is not left to Ray
    actor: Handle = None
    state: Literal["no room", "placing", "setting up", "idle", "busy", "cancelled", "given up"] = "placing"
    arrival: Arrival | None = None
    generation: int = 0  # of its worker process
    failed_starts: int = 0
    since: float = 0.0  # when it was cancelled, last asked for prints, or found its node full
    pause: float = 0.0  # before that node is tried again


Handler = Callable[[_Slot, Any], None]


@contextlib.contextmanager
def _reaching_ray() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a lost ray:// connection raises no narrower kind
        raise WorkerError(f"Ray could not be used: {error} Run the fit again to resume.") from None


class RayBackend:
    """For one thread. Ray's threads only put finished futures into the inbox."""

    def __init__(self, oracle: Oracle, settings: RunSettings, log: Path | None = None) -> None:
        self._assignment = Assignment.of(oracle, settings.cpus)
        self._request = request_of(settings)
        self._log = log and log.absolute()
        self._slots: dict[str, _Slot] = {}
        self._inbox: queue.SimpleQueue[tuple[_Slot, Handle, Handler, Future[Any]]] = queue.SimpleQueue()
        self._events: list[Finished | Died] = []
        self._has_worked = False
        self._error: LpigdError | None = None
        self._next_tending = 0.0
        self.shards = RayShards(self._shard_actors)
        with contextlib.ExitStack() as stack:
            stack.enter_context(connection(settings.on[0], lambda: private_cpus(settings)))
            import ray

            self._ray = ray
            self._capacity = Capacity(self._request, settings.workers, can_grow=not is_private())
            stack.callback(self._capacity.close)
            self._actor_class = ray.remote(Actor)
            self._shared_assignment = ray.put(self._assignment)
            stack.callback(self._end_actors)
            self._tend()
            self._stack = stack.pop_all()

    def width(self) -> int:
        return self._capacity.width()

    def workers(self) -> Sequence[str]:
        return [name for name, slot in self._slots.items() if slot.state in ("idle", "busy")]

    def start(self, worker: str, batch: Calls) -> None:
        slot = self._slots[worker]
        slot.state, slot.since = "busy", time.monotonic()
        self._ask(slot, self._evaluated, "evaluate", pickle.dumps(batch))

    def wait(self, timeout: float) -> Sequence[Finished | Died]:
        self._receive(0 if self._events else timeout)
        if time.monotonic() >= self._next_tending:
            self._tend()
        events, self._events = self._events, []
        return events

    def cancel(self, worker: str) -> None:
        self._events = [event for event in self._events if event.worker != worker]
        slot = self._slots.get(worker)
        if slot and slot.state == "busy":
            slot.state, slot.since = "cancelled", time.monotonic()
            with contextlib.suppress(WorkerError):
                self._ask(slot, lambda *_: None, "interrupt", slot.generation)

    def close(self) -> None:
        self._stack.close()

    def _ask(self, slot: _Slot, handler: Handler, method: str, *arguments: object) -> None:
        actor = slot.actor
        with _reaching_ray():
            future = getattr(actor, method).remote(*arguments).future()
        future.add_done_callback(lambda done: self._inbox.put((slot, actor, handler, done)))

    def _receive(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                slot, actor, handler, future = self._inbox.get(timeout=timeout)
                timeout = 0
                if actor is not slot.actor:
                    continue
                if not (error := future.exception()):
                    handler(slot, future.result())
                elif isinstance(error, self._ray.exceptions.OutOfMemoryError):
                    self._lose(slot, "Ray killed it for lack of memory", blameless=False)
                elif slot.node and isinstance(error, self._ray.exceptions.ActorUnschedulableError):
                    slot.actor, slot.state, slot.since = None, "no room", time.monotonic()
                    slot.pause = min(2 * slot.pause or TEND_SECONDS, LONGEST_PAUSE_SECONDS)
                else:
                    cause = str(error).strip().rpartition("\n")[2]  # the lines above are Ray's traceback
                    self._lose(slot, f"its Ray actor was lost: {cause}")

    def _tend(self) -> None:
        """Follow the cluster's size, look after busy workers, and raise if there will never be one."""
        now = time.monotonic()
        self._next_tending = now + TEND_SECONDS
        self._capacity.check(
            has_workers=any(slot.arrival for slot in self._slots.values()),
            crowded_out={slot.state for slot in self._slots.values()} - {"given up"} == {"no room"},
        )
        self._fill(now)
        for slot in list(self._slots.values()):
            if (node := slot.arrival.node if slot.arrival else slot.node) and self._capacity.is_dead(node):
                self._lose(slot, "its Ray node was lost")
            elif slot.state == "cancelled" and now > slot.since + INTERRUPT_SECONDS:
                self._lose(slot, "its Ray actor is frozen")
            elif slot.state == "busy" and now > slot.since + PRINTS_SECONDS:
                slot.since = now
                self._ask(slot, lambda _, prints: self._write(prints), "prints")
        given_up = sum(slot.state == "given up" for slot in self._slots.values())
        if self._error and given_up >= self.width() and not any(slot.arrival for slot in self._slots.values()):
            raise self._error

    def _fill(self, now: float) -> None:
        """Ask for actors where the cluster has grown, or where other jobs may have left room."""
        names = (name for number in itertools.count(1) if (name := f"ray-{number}") not in self._slots)
        for node in self._capacity.vacancies([slot.node for slot in self._slots.values()]):
            slot = _Slot(next(names), node)
            self._slots[slot.name] = slot
            self._place(slot)
        due = [slot for slot in self._slots.values() if slot.state == "no room" and now > slot.since + slot.pause]
        for slot in sorted(due, key=lambda slot: slot.since)[: self._capacity.most_free()]:
            self._place(slot)

    def _place(self, slot: _Slot) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        with _reaching_ray():
            # On a full node it must fail, since an autoscaler takes even an actor that waits for one node as demand.
            strategy = slot.node and NodeAffinitySchedulingStrategy(slot.node, soft=False, _fail_on_unavailable=True)
            options = self._actor_class.options(
                **ray_options(self._request), scheduling_strategy=strategy, max_concurrency=THREADS, max_restarts=0
            )
            slot.actor, slot.state = options.remote(), "placing"
        self._ask(slot, lambda *_: None, "live")
        self._ask(slot, self._arrived, "arrive", self._shared_assignment)

    def _arrived(self, slot: _Slot, arrival: Arrival) -> None:
        slot.arrival, slot.pause, ours = arrival, 0.0, release()
        if ours and arrival.release not in (ours, None):
            self._give_up(slot, WorkerError(f"a Ray node has lpigd-dist {arrival.release}. Install {ours} there."))
        else:
            self._set_up(slot, self._shipment if arrival.needs_files else None)

    @cached_property
    def _shipment(self) -> object:
        files = self._assignment.shipment()
        with _reaching_ray():
            return self._ray.put(files)

    def _set_up(self, slot: _Slot, files: object = None) -> None:
        slot.state = "setting up"
        slot.generation += 1
        self._ask(slot, self._has_set_up, "set_up", slot.generation, files)

    def _has_set_up(self, slot: _Slot, report: Report) -> None:
        self._write(report.prints)
        if not report.error:
            slot.state, slot.failed_starts, self._has_worked = "idle", 0, True
            return
        slot.failed_starts += 1
        if (isinstance(report.error, Crashed) or self._has_worked) and slot.failed_starts < SET_UP_ATTEMPTS:
            self._set_up(slot)
        elif isinstance(report.error, Crashed):
            self._give_up(slot, report.error.in_set_up(self._log))
        else:
            self._give_up(slot, report.error)

    def _evaluated(self, slot: _Slot, packed: bytes) -> None:
        report: Report = pickle.loads(packed)
        self._write(report.prints)
        if slot.state == "busy" and report.answer:
            slot.state = "idle"
            self._events.append(Finished(slot.name, *report.answer))
            return
        if slot.state == "busy":
            self._events.append(Died(slot.name, str(report.error), report.blameless))
        self._set_up(slot)

    def _lose(self, slot: _Slot, reason: str, blameless: bool = True) -> None:
        """Replace the slot's actor."""
        if slot.state == "busy":
            self._events.append(Died(slot.name, reason, blameless))
        elif slot.state in ("placing", "setting up"):
            slot.failed_starts += 1
        if slot.node and self._capacity.is_dead(slot.node):
            self._remove(slot)
        elif slot.failed_starts < SET_UP_ATTEMPTS:
            self._kill(slot)
            self._place(slot)
        else:
            advice = "Is lpigd-dist installed on every node?"
            self._give_up(slot, WorkerError(f"a worker could not be started, because {reason}\n{advice}"))

    def _remove(self, slot: _Slot) -> None:
        if slot.actor:
            self._kill(slot)
        del self._slots[slot.name]

    def _give_up(self, slot: _Slot, error: LpigdError) -> None:
        self._retire([slot])
        slot.state, self._error, self._next_tending = "given up", error, 0.0
        if self.workers():
            logger.warning("Going on without worker %s: %s", slot.name, error)

    def _end_actors(self) -> None:
        with contextlib.suppress(WorkerError):  # the cluster ends the actors of a lost connection by itself
            self._retire([slot for slot in self._slots.values() if slot.actor])

    def _retire(self, slots: list[_Slot]) -> None:
        """Let the actors end their processes and remove their files, and then kill them."""
        with _reaching_ray():
            closing = [slot.actor.close.remote().future() for slot in slots if slot.arrival]
        done, _ = wait(closing, CLOSE_SECONDS + 1)
        for future in done:
            if not future.exception():
                self._write(future.result())
        for slot in slots:
            self._kill(slot)

    def _kill(self, slot: _Slot) -> None:
        actor, slot.actor, slot.arrival = slot.actor, None, None
        if self._capacity.is_answering():  # or this would wait for the head
            with _reaching_ray():
                self._ray.kill(actor)

    def _write(self, prints: bytes) -> None:
        if prints and self._log:
            with contextlib.suppress(OSError), self._log.open("ab") as log:  # a full disk is the journal's to report
                log.write(prints)
        elif prints:
            sys.stderr.write(prints.decode(errors="replace"))

    def _shard_actors(self) -> list[Handle]:
        self._receive(0)
        actors, taken = [], Counter[str]()
        for slot in self._slots.values():
            if slot.arrival and taken[slot.arrival.node] < slot.arrival.cpus:
                taken[slot.arrival.node] += 1
                actors.append(slot.actor)
        return actors
