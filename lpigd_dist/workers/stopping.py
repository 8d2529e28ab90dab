"""How a worker that is told to stop in the middle of a call still undoes its set-up, such as returning a licence."""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from lpigd_dist import system

# Compiled code never sees the exception. After this long, a thread undoes the set-up in its place.
UNWIND_SECONDS = 1.5


class Stopped(BaseException):
    """Raised in the oracle when its worker is told to stop. Like KeyboardInterrupt, it passes `except Exception`."""


class Stopping:
    """Ends the process by SIGTERM once `stack` is closed. The keeper allows time for that if it is answered."""

    def __init__(self) -> None:
        self.stack = contextlib.ExitStack()
        self.is_set_up = False
        self._is_asked = self._is_closing = False
        self._closing = threading.Lock()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        threading.Thread(target=self._watch, args=(system.listen_for_stop(self._handle),), daemon=True).start()
        try:
            yield
        except Stopped:
            pass
        finally:
            self._close()
        system.stop_listening()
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

    def _watch(self, answer_keeper: Callable[[], None]) -> None:
        answer_keeper()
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
