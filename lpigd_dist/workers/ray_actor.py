"""What runs in a Ray actor: it holds a call's resources, and minds one worker process and some shards.

The oracle runs in that process and not in the actor, so a crash or a timeout costs a new process rather than a new
actor, and the oracle's last prints survive it. Its methods run on several threads.
"""

import contextlib
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from multiprocessing.connection import wait
from pathlib import Path

from lpigd_dist.calls import Replies
from lpigd_dist.errors import JobError, LpigdError
from lpigd_dist.oracles.protocol import Oracle
from lpigd_dist.workers.machine import available_cpus
from lpigd_dist.workers.process import Crashed, WorkerProcess, pack
from lpigd_dist.workers.ray_node import HOME_VARIABLE
from lpigd_dist.workers.ray_shards import ShardHolder

THREADS = 5  # `live`, a batch, its interruption, a look at the prints, and shards
# The files go to each worker in one piece, through memory.
LARGEST_SHIPMENT = 2**30
# Of an oracle that prints more between two reports, the middle is left out.
LARGEST_PRINTS = 2**24


@dataclass(frozen=True)
class Assignment:
    """What each actor is told, small enough to send to all."""

    packed: bytes
    cpus: float
    folder: Path | None
    stamps: Mapping[Path, tuple[int, int]]  # each file's size and time, by its path below the folder
    working_folder: Path
    import_paths: tuple[str, ...]

    @classmethod
    def of(cls, oracle: Oracle, cpus: float) -> "Assignment":
        folder, files = oracle.files()
        stamps = {file.relative_to(folder): _stamp(file) for file in files} if folder else {}
        return cls(pack(oracle), cpus, folder, stamps, Path.cwd(), tuple(map(str, sys.path)))

    def is_on_disk(self) -> bool:
        """Whether this machine sees the very files that the coordinator does."""
        with contextlib.suppress(OSError):
            folder = self.folder
            return folder is None or all(_stamp(folder / name) == stamp for name, stamp in self.stamps.items())
        return False

    def shipment(self) -> dict[Path, bytes]:
        assert self.folder
        if (size := sum(size for size, _ in self.stamps.values())) > LARGEST_SHIPMENT:
            raise JobError(
                f"the oracle's files in {self.folder} take {size / 2**30:.1f} GiB, and at most "
                f"{LARGEST_SHIPMENT / 2**30:g} GiB is sent to a Ray node. Put that folder on a disk that all share."
            )
        try:
            return {name: (self.folder / name).read_bytes() for name in self.stamps}
        except OSError as error:
            raise JobError(f"the oracle's files could not be read for sending to a Ray node: {error}") from None


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def release() -> str | None:
    with contextlib.suppress(PackageNotFoundError):
        return version("lpigd-dist")
    return None


@dataclass(frozen=True)
class Arrival:
    """Where an actor was placed."""

    node: str
    cpus: int  # that the machine really has for us, whatever its Ray declares
    release: str | None
    needs_files: bool


@dataclass(frozen=True)
class Report:
    """An actor's answer to anything, with what the oracle has printed since the last."""

    prints: bytes
    answer: tuple[Replies, float] | None = None
    error: LpigdError | None = None
    blameless: bool = False


class Actor(ShardHolder):
    def __init__(self) -> None:
        from ray._private.worker import global_worker

        super().__init__()
        assert global_worker.node
        # In the node's own folder, so that what a killed actor leaves goes when that does.
        self._scratch = Path(tempfile.mkdtemp(prefix="lpigd-worker-", dir=global_worker.node.get_session_dir_path()))
        home = os.environ.get(HOME_VARIABLE)
        self._environment = {"HOME": home} if home else {}
        self._log = self._scratch / "oracle.log"
        self._log.touch()
        self._prints = self._log.open("rb", buffering=0)
        self._shipped: Path | None = None
        self._process: WorkerProcess | None = None
        self._generation = 0
        self._lock = threading.Lock()
        self._turn = threading.Lock()  # held while talking to the process

    def live(self) -> None:
        """Never returns, so that the coordinator hears at once of this actor's death, also while it is idle."""
        threading.Event().wait()

    def arrive(self, assignment: Assignment) -> Arrival:
        import ray

        self._assignment = assignment
        with contextlib.suppress(OSError):
            os.chdir(assignment.working_folder)
        sys.path.extend(path for path in assignment.import_paths if path not in sys.path)
        node = ray.get_runtime_context().get_node_id()
        return Arrival(node, available_cpus(), release(), not assignment.is_on_disk())

    def set_up(self, generation: int, files: Mapping[Path, bytes] | None) -> Report:
        """Start a worker process in place of the last. `generation` names it for `interrupt`."""
        with self._turn:
            if self._process:
                self._process.close()
            if files is not None:
                self._unpack(files)
            job = self._assignment
            process = WorkerProcess(
                job.packed, job.cpus, self._log, self._shipped, shielded=True, environment=self._environment
            )
            with self._lock:
                self._process, self._generation = process, generation
            try:
                process.set_up()
            except LpigdError as error:
                process.close()
                return Report(self.prints(), error=error)
            return Report(self.prints())

    def evaluate(self, batch: bytes) -> bytes:
        """Calls in and a Report out, both pickled, since Ray passes bytes the fastest."""
        with self._turn:
            assert self._process
            died_idle = bool(wait([self._process.fileno()], 0))
            try:
                answer = self._process.evaluate(pickle.loads(batch))
            except Crashed as crash:
                return pickle.dumps(Report(self.prints(), error=crash, blameless=died_idle))
            return pickle.dumps(Report(self.prints(), answer))

    def interrupt(self, generation: int) -> None:
        """Kill that worker process. Messages can overtake each other, so it may have been replaced already."""
        with self._lock:
            if self._process and generation == self._generation:
                self._process.kill()

    def prints(self) -> bytes:
        with self._lock:
            unread = os.fstat(self._prints.fileno()).st_size - self._prints.tell()
            if unread <= LARGEST_PRINTS:
                return self._prints.read(unread) if unread > 0 else b""
            head = self._prints.read(LARGEST_PRINTS // 2)
            self._prints.seek(unread - LARGEST_PRINTS, os.SEEK_CUR)
            gap = f"\n[{unread - LARGEST_PRINTS:,} bytes left out]\n".encode()
            return head + gap + self._prints.read(LARGEST_PRINTS // 2)

    def close(self) -> bytes:
        """End the worker process, in good order if it is idle, and return its last prints."""
        while not self._turn.acquire(timeout=0.05):
            self.interrupt(self._generation)
        if self._process:
            self._process.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        return self.prints()

    def _unpack(self, files: Mapping[Path, bytes]) -> None:
        self._shipped = self._scratch / "job"
        for name, content in files.items():
            (self._shipped / name).parent.mkdir(parents=True, exist_ok=True)
            (self._shipped / name).write_bytes(content)
