"""Ctrl-C and SIGTERM as one orderly way to stop a fit."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lpigd_dist import system

SIGNALS = (signal.SIGINT, system.TERMINATE)
# Launchers pass a signal on, so it often comes twice. One that comes this much later cuts the ending short.
INSIST_SECONDS = 5.0


class Interruption:
    """Turns the first signal into KeyboardInterrupt, and holds back those that would spoil the ending."""

    def __enter__(self) -> "Interruption":
        self._first: float | None = None
        self._is_held = False
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.getsignal(number) for number in SIGNALS if in_main_thread}
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def was_signalled(self) -> bool:
        return self._first is not None

    def listen(self) -> None:
        for number in self._before:
            signal.signal(number, self._handle)

    def hold_back(self) -> None:
        """The fit is over, and only closes and writes from here on."""
        self._is_held = True

    @contextmanager
    def delayed(self) -> Iterator[None]:
        """A signal takes effect after this block."""
        self._is_held = True
        yield
        self._is_held = False
        self.check()

    def check(self) -> None:
        """Raise again if a signal's exception was swallowed, as by a bare `except` in an inline oracle."""
        if self._first is not None and not self._is_held:
            raise KeyboardInterrupt

    def _handle(self, *_: object) -> None:
        if self._first is None:
            self._first = time.monotonic()
            self.check()
        elif time.monotonic() > self._first + INSIST_SECONDS:
            raise KeyboardInterrupt
