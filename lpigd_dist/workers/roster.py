"""Which workers may be given calls: one whose oracle is busy rests, and one that is broken is left out."""

from collections import Counter
from collections.abc import Sequence

from lpigd_dist.calls import Failure
from lpigd_dist.errors import OracleError

# A worker whose oracle is busy rests for the first of these, doubling up to the second.
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 0.1, 30.0
# A licence that a colleague holds overnight is waited for; one that never comes is an error.
BUSY_SECONDS = 24 * 3600.0
# A worker is broken when it has answered nothing while this many calls failed there and succeeded elsewhere.
STRIKES = 3
# Long enough that a broken worker costs few calls, short enough that a mended machine is used again.
BROKEN_SECONDS = 600.0


class Roster:
    def __init__(self) -> None:
        self._rests: dict[str, tuple[float, float]] = {}  # a worker's last rest: its end and its length
        self._busy_since: float | None = None
        self._strikes: Counter[str] = Counter()
        self._broken_until: dict[str, float] = {}

    def sound(self, workers: Sequence[str], now: float) -> Sequence[str]:
        """The workers that are not broken, or all of them if none is sound."""
        return [worker for worker in workers if self._broken_until.get(worker, now) <= now] or workers

    def is_resting(self, worker: str, now: float) -> bool:
        return worker in self._rests and now < self._rests[worker][0]

    def answered(self, worker: str) -> None:
        self._busy_since = None
        self._rests.pop(worker, None)
        del self._strikes[worker]

    def busy(self, worker: str, failure: Failure, now: float) -> None:
        if self._busy_since is None:
            self._busy_since = now
        if now > self._busy_since + BUSY_SECONDS:
            raise OracleError(f"the oracle has been busy for {BUSY_SECONDS / 3600:g} hours: {failure.message}")
        length = min(2 * self._rests[worker][1], LONGEST_REST_SECONDS) if worker in self._rests else FIRST_REST_SECONDS
        self._rests[worker] = now + length, length

    def strike(self, worker: str, now: float) -> None:
        """Another worker has answered a call that failed on this one."""
        self._strikes[worker] += 1
        if self._strikes[worker] >= STRIKES:
            self._broken_until[worker] = now + BROKEN_SECONDS
