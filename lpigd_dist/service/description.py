"""What a server says of its oracle, and that as a message."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from lpigd_dist.errors import WorkerError
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.solver.problem import Parameter, Prior

UNLIMITED = (-math.inf, math.inf)
MOST_WORKERS = 4096  # of one server: each costs the client two threads
HEARTBEATS = (0.1, 3600.0)  # the shortest and the longest period, in seconds
# Short digit strings only: a server must not make a client pad a number to a gigabyte.
NUMBER_FORMAT = re.compile(r"[<>=^]?[-+ ]?#?\d{0,3}(\.\d{1,3})?[eEfFgGd]?")


@dataclass(frozen=True)
class BatchLimits:
    """The most that one batch may hold. The defaults are those that oracle.proto states."""

    batch_bytes: int = 4 << 20
    batch_calls: int = 10_000
    batch_values: int = 4 << 20


@dataclass(frozen=True)
class Description:
    signature: Signature  # without the host's fixed parameters
    parameters: tuple[Parameter, ...]
    limits: Mapping[str, tuple[float, float]]  # the allowed range of some inputs and signals
    fingerprint: str
    capacity: int
    batch_limits: BatchLimits
    instance: str
    heartbeat_seconds: float | None = None  # None for a server that takes no heartbeats

    def to_message(self) -> pb.Description:
        signature = self.signature
        return pb.Description(
            kind=pb.KIND_SIMULATOR if signature.kind == "simulator" else pb.KIND_GRADIENT,
            inputs=[self._input_message(name) for name in signature.inputs],
            outputs=signature.outputs,
            parameters=[_parameter_message(parameter) for parameter in self.parameters],
            along=[self._input_message(name) for name in signature.along],
            fingerprint=self.fingerprint,
            capacity=self.capacity,
            limits=pb.Limits(**asdict(self.batch_limits)),
            instance=self.instance,
            heartbeat_seconds=self.heartbeat_seconds,
        )

    def _input_message(self, name: str) -> pb.Input:
        low, high = self.limits.get(name, UNLIMITED)
        categories = self.signature.categories.get(name, ())
        return pb.Input(name=name, min=_finite(low), max=_finite(high), categories=categories)

    @classmethod
    def from_message(cls, message: pb.Description, server: str) -> "Description":
        if flaw := _flaw(message):
            raise WorkerError(f"The server {server} does not follow oracle.proto: its description {flaw}.")
        signature = Signature(
            kind="simulator" if message.kind == pb.KIND_SIMULATOR else "gradient",
            inputs=tuple(entry.name for entry in message.inputs),
            outputs=tuple(message.outputs),
            parameters=tuple(entry.name for entry in message.parameters),
            along=tuple(entry.name for entry in message.along),
            categories={entry.name: tuple(entry.categories) for entry in message.inputs if entry.categories},
        )
        ranges = {entry.name: _range(entry) for entry in (*message.inputs, *message.along)}
        return cls(
            signature=signature,
            parameters=tuple(map(_parameter, message.parameters)),
            limits={name: ends for name, ends in ranges.items() if ends != UNLIMITED},
            fingerprint=message.fingerprint,
            capacity=message.capacity,
            batch_limits=BatchLimits(**{field.name: value for field, value in message.limits.ListFields()}),
            instance=message.instance,
            heartbeat_seconds=message.heartbeat_seconds or None,
        )


def _flaw(message: pb.Description) -> str | None:
    if message.kind not in (pb.KIND_SIMULATOR, pb.KIND_GRADIENT):
        return "has no kind"
    for required in ("fingerprint", "capacity", "parameters"):
        if not getattr(message, required):
            return f"has no {required}"
    if message.capacity > MOST_WORKERS:
        return f"has a capacity above {MOST_WORKERS}"
    if message.heartbeat_seconds and not HEARTBEATS[0] <= message.heartbeat_seconds <= HEARTBEATS[1]:
        return f"asks for a heartbeat every {message.heartbeat_seconds:g} s"
    for entry in message.parameters:
        if not NUMBER_FORMAT.fullmatch(entry.format):
            return f"gives {entry.name!r} the format {entry.format!r}"
    return None


def _finite(end: float) -> float | None:
    return end if math.isfinite(end) else None


def _range(entry: pb.Input | pb.Parameter) -> tuple[float, float]:
    return entry.min if entry.HasField("min") else -math.inf, entry.max if entry.HasField("max") else math.inf


def _parameter_message(parameter: Parameter) -> pb.Parameter:
    return pb.Parameter(
        name=parameter.name,
        start=parameter.start,
        min=_finite(parameter.min),
        max=_finite(parameter.max),
        log=parameter.log,
        format=parameter.format,
        prior=pb.Prior(**asdict(parameter.prior)) if parameter.prior else None,
    )


def _parameter(entry: pb.Parameter) -> Parameter:
    prior = Prior(entry.prior.mean, entry.prior.sd) if entry.HasField("prior") else None
    return Parameter(entry.name, entry.start, *_range(entry), log=entry.log, prior=prior, format=entry.format or None)
