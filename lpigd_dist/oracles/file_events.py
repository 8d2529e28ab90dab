"""Hears what a Python model does with files, through Python's audit events."""

import contextlib
import functools
import importlib.util
import linecache
import os
import re
import sys
import threading
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

_STARTS = {"subprocess.Popen", "os.system", "os.posix_spawn"}
_LOCKS = {"fcntl.flock", "fcntl.lockf", "os.lockf", "msvcrt.locking"}
_EVENTS = {"open", "os.rename", "os.mkdir", "sqlite3.connect", "ctypes.dlopen", *_STARTS, *_LOCKS}
_LOCK_NAME = re.compile(r"(?i)(?<![a-z])lock")


class Listener(Protocol):
    """Each method comes just before the act. A path is as the model gave it."""

    def reading(self, path: str) -> None: ...
    def writing(self, path: str, appends: bool) -> None: ...
    def renaming(self, old: str, new: str) -> None: ...
    def starting_program(self) -> None: ...
    def locking(self) -> None: ...


_listeners: list[Listener] = []
_telling = threading.local()


@contextlib.contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    _install()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@functools.cache
def _install() -> None:
    sys.addaudithook(_hear)  # Python cannot remove one


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _listeners and not hasattr(_telling, "now"):
        _telling.now = True  # the listener's own acts are not the model's
        # An exception here would be raised in the model, as for a descriptor or None in place of a path.
        try:
            with contextlib.suppress(OSError, TypeError, ValueError):
                _tell(_listeners[-1], event, arguments)
        finally:
            del _telling.now


def _tell(listener: Listener, event: str, arguments: tuple[Any, ...]) -> None:
    if event in _STARTS:
        listener.starting_program()
        return
    path = "" if event in _LOCKS else os.fsdecode(arguments[0])
    if event in _LOCKS or (_creates(event, arguments) and _LOCK_NAME.search(Path(path).name)):
        listener.locking()
    elif event == "os.rename":
        listener.renaming(path, os.fsdecode(arguments[1]))
    elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        # `tempfile` announces its folder, and then makes a name that no other call has.
        if (arguments[1] or not arguments[2] & os.O_EXCL) and not Path(path).is_dir():
            listener.writing(path, bool(arguments[2] & os.O_APPEND))
    elif event == "open" and path.endswith(".pyc"):
        listener.reading(importlib.util.source_from_cache(path))
    elif event == "sqlite3.connect":
        listener.reading(unquote(urlsplit(path).path) if path.startswith("file:") else path)
    elif event != "os.mkdir" and sys._getframe(2).f_code.co_filename not in (tokenize.__file__, linecache.__file__):
        listener.reading(path)  # but not a line of source that a warning quotes


def _creates(event: str, arguments: tuple[Any, ...]) -> bool:
    return event == "os.mkdir" or (event == "open" and bool(arguments[2] & os.O_CREAT))
