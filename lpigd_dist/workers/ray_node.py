"""One Ray node with our settings: `python -m lpigd_dist.workers.ray_node [OPTIONS OF ray start]`.

It runs in the foreground, contacts nothing but its own cluster, and takes its processes and files with it when it
ends. `ray stop`, and `ray symmetric-run` which calls it, would also end the user's other clusters on the machine.
"""

import os
import select
import shutil
import signal
import site
import sys
import tempfile
from pathlib import Path

from lpigd_dist.system.posix_keeper import PR_SET_CHILD_SUBREAPER, kill_tree, prctl, reap
from lpigd_dist.workers import ray_release
from lpigd_dist.workers.machine import available_cpus

MODULE = "lpigd_dist.workers.ray_node"
# The folder to use, from a parent that owns the node. The node then ends with that parent, or at any input.
FOLDER_VARIABLE = "LPIGD_RAY_FOLDER"
# Ray's own processes get a throwaway home. Workers read the user's from here and hand it back to the oracle.
HOME_VARIABLE = "LPIGD_RAY_HOME"
# A Unix socket's path holds 103 bytes on macOS, and Ray and we add 80 to that of the temporary folder.
LONGEST_TEMPORARY_PATH = 23
WATCH_SECONDS = 0.2

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on Linux too
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # `ray start` posts a report even then. `requests` refuses an address without a scheme before opening a socket.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
}
# Ray's defaults take a minute to notice a frozen or partitioned node; these take 8 s. The environment overrides them.
HEALTH_CHECKS = {
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
}
# Port 0 is any free one, so that several clusters can share a machine.
FREE_PORTS = ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")


def new_folder() -> Path:
    short = len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMPORARY_PATH
    return Path(tempfile.mkdtemp(prefix="lpigd-", dir=None if short else "/tmp"))


def token_file() -> Path:
    """Where Ray looks for a token that is not in the environment."""
    return Path.home() / ".ray" / "auth_token"


def main(options: list[str]) -> int:
    """Run `ray start` below this process, which stays to clear up. The user's options come last, and so win."""
    if refused := ray_release.main():
        return refused
    owned = os.environ.pop(FOLDER_VARIABLE, None)
    folder = Path(owned) if owned else new_folder()
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stops.append(number))
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        command = [sys.executable, "-P", "-m", "lpigd_dist.workers.ray_start", "--block", *FREE_PORTS]
        command += [f"--temp-dir={folder}", f"--num-cpus={available_cpus()}", *options]
        parent, ray = os.getppid(), os.posix_spawn(sys.executable, command, _environment(folder))
        while (code := reap(ray)) is None:
            told, _, _ = select.select([sys.stdin] if owned else [], [], [], WATCH_SECONDS)
            if stops or told or (owned and os.getppid() != parent):
                return 0
        return 0 if stops else code
    finally:
        kill_tree()
        shutil.rmtree(folder, ignore_errors=True)


def _environment(folder: Path) -> dict[str, str]:
    # Without this file in the home folder, Ray asks the cloud providers' metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = {"HOME": str(folder), HOME_VARIABLE: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
    # Older releases ignore a token unless they are told to demand it.
    defaults = HEALTH_CHECKS | {"RAY_AUTH_MODE": "token"}
    if token_file().exists():
        defaults["RAY_AUTH_TOKEN_PATH"] = str(token_file())
    return {**defaults, **os.environ, **QUIET, **home}


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
