"""Cut replies into parts, and join parts into the replies of a whole round."""

import numpy as np

from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies


def timed_out(seconds: float) -> Failure:
    return Failure("timeout", f"it was killed after the timeout of {seconds:g} s")


def failed_replies(calls: Calls, columns: int, failure: Failure) -> Replies:
    """The same failure for every call."""
    return Replies(np.full((calls.offsets[-1], columns), np.nan), None, dict.fromkeys(range(len(calls)), failure))


def take_replies(calls: Calls, replies: Replies, indices: Indices) -> Replies:
    """The replies to `calls.take(indices)`."""
    lines = _lines(calls.offsets, indices)
    jacobians = None if replies.jacobians is None else replies.jacobians[lines]
    failures = {new: replies.failures[old] for new, old in enumerate(indices.tolist()) if old in replies.failures}
    return Replies(replies.values[lines], jacobians, failures)


class Gather:
    """The replies to a round, filled in any order."""

    def __init__(self, calls: Calls, columns: int) -> None:
        self._offsets = calls.offsets
        self._values = np.full((self._offsets[-1], columns), np.nan)
        self._jacobians: Array | None = None
        self._lacks_jacobians = False
        self._failures: dict[int, Failure] = {}

    def put(self, indices: Indices, replies: Replies) -> None:
        """Take the replies to `calls.take(indices)`."""
        lines = _lines(self._offsets, indices)
        self._values[lines] = replies.values
        self._failures.update({int(indices[i]): failure for i, failure in replies.failures.items()})
        if replies.jacobians is None:
            self._lacks_jacobians |= len(replies.failures) < len(indices)
            return
        if self._jacobians is None:
            self._jacobians = np.full((len(self._values), *replies.jacobians.shape[1:]), np.nan)
        self._jacobians[lines] = replies.jacobians

    def replies(self) -> Replies:
        """With Jacobians only if every answered call has one."""
        jacobians = None if self._lacks_jacobians else self._jacobians
        return Replies(self._values, jacobians, dict(sorted(self._failures.items())))


def _lines(offsets: Indices, indices: Indices) -> Indices:
    """The lines that these calls own, in order."""
    starts = offsets[indices]
    counts = offsets[indices + 1] - starts
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
