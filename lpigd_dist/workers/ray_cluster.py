"""Connecting to Ray: the caller's own connection, a running cluster, or a private Ray of our own.

Ray is imported inside functions here: it takes a second, which a private Ray's start can overlap, and it changes the
process in ways that `_process_kept` undoes.
"""

import contextlib
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.workers import ray_node
from lpigd_dist.workers.machine import visible_gpus

START_SECONDS = 120  # a start takes a few seconds; this is for a machine that is swamped
REACH_SECONDS = 5  # Ray itself would try a wrong address for minutes
CLIENT_ATTEMPTS = 3  # the process that a head forks for a ray:// client sometimes dies at once

PRIVATE_OPTIONS = (
    "--head",
    "--port=0",
    "--include-dashboard=false",
    "--include-log-monitor=false",
    "--no-monitor",
    '--resources={"TPU": 0}',  # on finding a TPU, Ray asks the metadata address about it
)
PRIVATE_SETTINGS = {
    **ray_node.LOOPBACK,
    "RAY_health_check_failure_threshold": "1000000",  # the only node may be slow, but cannot be cut off
}

logger = logging.getLogger(__name__)


class _SharedConnection:
    """A process has one connection to Ray. Fits share it, and the last to leave closes it if one of them opened it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._users = 0

    @contextmanager
    def use(self, connect: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        with self._lock:
            if not _is_connected():
                self._stack.enter_context(connect())
            if not self._users:
                # After a lost connection, Ray's next call would start a cluster with none of our settings.
                self._stack.enter_context(patch("ray._private.auto_init_hook.enable_auto_connect", False))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stack.close()


_shared = _SharedConnection()


def connection(on: str, private_cpus: Callable[[], int]) -> AbstractContextManager[None]:
    """The connection for `--on ray` or `--on ray://...`. `private_cpus` is asked only if a private Ray is needed."""
    if on != "ray" and _is_connected() and not sys.modules["ray"].util.client.ray.is_connected():
        raise JobError(f'this process is already connected to another Ray than {on}. Use on="ray", or ray.shutdown().')
    address = os.environ.get("RAY_ADDRESS", "") if on == "ray" else on
    return _shared.use(lambda: private_ray(private_cpus()) if address in ("", "local") else _joined(address))


@contextmanager
def private_ray(cpus: int) -> Iterator[None]:
    """Start a Ray that only this process can reach, connect to it, and leave nothing of it behind."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    folder = ray_node.new_folder()
    options = [*PRIVATE_OPTIONS, f"--num-cpus={cpus}", f"--num-gpus={len(visible_gpus())}"]
    environment = {**os.environ, **PRIVATE_SETTINGS, **token, ray_node.FOLDER_VARIABLE: str(folder)}
    # The package may be known to this process alone, as in a checkout that was never installed.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *_package_path()]))
    with (folder / "start.log").open("w+") as log:
        node = subprocess.Popen(
            [sys.executable, "-P", "-m", ray_node.MODULE, *options],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the coordinator, which closes in order
        )
        try:
            with _process_kept():
                from ray._private import ray_constants
            address, deadline = folder / "ray_current_cluster", time.monotonic() + START_SECONDS
            while not (address.exists() and address.read_text()):
                if node.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise WorkerError(f"Ray did not start. Its last words:\n{log.read()[-2000:]}")
                time.sleep(0.02)
            # Ray sets this constant from LOOPBACK on import, which may be long past in this process.
            with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False), _connected(address.read_text(), token):
                yield
        finally:
            node.communicate(b".")
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(node.pid, signal.SIGKILL)  # in case the node was killed before it could clear up


def await_nodes(count: int, seconds: float = 120) -> int:
    """Wait until the cluster at RAY_ADDRESS has this many nodes or the time is up, and return how many it has."""
    deadline = time.monotonic() + seconds
    with _joined(os.environ["RAY_ADDRESS"], seconds):
        import ray

        while (alive := sum(node["Alive"] for node in ray.nodes())) < count and time.monotonic() < deadline:
            time.sleep(0.2)
        return alive


def _package_path() -> list[str]:
    folder = Path(__file__).parents[2]
    return [] if folder.name in ("site-packages", "dist-packages") else [str(folder)]


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _joined(address: str, patience: float = REACH_SECONDS) -> AbstractContextManager[None]:
    if address != "auto":
        _reach(address, patience)
    return _connected(address, {})


def _reach(address: str, patience: float) -> None:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port and parts.scheme in ("", "ray")):
        raise JobError(
            f"{address!r} is no address of a Ray cluster. Give HOST:PORT of its head (port 6379 by default) in "
            "RAY_ADDRESS on one of its nodes, or ray://HOST:PORT (10001) anywhere."
        )
    deadline = time.monotonic() + patience
    while True:
        try:
            return socket.create_connection((host, port), REACH_SECONDS).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise WorkerError(f"no Ray cluster answers at {address}: {error}. Check that it runs.") from None
            time.sleep(0.2)


@contextmanager
def _connected(address: str, variables: Mapping[str, str]) -> Iterator[None]:
    with _process_kept():
        from ray._private import ray_constants, utils, worker
    with contextlib.ExitStack() as stack:
        # Ray prints the cluster's warnings on standard output, which is for results, whatever `log_to_driver` says.
        stack.enter_context(
            patch.object(worker, "print_worker_logs", lambda data, *_: logger.debug("%s", data["lines"]))
        )
        # Under `uv run`, Ray would upload the whole working folder.
        stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        # The caller's signal handlers stay.
        stack.enter_context(patch.object(utils, "set_sigterm_handler"))
        stack.enter_context(patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        stack.callback(_disconnect)
        with _process_kept():
            os.environ.update(variables)
            _reread_token()
            _init(address)
        yield


def _init(address: str, attempts: int = CLIENT_ATTEMPTS) -> None:
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        if attempts > 1 and "Starting Ray client server failed" in str(error):
            ray.shutdown()
            return _init(address, attempts - 1)
        cause = str(error).rpartition("Traceback (most recent call last):\n")[2]
        cause = " ".join(line for line in cause.splitlines() if not line.startswith(" "))
        raise WorkerError(
            f"could not join Ray at {address}: {cause}\nIt needs the cluster's RAY_AUTH_TOKEN and versions of Ray and "
            "Python, and ray://HOST:PORT from outside the cluster."
        ) from None


def _disconnect() -> None:
    import ray

    with _process_kept():
        ray.shutdown()
        _reread_token()


def _reread_token() -> None:
    """Ray keeps the first token that it reads for the life of the process."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _process_kept() -> Iterator[None]:
    """Undo what Ray does to the environment, the exception hook and the signal handlers.

    Ctrl-C and SIGTERM wait until the end, unless repeated: a connection that is half made later aborts the process.
    """
    held: list[int] = []

    def hold(number: int, _: object) -> None:
        if held:
            raise KeyboardInterrupt
        held.append(number)

    try:
        with contextlib.ExitStack() as stack:
            stack.callback(_restore_environment, dict(os.environ))
            stack.callback(setattr, sys, "excepthook", sys.excepthook)
            for number in (signal.SIGINT, signal.SIGTERM):
                if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is not None:
                    stack.callback(signal.signal, number, signal.signal(number, hold))
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


def _restore_environment(saved: Mapping[str, str]) -> None:
    """Touch only what has changed, since Ray's threads may be reading the rest."""
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved.items() - os.environ.items())
