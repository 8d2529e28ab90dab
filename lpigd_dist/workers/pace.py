"""What the measured time per call decides: how large a batch is, and when it is a straggler."""

import math
from collections import deque

# Long enough to hide a dispatch, and still under a second if calls become four times slower.
BATCH_SECONDS = 0.25
# Below this, a second dispatch costs more than a better balance saves.
SMALL_BATCH_SECONDS = 0.02
# Bounds a message, and the calls to repeat one by one after a crash.
BATCH_CALLS = 4096
# A batch is at most this many times the calls measured so far, since the first few may be unusually cheap.
GROWTH = 8
# A batch has one call's timeout as a whole, so it is planned to use a small part of it.
TIMEOUT_SHARE = 0.1
# An estimate follows a rise at once, and a fall by this factor a batch.
DECAY = 0.5
# A straggler takes this many times the recent slow calls, plus the seconds that a loaded machine can add.
LATE_FACTOR, LATE_SECONDS = 3.0, 1.0
# Until most of a round has ended, little is known of its calls: another theta can be much stiffer.
UNKNOWN_ROUND_FACTOR = 5.0
# A worker that has just been overtaken gets only this margin.
SUSPECT_FACTOR = 1.25
# Each duplicate that comes second shows that calls differ in cost, and makes the next wait this much longer.
PATIENCE_GROWTH = 2.0
# After a duplicate that came first, stragglers are known to exist. A server may hide the slow one behind any name.
IMPATIENCE = 0.5
# Batches remembered: enough for a ninth decile.
MEMORY = 64


class Pace:
    """Seconds per call, measured by the workers."""

    def __init__(self, timeout: float | None) -> None:
        self._batch_seconds = BATCH_SECONDS if timeout is None else min(BATCH_SECONDS, TIMEOUT_SHARE * timeout)
        self._per_call: dict[str, float] = {}
        self._measured = 0
        self._recent: deque[float] = deque(maxlen=MEMORY)
        self._in_round = 0  # batches
        self._slow_call = math.inf
        self._warm_up = 0.0
        self._suspects: set[str] = set()
        self._patience = 1.0

    def new_round(self) -> None:
        self._in_round = 0

    def record(self, worker: str, calls: int, seconds: float) -> None:
        """A batch that was run to its end, and used."""
        per_call = max(seconds / calls, 1e-9)
        if worker not in self._per_call:
            self._warm_up = seconds
        if worker in self._suspects and per_call <= SUSPECT_FACTOR * self._slow_call:
            self._suspects.remove(worker)
        self._per_call[worker] = max(per_call, DECAY * self._per_call.get(worker, 0))
        self._recent.append(per_call)
        self._measured += calls
        self._in_round += 1
        recent = list(self._recent)
        self._slow_call = max(_ninth_decile(recent), _ninth_decile(recent[-self._in_round :]))

    def overtaken(self, worker: str) -> None:
        """A duplicate finished before this worker's original."""
        self._suspects.add(worker)
        self._patience = IMPATIENCE

    def not_overtaken(self) -> None:
        """An original finished before its duplicate."""
        self._patience *= PATIENCE_GROWTH

    def is_suspect(self, worker: str) -> bool:
        return worker in self._suspects

    def batch_size(self, worker: str, waiting: int, total: int, workers: int) -> int:
        """Batches shrink towards the end of a round, so that the workers finish together."""
        if worker not in self._per_call or worker in self._suspects:
            return 1
        per_call = self._per_call[worker]
        share = max(waiting / (2 * workers), min(SMALL_BATCH_SECONDS / per_call, math.ceil(total / workers)))
        return max(1, int(min(share, self._batch_seconds / per_call, GROWTH * self._measured, BATCH_CALLS)))

    def late_after(self, worker: str, calls: int, running: int) -> float:
        """Seconds after which a batch, one of `running` that its round still waits for, is worth duplicating."""
        expected = calls * self._slow_call
        is_known = self._in_round >= running
        if worker in self._suspects and self._in_round:
            return max(1, self._patience) * (SUSPECT_FACTOR * expected + SMALL_BATCH_SECONDS)
        if worker not in self._per_call:
            expected = max(expected, self._warm_up)  # a first call may compile or fill caches
        late = self._patience * (LATE_FACTOR * expected + LATE_SECONDS)
        return late if is_known else UNKNOWN_ROUND_FACTOR * late


def _ninth_decile(times: list[float]) -> float:
    return sorted(times)[math.ceil(0.9 * (len(times) - 1))]
