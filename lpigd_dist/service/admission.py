"""The server's side of the wire: batches are checked and completed, and replies stripped of what is the host's."""

import hashlib
import itertools
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array, Calls, Indices, Replies
from lpigd_dist.errors import JobError
from lpigd_dist.job.job import Hosted
from lpigd_dist.service.description import UNLIMITED, BatchLimits, Description
from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.solver.problem import Parameter

# Room for a trajectory of two million steps with one signal.
LIMITS = BatchLimits(batch_bytes=32 << 20)
# Numbers in one Reply: 256 KiB, so that even a slow link takes one long before its client counts as stalled.
REPLY_NUMBERS = 1 << 15

# The oracle's own words may hold paths, source code and fixed parameters, so the client gets these instead.
PUBLIC_FAILURES = {
    "error": (pb.STATUS_ERROR, "The oracle failed"),
    "invalid": (pb.STATUS_INVALID, "The oracle returned the wrong shape, or a value that is not finite"),
    "busy": (pb.STATUS_BUSY, "The oracle asks to be called later"),
    "crash": (pb.STATUS_CRASH, "The oracle's process died"),
    "timeout": (pb.STATUS_TIMEOUT, "The call was killed at its timeout"),
    "skipped": (pb.STATUS_SKIPPED, "Not run; send it again"),
}


class Malformed(Exception):
    """A batch breaks the protocol. The message is for the client."""


@dataclass(frozen=True)
class Request:
    """A batch in the oracle's own order, fixed parameters included."""

    calls: Calls
    columns: Indices  # the place in theta of each of the batch's parameters
    refused: dict[int, str]  # the calls that are out of range, and why
    timeout: float  # the client's, for each call


class Admission:
    """All that passes between clients and the hosted job."""

    def __init__(self, hosted: Hosted, capacity: int, heartbeat_seconds: float) -> None:
        oracle = hosted.oracle
        public = tuple(replace(p, format=oracle.formats.get(p.name)) for p in hosted.parameters if not p.fixed)
        if not public:
            raise JobError("Every parameter is fixed, so a client would have nothing to fit. Free at least one.")
        self._signature = oracle.signature
        self._starts = np.array([parameter.start for parameter in hosted.parameters])
        self._places = {p.name: place for place, p in enumerate(hosted.parameters) if not p.fixed}
        self._theta_ranges = np.array([_with_rounding(parameter) for parameter in public])
        self.description = Description(
            signature=replace(oracle.signature, parameters=tuple(self._places)),
            parameters=public,
            limits=hosted.limits,
            fingerprint=_fingerprint(hosted),
            capacity=capacity,
            batch_limits=LIMITS,
            instance=secrets.token_hex(8),
            heartbeat_seconds=heartbeat_seconds,
        )

    def decode(self, batch: pb.Batch) -> Request:
        public = self.description.signature
        count = len(batch.theta_index)
        if not 1 <= count <= LIMITS.batch_calls:
            raise Malformed(f"theta_index has {count} calls, but a batch holds from 1 to {LIMITS.batch_calls}")
        theta_index = np.array(batch.theta_index, dtype=np.intp)
        rows = len(batch.thetas) // len(public.parameters)
        if not theta_index.max() < rows <= count:
            raise Malformed(f"thetas has {rows} rows: too few for theta_index, or more than there are calls")
        lines = np.array(batch.lines, dtype=np.intp)
        if len(lines) != (count if public.along else 0) or not lines.all():
            raise Malformed("lines needs a count above 0 for each call that is a trajectory, and no other")
        if (lines.sum() or count) * public.width > LIMITS.batch_values:
            raise Malformed(f"the batch asks for more than the limit of {LIMITS.batch_values} values")
        x = _by_name("x", batch.x, count, batch.inputs, public.inputs)
        given = _by_name("thetas", batch.thetas, rows, batch.parameters, public.parameters)
        along = _by_name("along_values", batch.along_values, lines.sum(), batch.along, public.along)
        thetas = np.tile(self._starts, (rows, 1))
        thetas[:, list(self._places.values())] = given
        trajectories = tuple(np.split(along, np.cumsum(lines)[:-1])) if public.along else None
        calls = Calls(x, thetas, theta_index, trajectories, batch.repeat)
        columns = np.array([self._places[name] for name in batch.parameters])
        timeout = batch.timeout if batch.timeout > 0 else np.inf
        return Request(calls, columns, self._out_of_range(calls, given, along), timeout)

    def encode(self, request: Request, span: range, replies: Replies, note: str) -> Iterator[pb.Reply]:
        """The replies to the calls in `span`, as messages of bounded size. `note` follows each failure's text."""
        statuses, messages = np.full(len(span), pb.STATUS_OK), []
        for call, failure in sorted(replies.failures.items()):
            statuses[call], text = PUBLIC_FAILURES[failure.kind]
            if span[call] in request.refused:
                statuses[call], text = pb.STATUS_OUT_OF_RANGE, request.refused[span[call]]
            messages.append(f"{text}{note}.")
        answered = statuses == pb.STATUS_OK
        along = request.calls.along
        lines = answered if along is None else np.repeat(answered, list(map(len, along[span.start : span.stop])))
        values, jacobians = replies.values[lines], np.empty(0)
        reply = pb.Reply(statuses=statuses.tolist(), messages=messages)
        if self._signature.kind == "gradient":
            values = values[:, request.columns]
        elif replies.jacobians is not None:
            jacobians = replies.jacobians[lines][..., request.columns]
            reply.jacobian_calls.extend((span.start + np.flatnonzero(answered)).tolist())
        for name, numbers in (("values", values.ravel()), ("jacobians", jacobians.ravel())):
            for start in range(0, len(numbers), REPLY_NUMBERS):
                chunk = numbers[start : start + REPLY_NUMBERS]
                if len(reply.values) + len(reply.jacobians) + len(chunk) > REPLY_NUMBERS:
                    yield reply
                    reply = pb.Reply()
                getattr(reply, name).extend(chunk.tolist())
        reply.last = span.stop == len(request.calls)
        yield reply

    def _out_of_range(self, calls: Calls, thetas: Array, along: Array) -> dict[int, str]:
        public = self.description.signature
        refused: dict[int, str] = {}
        for row, why in _outside(thetas, public.parameters, self._theta_ranges):
            refused.update(dict.fromkeys(np.flatnonzero(calls.theta_index == row).tolist(), why))
        refused.update(_outside(calls.x, public.inputs, self._ranges(public.inputs)))
        if public.along:
            # A trajectory is judged by its extremes, which carry any NaN.
            for extreme in (np.minimum, np.maximum):
                refused.update(
                    _outside(extreme.reduceat(along, calls.offsets[:-1]), public.along, self._ranges(public.along))
                )
        for name, labels in public.categories.items():
            unknown = ~np.isin(calls.x[:, public.inputs.index(name)], np.arange(len(labels)))
            why = f"{name!r} must be the index of a category, from 0 to {len(labels) - 1}"
            refused.update(dict.fromkeys(np.flatnonzero(unknown).tolist(), why))
        return refused

    def _ranges(self, names: Sequence[str]) -> Array:
        return np.array([self.description.limits.get(name, UNLIMITED) for name in names]).reshape(-1, 2)


def runs(request: Request) -> Iterator[tuple[bool, range]]:
    """The batch as runs of calls, each with whether it is refused."""
    if not request.refused:
        yield False, range(len(request.calls))
        return
    for refused, group in itertools.groupby(range(len(request.calls)), request.refused.__contains__):
        calls = list(group)
        yield refused, range(calls[0], calls[-1] + 1)


def _by_name(field: str, numbers: Sequence[float], rows: int, given: Sequence[str], wanted: tuple[str, ...]) -> Array:
    """A flattened table, with its columns in the wanted order."""
    places = {name: place for place, name in enumerate(given)} if len(given) == len(wanted) else None
    if places is None or places.keys() != set(wanted):
        # The same words for a fixed parameter as for one that does not exist.
        raise Malformed(f"the columns of {field} must be named with each of the Description's {len(wanted)} names once")
    if len(numbers) != rows * len(wanted):
        raise Malformed(f"{field} has {len(numbers)} numbers, but needs {rows} rows of {len(wanted)}")
    table = np.array(numbers, dtype=float).reshape(rows, len(wanted))
    return table.take([places[name] for name in wanted], axis=1)


def _outside(table: Array, names: Sequence[str], ranges: Array) -> Iterator[tuple[int, str]]:
    inside = np.isfinite(table) & (ranges[:, 0] <= table) & (table <= ranges[:, 1])
    for row in np.flatnonzero(~inside.all(axis=1)).tolist():
        column = int(inside[row].argmin())
        low, high = ranges[column]
        yield (
            row,
            f"{names[column]!r} is {table[row, column]}, but the server allows finite values from {low} to {high}",
        )


def _with_rounding(parameter: Parameter) -> tuple[float, float]:
    """A bound that the oracle sees rounded outwards is allowed as the client would round it, too."""
    low, high = (float(format(end, parameter.format or "")) for end in (parameter.min, parameter.max))
    return min(low, parameter.min), max(high, parameter.max)


def _fingerprint(hosted: Hosted) -> str:
    """Covers the fixed values. Testing a guess of them takes the model's own files, and a slow hash for each guess."""
    fixed = repr([(parameter.name, float(parameter.start)) for parameter in hosted.parameters if parameter.fixed])
    return hashlib.scrypt(
        fixed.encode(), salt=hosted.oracle.fingerprint().encode(), n=1 << 14, r=8, p=1, dklen=32
    ).hex()
