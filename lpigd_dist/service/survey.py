"""Asking servers what they host, and explaining why one does not say."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from lpigd_dist.errors import JobError, LpigdError, WorkerError
from lpigd_dist.service.channels import TOKEN_VARIABLE, Target
from lpigd_dist.service.description import Description
from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.service.generated.oracle_pb2_grpc import OracleStub

FIRST_CONTACT_SECONDS = 10.0  # servers that were launched together with the fit need a moment
DESCRIBE_SECONDS = 5.0  # far beyond any round trip, yet a silent address does not hold up a fit for long
RETRY_SECONDS = 0.25  # between attempts to reach a server

REFUSALS = {
    grpc.StatusCode.UNAUTHENTICATED: f"Set {TOKEN_VARIABLE} to a token from its host.",
    grpc.StatusCode.PERMISSION_DENIED: "Ask its host for access.",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "Ask its host for more; the same command then resumes.",
    grpc.StatusCode.INVALID_ARGUMENT: "The client and the server disagree on oracle.proto.",
    grpc.StatusCode.UNIMPLEMENTED: "Check that the address is that of an oracle server.",
}
# gRPC reports these as UNAVAILABLE, like a server that is down, but no waiting mends them.
TLS_MISTAKES = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate is expired or not trusted. Name its authority with --ca",
    **dict.fromkeys(
        ("Hostname Verification", "not in peer certificate"),  # the words of newer and older releases
        "its certificate is for another name. Use a name or address that the certificate lists",
    ),
    "WRONG_VERSION_NUMBER": "it does not speak TLS. Start it with --tls-cert and --tls-key, or use grpc://",
}


class Unreachable(WorkerError):
    """The server may yet answer."""


@dataclass(frozen=True)
class Server:
    """An address that answered."""

    target: Target
    ip: str
    description: Description


def printable(text: str | None) -> str:
    """A server's words, without any that would steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text or "")


def explain(error: grpc.RpcError, server: str) -> LpigdError:
    details = printable(error.details()).rstrip(".")
    if error.code() in REFUSALS:
        kind = JobError if error.code() is grpc.StatusCode.UNAUTHENTICATED else WorkerError
        return kind(f"The server {server} refused: {details}. {REFUSALS[error.code()]}")
    for sign, mistake in TLS_MISTAKES.items():
        if sign in details:
            return JobError(f"Cannot use the server {server}: {mistake}.")
    return Unreachable(f"{server}: {details}")


def ask(channel: grpc.Channel, target: Target, ip: str) -> Description:
    try:
        message = OracleStub(channel).Describe(pb.DescribeRequest(), timeout=DESCRIBE_SECONDS, metadata=target.metadata)
    except grpc.RpcError as error:
        raise explain(error, target.label(ip)) from None
    return Description.from_message(message, target.label(ip))


def survey(targets: Sequence[Target]) -> list[Server]:
    """The servers that answer, at least one, each once. Raises if any refuses us or they host different oracles."""
    deadline = time.monotonic() + FIRST_CONTACT_SECONDS
    while True:
        with ThreadPoolExecutor(len(targets)) as pool:
            outcomes = [outcome for found in pool.map(_visit_replicas, targets) for outcome in found]
        servers = [outcome for outcome in outcomes if isinstance(outcome, Server)]
        if servers:
            _require_one_oracle(servers)
            return list(
                {server.description.instance or server.target.label(server.ip): server for server in servers}.values()
            )
        if time.monotonic() > deadline:
            raise WorkerError(
                f"No oracle server answered in {FIRST_CONTACT_SECONDS:g} s.\n"
                + "".join(f"  {outcome}\n" for outcome in outcomes)
                + "Check that `lpigd serve` runs there. A server with TLS needs grpcs://, "
                "and --cert and --key if it asks for a client certificate."
            )
        time.sleep(RETRY_SECONDS)


def _visit_replicas(target: Target) -> list[Server | Unreachable]:
    try:
        ips = target.replicas()
    except (OSError, UnicodeError) as error:
        return [Unreachable(f"{target.url}: {error}")]
    with ThreadPoolExecutor(len(ips)) as pool:
        return list(pool.map(lambda ip: _visit(target, ip), ips))


def _visit(target: Target, ip: str) -> Server | Unreachable:
    with target.channel(ip) as channel:
        try:
            return Server(target, ip, ask(channel, target, ip))
        except Unreachable as trouble:
            return trouble


def _require_one_oracle(servers: Sequence[Server]) -> None:
    first = servers[0]
    for other in servers[1:]:
        if other.description.fingerprint != first.description.fingerprint:
            raise JobError(
                f"The servers {first.target.label(first.ip)} and {other.target.label(other.ip)} host different "
                f"oracles: their fingerprints are {first.description.fingerprint[:16]!r} and "
                f"{other.description.fingerprint[:16]!r}. Give them the same model files, [oracle] table, names "
                "and fixed parameters, or leave one out."
            )
