"""Following files that change while the server runs."""

from collections.abc import Callable
from typing import Generic, TypeVar

Content = TypeVar("Content")


class Watch(Generic[Content]):
    """Reports a change once two reads agree, since an editor's save first empties the file."""

    def __init__(self, read: Callable[[], Content]) -> None:
        self._read = read
        self.content = self._last_read = read()

    def has_changed(self) -> bool:
        previous, self._last_read = self._last_read, self._read()
        if self._last_read != previous or self._last_read == self.content:
            return False
        self.content = self._last_read
        return True
