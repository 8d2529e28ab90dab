"""The journal: one SQLite file that holds every finished call and every accepted theta.

It must work on NFS, so it has one writer and a rollback log, never WAL or shared memory. No row is ever deleted.
"""

import fcntl
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies
from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.files import cannot_write, set_aside
from lpigd_dist.journal.keys import KEY, Keys

FORMAT = 1
FILE = "journal.sqlite"
LOCK_FILE = "journal.lock"
APPLICATION_ID = int.from_bytes(b"LPGD", "big")

# Numbers are little-endian doubles in row-major order.
SCHEMA = f"""
BEGIN;
CREATE TABLE models (                  -- a key comes again when a spot-check finds a change
    id INTEGER PRIMARY KEY, key TEXT NOT NULL
);
CREATE TABLE batches (
    id INTEGER PRIMARY KEY, model INTEGER NOT NULL, keys BLOB NOT NULL,
    offsets BLOB,                      -- trajectories: where each call's lines begin
    failures TEXT,                     -- JSON: [position, kind, message] for each
    retry INTEGER NOT NULL DEFAULT 0,  -- 1: the failures are no longer replayed
    columns INTEGER NOT NULL, vals BLOB NOT NULL, jacobians BLOB
);
CREATE TABLE samples (                 -- a few calls in full, for the spot-check
    id INTEGER PRIMARY KEY, model INTEGER NOT NULL,
    x BLOB NOT NULL, theta BLOB NOT NULL, along BLOB, lines INTEGER NOT NULL, vals BLOB NOT NULL
);
CREATE TABLE fits (
    id INTEGER PRIMARY KEY, model_key TEXT NOT NULL, key TEXT NOT NULL, width INTEGER NOT NULL,
    calls INTEGER NOT NULL DEFAULT 0   -- started, over all its runs
);
CREATE TABLE steps (
    id INTEGER PRIMARY KEY, fit INTEGER NOT NULL,
    restart INTEGER NOT NULL,          -- 1: the solver began again here
    tolerance REAL NOT NULL,           -- what it was working to when it came here
    theta BLOB NOT NULL
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class Sample:
    x: Array  # (d,)
    theta: Array  # (p,)
    along: Array | None  # (lines, 1 + signals)
    values: Array  # (lines, columns)


@dataclass(frozen=True)
class Fit:
    """One fingerprint, data set, table of parameters and method, over any number of runs."""

    id: int
    width: int
    calls: int  # started by earlier runs


@dataclass(frozen=True)
class RecordedPath:
    start: Array | None  # where the solver last began; None for the job's own starts
    end: Array | None  # the last theta that it accepted since; None if there is none
    tolerances: tuple[float, ...]  # for each theta that it accepted since, the tolerance that led there


@contextmanager
def open_journal(folder: Path, model_key: str, fresh: bool = False) -> Iterator["Journal"]:
    """Take the folder for this run alone, and open its journal."""
    path = folder / FILE
    with _locked(folder):
        if fresh and path.exists():
            _set_aside_with_log(path)
        with _explained(path):
            database = sqlite3.connect(path, timeout=1)
        with closing(database):
            yield Journal(path, database, model_key)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The kernel drops this lock when the process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK_FILE).open("ab")
    except OSError as error:
        raise JobError(f"Cannot use {folder} as the output folder: {error.strerror}. Choose another.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(
                f"Another fit is running in {folder} and holds its journal's lock. "
                "Wait for it, or give this fit another output folder."
            ) from None
        except OSError as error:
            raise JobError(f"Cannot lock {folder}: {error.strerror}. Choose a file system that has locks.") from None
        yield


def _set_aside_with_log(path: Path) -> None:
    """After a kill the rollback log is part of the database, and SQLite finds it by name."""
    log, kept = Path(f"{path}-journal"), set_aside(path)
    if log.exists():
        log.rename(f"{kept}-journal")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise _explain(path, error) from None


def _explain(path: Path, error: sqlite3.DatabaseError) -> JobError | WorkerError:
    name = getattr(error, "sqlite_errorname", "")  # Python's own errors have none, as for text that is not UTF-8
    if name.startswith("SQLITE_BUSY"):
        return JobError(f"Another program has locked {path}. Close it, and run again.")
    if name and isinstance(error, sqlite3.OperationalError):
        return cannot_write(path, error)
    return JobError(f"{path} is damaged or is not a journal ({error}). Run with --fresh to set it aside.")


class Journal:
    """The records of one model. Those of other models stay in the file, unread."""

    def __init__(self, path: Path, database: sqlite3.Connection, model_key: str) -> None:
        self.path = path
        self._database = database
        self._model_key = model_key
        self._prepare()
        ((self._model,),) = self._run("SELECT max(id) FROM models WHERE key = ?", model_key)
        self.is_of_other_models = self._model is None and bool(self._run("SELECT 1 FROM samples LIMIT 1"))
        if self._model is None:
            self.begin_model()

    def _prepare(self) -> None:
        # Holding SQLite's own lock throughout saves several file operations in each commit.
        self._run("PRAGMA locking_mode = EXCLUSIVE")
        # The log's checksums stand in for the third flush that FULL would add.
        self._run("PRAGMA synchronous = NORMAL")
        ((application, version),) = self._run("SELECT * FROM pragma_application_id, pragma_user_version")
        if not self._run("SELECT 1 FROM sqlite_master"):
            with _explained(self.path):
                self._database.executescript(SCHEMA)
        elif application != APPLICATION_ID:
            raise JobError(f"{self.path} is not a journal. Run with --fresh to set it aside.")
        elif version > FORMAT:
            raise JobError(
                f"{self.path} has format {version}, from a later release. "
                "Upgrade lpigd-dist, or run with --fresh to set it aside."
            )

    def _run(self, statement: str, *values: object) -> list[Any]:
        with _explained(self.path):
            return self._database.execute(statement, values).fetchall()

    def commit(self) -> None:
        with _explained(self.path):
            self._database.commit()

    @property
    def has_samples(self) -> bool:
        return bool(self._run("SELECT 1 FROM samples WHERE model = ? LIMIT 1", self._model))

    def begin_model(self) -> None:
        """From here on, read and write calls apart from all earlier ones."""
        self._run("INSERT INTO models (key) VALUES (?)", self._model_key)
        ((self._model,),) = self._run("SELECT last_insert_rowid()")

    def add_batch(self, keys: Keys, calls: Calls, replies: Replies) -> None:
        failures = [[int(position), each.kind, each.message] for position, each in replies.failures.items()]
        self._run(
            "INSERT INTO batches (model, keys, offsets, failures, columns, vals, jacobians) VALUES (?,?,?,?,?,?,?)",
            self._model,
            keys.tobytes(),
            None if calls.along is None else _pack(calls.offsets),
            json.dumps(failures) if failures else None,
            replies.values.shape[1],
            _pack(replies.values),
            _pack(replies.jacobians),
        )

    def batch_keys(self) -> Iterator[tuple[int, Keys, Indices]]:
        """Each batch in the order of writing: its id, and the keys and positions of the calls to replay."""
        query = "SELECT id, keys, CASE WHEN retry THEN failures END FROM batches WHERE model = ? ORDER BY id"
        for batch, packed, retried in self._run(query, self._model):
            keys = np.frombuffer(packed, KEY)
            positions = np.arange(len(keys))
            if retried:
                positions = np.delete(positions, [position for position, _, _ in json.loads(retried)])
            yield batch, keys[positions], positions

    def batch(self, batch: int) -> tuple[Calls, Replies]:
        """A batch's replies, and calls that have no numbers but own the same lines."""
        query = "SELECT offsets, failures, columns, vals, jacobians FROM batches WHERE id = ?"
        ((offsets, failures, columns, packed, jacobians),) = self._run(query, batch)
        values = _unpack(packed).reshape(-1, columns)
        replies = Replies(
            values,
            None if jacobians is None else _unpack(jacobians).reshape(*values.shape, -1),
            {position: Failure(kind, message) for position, kind, message in json.loads(failures or "[]")},
        )
        along = None if offsets is None else tuple(np.empty((int(lines), 0)) for lines in np.diff(_unpack(offsets)))
        count = len(along or values)
        return Calls(np.empty((count, 0)), np.empty((1, 0)), np.zeros(count, np.intp), along), replies

    def failed_batches(self) -> list[int]:
        query = "SELECT id FROM batches WHERE model = ? AND failures IS NOT NULL"
        return [batch for (batch,) in self._run(query, self._model)]

    def retry_failures(self, batches: Sequence[int]) -> None:
        for batch in batches:
            self._run("UPDATE batches SET retry = 1 WHERE id = ?", batch)

    def add_sample(self, sample: Sample) -> None:
        self._run(
            "INSERT INTO samples (model, x, theta, along, lines, vals) VALUES (?,?,?,?,?,?)",
            self._model,
            *map(_pack, (sample.x, sample.theta, sample.along)),
            len(sample.values),
            _pack(sample.values),
        )

    def samples(self) -> Iterator[Sample]:
        """The newest first."""
        for (sample,) in self._run("SELECT id FROM samples WHERE model = ? ORDER BY id DESC", self._model):
            query = "SELECT x, theta, along, lines, vals FROM samples WHERE id = ?"
            ((x, theta, along, lines, values),) = self._run(query, sample)
            along = None if along is None else _unpack(along).reshape(lines, -1)
            yield Sample(_unpack(x), _unpack(theta), along, _unpack(values).reshape(lines, -1))

    def find_fit(self, key: str) -> Fit | None:
        found = self._run("SELECT id, width, calls FROM fits WHERE model_key = ? AND key = ?", self._model_key, key)
        return Fit(*found[0]) if found else None

    def add_fit(self, key: str, width: int) -> Fit:
        self._run("INSERT INTO fits (model_key, key, width) VALUES (?,?,?)", self._model_key, key, width)
        ((fit,),) = self._run("SELECT last_insert_rowid()")
        return Fit(fit, width, 0)

    def set_calls(self, fit: Fit, calls: int) -> None:
        self._run("UPDATE fits SET calls = ? WHERE id = ?", calls, fit.id)

    def add_step(self, fit: Fit, theta: Array, tolerance: float, restart: bool = False) -> None:
        statement = "INSERT INTO steps (fit, restart, tolerance, theta) VALUES (?,?,?,?)"
        self._run(statement, fit.id, restart, tolerance, _pack(theta))

    def recorded_path(self, fit: Fit) -> RecordedPath:
        ((restart,),) = self._run("SELECT max(id) FROM steps WHERE fit = ? AND restart", fit.id)
        steps = self._run("SELECT id, tolerance FROM steps WHERE fit = ? AND id > ? ORDER BY id", fit.id, restart or 0)
        start, end = self._theta(restart), self._theta(steps[-1][0] if steps else None)
        return RecordedPath(start, end, tuple(tolerance for _, tolerance in steps))

    def _theta(self, step: int | None) -> Array | None:
        return next((_unpack(theta) for (theta,) in self._run("SELECT theta FROM steps WHERE id = ?", step)), None)


def _pack(array: np.ndarray | None) -> bytes | None:
    return None if array is None else np.asarray(array, "<f8").tobytes()


def _unpack(packed: bytes) -> Array:
    return np.frombuffer(packed, "<f8").astype(float)
