"""What passes between the solver and the workers: calls one way, replies the other."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_Question = TypeVar("_Question")
_Answer = TypeVar("_Answer")
_Outcome = TypeVar("_Outcome")


@dataclass(frozen=True)
class Calls:
    """k calls that can run at the same time: a round, or a batch cut from one."""

    x: Array  # (k, d); a category is its index
    thetas: Array  # (m, p), distinct, in natural units, fixed parameters included
    theta_index: Indices  # (k,), into thetas
    along: tuple[Array, ...] | None = None  # trajectories: a (lines, 1 + signals) array for each call
    repeat: int = 0  # above 0, a deliberate repeat that must be run although the same call has an answer
    needs_all: bool = False  # one lasting failure makes the round useless, so the rest may be skipped
    reason: str = ""  # why the solver wants them, for the progress display and the log

    def __len__(self) -> int:
        return len(self.x)

    @property
    def offsets(self) -> Indices:
        """(k + 1,): call i owns lines offsets[i]:offsets[i + 1] of the replies."""
        if self.along is None:
            return np.arange(len(self) + 1)
        return np.cumsum([0, *map(len, self.along)])

    def take(self, indices: Indices) -> "Calls":
        """These calls alone, with only the thetas that they use."""
        used, theta_index = np.unique(self.theta_index[indices], return_inverse=True)
        along = None if self.along is None else tuple(self.along[i] for i in indices)
        return Calls(self.x[indices], self.thetas[used], theta_index, along, self.repeat, self.needs_all, self.reason)


@dataclass(frozen=True)
class Failure:
    """Why a call has no value.

    error: it raised or exited badly. invalid: the wrong shape, or not finite. busy: it asks to wait and retry.
    crash: its worker died. timeout: it was killed. skipped: never run, as another call of a `needs_all` round failed.
    """

    kind: Literal["error", "invalid", "busy", "crash", "timeout", "skipped"]
    message: str  # for the user: the oracle's own traceback or error output, never ours


@dataclass(frozen=True)
class Replies:
    """The answers to some calls, in their order: one line a call, or one for each step of a trajectory."""

    values: Array  # (lines, q), or (k, p) from a gradient oracle; NaN in a failed call's lines
    jacobians: Array | None = None  # (lines, q, p) in natural units, from a simulator that has them
    failures: Mapping[int, Failure] = field(default_factory=dict)  # by the call's position


def drive(asks: Generator[_Question, _Answer, _Outcome], answer: Callable[[_Question], _Answer]) -> _Outcome:
    """Send a generator the answer to each thing that it yields, and return what it returns.

    An exception from `answer` passes through, and leaves the generator where it was.
    """
    answered: Any = None
    while True:
        try:
            asked = asks.send(answered)
        except StopIteration as end:
            return end.value
        answered = answer(asked)
