"""Watches a Python model's files in a worker: which it reads, and which its calls share."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from lpigd_dist import system
from lpigd_dist.calls import Array
from lpigd_dist.oracles.answers import Call
from lpigd_dist.oracles.file_events import heard_by
from lpigd_dist.oracles.imports import library_folders
from lpigd_dist.oracles.interference import Exchanges
from lpigd_dist.oracles.protocol import CallFailed
from lpigd_dist.system.inotify import OpenedFiles


class FileWatch:
    """`home` is the job's folder here, and `root` holds all that moves with it.

    `listed` are the files in the fingerprint. `names` are the strings in the model's code that may name a file, and
    `named` the files that they do name.
    """

    def __init__(
        self, home: Path, root: Path | None, listed: set[Path], names: frozenset[str], named: list[Path]
    ) -> None:
        self._home, self._root = home, root
        self._listed = set(map(str, listed))
        # Windows ignores case, so paths are compared in the form of `normcase`.
        self._libraries = tuple(os.path.normcase(f"{folder}/") for folder in library_folders())
        hidden = os.path.expanduser("~/.")  # noqa: PTH111, which raises without a home
        self._foreign = tuple(map(os.path.normcase, (*system.SYSTEM_PATHS, hidden)))
        self._exchanges = Exchanges(names)
        self._opened = OpenedFiles(map(str, named))
        self._opened_paths: list[str] = []
        self._names: dict[str, str] = {}  # for each path that was read
        self._written: set[str] = set()
        self._times: dict[str, int] = {}  # the last seen time of change, for each that is only read
        self._changed: set[str] = set()  # during the last batch that read it
        self._read: set[str] = set()  # in this batch
        self._news: dict[str, int | None] = {}
        self._start = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the set-up, or a batch."""
        self._start = time.time_ns()
        with heard_by(self):
            yield
        self._opened_paths += self._opened.take()
        for path in self._opened_paths:
            self._note_read(path, path)
        while self._read:
            self._note_change(self._read.pop())

    def news(self) -> Mapping[str, int | None]:
        """Since the last time: each file that was read, with its time of change; None if the model itself writes it."""
        news, self._news = self._news, {}
        return news

    def guarded(self, call: Call) -> Call:
        """The call, failing if it shared a file with another."""

        def guarded_call(x: Array, theta: Array, along: Array | None) -> object:
            self._exchanges.begin(x.tobytes() + theta.tobytes() + (b"" if along is None else along.tobytes()))
            try:
                return call(x, theta, along)
            finally:
                # The race may also be why the call raised.
                if (fault := self._exchanges.end()) and isinstance(sys.exception(), Exception | None):
                    raise CallFailed("error", fault) from None

        return guarded_call

    def reading(self, path: str) -> None:
        if whole := self._own_path(path):
            self._exchanges.reading(whole)
            self._note_read(whole, path)

    def writing(self, path: str, appends: bool) -> None:
        if whole := self._own_path(path):
            self._exchanges.writing(whole, appends)
            self._note_written(whole, path)

    def renaming(self, old: str, new: str) -> None:
        if whole := self._own_path(new):
            self._exchanges.renaming(os.path.abspath(old), whole)  # noqa: PTH100
            self._note_written(whole, new)

    def starting_program(self) -> None:
        self._exchanges.starting_program()

    def locking(self) -> None:
        self._exchanges.locking()

    def close(self) -> None:
        self._exchanges.close()
        self._opened.close()

    def _own_path(self, path: str) -> str | None:
        """The absolute path, unless it is a library's, the system's, or hidden in the user's home, as caches are."""
        whole = os.path.abspath(path)  # noqa: PTH100
        form = os.path.normcase(whole)
        if form.startswith(self._libraries) or f"{os.sep}__pycache__{os.sep}" in form:
            return None
        return None if form.startswith(self._foreign) and not Path(whole).is_relative_to(self._home) else whole

    def _name(self, whole: str, given: str) -> str:
        """Relative to the job's folder if the file would move with it."""
        moves = not Path(given).is_absolute() or (self._root and Path(whole).is_relative_to(self._root))
        return system.relative_name(whole, self._home) if moves else whole

    def _note_read(self, whole: str, given: str) -> None:
        if whole in self._listed or whole in self._written or (changed := _time_of_change(whole)) is None:
            return
        self._read.add(whole)
        if whole not in self._times:
            self._times[whole] = changed
            self._names[whole] = name = self._name(whole, given)
            self._news[name] = changed
            if self._start <= changed <= time.time_ns():  # a program that the model started has just made it
                self._note_written(whole, given)

    def _note_change(self, whole: str) -> None:
        """A file that changes in two batches running is the model's own work. One change may be the user's edit."""
        changed = _time_of_change(whole)
        if changed == self._times[whole]:
            self._changed.discard(whole)
        elif changed is None or whole in self._changed:
            self._note_written(whole, whole)
        else:
            self._changed.add(whole)
            self._times[whole] = changed

    def _note_written(self, whole: str, given: str) -> None:
        if whole not in self._written:
            self._written.add(whole)
            self._news[self._names.get(whole) or self._name(whole, given)] = None


def _time_of_change(path: str) -> int | None:
    """None unless it is a regular file."""
    with contextlib.suppress(OSError):
        status = Path(path).stat()
        return status.st_mtime_ns if stat.S_ISREG(status.st_mode) else None
    return None
