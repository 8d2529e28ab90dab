"""One Ray node with our settings: `python -m lpigd_dist.workers.ray_node [OPTIONS OF ray start]`.

It runs in the foreground, contacts nothing but its own cluster, and takes its processes and files with it when it
ends. `ray stop`, and `ray symmetric-run` which calls it, would also end the user's other clusters on the machine.
"""

import contextlib
import os
import shutil
import signal
import site
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import psutil

# Set by a parent that holds our standard input open: the folder to use. The node ends when that parent does.
FOLDER_VARIABLE = "LPIGD_RAY_FOLDER"
# Ray's own processes get a throwaway home. Workers read the user's from here and hand it back to the oracle.
HOME_VARIABLE = "LPIGD_RAY_HOME"

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # `ray start` posts a report even then. `requests` refuses an address without a scheme before opening a socket.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    # Ray's defaults take a minute to notice a frozen or partitioned node.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
}
DEFAULT_OPTIONS = (
    "--block",
    # Port 0 is any free one, so that several clusters can share a machine.
    "--min-worker-port=0",
    "--max-worker-port=0",
    "--dashboard-agent-listen-port=0",
)


def main(options: list[str]) -> None:
    owned = os.environ.pop(FOLDER_VARIABLE, None)
    folder = Path(owned or tempfile.mkdtemp(prefix="lpigd-"))
    try:
        _isolate(folder)
        if owned:
            threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())

        from ray.scripts.scripts import start  # Ray reads its settings on import

        os.environ["RAY_START_HOOK"] = "lpigd_dist.workers.ray_node.trim"
        start.main([*DEFAULT_OPTIONS, f"--temp-dir={folder}", *options], prog_name="ray start")
    finally:
        _clear(folder)


def trim(parameters: Any, head: bool) -> None:
    """Leave out two servers that `ray start` has no option to turn off."""
    from ray._private.node import Node

    del os.environ["RAY_START_HOOK"]
    if not any(option.startswith("--ray-client-server-port") for option in sys.argv):
        parameters.ray_client_server_port = None  # its default port is fixed
    if parameters.include_dashboard is False:
        Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]  # a second of every start


def _isolate(folder: Path) -> None:
    # Without this file in the home folder, Ray asks the cloud providers' metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update({HOME_VARIABLE: str(Path.home()), "PYTHONUSERBASE": site.getuserbase(), "HOME": str(folder)})
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)


def _end_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    _clear(folder)
    os._exit(0)


def _clear(folder: Path) -> None:
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1:])
