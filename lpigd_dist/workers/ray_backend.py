"""The Ray backend: an actor for each worker, on a private Ray or on a cluster that may grow and shrink."""

import contextlib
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
from lpigd_dist.workers.ray_capacity import Capacity, private_cpus, request_of
from lpigd_dist.workers.ray_cluster import connection
from lpigd_dist.workers.ray_shards import Handle, RayShards

# How often the cluster's size is followed, and a busy worker's prints are fetched.
TEND_SECONDS, PRINTS_SECONDS = 0.25, 2.0
# An actor that takes longer to kill its worker process is frozen itself.
INTERRUPT_SECONDS = 10.0

logger = logging.getLogger(__name__)


@dataclass
class _Slot:
    """A worker. Its name outlives its processes and its actors."""

    name: str
    actor: Handle = None
    state: Literal["placing", "setting up", "idle", "busy", "cancelled", "given up"] = "placing"
    arrival: Arrival | None = None
    generation: int = 0  # of its worker process
    failed_starts: int = 0
    since: float = 0.0  # when it was cancelled, or last asked for prints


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
            self._capacity = stack.enter_context(contextlib.closing(Capacity(self._request, settings.workers)))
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
        slot = self._slots[worker]
        if slot.state == "busy":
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
                else:
                    cause = str(error).strip().rpartition("\n")[2]  # the lines above are Ray's traceback
                    self._lose(slot, f"its Ray actor was lost: {cause}")

    def _tend(self) -> None:
        """Follow the cluster's size, look after busy workers, and raise if there will never be one."""
        now = time.monotonic()
        self._next_tending = now + TEND_SECONDS
        self._capacity.check(has_workers=any(slot.arrival for slot in self._slots.values()))
        for number in range(len(self._slots), self._capacity.wanted()):
            slot = self._slots[f"ray-{number + 1}"] = _Slot(f"ray-{number + 1}")
            self._place(slot)
        for slot in self._slots.values():
            if slot.arrival and self._capacity.is_dead(slot.arrival.node):
                self._lose(slot, "its Ray node was lost")
            elif slot.state == "cancelled" and now > slot.since + INTERRUPT_SECONDS:
                self._lose(slot, "its Ray actor is frozen")
            elif slot.state == "busy" and now > slot.since + PRINTS_SECONDS:
                slot.since = now
                self._ask(slot, lambda _, prints: self._write(prints), "prints")
        given_up = sum(slot.state == "given up" for slot in self._slots.values())
        if self._error and given_up >= self.width() and not any(slot.arrival for slot in self._slots.values()):
            raise self._error

    def _place(self, slot: _Slot) -> None:
        custom = dict(self._request)
        cpus, gpus = custom.pop("CPU", 0), custom.pop("GPU", 0)
        with _reaching_ray():
            options = self._actor_class.options(
                num_cpus=cpus, num_gpus=gpus, resources=custom, max_concurrency=THREADS, max_restarts=0
            )
            slot.actor, slot.state = options.remote(), "placing"
        self._ask(slot, lambda *_: None, "live")
        self._ask(slot, self._arrived, "arrive", self._shared_assignment)

    def _arrived(self, slot: _Slot, arrival: Arrival) -> None:
        slot.arrival, ours = arrival, release()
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
        if slot.failed_starts < SET_UP_ATTEMPTS:
            self._kill(slot)
            self._place(slot)
        else:
            advice = "Is lpigd-dist installed on every node?"
            self._give_up(slot, WorkerError(f"a worker could not be started, because {reason}\n{advice}"))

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
