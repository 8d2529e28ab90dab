"""A fresh folder for each call of a command, or for a worker's unpacked FMU."""

import contextlib
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from lpigd_dist import system

# A call that is killed after this share of its timeout is taken to have run out of time.
NEARLY_OUT_OF_TIME = 0.8
# LABEL:COUNT, set by a server, whose clients could otherwise fill its disk with the folders of failed calls.
KEPT_VARIABLE = "LPIGD_KEPT_FOLDERS"
_OVERDUE = "lpigd.overdue"


@contextlib.contextmanager
def call_folder(scratch: Path, timeout: float | None) -> Iterator[Path]:
    """A folder that is removed afterwards, unless `keep` has moved it. It is locked while in use."""
    folder = Path(tempfile.mkdtemp(prefix=_prefix(), dir=scratch))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder, and then `sweep` leaves it alone too
            stack.enter_context(system.folder_in_use(folder))
        stack.callback(system.remove_folder, folder)
        if timeout:
            timer = threading.Timer(NEARLY_OUT_OF_TIME * timeout, (folder / _OVERDUE).touch)
            timer.start()
            stack.callback(timer.cancel)
        try:
            yield folder
        except BaseException as error:
            if not isinstance(error, Exception):  # the call was stopped from outside
                _keep_if_overdue(folder)
            raise


def keep(folder: Path) -> Path:
    """Set a failed call's folder aside for the user. Under a limit, the oldest with the same label make room."""
    if KEPT_VARIABLE not in os.environ:
        return _set_aside(folder, "lpigd-failed-")
    label, _, most = os.environ[KEPT_VARIABLE].partition(":")
    prefix = f"lpigd-failed-{label}."
    kept = _set_aside(folder, f"{prefix}{time.time_ns()}.")
    for old in sorted(folder.parent.glob(f"{prefix}*"))[: -int(most)]:
        if old != kept:
            system.remove_folder(old)
    return kept


def _set_aside(folder: Path, prefix: str) -> Path:
    kept = folder.with_name(prefix + uuid.uuid4().hex[:12])
    try:
        folder.rename(kept)
    except PermissionError:  # Windows moves no folder in which a process still has a file open
        with contextlib.suppress(shutil.Error):
            shutil.copytree(folder, kept, symlinks=True)
    return kept


def sweep(scratch: Path) -> None:
    """Clear up after killed workers. A call that timed out has failed; a cancelled duplicate has not."""
    for folder in scratch.glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError):
            if any(folder.iterdir()):  # an empty one may be about to be locked
                with system.abandoned_folder(folder):
                    _keep_if_overdue(folder)
                    system.remove_folder(folder)


def _keep_if_overdue(folder: Path) -> None:
    if (folder / _OVERDUE).exists():
        print(f"A call ran out of time. Its folder is kept: {keep(folder)}", file=sys.stderr)


def _prefix() -> str:
    # With the host's name, since a shared disk's locks may not reach other hosts.
    return f"lpigd-call-{socket.gethostname()}."
