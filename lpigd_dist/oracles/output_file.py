"""Searches a file that a command wrote, in memory that does not grow with the file."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lpigd_dist.oracles.protocol import CallFailed

# The longest line, or match of a pattern, in characters. It holds a hundred thousand numbers at full precision.
LONGEST = 2**22


@dataclass(frozen=True)
class OutputFile:
    path: Path
    title: str  # what a message calls it

    def matches(self, pattern: str) -> Iterator[re.Match[str]]:
        """As `re.finditer` on the whole text, where ^ and $ match at each line."""
        compiled, text, start = re.compile(pattern, re.MULTILINE), "", 0
        try:
            with self.path.open(encoding="utf-8-sig", errors="replace") as file:
                while True:
                    text += (more := file.read(2 * LONGEST))
                    is_last = len(more) < 2 * LONGEST
                    # A match that starts later may go on in the next piece, so it is left for that one.
                    limit = len(text) + 1 if is_last else len(text) - LONGEST
                    for match in compiled.finditer(text, start):
                        if match.start() >= limit:
                            break
                        if match.end() - match.start() > LONGEST:
                            raise self._too_long()
                        start = match.end()
                        yield match
                    if is_last:
                        return
                    kept = limit - LONGEST // 2  # some earlier text stays, for ^ and for looking behind
                    text, start = text[kept:], max(start, limit) - kept
        except OSError as error:
            raise self._unreadable(error) from None

    def ending(self, size: int) -> str:
        """The text of the last `size` bytes."""
        try:
            with self.path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - size))
                return file.read(size).decode("utf-8-sig", errors="replace")
        except OSError as error:
            raise self._unreadable(error) from None

    def last_line(self) -> str:
        """The last that is not empty."""
        text = self.ending(2 * LONGEST).rstrip()
        line = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
        if len(line) > LONGEST:
            raise self._too_long()
        return line

    def _too_long(self) -> CallFailed:
        return CallFailed("invalid", f"A line or a match in {self.title} is over the limit of {LONGEST:,} characters.")

    def _unreadable(self, error: OSError) -> CallFailed:
        return CallFailed("invalid", f"Cannot read the command's output file {self.title}: {error.strerror}.")
