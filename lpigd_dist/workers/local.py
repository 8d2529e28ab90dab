"""The local backend: worker processes on this machine."""

import contextlib
import logging
import multiprocessing.connection
import selectors
import socket
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lpigd_dist.calls import Calls
from lpigd_dist.errors import JobError, LpigdError, WorkerError
from lpigd_dist.oracles.protocol import Oracle
from lpigd_dist.shards import InCoordinator
from lpigd_dist.workers.machine import gpu_shares, workers_that_fit
from lpigd_dist.workers.process import CLOSE_SECONDS, Crashed, WorkerProcess, pack
from lpigd_dist.workers.protocol import Died, Finished, RunSettings

# Set-ups in a row that may fail before a worker is given up: one can be bad luck, such as a stray kill.
SET_UP_ATTEMPTS = 3
# A cancelled worker is usually gone well within this. One that needs longer does not hold up the others.
CANCEL_SECONDS = 1.0

logger = logging.getLogger(__name__)


class LocalBackend:
    """For one thread, but for `wake`. A worker's replacement keeps its name and its GPUs."""

    shards = InCoordinator()

    def __init__(self, oracle: Oracle, settings: RunSettings, log: Path | None = None) -> None:
        self._environments = _plan(settings)
        self._packed = pack(oracle)
        self._cpus = settings.cpus
        self._log = log
        self._processes: dict[str, WorkerProcess] = {}
        self._busy: set[str] = set()
        self._leaving: dict[str, float] = {}  # cancelled workers, and until when each may undo its set-up
        self._failed_set_ups: Counter[str] = Counter()
        self._has_worked = False
        self._given_up: list[tuple[str, LpigdError]] = []
        self._error: LpigdError = WorkerError("the workers have been closed")
        self._selector = selectors.DefaultSelector()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        try:
            for name in self._environments:
                self._spawn(name)
        except BaseException:
            self.close()
            raise

    def width(self) -> int:
        return len(self._environments)

    def workers(self) -> Sequence[str]:
        return [name for name, process in self._processes.items() if process.ready and name not in self._leaving]

    def start(self, worker: str, batch: Calls) -> None:
        self._busy.add(worker)
        self._processes[worker].send(batch)

    def wait(self, timeout: float) -> Sequence[Finished | Died]:
        events: list[Finished | Died] = []
        for name in [name for name, deadline in self._leaving.items() if time.monotonic() > deadline]:
            self._replace(name)
        for key, _ in self._selector.select(timeout if self._processes else 0):
            if key.data is None:
                self._bell.recv(4096)
            elif key.data in self._leaving:
                self._replace(key.data)
            elif not self._processes[key.data].ready:
                self._set_up(key.data)
            elif event := self._receive(key.data):
                events.append(event)
        if not self._processes:
            raise self._error
        return events

    def wake(self) -> None:
        """Make `wait` return, from any thread."""
        with contextlib.suppress(OSError):  # it is ringing already, or closed
            self._bell_push.send(b".")

    def cancel(self, worker: str) -> None:
        """Its replacement starts only when it has gone, and has given back what it held."""
        if worker in self._busy:
            process = self._processes[worker]
            self._busy.remove(worker)
            self._selector.unregister(process)
            self._selector.register(process.lifeline, selectors.EVENT_READ, worker)
            self._leaving[worker] = time.monotonic() + CLOSE_SECONDS
            process.stop()
            if len(self._leaving) == 1:  # when many are cancelled at once, they go side by side
                multiprocessing.connection.wait([process.lifeline], CANCEL_SECONDS)

    def close(self) -> None:
        for process in self._processes.values():
            process.stop()
        deadline = time.monotonic() + CLOSE_SECONDS
        while self._processes:
            self._processes.popitem()[1].close(max(0.0, deadline - time.monotonic()))
        for resource in (self._selector, self._bell, self._bell_push):
            resource.close()

    def _spawn(self, name: str) -> None:
        try:
            process = WorkerProcess(self._packed, self._cpus, self._log, environment=self._environments[name])
        except OSError as error:
            raise WorkerError(f"worker {name} of {self.width()} could not be started: {error}") from None
        self._processes[name] = process
        self._selector.register(process, selectors.EVENT_READ, name)

    def _retire(self, name: str) -> None:
        process = self._processes.pop(name)
        self._busy.discard(name)
        is_leaving = self._leaving.pop(name, None) is not None
        self._selector.unregister(process.lifeline if is_leaving else process)
        process.close(0 if is_leaving else CLOSE_SECONDS)

    def _replace(self, name: str) -> None:
        self._retire(name)
        self._spawn(name)

    def _receive(self, name: str) -> Finished | Died | None:
        try:
            finished = Finished(name, *self._processes[name].receive())
        except Crashed as crash:
            died = Died(name, str(crash)) if name in self._busy else None
            self._replace(name)
            return died
        self._busy.remove(name)
        return finished

    def _set_up(self, name: str) -> None:
        process = self._processes[name]
        try:
            process.advance()
        except Crashed as crash:
            self._set_up_failed(name, crash.in_set_up(self._log), may_mend=True)
        except LpigdError as error:
            self._set_up_failed(name, error, self._has_worked)
        if process.ready:
            self._has_worked = True
            del self._failed_set_ups[name]
        # If every set-up fails, the error says it all.
        while self._given_up and self.workers():
            logger.warning("Going on without %s: %s", *self._given_up.pop())

    def _set_up_failed(self, name: str, error: LpigdError, may_mend: bool) -> None:
        self._retire(name)
        self._error = error
        self._failed_set_ups[name] += 1
        if may_mend and self._failed_set_ups[name] < SET_UP_ATTEMPTS:
            self._spawn(name)
        else:
            self._given_up.append((name, error))


def _plan(settings: RunSettings) -> dict[str, dict[str, str]]:
    """Each worker's name, and what it adds to the environment."""
    if settings.resources:
        raise JobError(f'`resources` ({", ".join(settings.resources)}) are Ray\'s. Remove them, or run on "ray".')
    count = settings.workers or workers_that_fit(settings.cpus)
    if not settings.gpus:
        return {f"local-{index + 1}": {} for index in range(count)}
    shares = gpu_shares(settings.gpus)
    if settings.workers and count > len(shares):
        raise JobError(
            f"{count} workers with gpus = {settings.gpus:g} each do not fit: the GPUs here are enough for "
            f"{len(shares)}. Lower `workers` or `gpus`."
        )
    return {f"local-{index + 1}": {"CUDA_VISIBLE_DEVICES": share} for index, share in enumerate(shares[:count])}
