"""How a worker that is told to stop in the middle of a call still undoes its set-up, such as returning a licence."""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

# Compiled code never sees the exception. After this long, a thread undoes the set-up in its place.
UNWIND_SECONDS = 1.5


class Stopped(BaseException):
    """Raised in the oracle by SIGTERM. Like KeyboardInterrupt, it passes `except Exception`."""


class Stopping:
    """Ends the process by SIGTERM once `stack` is closed. The keeper allows time for that if it hears SIGUSR1."""

    def __init__(self) -> None:
        self.stack = contextlib.ExitStack()
        self.is_set_up = False
        self._is_asked = self._is_closing = False
        self._closing = threading.Lock()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        signals, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm)
        signal.signal(signal.SIGTERM, self._handle)
        os.register_at_fork(after_in_child=_stop_listening)  # the model's own children end in the usual way
        threading.Thread(target=self._watch, args=(signals, os.getppid()), daemon=True).start()
        try:
            yield
        except Stopped:
            pass
        finally:
            self._close()
        _stop_listening()
        if self._is_asked:
            signal.raise_signal(signal.SIGTERM)

    def check(self) -> None:
        """Raise again, since an answer is not to be trusted if the model caught the exception."""
        if self._is_asked:
            raise Stopped

    def _handle(self, _: int, frame: FrameType | None) -> None:
        is_first, self._is_asked = not self._is_asked, True
        # An `__enter__` that is cut short gets no `__exit__`, although it may have taken the licence already.
        codes = (each.f_code for each, _ in traceback.walk_stack(frame))
        is_entering = any(code.co_name == "__enter__" and code.co_filename != contextlib.__file__ for code in codes)
        if is_first and not self._is_closing and not is_entering:
            raise Stopped

    def _watch(self, signals: int, keeper: int) -> None:
        while signal.SIGTERM not in os.read(signals, 64):
            pass
        if os.getppid() == keeper:
            os.kill(keeper, signal.SIGUSR1)
        time.sleep(UNWIND_SECONDS)
        if self.is_set_up and not self._is_closing:
            try:
                self._close()
            finally:
                os._exit(128 + signal.SIGTERM)

    def _close(self) -> None:
        self._is_closing = True
        with self._closing:
            self.stack.close()


def _stop_listening() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
