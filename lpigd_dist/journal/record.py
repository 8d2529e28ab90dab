"""What one run takes from the journal and adds to it.

A resumed run starts its solver where the last one did, and replays. Until the solver has come to the last accepted
theta, every call must be in the journal. If one is not, the replay has left the recorded path, and the solver begins
again from that theta. The restart is recorded, so the next resume replays from there.

A solver begins with the calls that the journal held when its fit began, or when it was restarted. The journal notes
which those were, so that a resumed solver is handed the same ones and takes the same path.

The replay works to the tolerances of the recorded runs, and takes up a new one only at the last accepted theta.
The solver then still has its nodes and slopes, which a restart would pay for again.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies
from lpigd_dist.journal import spot_check
from lpigd_dist.journal.database import Fit, Journal, Sample
from lpigd_dist.journal.keys import Keys, call_keys
from lpigd_dist.journal.replay import Replay, StoredCalls
from lpigd_dist.oracles.unlisted import FileNews, UnlistedFiles
from lpigd_dist.solver.problem import Parameter
from lpigd_dist.workers.gather import Gather, failed_replies

# With the scheduler's ticks, no finished call waits a second for the disk.
COMMIT_SECONDS = 0.5
# The spot-check runs the newest sample and one up to this many iterations older: one alone may miss a change.
SAMPLE_REACH = 10

NEW_FINGERPRINT = "The model has changed since the journal's calls were made, so none of them was used."
NEW_VALUES = "The model has changed: it no longer gives the journal's values, so none of them was used."
NEW_FILE = "The model has changed: it reads {}, which is not as it was, so no value of the journal was used."
EDITED_FILE = "The model reads {}, which changed during this run, so the answer may mix two models. Run it again."


class LeftPath(Exception):
    """The replay asks for a call that the recorded run never made."""


class Record:
    """The record of a run without an output folder: it remembers nothing."""

    width: int | None = None
    earlier_calls = 0  # that earlier runs of this fit started
    stored_calls: Iterable[tuple[Calls, Replies]] = ()  # for the solver to begin with, since the last `rewind`
    earlier_paths: Sequence[tuple[Array, Array]] = ()  # the first and last thetas of the fits that made them
    warnings: tuple[str, ...] = ()

    @property
    def replayed_calls(self) -> int:
        return 0

    @property
    def commit_is_due(self) -> bool:
        return False

    def resume(self, width: int) -> Generator[Calls, Replies, None]:
        """Find this fit among the earlier ones, or begin it with this width. Yields the spot-check's calls."""
        yield from ()

    def rewind(self) -> Array | None:
        """Prepare for a solver's first round, and return the theta to start it at, or None for the job's starts."""
        return None

    def answer(self, calls: Calls, run: Callable[[Calls], Replies]) -> Replies:
        """Replay what can be, and `run` the rest, which must report to `settled`."""
        return run(calls)

    def settled(self, indices: Indices, calls: Calls, replies: Replies) -> None:
        """Some of the calls given to `run` have their answers."""

    def saw_files(self, news: FileNews) -> None:
        """The model has used files that the job does not list."""

    def workers_ended(self) -> None:
        """It comes after the last commit of a run."""

    def commit(self, started: int) -> None:
        """Make everything so far survive a kill, with the count of calls that this run has started."""

    @property
    def recorded_tolerance(self) -> float | None:
        """What earlier runs worked to from here to the next theta; None once the replay has caught up."""
        return None

    def accept(self, theta: Array, tolerance: float) -> None:
        """The solver, working to this tolerance, has accepted a theta."""

    def unreached_theta(self) -> Array | None:
        """The last theta that earlier runs accepted, if this one has yet to come to it."""
        return None

    def leave_path(self, tolerance: float, answer: Array | None = None) -> None:
        """After LeftPath: go on from the answer of a finished fit, or else from the last accepted theta."""

    def retry_failures(self, however_old: bool) -> bool:
        """The solver has given up. If replayed failures alone may be why, stop replaying them and return True."""
        return False

    def forget_failures(self) -> None:
        """From the next `rewind`, replay none of the failures so far."""

    def note_result(self, text: bytes) -> None:
        """This fit is about to write this result.json."""

    def result_format(self, text: bytes, theta: Array) -> int | None:
        """The journal's format when this fit wrote this result.json. None if another fit or model wrote it."""
        return None


class JournalRecord(Record):
    def __init__(
        self,
        journal: Journal,
        fit_key: str,
        columns: int,
        parameters: Sequence[Parameter] = (),
        files: UnlistedFiles | None = None,
    ) -> None:
        self._journal = journal
        self._files = files or UnlistedFiles()
        self._fit_key = fit_key
        self._columns = columns
        self._parameters = parameters
        self._fit: Fit | None = None
        self._replay: Replay | None = None
        self._goal: Array | None = None  # the last accepted theta, while the replay has yet to reach it
        self._accepted: Array | None = None
        self._tolerances: tuple[float, ...] = ()
        self._steps = 0  # distinct thetas that the present solver has accepted
        self._running: Keys | None = None  # the keys of the calls now with the workers; None in the spot-check
        self._failures_passed = 0  # how many of the replay's failed batches came before the last accepted theta
        self._failed_anew = False
        self._wants_sample = True
        self._started = 0
        self._committed = time.monotonic()

    @property
    def replayed_calls(self) -> int:
        return self._replay.served if self._replay else 0

    @property
    def commit_is_due(self) -> bool:
        return time.monotonic() - self._committed >= COMMIT_SECONDS

    def resume(self, width: int) -> Generator[Calls, Replies, None]:
        self._fit = self._journal.find_fit(self._fit_key) or self._journal.add_fit(self._fit_key, width)
        self.width, self.earlier_calls = self._fit.width, self._fit.calls
        if self._journal.is_of_other_models:
            self.warnings = (NEW_FINGERPRINT,)
        if changed := self._files.changed(self._journal.files()):
            self._journal.begin_model()
            self.warnings = (NEW_FILE.format(changed[0]),)
        if not self._journal.has_samples:
            return
        samples = list(islice(filter(self._within_bounds, self._journal.samples()), SAMPLE_REACH))
        if not samples:
            # Values that cannot be checked without a call outside the bounds are not served.
            self._journal.begin_model()
            self._journal.set_files(self._files.digests)
        elif not (yield from spot_check.unchanged(samples[:1] + samples[1:][-1:], self._others(samples))):
            # The cause may be as slight as another processor, so the fit keeps its theta, width and budget.
            self._journal.begin_model()
            self._journal.set_files(self._files.digests)
            self.warnings = (NEW_VALUES,)

    def _others(self, samples: list[Sample]) -> Iterator[Sample]:
        """More calls for a spot-check that finds a difference: other samples, then calls from all over the journal."""
        yield from samples[1:-1]
        batches = self._journal.located_batches(self._journal.last_batch)
        for share in np.linspace(0, 1, SAMPLE_REACH) if batches else ():
            calls, replies = self._journal.answered(batches[round(share * (len(batches) - 1))])
            if len(calls) and self._within_bounds(sample := Sample.of(calls, replies, round(share * (len(calls) - 1)))):
                yield sample

    def _within_bounds(self, sample: Sample) -> bool:
        return all(each.min <= value <= each.max for each, value in zip(self._parameters, sample.theta, strict=False))

    def rewind(self) -> Array | None:
        assert self._fit
        path = self._journal.recorded_path(self._fit)
        handed = self._journal.located_batches(path.earlier)
        self.stored_calls = StoredCalls(self._journal, handed)
        self.earlier_paths = self._journal.earlier_paths(self._fit) if path.start is None else ()
        self._replay = Replay(self._journal, self.replayed_calls, handed)
        self._goal, self._accepted, self._tolerances, self._steps = path.end, path.start, path.tolerances, 0
        self._failures_passed, self._failed_anew = 0, False
        return path.start

    def answer(self, calls: Calls, run: Callable[[Calls], Replies]) -> Replies:
        assert self._replay
        keys, gather = call_keys(calls), Gather(calls, self._columns)
        failed_before = len(self._replay.failed_batches)
        missing = self._replay.fill(gather, keys, calls.repeat > 0)
        if len(missing) == 0:
            return gather.replies()
        rest = calls.take(missing) if len(missing) < len(calls) else calls
        if calls.needs_all and len(self._replay.failed_batches) > failed_before:
            gather.put(missing, failed_replies(rest, self._columns, Failure("skipped", "")))
        elif self._goal is not None:
            raise LeftPath
        else:
            self._running = keys[missing]
            gather.put(missing, run(rest))
        return gather.replies()

    def settled(self, indices: Indices, calls: Calls, replies: Replies) -> None:
        if self._running is None:
            return
        self._failed_anew |= bool(replies.failures)
        # The sample goes first, so that no value is ever on disk without one to check it by.
        if self._wants_sample and len(replies.failures) < len(calls):
            self._journal.add_sample(self._sample(calls, replies))
            self._wants_sample = False
        self._journal.add_batch(self._running[indices], calls, replies)

    def saw_files(self, news: FileNews) -> None:
        self._journal.set_files(self._files.note(news))

    def workers_ended(self) -> None:
        self.saw_files(self._files.written_within(time.monotonic() - self._committed))
        self._journal.commit()
        self.warnings += tuple(EDITED_FILE.format(name) for name in self._files.edited()[:1])

    def _sample(self, calls: Calls, replies: Replies) -> Sample:
        answered = np.delete(np.arange(len(calls)), list(replies.failures))
        return Sample.of(calls, replies, answered[self._started % len(answered)])  # so that they lie at different nodes

    def commit(self, started: int) -> None:
        assert self._fit
        if started != self._started:
            self._journal.set_calls(self._fit, self.earlier_calls + started)
        self._journal.commit()
        self._started, self._committed = started, time.monotonic()

    @property
    def recorded_tolerance(self) -> float | None:
        return None if self._goal is None else self._tolerances[min(self._steps, len(self._tolerances) - 1)]

    def accept(self, theta: Array, tolerance: float) -> None:
        assert self._fit and self._replay
        if self._accepted is None or not np.array_equal(theta, self._accepted):
            if self._goal is None:
                self._journal.add_step(self._fit, theta, tolerance)
            self._steps += 1
            self._accepted, self._wants_sample = theta.copy(), True
            self._failures_passed, self._failed_anew = len(self._replay.failed_batches), False
        if self._goal is not None and np.array_equal(theta, self._goal):
            self._goal = None

    def unreached_theta(self) -> Array | None:
        if self._replay:
            return self._goal
        fit = self._journal.find_fit(self._fit_key)
        return self._journal.recorded_path(fit).last_theta if fit else None

    def leave_path(self, tolerance: float, answer: Array | None = None) -> None:
        assert self._fit and self._goal is not None
        self._journal.add_step(self._fit, self._goal if answer is None else answer, tolerance, restart=True)

    def retry_failures(self, however_old: bool) -> bool:
        assert self._replay
        served = self._replay.failed_batches
        batches = served[self._failures_passed :] or (served if however_old else [])
        if self._failed_anew or not batches:
            return False
        self._journal.retry_failures(batches)
        return True

    def forget_failures(self) -> None:
        self._journal.retry_failures(self._journal.failed_batches())

    def note_result(self, text: bytes) -> None:
        if fit := self._journal.find_fit(self._fit_key):
            self._journal.add_result(fit, text)
            self._journal.commit()

    def result_format(self, text: bytes, theta: Array) -> int | None:
        fit = self._journal.find_fit(self._fit_key)
        return self._journal.result_format(fit, text, theta) if fit else None
