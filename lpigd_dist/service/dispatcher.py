"""Sharing the server's workers fairly among its clients. It enforces the timeout, and never retries."""

import itertools
import math
import queue
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np

from lpigd_dist.calls import Calls, Failure, Replies
from lpigd_dist.service.accounts import Account
from lpigd_dist.workers.gather import failed_replies, timed_out
from lpigd_dist.workers.local import LocalBackend
from lpigd_dist.workers.pace import Pace
from lpigd_dist.workers.protocol import Finished
from lpigd_dist.workers.scheduler import TICK_SECONDS, TRANSIT_SECONDS

NOT_RUN = Failure("skipped", "")
ANY_WORKER = "any"  # one machine's workers are alike, so they share an estimate of the time per call


@dataclass(frozen=True)
class Part:
    """The outcome of some calls of an order."""

    span: range
    replies: Replies
    seconds: float = 0.0


@dataclass(eq=False)
class Order:
    """A client's batch. Each span of calls in `waiting` is delivered in parts, in any order."""

    account: Account
    connection: str
    calls: Calls
    timeout: float
    waiting: deque[range]
    deliver: Callable[[Part], object]
    is_unread: Callable[[], bool]  # whether its replies are piling up, in which case it starts no further call


@dataclass(frozen=True)
class ServerLoad:
    workers: int = 0
    busy: int = 0
    waiting: int = 0  # calls


@dataclass(frozen=True)
class _Running:
    order: Order
    span: range
    calls: Calls
    start: float


class Dispatcher:
    """`run` owns the backend in its thread. The other public methods may be called from any."""

    def __init__(self, backend: LocalBackend, columns: int, timeout: float | None) -> None:
        self._backend = backend
        self._columns = columns
        self._timeout = math.inf if timeout is None else timeout
        self._pace = Pace(timeout)
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._orders: list[Order] = []  # those with calls waiting, oldest first
        self._flights: dict[str, _Running] = {}
        self._turns = itertools.count(1)
        self._last_turn: dict[Account | str, int] = {}  # of accounts and of workers
        self._draining = False
        self._stopped = False
        self.load = ServerLoad()

    def submit(self, order: Order) -> None:
        self._request(partial(self._orders.append, order))

    def withdraw(self, order: Order) -> None:
        """Drop the order's waiting calls and kill its running ones."""
        self._request(partial(self._withdraw, order))

    def drain(self) -> None:
        """Start no more calls: those that wait go back to their clients."""
        self._draining = True
        self._backend.wake()

    def stop(self) -> None:
        self._stopped = True
        self._backend.wake()

    def run(self) -> None:
        """Until stopped. Raises if the oracle can no longer be set up."""
        while not self._stopped:
            # Read before waiting: a call is overdue only if the backend had nothing for it after its time was up.
            now = time.monotonic()
            for event in self._backend.wait(TICK_SECONDS):
                if isinstance(event, Finished):
                    self._land(event.worker, event.replies, event.seconds)
                else:
                    self._lose(event.worker, Failure("crash", event.reason))
            for worker, flight in list(self._flights.items()):
                timeout = min(self._timeout, flight.order.timeout)
                if now > flight.start + timeout + TRANSIT_SECONDS:
                    self._backend.cancel(worker)
                    self._lose(worker, timed_out(timeout))
            for _ in range(self._requests.qsize()):
                self._requests.get()()
            self._feed()
            waiting = sum(len(span) for order in self._orders for span in order.waiting)
            self.load = ServerLoad(len(self._backend.workers()), len(self._flights), waiting)

    def _request(self, action: Callable[[], None]) -> None:
        self._requests.put(action)
        self._backend.wake()

    def _withdraw(self, order: Order) -> None:
        if order in self._orders:
            self._orders.remove(order)
        for worker, flight in list(self._flights.items()):
            if flight.order is order:
                self._backend.cancel(worker)
                del self._flights[worker]
                order.account.cancelled += len(flight.span)
                order.account.seconds += time.monotonic() - flight.start

    def _feed(self) -> None:
        idle = [worker for worker in self._backend.workers() if worker not in self._flights]
        idle.sort(key=lambda worker: self._last_turn.get(worker, 0), reverse=True)
        while True:
            for order in [order for order in self._orders if self._draining or not order.account.allowance(1)]:
                self._hand_back(order)
            if not idle or not (orders := [order for order in self._orders if not order.is_unread()]):
                return
            if self._start(idle[-1], self._most_deserving(orders)):
                idle.pop()

    def _most_deserving(self, orders: list[Order]) -> Order:
        """The account with the fewest workers goes next, then its connection with the fewest; equals take turns."""
        held: Counter[Hashable] = Counter()
        for flight in self._flights.values():
            held.update((flight.order.account, flight.order.connection))
        return min(
            orders,
            key=lambda order: (held[order.account], self._last_turn.get(order.account, 0), held[order.connection]),
        )

    def _start(self, worker: str, order: Order) -> bool:
        """Cut a fraction of a second's work off the order, so that no batch holds a worker for long."""
        count = len(order.waiting[0])
        if not (size := order.account.charge(self._pace.batch_size(ANY_WORKER, count, count, 1))):
            self._hand_back(order)
            return False
        waiting = order.waiting.popleft()
        span, rest = waiting[:size], waiting[size:]
        if rest:
            order.waiting.appendleft(rest)
        self._orders.remove(order)
        if order.waiting:
            self._orders.append(order)
        self._last_turn[order.account] = self._last_turn[worker] = next(self._turns)
        calls = _cut(order.calls, span)
        self._flights[worker] = _Running(order, span, calls, time.monotonic())
        self._backend.start(worker, calls)
        return True

    def _lose(self, worker: str, failure: Failure) -> None:
        flight = self._flights[worker]
        self._land(worker, failed_replies(flight.calls, self._columns, failure), time.monotonic() - flight.start)

    def _land(self, worker: str, replies: Replies, seconds: float) -> None:
        flight = self._flights.pop(worker)
        order = flight.order
        kinds = Counter(failure.kind for failure in replies.failures.values())
        order.account.charge(-kinds["skipped"] - kinds["busy"])
        order.account.failed += len(replies.failures) - kinds["skipped"] - kinds["busy"]
        order.account.seconds += seconds
        if answered := len(flight.span) - len(replies.failures):
            order.account.answered += answered
            self._pace.record(ANY_WORKER, answered, seconds)
        order.deliver(Part(flight.span, replies, seconds))
        # The client sized its batch for quick calls. It should store what there is before the rest takes hours.
        if (kinds["skipped"] or kinds["timeout"]) and order in self._orders:
            self._hand_back(order)

    def _hand_back(self, order: Order) -> None:
        self._orders.remove(order)
        for span in order.waiting:
            order.deliver(not_run(order.calls, span, self._columns))


def not_run(calls: Calls, span: range, columns: int) -> Part:
    return Part(span, failed_replies(_cut(calls, span), columns, NOT_RUN))


def _cut(calls: Calls, span: range) -> Calls:
    return calls if len(span) == len(calls) else calls.take(np.arange(span.start, span.stop))
