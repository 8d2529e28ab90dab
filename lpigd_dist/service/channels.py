"""From a URL to a channel for each address behind it."""

import contextlib
import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from lpigd_dist.errors import JobError
from lpigd_dist.workers.protocol import RunSettings

TOKEN_VARIABLE = "LPIGD_TOKEN"
PROXY_VARIABLE = "LPIGD_PROXY"

# A frozen or partitioned server is noticed within the sum of these two, which stays under 10 s.
PING_PERIOD_MS = 2000
PING_TIMEOUT_MS = 5000

CHANNEL_OPTIONS = (
    ("grpc.keepalive_time_ms", PING_PERIOD_MS),
    ("grpc.keepalive_timeout_ms", PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),  # else pings stop during a long call
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_retries", 0),  # the scheduler retries, and counts when it does
    ("grpc.use_local_subchannel_pool", 1),  # a connection, and so a fair share, for each fit in this process
)


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_host_port(text: str) -> tuple[str, int]:
    """Raises ValueError unless the text is HOST:PORT and nothing more."""
    parts = urlsplit(f"//{text}")
    if not parts.hostname or parts.port is None or parts.netloc != text or "@" in text:
        raise ValueError(text)
    return parts.hostname, parts.port


def resolve(host: str) -> list[str]:
    """Every IP address of the host. Raises OSError if it has none."""
    return sorted({str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)})


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def checked_token(token: str, where: str) -> str:
    if not token or not all("!" <= character <= "~" for character in token):
        raise JobError(f"{where} must be printable ASCII without spaces. `openssl rand -hex 32` makes a good one.")
    return token


def environment_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()  # a secret made with `echo` ends in a newline
    return checked_token(token, TOKEN_VARIABLE) if token else None


def environment_proxy() -> str | None:
    """The error does not quote it, since it may hold a password."""
    proxy = os.environ.get(PROXY_VARIABLE, "").strip().removesuffix("/")
    if not proxy:
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(proxy)
        if proxy == f"http://{parts.netloc}" and parts.hostname and parts.port:
            return proxy
    raise JobError(f"{PROXY_VARIABLE} must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT.")


def read_authority(path: Path | None, option: str) -> bytes | None:
    """The PEM file of a certificate authority. gRPC would report a bad one only as a failed connection."""
    if path is None:
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise JobError(f"{option} {path} is not a readable PEM file of certificates: {error.strerror}") from None
    return path.read_bytes()


def read_key_pair(cert: Path | None, key: Path | None, options: str) -> tuple[bytes, bytes] | None:
    """The PEM files of a key and its certificate, in that order."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise JobError(f"Give both of {options}, or neither.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise JobError(
            f"{options} must be PEM files of a certificate and its key, without a passphrase. "
            f"{cert} and {key} are not: {error.strerror}"
        ) from None
    return key.read_bytes(), cert.read_bytes()


@dataclass(frozen=True)
class Target:
    """One `--on` URL. Its host may stand for several replicas."""

    url: str
    host: str
    port: int
    credentials: grpc.ChannelCredentials | None = field(compare=False)  # None for plain text
    metadata: tuple[tuple[str, str], ...] = field(repr=False)
    proxy: str | None = field(repr=False)

    def replicas(self) -> list[str]:
        """Their IP addresses. Through a proxy there is only the name, which may be known on its far side alone."""
        return [self.host] if self.proxy else resolve(self.host)

    def channel(self, ip: str) -> grpc.Channel:
        """A channel to one replica, whose certificate is still checked against the host's name."""
        route: tuple[str, str | int]
        if self.proxy:
            scheme, route = "dns:///", ("grpc.http_proxy", self.proxy)
        else:  # a cluster's http_proxy would capture even loopback
            scheme, route = "ipv6:" if ":" in ip else "ipv4:", ("grpc.enable_http_proxy", 0)
        address = scheme + join_host_port(ip, self.port)
        options = (*CHANNEL_OPTIONS, route, ("grpc.default_authority", join_host_port(self.host, self.port)))
        if self.credentials is None:
            return grpc.insecure_channel(address, options)
        return grpc.secure_channel(address, self.credentials, options)

    def label(self, ip: str) -> str:
        if self.proxy:
            return f"{self.url} (through {PROXY_VARIABLE})"
        return self.url if ip == self.host else f"{self.url} ({ip})"


def targets(settings: RunSettings) -> list[Target]:
    authority = read_authority(settings.ca, "--ca")
    pair = read_key_pair(settings.cert, settings.key, "--cert and --key")
    if (authority or pair) and not any(url.startswith("grpcs://") for url in settings.on):
        raise JobError("--ca and --cert are for TLS, but grpc:// is plain text. Write the server's URL with grpcs://.")
    credentials = grpc.ssl_channel_credentials(authority, *(pair or ()))
    token = environment_token()
    # Plain metadata, because gRPC's call credentials refuse a channel without TLS, even on loopback.
    metadata = (("authorization", f"Bearer {token}"),) if token else ()
    found = []
    for url in dict.fromkeys(settings.on):
        scheme, _, address = url.partition("://")
        try:
            host, port = split_host_port(address.removesuffix("/"))
        except ValueError:
            raise JobError(f"--on {url!r} is not of the form grpc://HOST:PORT or grpcs://HOST:PORT.") from None
        found.append(Target(url, host, port, credentials if scheme == "grpcs" else None, metadata, environment_proxy()))
    return found
