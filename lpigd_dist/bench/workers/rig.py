"""Timed rounds of the sleeping oracle, through the same journal, scheduler and backend as a fit's."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lpigd_dist.bench.workers.sleeper import SIGNATURE, Sleeper
from lpigd_dist.calls import Calls
from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.oracles.python import python_oracle
from lpigd_dist.rounds import Rounds, open_rounds
from lpigd_dist.service.loopback import loopback_servers
from lpigd_dist.workers.protocol import RunSettings

SLEEPER_JOB = Path(__file__).with_name("sleeper.toml")
# Dozens of Ray actors on a small machine take a good part of this.
START_SECONDS = 180.0


class Rig:
    def __init__(self, rounds: Rounds) -> None:
        self.rounds = rounds
        self.asked = 0
        self._some_worker = 0.0

    def time_round(self, count: int, seconds: float, slowdown: float = 1) -> float:
        """Wall time of a round of new calls, whose answers are checked. The slowdown is one worker's."""
        numbers = np.arange(self.asked, self.asked + count, dtype=float)
        theta = np.array([[seconds, slowdown, self._some_worker]])
        calls = Calls(numbers[:, None], theta, np.zeros(count, dtype=np.intp), needs_all=True)
        start = time.perf_counter()
        replies = self.rounds.answer(calls)
        elapsed = time.perf_counter() - start
        if not np.array_equal(replies.values[:, 0], numbers):
            causes = {failure.message for failure in replies.failures.values() if failure.kind != "skipped"}
            raise WorkerError(f"the benchmark's calls were not answered rightly. {' '.join(causes)}")
        self.asked += count
        if slowdown == 1:
            self._some_worker = replies.values[0, 1]
        return elapsed


@contextlib.contextmanager
def open_rig(settings: RunSettings, folder: Path) -> Iterator[Rig]:
    """With all its workers up, and a passing journal in `folder`. On plain "grpc", it starts a server here."""
    oracle = python_oracle(Sleeper, SIGNATURE)
    assert settings.workers
    with contextlib.ExitStack() as stack:
        if settings.on == ("grpc",):
            [server] = stack.enter_context(loopback_servers(oracle, [settings.workers]))
            settings = replace(settings, on=(server.url,))
        journal = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="journal-", dir=folder)))
        try:
            rounds = stack.enter_context(open_rounds(oracle, settings, out=journal))
        except JobError as error:
            if not settings.on[0].startswith("grpc"):
                raise
            raise JobError(f"{error}\nFor this benchmark, each server runs: lpigd serve {SLEEPER_JOB}") from None
        _await_workers(rounds, settings)
        yield Rig(rounds)


def _await_workers(rounds: Rounds, settings: RunSettings) -> None:
    place, backend, deadline = " ".join(settings.on), rounds.backend, time.monotonic() + START_SECONDS
    if backend.width() != settings.workers:
        raise JobError(f"{place} has room for {backend.width()} workers, not {settings.workers}. Lower --workers.")
    while len(backend.workers()) < backend.width():
        if time.monotonic() > deadline:
            raise WorkerError(f"only {len(backend.workers())} of {settings.workers} workers on {place} have started.")
        backend.wait(0.1)
