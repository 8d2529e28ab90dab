"""Connecting to Ray: the caller's own connection, a running cluster, or a private Ray of our own."""

import contextlib
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from lpigd_dist.errors import WorkerError
from lpigd_dist.workers.ray_node import FOLDER_VARIABLE

START_SECONDS = 120  # a start takes a few seconds; this is for a machine that is swamped

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
PRIVATE_OPTIONS = ("--head", "--port=0", "--include-dashboard=false", "--include-log-monitor=false", "--no-monitor")


@contextmanager
def private_ray(cpus: int | None = None) -> Iterator[None]:
    """Start a Ray that only this process can reach, connect to it, and leave nothing of it behind."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    folder = Path(tempfile.mkdtemp(prefix="lpigd-"))
    command = [sys.executable, "-m", "lpigd_dist.workers.ray_node", *PRIVATE_OPTIONS]
    if cpus is not None:
        command.append(f"--num-cpus={cpus}")
    with (
        (folder / "start.log").open("w+") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**os.environ, **LOOPBACK, **token, FOLDER_VARIABLE: str(folder)},
            start_new_session=True,  # Ctrl-C is for the coordinator, which closes in order
        ) as node,
    ):
        from ray._private import ray_constants  # slow, so it overlaps the node's start

        address, deadline = folder / "ray_current_cluster", time.monotonic() + START_SECONDS
        while not (address.exists() and address.read_text()):
            if node.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise WorkerError(f"Ray did not start. Its last words:\n{log.read()[-2000:]}")
            time.sleep(0.02)
        # The constant is what LOOPBACK sets on import, which may be long past in this process.
        with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False), _connected(address.read_text(), token):
            yield


@contextmanager
def _connected(address: str, variables: Mapping[str, str]) -> Iterator[None]:
    import ray
    from ray._private import ray_constants

    try:
        # Under `uv run`, Ray would upload the whole working folder.
        with (
            _process_kept(),
            patch.dict(os.environ, variables),
            patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        ):
            _reread_token()
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        yield
    finally:
        with _process_kept():
            ray.shutdown()
        _reread_token()


def _reread_token() -> None:
    """Ray keeps the first token that it reads for the life of the process."""
    from ray._raylet import AuthenticationTokenLoader, Config

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _process_kept() -> Iterator[None]:
    """Undo what Ray does to the environment and to the signal handlers."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        yield
