"""The files that a Python model was seen to read without listing them, as the journal keeps them."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lpigd_dist import system
from lpigd_dist.calls import Replies
from lpigd_dist.errors import JobError
from lpigd_dist.oracles.bundle import absolute, file_digest
from lpigd_dist.oracles.protocol import Oracle

# By a file's name: its time of change when a worker first read it, or None if the model itself writes it.
FileNews = Mapping[str, int | None]
# By a file's name: the digest of what the model read, or None if the model turned out to write it.
Digests = dict[str, str | None]


@dataclass(frozen=True)
class WatchedReplies(Replies):
    """Replies that bring a worker's news of files."""

    files: FileNews = field(default_factory=dict)


class UnlistedFiles:
    """One run's record of them. Names are absolute, or relative to the job's folder."""

    def __init__(self, oracle: Oracle | None = None) -> None:
        self._folder: Path = getattr(oracle, "folder", Path())
        self._start = time.time_ns()
        self._digests: Digests = {}
        self._written: set[str] = set()

    def changed(self, recorded: Digests) -> list[str]:
        """Those that differ from an earlier run's. If none does, its record goes on.

        A file that is gone counts as unchanged: either the model now reads another, or it will fail.
        """
        changed = [
            name for name, digest in recorded.items() if digest is not None and self._digest(name) not in (digest, None)
        ]
        self._digests = {} if changed else dict(recorded)
        return changed

    @property
    def digests(self) -> Digests:
        return dict(self._digests)

    def note(self, news: FileNews) -> Digests:
        """What the news adds to the record. The first digest stays, since the first values came from that content."""
        added: Digests = {}
        for name, changed in news.items():
            if changed is None:
                self._written.add(name)
                if self._digests.get(name) is not None:
                    added[name] = None
            elif name not in self._digests and name not in self._written and (digest := self._digest(name)):
                is_edited_since = self._time_of_change(name) > max(changed, self._start)
                added[name] = "edited" if is_edited_since else digest
        self._digests |= added
        return added

    def written_within(self, seconds: float) -> FileNews:
        """News of the files that changed while the workers ended, as when `__exit__` saves a state."""
        since = time.time_ns() - 1e9 * seconds - system.TICK_NANOSECONDS
        return {name: None for name in self._digests if self._time_of_change(name) > max(since, self._start)}

    def edited(self) -> list[str]:
        """Those that have changed during this run."""
        touched = [
            name for name, digest in self._digests.items() if digest and self._time_of_change(name) > self._start
        ]
        return [name for name in touched if self._digest(name) != self._digests[name]]

    def _digest(self, name: str) -> str | None:
        with contextlib.suppress(JobError):  # it may be on a worker's disk alone
            return file_digest(absolute(self._folder, name))
        return None

    def _time_of_change(self, name: str) -> int:
        """0 for a file that is gone, or whose time is yet to come and so says nothing."""
        with contextlib.suppress(OSError):
            changed = absolute(self._folder, name).stat().st_mtime_ns
            return changed if changed <= time.time_ns() else 0
        return 0
