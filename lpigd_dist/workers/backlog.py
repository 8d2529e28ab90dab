"""One round's calls: which wait, which are settled, and which deserve another attempt."""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Calls, Failure, Indices, Replies
from lpigd_dist.errors import WorkerError
from lpigd_dist.oracles.interference import Interference, is_interference
from lpigd_dist.workers.gather import Gather, failed_replies

# Attempts before a failure lasts. A timeout is the dearest, and a wrong value the least likely to mend.
ATTEMPTS = {"error": 3, "crash": 3, "invalid": 2, "timeout": 2}
# Once a retry has mended a kind of failure, it is a flaky one: at a rate of 20%, 1 call in 400,000 fails so often.
FLAKY_ATTEMPTS = 8
# Losses that were not the call's fault, after which the machines are plainly unusable.
LOSSES = 50

SKIPPED = Failure("skipped", "not run, because another call of the round failed")


@dataclass(frozen=True)
class Waiting:
    indices: Indices
    singly: bool = False
    avoid: str | None = None  # a worker that may itself be the fault


class Backlog:
    """`flaky` is the set of failure kinds that a retry has mended. It outlives the round, and is added to."""

    def __init__(self, calls: Calls, columns: int, flaky: set[str]) -> None:
        self.calls = calls
        self.unsettled = self.waiting = len(calls)
        self._columns = columns
        self._flaky = flaky
        self._queue = deque([Waiting(np.arange(len(calls)))])
        self._settled = np.zeros(len(calls), dtype=bool)
        self._gather = Gather(calls, columns)
        self._failures: dict[int, list[tuple[str, str]]] = {}  # each attempt's worker and kind
        self._losses: Counter[int] = Counter()
        self._disturbed: set[int] = set()
        self._useless = False

    @property
    def over(self) -> bool:
        return self._useless or not self.unsettled

    def take(self, worker: str, size: int, alone: bool) -> Indices | None:
        """Up to `size` waiting calls, retries first. `alone` says that there is no other worker."""
        suspected = False
        for place, entry in enumerate(self._queue):
            if entry.avoid == worker and not alone:
                suspected = True  # it starts nothing new until its failure has had a second opinion
            elif entry.singly or not suspected:
                size = min(1 if entry.singly else size, len(entry.indices))
                if size < len(entry.indices):
                    self._queue[place] = Waiting(entry.indices[size:], entry.singly, entry.avoid)
                else:
                    del self._queue[place]
                self.waiting -= size
                return entry.indices[:size]
        return None

    def lose(self, indices: Indices, reason: str) -> None:
        """Queue calls again that were lost through no fault of theirs."""
        self._losses.update(indices.tolist())
        if self._losses[int(indices[0])] >= LOSSES:
            raise WorkerError(f"one call lost its worker {LOSSES} times, last because {reason}. Check the machines.")
        self._requeue(Waiting(indices))

    def receive(self, worker: str, indices: Indices, replies: Replies) -> Indices:
        """Queue a batch's calls that deserve another attempt, and return the positions of the others."""
        final = np.ones(len(indices), dtype=bool)
        retries: dict[tuple[bool, str | None], list[int]] = {}
        for position, failure in replies.failures.items():
            retry = self._retry(worker, int(indices[position]), failure, batched=len(indices) > 1)
            if retry is None:
                self._useless |= self.calls.needs_all
            else:
                final[position] = False
                retries.setdefault(retry, []).append(position)
        for (singly, avoid), positions in retries.items():
            self._requeue(Waiting(indices[positions], singly, avoid))
        return np.flatnonzero(final)

    def settle(self, indices: Indices, replies: Replies) -> set[str]:
        """Keep final replies, and return the workers on which the answered calls had failed."""
        self._gather.put(indices, replies)
        self._settled[indices] = True
        self.unsettled -= len(indices)
        if not self._failures:
            return set()
        answered = (call for position, call in enumerate(indices.tolist()) if position not in replies.failures)
        mended = [attempt for call in answered for attempt in self._failures.pop(call, ())]
        self._flaky.update(kind for _, kind in mended if kind != "timeout")  # timeouts stay too dear to try often
        return {worker for worker, kind in mended if kind in ("error", "invalid")}

    def replies(self) -> Replies:
        if self.unsettled:
            skipped = np.flatnonzero(~self._settled)
            self._gather.put(skipped, failed_replies(self.calls.take(skipped), self._columns, SKIPPED))
        return self._gather.replies()

    def _retry(self, worker: str, call: int, failure: Failure, batched: bool) -> tuple[bool, str | None] | None:
        """Whether to retry singly and which worker to avoid, or None if the failure lasts."""
        if failure.kind in ("busy", "skipped"):
            return False, None
        killed = failure.kind in ("crash", "timeout")
        if killed and batched:
            return True, None  # any call of the batch may be the culprit
        history = self._failures.setdefault(call, [])
        if is_interference(failure):
            # Once may be a cache that two workers filled together. Twice, no other theta or row would do better.
            if call in self._disturbed:
                raise Interference(failure.message)
            self._disturbed.add(call)
            return True, None
        history.append((worker, failure.kind))
        left = (FLAKY_ATTEMPTS if failure.kind in self._flaky else ATTEMPTS[failure.kind]) - len(history)
        if left <= 0:
            self._flaky.discard(failure.kind)
            return None
        # Singly, since one row can fail a whole vectorized block.
        return True, worker if left == 1 and not killed else None

    def _requeue(self, entry: Waiting) -> None:
        self._queue.appendleft(entry)
        self.waiting += len(entry.indices)
