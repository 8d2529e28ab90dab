"""Real servers on this machine for an oracle that is at hand, as benchmarks and tests need them."""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from lpigd_dist.errors import LpigdError, WorkerError
from lpigd_dist.job.job import Hosted
from lpigd_dist.oracles.protocol import Oracle
from lpigd_dist.service.listening import ServeSettings
from lpigd_dist.solver.problem import Parameter
from lpigd_dist.workers.protocol import RunSettings

BOOT = "import sys; sys.path[:] = sys.argv[1:]; from lpigd_dist.service.loopback import main; main()"


@dataclass(frozen=True)
class LoopbackServer:
    url: str
    process: subprocess.Popen[bytes]


@contextlib.contextmanager
def loopback_servers(
    oracle: Oracle, workers: Sequence[int] = (2,), timeout: float | None = None, log: Path | None = None
) -> Iterator[list[LoopbackServer]]:
    """One server for each count of workers. The oracle's prints and the servers' logs go to `log`, if any."""
    parameters = tuple(Parameter(name, 0.0) for name in oracle.signature.parameters)
    with contextlib.ExitStack() as stack:
        hosts = [Hosted("loopback", oracle, parameters, RunSettings(workers=count), timeout) for count in workers]
        processes = [stack.enter_context(_launch(hosted, log)) for hosted in hosts]
        yield [LoopbackServer(_url(process), process) for process in processes]


@contextlib.contextmanager
def _launch(hosted: Hosted, log: Path | None) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-c", BOOT, *map(str, sys.path)]
    with (
        (log or Path(os.devnull)).open("ab") as prints,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=prints, start_new_session=True
        ) as process,
    ):
        assert process.stdin is not None
        cloudpickle.dump(hosted, process.stdin)  # down a pipe to our own child, never over the socket
        process.stdin.flush()
        yield process  # leaving closes that pipe, which stops the server


def _url(process: subprocess.Popen[bytes]) -> str:
    assert process.stdout is not None
    try:
        answer: str | LpigdError = pickle.load(process.stdout)
    except EOFError:
        raise WorkerError(f"A loopback server ended with status {process.wait()} before it was ready.") from None
    if isinstance(answer, LpigdError):
        raise answer
    return answer


def main() -> None:
    """The child's side. It lives as long as its standard input is open, so it cannot outlive its parent."""
    from lpigd_dist.service.server import serve

    def tell(answer: str | LpigdError) -> None:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()

    def follow_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        signal.raise_signal(signal.SIGINT)

    logging.basicConfig(level=logging.INFO)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    hosted = pickle.load(sys.stdin.buffer)
    threading.Thread(target=follow_parent, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        try:
            serve(hosted, ServeSettings("127.0.0.1:0"), tell)
        except LpigdError as error:
            tell(error)
