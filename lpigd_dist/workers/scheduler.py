"""The one scheduler above every backend: batches, timeouts, retries and stragglers."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lpigd_dist.calls import Calls, Failure, Indices, Replies
from lpigd_dist.errors import LpigdError
from lpigd_dist.oracles.unlisted import FileNews, WatchedReplies
from lpigd_dist.workers.backlog import Backlog
from lpigd_dist.workers.gather import failed_replies, take_replies, timed_out
from lpigd_dist.workers.pace import Pace
from lpigd_dist.workers.protocol import Backend, Died, Finished
from lpigd_dist.workers.roster import Roster

# Often enough for a progress display, and for a commit every second.
TICK_SECONDS = 0.2
# A timeout is the call's own, so the way to the worker and back is allowed for.
TRANSIT_SECONDS = 0.25
# A batch that nobody needs may run on for about what it costs to replace its worker.
UNUSED_SECONDS = 2.0

Outcome = Literal["done", "failed", "lost", "unused"]


class BudgetSpent(LpigdError):
    """The round needs a call beyond the budget. Every call that was answered has been handed over."""


@dataclass(frozen=True)
class Span:
    """A batch on a worker, by `time.monotonic`. It is unused if a duplicate came first or its round was given up."""

    worker: str
    start: float
    end: float
    calls: int
    outcome: Outcome


@dataclass(frozen=True)
class Load:
    busy: int
    workers: int
    done: int  # of the round's calls
    total: int


class Observer:
    """Watches a round. An exception from any method stops the round and kills what is in flight."""

    def starting(self, calls: int) -> None:
        """This many calls are about to start."""

    def saw_files(self, news: FileNews) -> None:
        """A Python model has used files that the job does not list. It comes before the values that rest on them."""

    def settled(self, indices: Indices, calls: Calls, replies: Replies) -> None:
        """The calls at these places in the round have their values or lasting failures. Each comes once."""

    def worked(self, span: Span) -> None:
        """A batch has ended."""

    def tick(self, load: Load) -> None:
        """Comes every TICK_SECONDS."""


@dataclass
class _Flight:
    """A batch on a worker."""

    worker: str
    indices: Indices
    batch: Calls
    start: float
    twin: "_Flight | None" = None  # its duplicate or its original, while both run
    duplicated: int = 0  # how often this batch has been
    unused_since: float | None = None


class Scheduler:
    """Runs rounds on a backend, one at a time. `columns` is the count of numbers in a line of a reply."""

    def __init__(
        self,
        backend: Backend,
        columns: int,
        timeout: float | None = None,
        duplicates: bool = True,
        budget: int | None = None,
    ) -> None:
        self.started = 0  # retries and duplicates too
        self.failed = 0  # attempts, also those that a retry mended
        self.duplicated = 0
        self._backend = backend
        self._columns = columns
        self._timeout = math.inf if timeout is None else timeout
        self._duplicates = duplicates
        self.budget = budget  # for `started`; may be changed between rounds
        self._pace = Pace(timeout)
        self._flaky: set[str] = set()
        self._flights: dict[str, _Flight] = {}
        self._roster = Roster()
        self._next_tick = 0.0
        self._observer = Observer()

    def run(self, calls: Calls, observer: Observer | None = None) -> Replies:
        """The replies in the calls' order. Raises BudgetSpent, or what the backend or the observer raises."""
        backlog = Backlog(calls, self._columns, self._flaky)
        self._observer = observer or Observer()
        self._pace.new_round()
        try:
            if self._flights:
                self._collect(backlog, 0)
            while not backlog.over:
                self._step(backlog)
        except BaseException:
            while self._flights:
                self._backend.cancel(self._flights.popitem()[0])
            raise
        for flight in self._needed():
            flight.unused_since = time.monotonic()
        return backlog.replies()

    def _step(self, backlog: Backlog) -> None:
        workers = self._roster.sound(self._backend.workers(), time.monotonic())
        idle = self._idle(workers)
        idle = [worker for worker in idle if not self._feed(backlog, worker, len(workers))]
        due = self._duplicate(idle) if idle and self._duplicates else math.inf
        if self._allowance() <= 0 and not self._needed():
            raise BudgetSpent(f"the budget of {self.budget} calls is spent")
        if time.monotonic() >= self._next_tick:
            total = len(backlog.calls)
            self._observer.tick(Load(len(self._flights), len(workers), total - backlog.unsettled, total))
            self._next_tick = time.monotonic() + TICK_SECONDS
        self._collect(backlog, max(0.0, min(due, self._next_tick) - time.monotonic()))

    def _collect(self, backlog: Backlog, patience: float) -> None:
        """Take the batches that end in this time, and kill those that should have."""
        # Read before waiting: a batch is overdue only if the backend had nothing for it after its time was up.
        now = time.monotonic()
        events = [event for event in self._backend.wait(patience) if event.worker in self._flights]
        for flight, event in [(self._flights.pop(event.worker), event) for event in events]:
            self._land(backlog, flight, event)
        for flight in list(self._flights.values()):
            unused = flight.unused_since is not None and now > flight.unused_since + UNUSED_SECONDS
            if unused or now > flight.start + self._timeout + TRANSIT_SECONDS:
                self._backend.cancel(flight.worker)
                self._land(backlog, self._flights.pop(flight.worker), None)

    def _allowance(self) -> float:
        return math.inf if self.budget is None else self.budget - self.started

    def _needed(self) -> list[_Flight]:
        return [flight for flight in self._flights.values() if flight.unused_since is None]

    def _idle(self, workers: Sequence[str]) -> list[str]:
        """Workers that can take a batch, the best first."""
        now = time.monotonic()
        idle = [w for w in workers if w not in self._flights and not self._roster.is_resting(w, now)]
        return sorted(idle, key=self._pace.is_suspect)

    def _feed(self, backlog: Backlog, worker: str, workers: int) -> bool:
        """Give the worker waiting calls, if there are any that it may take."""
        if not backlog.waiting or self._allowance() <= 0:
            return False
        size = self._pace.batch_size(worker, backlog.waiting, len(backlog.calls), workers)
        indices = backlog.take(worker, int(min(size, self._allowance())), alone=workers == 1)
        if indices is not None:
            self._start(worker, indices, backlog.calls.take(indices))
        return indices is not None

    def _duplicate(self, idle: list[str]) -> float:
        """Repeat stragglers on these workers, and return when the next batch becomes one."""
        now, next_due, needed = time.monotonic(), math.inf, self._needed()
        for flight in needed:
            if flight.twin or not idle or len(flight.indices) > self._allowance():
                continue
            late = self._pace.late_after(flight.worker, len(flight.indices), len(needed))
            # Each repeat doubles the wait, so duplicates that find the oracle busy cannot drain the budget.
            due = flight.start + 2**flight.duplicated * late
            if due > now:
                next_due = min(next_due, due)
                continue
            twin = self._start(idle.pop(0), flight.indices, flight.batch)
            flight.twin, twin.twin = twin, flight
            flight.duplicated = twin.duplicated = flight.duplicated + 1
            self.duplicated += len(flight.indices)
        return next_due

    def _start(self, worker: str, indices: Indices, batch: Calls) -> _Flight:
        self._observer.starting(len(indices))
        self.started += len(indices)
        flight = self._flights[worker] = _Flight(worker, indices, batch, time.monotonic())
        self._backend.start(worker, batch)
        return flight

    def _land(self, backlog: Backlog, flight: _Flight, event: Finished | Died | None) -> None:
        """Use the end of a batch. Without an event, it was killed."""
        if isinstance(event, Finished) and isinstance(event.replies, WatchedReplies):
            self._observer.saw_files(event.replies.files)
        outcome: Outcome
        if flight.unused_since is not None:
            outcome = "unused"
        elif isinstance(event, Died) and event.blameless:
            outcome = "lost"
            if not self._leave_to_twin(flight):
                backlog.lose(flight.indices, event.reason)
        else:
            replies = event.replies if isinstance(event, Finished) else self._killed(flight, event)
            outcome = "failed" if self._count(flight, replies) else "done"
            if not (_wants_second_opinion(flight, replies) and self._leave_to_twin(flight)):
                self._measure(flight, event)
                self._settle(backlog, flight, replies)
        self._observer.worked(Span(flight.worker, flight.start, time.monotonic(), len(flight.indices), outcome))

    def _killed(self, flight: _Flight, death: Died | None) -> Replies:
        failure = Failure("crash", death.reason) if death else timed_out(self._timeout)
        return failed_replies(flight.batch, self._columns, failure)

    def _count(self, flight: _Flight, replies: Replies) -> int:
        """Update the totals, rest a worker whose oracle is busy, and return the failed attempts."""
        kinds = Counter(failure.kind for failure in replies.failures.values())
        self.started -= kinds["skipped"]
        # One call takes its whole batch down.
        failed = kinds["error"] + kinds["invalid"] + bool(kinds["crash"] + kinds["timeout"])
        self.failed += failed
        if len(replies.failures) < len(flight.indices):
            self._roster.answered(flight.worker)
        if kinds["busy"]:
            busy = next(failure for failure in replies.failures.values() if failure.kind == "busy")
            self._roster.busy(flight.worker, busy, time.monotonic())
        return failed

    def _leave_to_twin(self, flight: _Flight) -> bool:
        """Whether another worker still runs the batch, and may do better."""
        if flight.twin:
            flight.twin.twin = None
        return flight.twin is not None

    def _measure(self, flight: _Flight, event: Finished | Died | None) -> None:
        # A failure may come at once, which says nothing of the time that an answer takes.
        if not isinstance(event, Finished) or not (answered := len(flight.indices) - len(event.replies.failures)):
            return
        self._pace.record(flight.worker, answered, event.seconds)
        if flight.twin and flight.twin.start < flight.start:
            self._pace.overtaken(flight.twin.worker)
        elif flight.twin:
            self._pace.not_overtaken()

    def _settle(self, backlog: Backlog, flight: _Flight, replies: Replies) -> None:
        if flight.twin:
            flight.twin.unused_since = time.monotonic()
        indices, batch = flight.indices, flight.batch
        final = backlog.receive(flight.worker, indices, replies)
        if not len(final):
            return
        if len(final) < len(indices):
            indices, batch, replies = indices[final], batch.take(final), take_replies(batch, replies, final)
        for worker in backlog.settle(indices, replies) - {flight.worker}:
            self._roster.strike(worker, time.monotonic())
        self._observer.settled(indices, batch, replies)


def _wants_second_opinion(flight: _Flight, replies: Replies) -> bool:
    """A batch without one value is left to its twin, but only once: the twin may be hung."""
    busy = any(failure.kind == "busy" for failure in replies.failures.values())
    return len(replies.failures) == len(flight.indices) and (flight.duplicated == 1 or busy)
