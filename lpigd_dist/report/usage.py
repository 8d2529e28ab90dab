"""How busy the workers have been, and how long the calls that are left will take."""

from lpigd_dist.workers.scheduler import Span


class Usage:
    """Sums worker-seconds from the start and end of every batch. Times are those of `time.monotonic`.

    A count of busy workers at one moment would mislead: at a round's end, where it is most often read, it is 1.
    """

    def __init__(self) -> None:
        self.reason = ""  # the solver's, for the present round
        self.total = self.done = 0  # of the present round's calls
        self.workers = 0
        self._running = 0
        self._since: float | None = None  # the sums reach to here; None before the first batch
        self._elapsed = self._offered = self._busy = 0.0
        self._ended = 0.0  # the part of `_busy` in batches that have ended
        self._unused = 0.0  # the part of that in batches that were lost or not needed
        self._answered, self._answered_seconds = 0, 0.0

    def _advance(self, now: float) -> None:
        if self._since is not None:
            seconds, self._since = now - self._since, now
            self._elapsed += seconds
            self._offered += seconds * max(self.workers, self._running)
            self._busy += seconds * self._running

    def begin_round(self, calls: int, reason: str) -> None:
        self.total, self.done, self.reason = calls, 0, reason

    def count_workers(self, workers: int, now: float) -> None:
        self.workers = self.workers or workers  # the first count comes just after the first batches have started
        self._advance(now)
        self.workers = workers

    def start_batch(self, now: float) -> None:
        self._advance(now)
        self._since = now
        self._running += 1

    def end_batch(self, span: Span) -> None:
        self._advance(span.end)
        self._running -= 1
        seconds = span.end - span.start
        self._ended += seconds
        if span.outcome == "done":
            self._answered += span.calls
            self._answered_seconds += seconds
        elif span.outcome != "failed":
            self._unused += seconds

    @property
    def busy_share(self) -> float | None:
        """Of the workers' time since the first call, with the waits between rounds."""
        return max(self._busy - self._unused, 0.0) / self._offered if self._offered else None

    @property
    def round_seconds_left(self) -> float | None:
        """None before a call has been timed, and once the round's last calls have outlasted the mean."""
        left = self.total - self.done
        if not (left and self._answered and self.workers):
            return None
        work = left * self._answered_seconds / self._answered - (self._busy - self._ended)
        return work / min(self.workers, left) if work > 0 else None

    def seconds_for(self, calls: float) -> float | None:
        """At the rate so far, which includes the waits at the ends of rounds and the solver's own time."""
        return calls * self._elapsed / self._answered if self._answered else None
