"""Whether calls disturb each other when they run at the same time, by whatever means."""

import time
from collections.abc import Generator, Sequence

import numpy as np

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.oracles.interference import INTERFERENCE, REMEDY, Interference
from lpigd_dist.rounds import Rounds
from lpigd_dist.solver.problem import Parameter
from lpigd_dist.workers.inline import InlineBackend

# The second call's parameters are this share of their size from the start, so that a mix of the two calls shows.
APART = 0.05
# A call is disturbed if it moves this share of the way to the other's value, and this many times its own scatter.
DISTURBED, CLEAR = 0.1, 10.0
# How long a second worker's set-up is waited for.
JOIN_SECONDS = 30.0


def check_interference(rounds: Rounds, parameters: Sequence[Parameter], x: Array, along: Array | None) -> None:
    """Make two calls one after the other and then together. Raises Interference if that changes their values."""
    if not _has_two_workers(rounds):
        return
    thetas = np.array([[each.start for each in parameters], [_moved(each) for each in parameters]])
    pair = Calls(np.array([x, x]), thetas, np.arange(2), None if along is None else (along, along), repeat=1)
    if rounds.drive(_is_disturbed(pair)):
        raise Interference(
            f"{INTERFERENCE}: two calls repeat their values one at a time, and give others side by side. "
            f"They may use the same file. {REMEDY}"
        )


def _has_two_workers(rounds: Rounds) -> bool:
    backend, deadline = rounds.backend, time.monotonic() + JOIN_SECONDS
    if isinstance(backend, InlineBackend):  # its width is only for planning
        return False
    while len(backend.workers()) < min(2, backend.width()) and time.monotonic() < deadline:
        backend.wait(1.0)
    return len(backend.workers()) > 1


def _moved(parameter: Parameter) -> float:
    if parameter.fixed:
        return parameter.start
    room = max(parameter.max - parameter.start, parameter.min - parameter.start, key=abs)
    return parameter.start + float(np.copysign(min(APART * (abs(parameter.start) or 1.0), abs(room) / 2), room))


def _is_disturbed(pair: Calls) -> Generator[Calls, Replies, bool]:
    """It must happen twice, since a random oracle may seem disturbed once."""
    alone, together = [], []
    for _ in range(2):
        alone.append(np.array([(yield pair.take(np.array([0]))).values, (yield pair.take(np.array([1]))).values]))
        together.append((yield pair).values.reshape(alone[0].shape))
        gap, scatter = np.abs(alone[0][0] - alone[0][1]).max(), np.abs(alone[-1] - alone[0]).max()
        shift = min(np.abs(each - alone[0]).max() for each in together)
        if not shift > max(DISTURBED * gap, CLEAR * scatter) > 0:  # also when a call failed, whose values are NaN
            return False
    return True
