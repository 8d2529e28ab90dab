"""Answering rounds of calls: from the journal where it has them, else from the workers, within the budget."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar

from lpigd_dist.backends import open_backend
from lpigd_dist.calls import Calls, Indices, Replies, drive
from lpigd_dist.files import LOG_FILE
from lpigd_dist.journal.database import open_journal
from lpigd_dist.journal.keys import former_model_key, model_key
from lpigd_dist.journal.record import JournalRecord, Record
from lpigd_dist.oracles.protocol import Oracle
from lpigd_dist.oracles.unlisted import FileNews, UnlistedFiles
from lpigd_dist.report.standing import Standing
from lpigd_dist.report.usage import Usage
from lpigd_dist.solver.problem import Parameter
from lpigd_dist.workers.protocol import Backend, RunSettings
from lpigd_dist.workers.scheduler import BudgetSpent, Load, Observer, Scheduler, Span

Outcome = TypeVar("Outcome")

UNCHECKED = "too few are left to check that the model is still the journal's"


class Watcher(Observer):
    """Is told of ticks, of ended batches, and of the pauses between rounds."""

    def pause(self) -> None:
        """A round is about to go to the workers. Time taken here keeps no finished call from the journal."""


class Rounds(Observer):
    """`record` remembers across runs, or nothing at all."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        record: Record,
        max_calls: int | None = None,
        watcher: Watcher | None = None,
    ) -> None:
        self.backend = backend
        self.watcher = watcher or Watcher()
        self.rounds = 0
        self.is_unchecked = False  # the budget could not pay for the spot-check, so this run only replays
        self._scheduler = scheduler
        self._record = record
        self._max_calls = max_calls
        self._usage = Usage()
        self._reserved = 0  # this run's calls as the journal counts them, during a round
        self._round_end = 0  # this run's calls once each of the round's has started

    @property
    def width(self) -> int:
        return self._record.width or self.backend.width()

    @property
    def oracle_calls(self) -> int:
        return self._scheduler.started

    @property
    def failed_calls(self) -> int:
        return self._scheduler.failed

    @property
    def replayed_calls(self) -> int:
        return self._record.replayed_calls

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._record.warnings

    def resume(self) -> None:
        """Take up what earlier runs left, if a spot-check finds the oracle unchanged. It comes before any round."""
        try:
            drive(self._record.resume(self.backend.width()), self._run)
        except BudgetSpent:
            # New values must not join old ones that may come from another model.
            self.is_unchecked = True

    def forget_failures(self) -> None:
        """Make anew the calls that failed in earlier runs. It comes before any round."""
        self._record.forget_failures()
        self._record.rewind()

    def answer(self, calls: Calls) -> Replies:
        """Raises BudgetSpent, before any call, if the budget cannot pay for the whole round."""
        replies = self._record.answer(calls, self._run)
        self.rounds += 1
        return replies

    def drive(self, asks: Generator[Calls, Replies, Outcome]) -> Outcome:
        """Answer each round that a generator yields, and return what it returns."""
        return drive(asks, self.answer)

    def count(self, standing: Standing) -> None:
        standing.rounds, standing.oracle_calls = self.rounds, self.oracle_calls
        standing.replayed_calls, standing.failed_calls = self.replayed_calls, self.failed_calls
        standing.usage = self._usage
        if self._max_calls is not None:
            standing.calls_left = max(self._max_calls - self._record.earlier_calls - self.oracle_calls, 0)

    def _run(self, calls: Calls) -> Replies:
        if self.is_unchecked:
            raise BudgetSpent(UNCHECKED)
        if self._max_calls is not None:
            self._scheduler.budget = self._max_calls - self._record.earlier_calls
            spent = self._record.earlier_calls + self.oracle_calls
            if spent + len(calls) > self._max_calls:
                raise BudgetSpent(f"{spent:,} are spent and the next round needs {len(calls):,}")
        self._round_end = self.oracle_calls + len(calls)
        self._usage.begin_round(len(calls), calls.reason)
        self.watcher.pause()
        try:
            return self._scheduler.run(calls, self)
        finally:
            self._reserved = 0
            self._record.commit(self.oracle_calls)

    def starting(self, calls: int) -> None:
        # Under a budget a call is counted on disk before it starts, or each kill would give some away.
        # Counting such a batch for every worker saves most of these commits.
        needed = self.oracle_calls + calls
        if self._max_calls is not None and needed > self._reserved:
            self._reserved = max(needed, min(self.oracle_calls + calls * self.backend.width(), self._round_end))
            self._record.commit(self._reserved)
        self._usage.start_batch(time.monotonic())

    def saw_files(self, news: FileNews) -> None:
        self._record.saw_files(news)

    def settled(self, indices: Indices, calls: Calls, replies: Replies) -> None:
        self._record.settled(indices, calls, replies)
        self._usage.done += len(indices)
        self._commit_if_due()

    def tick(self, load: Load) -> None:
        self._commit_if_due()
        self._usage.count_workers(load.workers, time.monotonic())
        self.watcher.tick(load)

    def worked(self, span: Span) -> None:
        self._usage.end_batch(span)
        self.watcher.worked(span)

    def _commit_if_due(self) -> None:
        if self._record.commit_is_due:
            self._record.commit(max(self.oracle_calls, self._reserved))


@contextmanager
def open_rounds(
    oracle: Oracle,
    settings: RunSettings,
    timeout: float | None = None,
    out: Path | None = None,
    fresh: bool = False,
    parameters: Sequence[Parameter] = (),
    max_calls: int | None = None,
    key: str = "",
) -> Iterator[Rounds]:
    """Workers that answer any rounds of calls, through a journal in `out` if it is given.

    All runs with the same `key` share `max_calls`.
    """
    with ExitStack() as stack:
        record, log = Record(), None
        if out is not None:
            out = Path(out).absolute()
            journal = stack.enter_context(open_journal(out, model_key(oracle), fresh, former_model_key(oracle)))
            record = JournalRecord(journal, key, oracle.signature.width, parameters, UnlistedFiles(oracle))
            log = out / LOG_FILE
        backend = stack.enter_context(closing(open_backend(oracle, settings, log)))
        scheduler = Scheduler(backend, oracle.signature.width, timeout, settings.duplicates)
        rounds = Rounds(backend, scheduler, record, max_calls)
        rounds.resume()
        record.rewind()
        yield rounds
