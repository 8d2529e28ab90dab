"""Where a server listens, and whether it is safe to."""

from dataclasses import dataclass
from pathlib import Path

import grpc

from lpigd_dist.errors import JobError
from lpigd_dist.service.admission import LIMITS
from lpigd_dist.service.channels import TOKEN_VARIABLE, is_loopback, join_host_port, resolve, split_host_port

# A client that is cut off frees its workers within the sum of these. Longer than the client's own, since
# a mistake here costs running calls and nothing is gained by haste.
PING_PERIOD_MS = PING_TIMEOUT_MS = 10_000

SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # else a second server silently shares the port
    ("grpc.max_receive_message_length", LIMITS.batch_bytes),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),  # below the clients' period, or long calls are cut off
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_time_ms", PING_PERIOD_MS),
    ("grpc.keepalive_timeout_ms", PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS),
)


@dataclass(frozen=True)
class ServeSettings:
    """The options of `lpigd serve`."""

    listen: str
    tls_cert: Path | None = None
    tls_key: Path | None = None
    client_ca: Path | None = None
    tokens: Path | None = None
    insecure: bool = False
    health_listen: str | None = None
    oracle_log: Path | None = None
    usage: Path | None = None
    metrics_listen: str | None = None
    heartbeat: float = 10.0
    keep_failed: int = 10


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    loopback: bool

    @classmethod
    def parse(cls, text: str, option: str) -> "Address":
        try:
            host, port = split_host_port(text)
            return cls(host, port, all(map(is_loopback, resolve(host))))
        except ValueError:
            raise JobError(f"{option} {text!r} is not HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051.") from None
        except OSError as error:
            raise JobError(f"{option} {text!r}: that host is unknown ({error.strerror}).") from None

    def bind(self, server: grpc.aio.Server, credentials: grpc.ServerCredentials | None) -> str:
        """The URL that the server now has."""
        address = join_host_port(self.host, self.port)
        try:
            port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        except RuntimeError:
            raise self.unavailable() from None
        return f"{'grpcs' if credentials else 'grpc'}://{join_host_port(self.host, port)}"

    def unavailable(self) -> JobError:
        return JobError(
            f"Cannot listen on {join_host_port(self.host, self.port)}: "
            "the port is taken or reserved, or the address is not this machine's."
        )


def missing_protection(settings: ServeSettings, needs_token: bool) -> list[str]:
    """What a server beyond loopback lacks."""
    missing = []
    if settings.tls_cert is None:
        missing.append("TLS (--tls-cert and --tls-key)")
    if not needs_token and settings.client_ca is None:
        missing.append(f"a token ({TOKEN_VARIABLE} or --tokens) or client certificates (--client-ca)")
    return missing
