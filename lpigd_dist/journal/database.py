"""The journal: one SQLite file that holds every finished call and every accepted theta.

It must work on NFS, so it has one writer and a rollback log, never WAL or shared memory. No row is ever deleted.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lpigd_dist import system
from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies
from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.files import cannot_write, set_aside
from lpigd_dist.journal.arrays import SharedArrays, pack, pack_indices, unpack, unpack_indices
from lpigd_dist.journal.keys import KEY, Keys
from lpigd_dist.journal.schema import APPLICATION_ID, FORMAT, MIGRATIONS
from lpigd_dist.oracles.unlisted import Digests
from lpigd_dist.workers.gather import take_replies

FILE = "journal.sqlite"
LOCK_FILE = "journal.lock"


@dataclass(frozen=True)
class Sample:
    x: Array  # (d,)
    theta: Array  # (p,)
    along: Array | None  # (lines, 1 + signals)
    values: Array  # (lines, columns)

    @classmethod
    def of(cls, calls: Calls, replies: Replies, index: int) -> "Sample":
        values = take_replies(calls, replies, np.array([index])).values
        along = None if calls.along is None else calls.along[index]
        return cls(calls.x[index], calls.thetas[calls.theta_index[index]], along, values)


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
    earlier: int = 0  # the last batch that it was handed when it began

    @property
    def last_theta(self) -> Array | None:
        return self.start if self.end is None else self.end


@contextmanager
def open_journal(
    folder: Path, model_key: str, fresh: bool = False, former_key: str | None = None
) -> Iterator["Journal"]:
    """Take the folder for this run alone, and open its journal. `former_key` is what 0.2.0 called the model."""
    path = folder / FILE
    with _locked(folder):
        if fresh and path.exists():
            _set_aside_with_log(path)
        with _explained(path):
            database = sqlite3.connect(path, timeout=1)
        with closing(database):
            yield Journal(path, database, model_key, former_key)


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
            system.lock_file(lock.fileno())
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

    def __init__(self, path: Path, database: sqlite3.Connection, model_key: str, former_key: str | None = None) -> None:
        self.path = path
        self._database = database
        self._model_key = model_key
        self._arrays = SharedArrays(self._run)
        self._prepare()
        if former_key not in (None, model_key):
            self._run("UPDATE models SET key = ? WHERE key = ?", model_key, former_key)
            self._run("UPDATE fits SET model_key = ? WHERE model_key = ?", model_key, former_key)
        ((self._model,),) = self._run("SELECT max(id) FROM models WHERE key = ?", model_key)
        self.is_of_other_models = self._model is None and bool(self._run("SELECT 1 FROM samples LIMIT 1"))
        if self._model is None:
            self.begin_model()

    def _prepare(self) -> None:
        # Holding SQLite's own lock throughout saves several file operations in each commit.
        self._run("PRAGMA locking_mode = EXCLUSIVE")
        # The log's checksums stand in for the third flush that FULL would add.
        self._run("PRAGMA synchronous = NORMAL")
        # On macOS a plain flush stops at the drive's cache, which a power cut empties.
        self._run("PRAGMA fullfsync = ON")
        ((application, version),) = self._run("SELECT * FROM pragma_application_id, pragma_user_version")
        if not self._run("SELECT 1 FROM sqlite_master"):
            version = 0
        elif application != APPLICATION_ID:
            raise JobError(f"{self.path} is not a journal. Run with --fresh to set it aside.")
        elif version > FORMAT:
            raise JobError(
                f"{self.path} has format {version}, from a later release. "
                "Upgrade lpigd-dist, or run with --fresh to set it aside."
            )
        if version < FORMAT:
            script = f"BEGIN; {''.join(MIGRATIONS[version:])} PRAGMA user_version = {FORMAT}; COMMIT;"
            with _explained(self.path):
                self._database.executescript(script)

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

    def files(self) -> Digests:
        rows = self._run("SELECT name, digest FROM files WHERE model = ?", self._model)
        return {os.fsdecode(name): digest for name, digest in rows}

    def set_files(self, digests: Digests) -> None:
        for name, digest in digests.items():
            self._run("INSERT OR REPLACE INTO files VALUES (?,?,?)", self._model, os.fsencode(name), digest)

    def add_batch(self, keys: Keys, calls: Calls, replies: Replies) -> None:
        failures = [[int(position), each.kind, each.message] for position, each in replies.failures.items()]
        self._run(
            "INSERT INTO batches (model, keys, offsets, failures, columns, vals, jacobians, "
            "x, thetas, theta_index, along, repeat) VALUES (?,?,?,?,?,?,?,?,?,?,?,?)",
            self._model,
            keys.tobytes(),
            None if calls.along is None else pack(calls.offsets),
            json.dumps(failures) if failures else None,
            replies.values.shape[1],
            pack(replies.values),
            pack(replies.jacobians),
            pack(calls.x),
            pack_indices([self._arrays.add(theta) for theta in calls.thetas]),
            pack_indices(calls.theta_index) if len(calls.thetas) > 1 else None,
            None if calls.along is None else pack_indices([self._arrays.add(along) for along in calls.along]),
            calls.repeat,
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
        values = unpack(packed).reshape(-1, columns)
        replies = Replies(
            values,
            None if jacobians is None else unpack(jacobians).reshape(*values.shape, -1),
            {position: Failure(kind, message) for position, kind, message in json.loads(failures or "[]")},
        )
        along = None if offsets is None else tuple(np.empty((int(lines), 0)) for lines in np.diff(unpack(offsets)))
        count = len(along or values)
        return Calls(np.empty((count, 0)), np.empty((1, 0)), np.zeros(count, np.intp), along), replies

    @property
    def last_batch(self) -> int:
        return self._run("SELECT coalesce(max(id), 0) FROM batches")[0][0]

    def located_batches(self, last: int) -> list[int]:
        """The batches up to this one that have their calls' x and theta, the oldest first."""
        query = "SELECT id FROM batches WHERE model = ? AND id <= ? AND x IS NOT NULL ORDER BY id"
        return [batch for (batch,) in self._run(query, self._model, last)]

    def answered(self, batch: int) -> tuple[Calls, Replies]:
        """The calls of a located batch that have values, which may be none, with their replies."""
        outline, replies = self.batch(batch)
        query = "SELECT x, thetas, theta_index, along, repeat FROM batches WHERE id = ?"
        ((x, thetas, theta_index, along, repeat),) = self._run(query, batch)
        if along is not None:
            shapes = zip(unpack_indices(along).tolist(), np.diff(outline.offsets), strict=True)
            along = tuple(self._arrays.get(array).reshape(lines, -1) for array, lines in shapes)
        calls = Calls(
            unpack(x).reshape(len(outline), -1),
            np.array([self._arrays.get(array) for array in unpack_indices(thetas).tolist()]),
            outline.theta_index if theta_index is None else unpack_indices(theta_index),
            along,
            repeat,
        )
        if not replies.failures:
            return calls, replies
        kept = np.delete(np.arange(len(calls)), list(replies.failures))
        return calls.take(kept), take_replies(calls, replies, kept)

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
            *map(pack, (sample.x, sample.theta, sample.along)),
            len(sample.values),
            pack(sample.values),
        )

    def samples(self) -> Iterator[Sample]:
        """The newest first."""
        for (sample,) in self._run("SELECT id FROM samples WHERE model = ? ORDER BY id DESC", self._model):
            query = "SELECT x, theta, along, lines, vals FROM samples WHERE id = ?"
            ((x, theta, along, lines, values),) = self._run(query, sample)
            along = None if along is None else unpack(along).reshape(lines, -1)
            yield Sample(unpack(x), unpack(theta), along, unpack(values).reshape(lines, -1))

    def find_fit(self, key: str) -> Fit | None:
        found = self._run("SELECT id, width, calls FROM fits WHERE model_key = ? AND key = ?", self._model_key, key)
        return Fit(*found[0]) if found else None

    def add_fit(self, key: str, width: int) -> Fit:
        """It begins with every call so far."""
        statement = "INSERT INTO fits (model_key, key, width, earlier) VALUES (?,?,?,?)"
        self._run(statement, self._model_key, key, width, self.last_batch)
        ((fit,),) = self._run("SELECT last_insert_rowid()")
        return Fit(fit, width, 0)

    def set_calls(self, fit: Fit, calls: int) -> None:
        self._run("UPDATE fits SET calls = ? WHERE id = ?", calls, fit.id)

    def add_step(self, fit: Fit, theta: Array, tolerance: float, restart: bool = False) -> None:
        """A restart begins with every call so far."""
        statement = "INSERT INTO steps (fit, restart, tolerance, theta, earlier) VALUES (?,?,?,?,?)"
        self._run(statement, fit.id, restart, tolerance, pack(theta), self.last_batch if restart else None)

    def recorded_path(self, fit: Fit) -> RecordedPath:
        ((restart,),) = self._run("SELECT max(id) FROM steps WHERE fit = ? AND restart", fit.id)
        steps = self._run("SELECT id, tolerance FROM steps WHERE fit = ? AND id > ? ORDER BY id", fit.id, restart or 0)
        start, end = self._theta(restart), self._theta(steps[-1][0] if steps else None)
        table, row = ("fits", fit.id) if restart is None else ("steps", restart)
        ((earlier,),) = self._run(f"SELECT coalesce(earlier, 0) FROM {table} WHERE id = ?", row)
        return RecordedPath(start, end, tuple(tolerance for _, tolerance in steps), earlier)

    def earlier_paths(self, fit: Fit) -> list[tuple[Array, Array]]:
        """The first and last theta of each other fit of this model, as they stood when this one took its first step."""
        query = """SELECT min(id), max(id) FROM steps WHERE fit IN (SELECT id FROM fits WHERE model_key = ? AND id < ?)
            AND id < coalesce((SELECT min(id) FROM steps WHERE fit = ?), 1 << 62) GROUP BY fit ORDER BY max(id)"""
        ends = [tuple(map(self._theta, steps)) for steps in self._run(query, self._model_key, fit.id, fit.id)]
        return [(first, last) for first, last in ends if first is not None and last is not None]

    def add_result(self, fit: Fit, text: bytes, written_in: int = FORMAT) -> None:
        statement = "INSERT INTO results (digest, fit, model, format) VALUES (?,?,?,?)"
        self._run(statement, hashlib.sha256(text).digest(), fit.id, self._model, written_in)

    def result_format(self, fit: Fit, text: bytes, theta: Array) -> int | None:
        """The journal's format when this fit of this model wrote this result.json; None if it did not write it."""
        is_unnoted = self.has_samples and not self._run("SELECT 1 FROM results LIMIT 1")
        if is_unnoted and fit.id in self._nearest_fits(theta):
            self.add_result(fit, text, 1)
        query = "SELECT max(format) FROM results WHERE digest = ? AND fit = ? AND model = ?"
        return self._run(query, hashlib.sha256(text).digest(), fit.id, self._model)[0][0]

    def _nearest_fits(self, theta: Array) -> list[int]:
        """Format 1 kept no note of results, but a result lies next to the last theta that its fit accepted."""
        query = "SELECT fit, max(id) FROM steps WHERE fit IN (SELECT id FROM fits WHERE earlier IS NULL) GROUP BY fit"
        distances = {
            fit: np.sum(np.abs(last - theta) / (np.abs(last) + np.abs(theta) + np.finfo(float).tiny))
            for fit, step in self._run(query)
            if (last := self._theta(step)) is not None and len(last) == len(theta)
        }
        return [fit for fit, distance in distances.items() if distance == min(distances.values())]

    def _theta(self, step: int | None) -> Array | None:
        return next((unpack(theta) for (theta,) in self._run("SELECT theta FROM steps WHERE id = ?", step)), None)
