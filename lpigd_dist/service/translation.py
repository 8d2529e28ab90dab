"""The client's side of the wire: a job's calls become batches by name, and replies come back in the job's order."""

from collections.abc import Iterator, Sequence

import numpy as np

from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies
from lpigd_dist.errors import JobError
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.service.description import Description
from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.service.survey import printable

FAILURE_KINDS = {
    pb.STATUS_INVALID: "invalid",
    pb.STATUS_BUSY: "busy",
    pb.STATUS_CRASH: "crash",
    pb.STATUS_TIMEOUT: "timeout",
    pb.STATUS_SKIPPED: "skipped",
}  # any other status, one from a later release too, is an error
# Generous room for the tags, lengths and indices around the numbers: once for a batch, and for each call.
BATCH_FRAMING_BYTES, CALL_FRAMING_BYTES = 64, 10


def check_names(job: Signature, server: Signature) -> None:
    """The job must give all that the server takes. It may use fewer outputs, and any order."""
    if job.kind != server.kind:
        advice = "List its outputs in" if server.kind == "simulator" else "Remove the outputs from"
        raise JobError(f"The server hosts a {server.kind} oracle, but the job is for the other kind. {advice} [data].")
    if job.along[:1] != server.along[:1]:
        wanted = f"trajectories along {server.along[0]!r}" if server.along else "no trajectories"
        raise JobError(f"The server's oracle gives {wanted}. Make `along` in [data] agree.")
    for key, ours, theirs, agree in (
        ("inputs", job.inputs, server.inputs, set(job.inputs) == set(server.inputs)),
        ("signals", job.along[1:], server.along[1:], set(job.along) == set(server.along)),
        ("outputs", job.outputs, server.outputs, set(job.outputs) <= set(server.outputs)),
        ("parameters", job.parameters, server.parameters, set(job.parameters) >= set(server.parameters)),
    ):
        if not agree:
            raise JobError(
                f"The job's {key} are {list(ours)}, but those of the server's oracle are {list(theirs)}. "
                "They are matched by name, so use the server's names."
            )
    for name in job.inputs:
        labels, known = job.categories.get(name, ()), server.categories.get(name, ())
        if bool(labels) != bool(known) or not set(labels) <= set(known):
            wanted = f"one of {list(known)}" if known else "a number"
            raise JobError(f"The server's oracle takes {name!r} as {wanted}. Make `categories` in [data] agree.")


class Translation:
    """Between one job and one server. Parameters that the server does not take are not sent, and have no effect."""

    def __init__(self, job: Signature, served: Description, timeout: float | None = None) -> None:
        server = served.signature
        check_names(job, server)
        self.heartbeat_seconds = served.heartbeat_seconds
        self._job = job
        self._limits = served.batch_limits
        self._width = server.width
        taken = set(server.parameters)
        self._sent = np.flatnonzero([name in taken for name in job.parameters])
        self._outputs = [server.outputs.index(name) for name in job.outputs]
        self._codes = {
            job.inputs.index(name): np.array([server.categories[name].index(label) for label in labels])
            for name, labels in job.categories.items()
        }
        self._header = pb.Batch(
            inputs=job.inputs,
            parameters=[job.parameters[column] for column in self._sent],
            along=job.along,
            fingerprint=served.fingerprint,
            timeout=timeout,
        )

    def split(self, calls: Calls) -> Iterator[Indices]:
        """Runs of calls that each fit in one batch."""
        lines = np.diff(calls.offsets)
        # As if each call had a theta of its own, so that a cut never adds to the size.
        numbers = len(self._job.inputs) + len(self._sent) + lines * len(self._job.along)
        room = self._limits.batch_bytes - self._header.ByteSize() - BATCH_FRAMING_BYTES
        sizes, values = np.cumsum(8 * numbers + CALL_FRAMING_BYTES), np.cumsum(lines * self._width)
        start = 0
        while start < len(calls):
            size_so_far, values_so_far = (sizes[start - 1], values[start - 1]) if start else (0, 0)
            stop = min(
                start + self._limits.batch_calls,
                int(sizes.searchsorted(size_so_far + room, "right")),
                int(values.searchsorted(values_so_far + self._limits.batch_values, "right")),
            )
            if stop <= start:
                raise JobError(
                    f"One call of {lines[start]:,} lines is beyond the server's limits of {self._limits.batch_bytes:,} "
                    f"bytes in and {self._limits.batch_values:,} values out. Use shorter trajectories."
                )
            yield np.arange(start, stop)
            start = stop

    def encode(self, calls: Calls) -> pb.Batch:
        x = calls.x.copy()
        for column, codes in self._codes.items():
            x[:, column] = codes[x[:, column].astype(np.intp)]
        batch = pb.Batch(
            x=x.ravel().tolist(),
            thetas=calls.thetas[:, self._sent].ravel().tolist(),
            theta_index=calls.theta_index.tolist(),
            repeat=calls.repeat,
        )
        batch.MergeFrom(self._header)
        for trajectory in calls.along or ():
            batch.lines.append(len(trajectory))
            batch.along_values.extend(trajectory.ravel().tolist())
        return batch

    def decode(self, calls: Calls, reply: pb.Reply, server: str) -> Replies:
        """From the joined parts of an answer. Raises ValueError if it does not fit the calls."""
        statuses = np.array(reply.statuses)
        if len(statuses) != len(calls):
            raise ValueError(f"{len(statuses)} statuses for {len(calls)} calls")
        answered = statuses == pb.STATUS_OK
        lines = np.diff(calls.offsets)
        answered_lines = np.repeat(answered, lines)
        if self._job.kind == "gradient":
            values = self._all_parameters(_table(reply.values, answered_lines, self._width))
        else:
            values = _table(reply.values, answered_lines, self._width)[:, self._outputs]
        values[~answered_lines] = np.nan
        jacobians = None
        if reply.jacobian_calls and np.array_equal(reply.jacobian_calls, np.flatnonzero(answered)):
            table = _table(reply.jacobians, answered_lines, self._width, len(self._sent))
            jacobians = self._all_parameters(table[:, self._outputs])
            jacobians[~answered_lines] = np.nan
        failures = {
            call: Failure(FAILURE_KINDS.get(statuses[call], "error"), f"{printable(message)} (on {server})")  # type: ignore[arg-type]
            for call, message in zip(np.flatnonzero(~answered).tolist(), reply.messages, strict=True)
        }
        return Replies(values, jacobians, failures)

    def _all_parameters(self, derivatives: Array) -> Array:
        widened = np.zeros((*derivatives.shape[:-1], len(self._job.parameters)))
        widened[..., self._sent] = derivatives
        return widened


def _table(numbers: Sequence[float], present: np.ndarray, *shape: int) -> Array:
    """A (lines, *shape) array from the numbers of the lines that are present."""
    given = np.array(numbers, dtype=float).reshape(present.sum(), *shape)
    if not np.isfinite(given).all():
        raise ValueError("a number that is not finite under STATUS_OK")
    table = np.zeros((len(present), *shape))
    table[present] = given
    return table
