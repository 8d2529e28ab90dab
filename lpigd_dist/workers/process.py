"""A worker process, the same under every backend: its threads, prints, secrets and process tree are in hand."""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from lpigd_dist import system
from lpigd_dist.calls import Calls, Replies
from lpigd_dist.errors import LpigdError, OracleError, WorkerError
from lpigd_dist.oracles.protocol import SECRETS, Oracle

THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# Time for an idle worker to undo the oracle's set-up, such as returning a licence.
CLOSE_SECONDS = 5.0
# A worker that reads nothing of a large batch for so long is frozen, and must not block its owner.
SEND_SECONDS = 10

# Unlike multiprocessing's start, this never imports the user's script, which therefore needs no __main__ guard.
BOOT = "import sys; sys.path[:] = sys.argv[2:]; from lpigd_dist.workers.worker import main; main(int(sys.argv[1]))"


class Crashed(WorkerError):
    """The worker process has died, and its tree with it."""

    def in_set_up(self, log: Path | None) -> OracleError:
        """What to tell the user when that happened before the oracle was ready."""
        where = f" Its last words are in {log}." if log else ""
        return OracleError(f"the oracle's set-up did not finish: {self}.{where}")


def pack(oracle: Oracle) -> bytes:
    """The oracle as it travels to a worker, lambdas and closures included. One that cannot raises JobError."""
    return bytes(cloudpickle.dumps(oracle))


class WorkerProcess:
    """Starts at once. Use `set_up` and `evaluate` to block, or `advance`, `send` and `receive` with a selector.

    The oracle's prints go to `log`, or to our standard error. `folder` holds its shipped files. `shielded` is for an
    owner whose direct children are killed with it. `environment` is added to ours.
    """

    def __init__(
        self,
        packed: bytes,
        cpus: float = 1,
        log: Path | None = None,
        folder: Path | None = None,
        shielded: bool = False,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.ready = False
        self._recipe: tuple[bytes, Path | None] | None = packed, folder
        self._busy = False
        self._lifeline, their_lifeline = system.socket_pair()
        channel, their_channel = system.socket_pair(SEND_SECONDS)
        self._channel = Connection(channel.detach())
        with their_lifeline, their_channel:
            arguments = ["-u", "-c", BOOT, str(their_channel.fileno()), *map(str, sys.path)]
            env = _environment(cpus) | dict(environment or {})
            self._keeper = system.start_keeper(arguments, (their_lifeline, their_channel), log, env, shielded)

    def fileno(self) -> int:
        """Readable when `advance` or `receive` would not block."""
        return self._channel.fileno()

    def advance(self) -> None:
        """Take the set-up one step towards `ready`. Raises JobError, OracleError or Crashed."""
        message = self._read()
        if isinstance(message, LpigdError):
            raise message
        self.ready = self._recipe is None
        if self._recipe:
            self._write(self._recipe)
            self._recipe = None

    def set_up(self) -> None:
        while not self.ready:
            self.advance()

    def send(self, batch: Calls) -> None:
        self._busy = True
        self._write(batch)

    def receive(self) -> tuple[Replies, float]:
        """The batch's replies and its seconds in the oracle. Raises Crashed."""
        answer: tuple[Replies, float] = self._read()
        self._busy = False
        return answer

    def evaluate(self, batch: Calls) -> tuple[Replies, float]:
        self.send(batch)
        return self.receive()

    def kill(self) -> None:
        """Have the call stopped, the set-up undone and the tree killed, without waiting. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        """Begin to close, without waiting: an idle worker ends by itself, and any other is stopped."""
        if self._busy or not self.ready:
            self.kill()
        self._channel.close()

    @property
    def lifeline(self) -> socket.socket:
        """Readable when `close` would not block."""
        return self._lifeline

    def close(self, patience: float = CLOSE_SECONDS) -> None:
        """Return when the whole tree has gone."""
        self.stop()
        self._end(patience)

    def _write(self, message: object) -> None:
        try:
            self._channel.send(message)
        except OSError:
            self.kill()  # the next read reports the death

    def _read(self) -> Any:
        try:
            return self._channel.recv()
        except (EOFError, OSError):
            raise Crashed(_death(self._end(CLOSE_SECONDS))) from None

    def _end(self, patience: float) -> int | None:
        """Wait for the worker to exit, kill what is left, and return its exit code if it came in time."""
        if self._keeper.returncode is not None:
            return None
        code = b""
        self._lifeline.settimeout(patience)
        with contextlib.suppress(OSError):
            code = self._lifeline.recv(16)
        self.kill()
        self._lifeline.settimeout(CLOSE_SECONDS)
        with contextlib.suppress(OSError):
            while self._lifeline.recv(16):  # it closes when the keeper has done
                pass
        system.kill_keeper(self._keeper)
        self._keeper.wait()
        self._lifeline.close()
        return int(code) if code else None


def _environment(cpus: float) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in SECRETS}
    threads = dict.fromkeys(THREAD_LIMITS, str(max(1, int(cpus))))
    return inherited | threads | {"GFORTRAN_UNBUFFERED_PRECONNECTED": "y"}  # or a crash loses Fortran's last words


def _death(code: int | None) -> str:
    if code is None:
        return "its worker process was killed"
    if code >= 0:
        return f"its worker process exited with status {system.status_text(code)}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    name = {member.value: member.name for member in signal.Signals}.get(-code, f"signal {-code}")
    return f"its worker process was killed by {name} ({signal.strsignal(-code)}){hint}"
