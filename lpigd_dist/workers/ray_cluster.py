"""Connecting to Ray: the caller's own connection, a running cluster, or a private Ray of our own.

Ray is imported inside functions here: it takes a second, which a private Ray's start can overlap, and it changes the
process in ways that `_process_kept` undoes.
"""

import contextlib
import json
import logging
import os
import pkgutil
import platform
import re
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
from lpigd_dist.workers.ray_release import installed_release, require_startable

START_SECONDS = 120  # a start takes a few seconds; this is for a machine that is swamped
REACH_SECONDS = 5  # Ray itself would try a wrong address for minutes
CLIENT_ATTEMPTS = 3  # the process that a head forks for a ray:// client sometimes dies at once
CLIENT_DIED = re.compile("Starting Ray client server failed|psutil.(ZombieProcess|NoSuchProcess)")

PRIVATE_OPTIONS = (
    "--head",
    "--port=0",
    "--include-dashboard=false",
    "--include-log-monitor=false",
    "--no-monitor",
)
PRIVATE_SETTINGS = {
    **ray_node.LOOPBACK,
    "RAY_health_check_failure_threshold": "1000000",  # the only node may be slow, but cannot be cut off
}
# Ray's public settings for our own process. It reads each once, on import, into the variable named beside it.
DRIVER_SETTINGS = {
    # After a lost connection, Ray's next call would start a cluster with none of our settings.
    "RAY_ENABLE_AUTO_CONNECT": (False, "ray._private.auto_init_hook:enable_auto_connect"),
    # Under `uv run`, Ray would upload the whole working folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": (False, "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV"),
    # The caller's signal handlers stay.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": (True, "ray._private.ray_constants:RAY_DISABLE_FAILURE_SIGNAL_HANDLER"),
}
# Ray's words for a mismatch, in which the cluster's versions come first.
VERSIONS = re.compile(r"Ray: (\d[\w.+]*)(?:\s|\\n)+Python: (\d[\w.+]*)")

logger = logging.getLogger(__name__)


class _SharedConnection:
    """A process has one connection to Ray. Fits share it, and the last to leave closes it if one of them opened it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._users = 0
        self.is_private = False

    @contextmanager
    def use(self, connect: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        with self._lock:
            if not _is_connected():
                self._stack.enter_context(connect())
            if not self._users:
                self._stack.enter_context(_driver_settings())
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
    installed_release()
    if on != "ray" and _is_connected() and not sys.modules["ray"].util.client.ray.is_connected():
        raise JobError(f'this process is already connected to another Ray than {on}. Use on="ray", or ray.shutdown().')
    address = os.environ.get("RAY_ADDRESS", "") if on == "ray" else on
    return _shared.use(lambda: private_ray(private_cpus()) if address in ("", "local") else _joined(address))


def is_private() -> bool:
    return _shared.is_private


@contextmanager
def private_ray(cpus: int) -> Iterator[None]:
    """Start a Ray that only this process can reach, connect to it, and leave nothing of it behind."""
    require_startable()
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
            _import_ray()
            address, deadline = folder / "ray_current_cluster", time.monotonic() + START_SECONDS
            while not (address.exists() and address.read_text()):
                if node.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise WorkerError(f"Ray did not start. Its last words:\n{log.read()[-2000:]}")
                time.sleep(0.02)
            # Set through LOOPBACK, this would hold for the life of the process, which may join a cluster next.
            loopback = patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
            with loopback, patch.object(_shared, "is_private", True), _connected(address.read_text(), token):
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
    # Releases differ in whether they send a token by default, and in whether they can do without one.
    has_token = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys() or ray_node.token_file().exists()
    mode = os.environ.get("RAY_AUTH_MODE") or ("token" if has_token else "disabled")
    return _connected(address, {"RAY_AUTH_MODE": mode})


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


def _import_ray() -> None:
    with _process_kept():
        os.environ.update({name: str(int(value)) for name, (value, _) in DRIVER_SETTINGS.items()})
        import ray  # noqa: F401


@contextmanager
def _replaced(target: str, value: object) -> Iterator[None]:
    """Replace a private name of Ray's, in those releases that have it. Joining a cluster must not depend on one."""
    module, _, name = target.partition(":")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):
            stack.enter_context(patch.object(pkgutil.resolve_name(module), name, value))
        yield


@contextmanager
def _driver_settings() -> Iterator[None]:
    """For a caller who imported Ray before we could make its public settings."""
    with contextlib.ExitStack() as stack:
        for value, target in DRIVER_SETTINGS.values():
            stack.enter_context(_replaced(target, value))
        yield


def _log_rays_prints(data: Mapping[str, object], *_: object, **__: object) -> None:
    logger.debug("%s", data.get("lines"))


@contextmanager
def _connected(address: str, variables: Mapping[str, str]) -> Iterator[None]:
    _import_ray()
    with _driver_settings(), contextlib.ExitStack() as stack:
        # Ray prints the cluster's warnings on standard output, which is for results, whatever `log_to_driver` says.
        stack.enter_context(_replaced("ray._private.worker:print_worker_logs", _log_rays_prints))
        stack.enter_context(_replaced("ray._private.utils:set_sigterm_handler", lambda _: None))
        stack.callback(_disconnect)
        with _process_kept():
            # Without this, older releases print a note on how later ones will treat GPUs.
            os.environ.update(variables, RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0")
            _reread_token()
            _init(address)
        yield


def _init(address: str, attempts: int = CLIENT_ATTEMPTS) -> None:
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        if attempts > 1 and CLIENT_DIED.search(str(error)):
            ray.shutdown()
            return _init(address, attempts - 1)
        raise WorkerError(
            f"could not join Ray at {address}: {_explained(address, str(error) or repr(error))}"
        ) from None


def _cluster_versions(address: str, error: str) -> tuple[str, str] | None:
    """Of Ray and Python. Releases that are far apart fail before Ray compares them, so the head is asked."""
    if stated := VERSIONS.search(error):
        return stated[1], stated[2]
    if "://" not in address and address != "auto":  # the client port tells nothing to a client that it cannot serve
        with contextlib.suppress(Exception):
            head = pkgutil.resolve_name("ray._raylet:GcsClient")(address)
            metadata = json.loads(head.internal_kv_get(b"CLUSTER_METADATA", b"cluster", REACH_SECONDS))
            return metadata["ray_version"], metadata["python_version"]
    return None


def _explained(address: str, error: str) -> str:
    ours = f"Ray {installed_release()} and Python {platform.python_version()}"
    theirs = _cluster_versions(address, error)
    # A cluster may allow another patch release of Python, so that is the cause only if Ray has said so.
    if theirs and (theirs[0] != installed_release() or VERSIONS.search(error)):
        return (
            f"the cluster has Ray {theirs[0]} and Python {theirs[1]}, but this process has {ours}. "
            f"Use the cluster's Python, and: pip install 'ray[client]=={theirs[0]}'"
        )
    cause = error.rpartition("Traceback (most recent call last):\n")[2]
    cause = " ".join(line for line in cause.splitlines() if not line.startswith(" "))
    return (
        f"{cause}\nIt needs the cluster's RAY_AUTH_TOKEN, and ray://HOST:PORT from outside the cluster. "
        f"This process has {ours}, and the cluster must have the same: `ray --version` on its head tells."
    )


def _disconnect() -> None:
    import ray

    with _process_kept():
        ray.shutdown()
        _reread_token()


def _reread_token() -> None:
    """Ray keeps the first token that it reads for the life of the process."""
    with contextlib.suppress(ImportError, AttributeError):  # only a private Ray needs this, and its releases have it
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
