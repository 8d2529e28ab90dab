"""The calls charged to each quota, on disk, so that neither a restart nor a kill gives any back."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from lpigd_dist.errors import JobError


def default_path(tokens: Path) -> Path:
    """In the user's state folder, because a service often cannot write beside its tokens file."""
    name = hashlib.sha256(os.fsencode(os.path.abspath(tokens))).hexdigest()[:16]  # noqa: PTH100 (links may be swapped)
    return platformdirs.user_state_path("lpigd") / f"usage-{name}.sqlite"


class Ledger:
    """Any thread may use it, and several servers may share its file. Raises JobError if the file is unusable."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def charge(self, name: str, calls: int, quota: int) -> tuple[int, int]:
        """Charge as many of the calls as the quota allows, or refund a negative number. Returns that and the total."""
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO usage VALUES (?, 0)", (name,))
            (spent,) = database.execute("SELECT calls FROM usage WHERE name = ?", (name,)).fetchone()
            charged = max(-spent, min(calls, max(0, quota - spent)))
            database.execute("UPDATE usage SET calls = ? WHERE name = ?", (spent + charged, name))
        return charged, spent + charged

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.touch(mode=0o600)
            with contextlib.closing(sqlite3.connect(self.path)) as database, database:
                database.execute("BEGIN IMMEDIATE")
                database.execute("CREATE TABLE IF NOT EXISTS usage (name TEXT PRIMARY KEY, calls INTEGER NOT NULL)")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise JobError(
                f"The calls charged to quotas cannot be recorded in {self.path}: {error}. "
                "Make room there, or name another file with --usage."
            ) from None
