"""The inline backend: calls run in this process, where a debugger can reach them. It has no timeouts."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from lpigd_dist import system
from lpigd_dist.calls import Calls
from lpigd_dist.oracles.protocol import SECRETS, Evaluate, Oracle
from lpigd_dist.shards import InCoordinator
from lpigd_dist.workers.protocol import Finished, RunSettings
from lpigd_dist.workers.worker import timed

NAME = "inline"


class InlineBackend:
    """One worker. `workers` sets only the width, so that a parallel fit can be retraced in a debugger."""

    shards = InCoordinator()

    def __init__(self, oracle: Oracle, settings: RunSettings, log: Path | None = None) -> None:
        self._oracle = oracle
        self._width = settings.workers or 1
        self._stack = contextlib.ExitStack()
        self._evaluate: Evaluate | None = None
        self._batch: Calls | None = None
        self._prints: TextIO | None = None
        if log:
            # Someone at a terminal must see the debugger's prompt.
            target = os.dup(2) if os.isatty(0) else log
            self._prints = self._stack.enter_context(open(target, "a", buffering=1, encoding="utf-8"))  # noqa: PTH123, SIM115
            # Ctrl-C can land inside a batch's own clean-up, which would send the fit's result to the log.
            self._stack.enter_context(_streams_restored())

    def width(self) -> int:
        return self._width

    def workers(self) -> Sequence[str]:
        return [NAME] if self._evaluate else []

    def start(self, worker: str, batch: Calls) -> None:
        self._batch = batch

    def wait(self, timeout: float) -> Sequence[Finished]:
        batch, self._batch = self._batch, None
        if self._evaluate is None:
            with self._as_worker():
                self._evaluate = self._stack.enter_context(self._oracle.open())
        elif batch is None:
            time.sleep(timeout)
        else:
            with self._as_worker():
                return [Finished(NAME, *timed(self._evaluate, batch))]
        return []

    def cancel(self, worker: str) -> None:
        self._batch = None

    def close(self) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def _as_worker(self) -> Iterator[None]:
        hidden = {name: os.environ.pop(name) for name in SECRETS if name in os.environ}
        try:
            with _printing_to(self._prints) if self._prints else contextlib.nullcontext():
                yield
        finally:
            os.environ.update(hidden)


@contextlib.contextmanager
def _printing_to(file: TextIO) -> Iterator[None]:
    """Redirect the prints of Python, of compiled code and of child processes."""
    sys.stdout.flush()
    with _streams_restored():
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
        sys.stdout = sys.stderr = file
        try:
            yield
        finally:
            file.flush()
            system.flush_compiled_prints()


@contextlib.contextmanager
def _streams_restored() -> Iterator[None]:
    objects, saved = (sys.stdout, sys.stderr), {stream: os.dup(stream) for stream in (1, 2)}
    try:
        yield
    finally:
        sys.stdout, sys.stderr = objects
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)
