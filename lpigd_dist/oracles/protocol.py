"""The one interface between an oracle and the workers that call it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from lpigd_dist.calls import Array, Calls, Failure, Replies

Evaluate = Callable[[Calls], Replies]

# Environment variables that no oracle may see.
SECRETS = ("LPIGD_TOKEN", "RAY_AUTH_TOKEN")


class CallFailed(Exception):
    """One call has no value."""

    def __init__(self, kind: Literal["error", "invalid", "busy"], message: str) -> None:
        super().__init__(message)
        self.kind = kind
        self.failure = Failure(kind, message)


@dataclass(frozen=True)
class Signature:
    """The names of what goes into a call and comes out, in the job's order."""

    kind: Literal["simulator", "gradient"]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # empty for a gradient oracle
    parameters: tuple[str, ...]
    along: tuple[str, ...] = ()  # trajectories: the `along` column, then the signals or the `observable` column
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # A long table's labels by their codes. They change no call's meaning, so they are no part of a fingerprint.
    labels: Mapping[float, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def of_one_label(self) -> "Signature":
        """The call as the simulator itself sees it, which is without the `observable` column."""
        return replace(self, along=self.along[:-1], labels={}) if self.labels else self

    @property
    def width(self) -> int:
        """Numbers in one line of a reply."""
        return len(self.outputs if self.kind == "simulator" else self.parameters)

    def by_name(self, x: Array, theta: Array, along: Array | None) -> dict[str, Any]:
        """One call's values: a number, a category's text, or a list for a trajectory's column."""
        values = dict(zip(self.inputs + self.parameters, x.tolist() + theta.tolist(), strict=True))
        values.update({name: texts[int(values[name])] for name, texts in self.categories.items()})
        return values if along is None else values | dict(zip(self.along, along.T.tolist(), strict=True))


class Oracle(Protocol):
    """A recipe that cloudpickle carries to each worker."""

    @property
    def signature(self) -> Signature: ...

    @property
    def formats(self) -> Mapping[str, str]:
        """Format specs of the parameters that the oracle sees rounded."""

    def fingerprint(self) -> str:
        """Changes whenever the oracle's answers may."""

    def files(self) -> tuple[Path | None, tuple[Path, ...]]:
        """A folder, and the files below it that a worker without our disk needs."""

    def open(self, folder: Path | None = None) -> AbstractContextManager[Evaluate]:
        """Set up once in a worker, reading `files` from `folder` if they were shipped there.

        A failed set-up raises JobError or OracleError. `Evaluate` reports failures in its replies and never raises.
        """


def former_fingerprint(oracle: Oracle) -> str:
    """What 0.2.0 stored for this oracle, if its values are the same and only its fingerprint has changed."""
    return getattr(oracle, "former_fingerprint", None) or oracle.fingerprint()
