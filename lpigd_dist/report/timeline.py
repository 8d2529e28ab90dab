"""When each worker was busy, and with what outcome."""

from array import array
from collections import defaultdict

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.workers.scheduler import Outcome, Span


class Timeline:
    """Keeps 16 bytes for each batch."""

    def __init__(self) -> None:
        self._times: defaultdict[tuple[str, Outcome], array[float]] = defaultdict(lambda: array("d"))

    def add(self, span: Span) -> None:
        self._times[span.worker, span.outcome].extend((span.start, span.end))

    @property
    def workers(self) -> list[str]:
        """Names that differ only in a number come in its order."""
        return sorted({worker for worker, _ in self._times}, key=lambda name: (len(name), name))

    def shares(self, worker: str, outcome: Outcome, edges: Array) -> Array:
        """(len(edges) - 1,): the share of each interval that the worker spent on batches with this outcome."""
        if (worker, outcome) not in self._times:
            return np.zeros(len(edges) - 1)
        times = np.array(self._times[worker, outcome])
        worked = np.diff(times, prepend=times[0])
        worked[::2] = 0  # the gaps between batches
        return np.diff(np.interp(edges, times, np.cumsum(worked))) / np.diff(edges)
