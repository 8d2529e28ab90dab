"""A fresh folder for each call of a command, or for a worker's unpacked FMU."""

import contextlib
import fcntl
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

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
            stack.enter_context(_locked(folder, fcntl.LOCK_EX))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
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
        return folder.replace(tempfile.mkdtemp(prefix="lpigd-failed-", dir=folder.parent))
    label, _, most = os.environ[KEPT_VARIABLE].partition(":")
    prefix = f"lpigd-failed-{label}."
    kept = folder.replace(tempfile.mkdtemp(prefix=f"{prefix}{time.time_ns()}.", dir=folder.parent))
    for old in sorted(folder.parent.glob(f"{prefix}*"))[: -int(most)]:
        if old != kept:
            shutil.rmtree(old, ignore_errors=True)
    return kept


def sweep(scratch: Path) -> None:
    """Clear up after killed workers. A call that timed out has failed; a cancelled duplicate has not."""
    for folder in scratch.glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if folder.lstat().st_uid != os.getuid():
                continue
            if not _keep_if_overdue(folder) and any(folder.iterdir()):  # an empty one may be about to be locked
                shutil.rmtree(folder)


def _keep_if_overdue(folder: Path) -> bool:
    if is_overdue := (folder / _OVERDUE).exists():
        print(f"A call ran out of time. Its folder is kept: {keep(folder)}", file=sys.stderr)
    return is_overdue


def _prefix() -> str:
    # With the host's name, since a shared disk's locks may not reach other hosts.
    return f"lpigd-call-{socket.gethostname()}."


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
