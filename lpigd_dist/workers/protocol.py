"""What a backend does: start a batch, report values or a death, cancel, and report its capacity."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from lpigd_dist.calls import Calls, Replies
from lpigd_dist.shards import ShardRunner


@dataclass(frozen=True)
class RunSettings:
    """The job's [run] table and the options that override it."""

    on: tuple[str, ...] = ("local",)  # several only for gRPC servers
    workers: int | None = None
    cpus: float = 1
    gpus: float = 0
    resources: dict[str, float] = field(default_factory=dict)  # Ray's custom resources, for each call
    duplicates: bool = True
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None


@dataclass(frozen=True)
class Finished:
    worker: str
    replies: Replies
    seconds: float  # spent in the oracle


@dataclass(frozen=True)
class Died:
    """The worker's batch is lost. The backend replaces the worker if it can."""

    worker: str
    reason: str
    blameless: bool = False  # a lost node or connection, which says nothing against the calls


class Backend(Protocol):
    """Built as `Backend(oracle, settings, log)`, where `log` is the file for the oracle's prints, or None."""

    @property
    def shards(self) -> ShardRunner:
        """Where work over rows runs."""

    def width(self) -> int:
        """The workers to plan for, those still starting included."""

    def workers(self) -> Sequence[str]:
        """Names of the workers that are set up now, busy or idle."""

    def start(self, worker: str, batch: Calls) -> None:
        """Give an idle worker a batch, without waiting."""

    def wait(self, timeout: float) -> Sequence[Finished | Died]:
        """Return when a batch ends, a worker joins or the time is up. Raises if no worker can ever be had."""

    def cancel(self, worker: str) -> None:
        """Stop the batch, let the oracle undo its set-up, and kill its process tree. No event follows for it."""

    def close(self) -> None:
        """Leave no process behind."""
