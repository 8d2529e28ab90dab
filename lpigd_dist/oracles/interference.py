"""Finds calls that pass values through one file, where each may read what the other wrote.

A worker claims a path before it writes there. The claim is a lock on one byte of an empty file, at an offset made from
the path and the call. A call that has read a file back fails if another worker holds a claim to it for another call.
Locks leave nothing behind, and a call learns of the other before its value can reach the journal.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from lpigd_dist import system
from lpigd_dist.calls import Failure
from lpigd_dist.errors import OracleError

INTERFERENCE = "Calls that run at the same time disturb each other"
REMEDY = (
    "Give each call its own files, as with tempfile.TemporaryDirectory(), or run the solver as a `command`, "
    "which gets a folder for each call. Or set workers = 1."
)
# An offset's bits for the path and for the call.
PATH_BITS, CALL_BITS = 42, 20
# The oldest claims are given up, since a model may make a new name in every call.
MOST_CLAIMS = 256


class Interference(OracleError):
    """No more calls can be trusted while several run at once."""


def is_interference(failure: Failure) -> bool:
    return failure.message.startswith(INTERFERENCE)


@dataclass
class _Call:
    identity: bytes
    start: int = field(default_factory=time.time_ns)
    written: dict[str, os.stat_result | None] = field(default_factory=dict)  # as each was before
    exchanged: dict[str, str] = field(default_factory=dict)  # the files that it read back, by their claims
    has_started_program: bool = False
    has_locked: bool = False


class Exchanges:
    """One worker's calls, one at a time. `names` are the strings in the model's code that may name a file."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._call: _Call | None = None
        self._claims = _Claims()
        self._written: set[str] = set()  # by Python, in any call
        self._kept: set[str] = set()  # files that are read before they are written, such as a last solution

    def begin(self, identity: bytes) -> None:
        self._call = _Call(identity)

    def reading(self, path: str) -> None:
        if (call := self._call) is None:
            return
        if path in call.written:
            call.exchanged[path] = path
        elif path in self._written or not _is_newer(path, call):
            self._kept.add(path)
        else:  # a program or compiled code has written it during this call
            self._claims.add(path, call.identity)
            # The other call may not have come this far. It will, if it runs the same code with the same name.
            is_fixed = call.has_started_program and system.relative_name(path, ".") in self._names
            call.exchanged[str(Path.cwd()) if is_fixed else path] = path

    def writing(self, path: str, appends: bool) -> None:
        self._written.add(path)
        if self._call and not appends:
            self._claims.add(path, self._call.identity)
            self._call.written.setdefault(path, _status(path))

    def renaming(self, old: str, new: str) -> None:
        if self._call:
            self._call.written.pop(old, None)
            self.writing(new, appends=False)

    def starting_program(self) -> None:
        """It may read any file that the call has written, but for one that is still open to take its prints."""
        if call := self._call:
            call.has_started_program = True
            self._claims.add(str(Path.cwd()), call.identity)
            call.exchanged |= {path: path for path in call.written if not _is_open(path)}

    def locking(self) -> None:
        if self._call:
            self._call.has_locked = True

    def end(self) -> str | None:
        """Why the call's value cannot be trusted, if it cannot. A model that takes a lock is left to guard itself."""
        call, self._call = self._call, None
        if call is None or call.has_locked or not (call.written or call.exchanged):
            return None
        used = {
            path: path for path, before in call.written.items() if path not in self._kept and _was_used(path, before)
        }
        for claim, path in (used | call.exchanged).items():
            if self._claims.is_contested(claim, call.identity):
                return f"{INTERFERENCE}: several workers write and read the same file, {path}. {REMEDY}"
        return None

    def close(self) -> None:
        self._claims.close()


def _status(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return Path(path).stat()
    return None


def _is_newer(path: str, call: _Call) -> bool:
    status, lag = _status(path), system.TICK_NANOSECONDS if call.has_started_program else 0
    return status is not None and call.start - lag <= status.st_mtime_ns <= time.time_ns()


def _was_used(path: str, before: os.stat_result | None) -> bool:
    """Whether a written file is gone again or was read, which compiled code shows only in the file's time of access."""
    if (now := _status(path)) is None:
        return True
    if before is not None and before.st_ino == now.st_ino and before.st_atime_ns != now.st_atime_ns:
        return True
    return now.st_atime_ns > now.st_mtime_ns


def _is_open(path: str) -> bool:
    status = _status(path)
    for descriptor in system.open_descriptors() if status else ():
        with contextlib.suppress(OSError):
            if status and os.path.samestat(os.fstat(descriptor), status):
                return True
    return False


class _Claims:
    """This process's claims. They reach the same user's workers on this machine."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._held: dict[int, None] = {}  # offsets, the oldest first

    def add(self, path: str, identity: bytes) -> None:
        offset = sum(_offsets(path, identity))
        with contextlib.suppress(OSError):  # without a place for locks, the model must still run
            if offset not in self._held:
                system.share_byte(self._file(), offset)  # shared, since a duplicate of this call does no harm
            self._held.pop(offset, None)
            self._held[offset] = None
            if len(self._held) > MOST_CLAIMS:
                self._release(next(iter(self._held)))

    def is_contested(self, path: str, identity: bytes) -> bool:
        first, own = _offsets(path, identity)
        with contextlib.suppress(OSError):
            for others in range(first, first + own), range(first + own + 1, first + 2**CALL_BITS):
                for offset in [offset for offset in self._held if offset in others]:  # from our own earlier calls
                    self._release(offset)
                if others and system.is_locked(self._file(), others.start, len(others)):
                    return True
        return False

    def _release(self, offset: int) -> None:
        del self._held[offset]
        system.release_byte(self._file(), offset)

    def _file(self) -> int:
        if self._descriptor is None:
            self._descriptor = system.open_users_file("lpigd-claims")
        return self._descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _offsets(path: str, identity: bytes) -> tuple[int, int]:
    """Where the path's bytes begin, and which of them is the call's."""
    of_path, of_call = (
        int.from_bytes(hashlib.sha256(text).digest()) for text in (os.fsencode(os.path.realpath(path)), identity)
    )
    return of_path % 2**PATH_BITS << CALL_BITS, of_call % 2**CALL_BITS
