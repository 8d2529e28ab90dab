"""Sees which files compiled code opens. Only Linux can tell."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

IN_OPEN, IN_ONESHOT = 0x20, 0x80000000  # from sys/inotify.h
_INOTIFY_EVENT = struct.Struct("iIII")  # watch, mask, cookie, and the length of a name, which a file's watch lacks


class OpenedFiles:
    """Which of some files any process has opened. Without inotify, none seems to be."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths: dict[int, str] = {}
        self._descriptor = -1
        if sys.platform == "linux" and (paths := list(paths)):
            libc = ctypes.CDLL(None)
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            mask = ctypes.c_uint32(IN_OPEN | IN_ONESHOT)
            self._paths = {libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask): path for path in paths}

    def take(self) -> list[str]:
        """Those that have been opened since the last time. Each comes once."""
        if self._descriptor < 0:
            return []
        try:
            events = os.read(self._descriptor, 2 * _INOTIFY_EVENT.size * len(self._paths))
        except BlockingIOError:
            return []
        return [self._paths[watch] for watch, mask, _, _ in _INOTIFY_EVENT.iter_unpack(events) if mask & IN_OPEN]

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
