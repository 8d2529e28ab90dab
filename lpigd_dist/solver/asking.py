"""Generators that ask for rounds of calls, and how several of them share their rounds."""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import numpy as np

from lpigd_dist.calls import Calls, Replies

Outcome = TypeVar("Outcome")
Asking = Generator[Calls, Replies, Outcome]


def alongside(askings: Sequence[Asking[Outcome]]) -> Asking[list[Outcome]]:
    """Run them all in the same rounds. A failed call stops no other's calls."""
    outcomes: dict[int, Outcome] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(askings)))
    while replies:
        asked = {}
        for index, reply in replies.items():
            try:
                asked[index] = askings[index].send(reply)
            except StopIteration as end:
                outcomes[index] = end.value
        replies = dict(zip(asked, (yield from _together(list(asked.values()))), strict=True)) if asked else {}
    return [outcomes[index] for index in range(len(askings))]


def _together(rounds: list[Calls]) -> Asking[list[Replies]]:
    first_theta = np.cumsum([0, *(len(calls.thetas) for calls in rounds)])
    joined = Calls(
        np.vstack([calls.x for calls in rounds]),
        np.vstack([calls.thetas for calls in rounds]),
        np.concatenate([calls.theta_index + first for calls, first in zip(rounds, first_theta, strict=False)]),
        None if rounds[0].along is None else tuple(steps for calls in rounds for steps in calls.along or ()),
        reason=rounds[0].reason,
    )
    replies, parts, stop, offsets = (yield joined), [], 0, joined.offsets
    for calls in rounds:
        start, stop = stop, stop + len(calls)
        lines = slice(offsets[start], offsets[stop])
        failures = {call - start: failure for call, failure in replies.failures.items() if start <= call < stop}
        jacobians = None if replies.jacobians is None else replies.jacobians[lines]
        parts.append(Replies(replies.values[lines], jacobians, failures))
    return parts
