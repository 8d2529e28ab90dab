"""The server's certificate, key and clients' authority, which may be renewed while it runs."""

import logging
from pathlib import Path

import grpc

from lpigd_dist.errors import JobError
from lpigd_dist.service.channels import read_authority, read_key_pair
from lpigd_dist.service.listening import ServeSettings
from lpigd_dist.service.watch import Watch

logger = logging.getLogger(__name__)


class Certificates:
    """New connections get the last files that were valid. Open ones, and so running calls, are not touched."""

    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        files = [file for file in (settings.tls_cert, settings.tls_key, settings.client_ca) if file]
        self._watch = Watch(lambda: [_read(file) for file in files])
        self._renewals: list[grpc.ServerCertificateConfiguration] = []  # taken by gRPC's threads
        self.credentials: grpc.ServerCredentials | None = None
        if first := self._load():
            self.credentials = grpc.dynamic_ssl_server_credentials(first, self._fetch, settings.client_ca is not None)

    def refresh(self) -> None:
        if not self._watch.has_changed():
            return
        try:
            self._renewals[:] = [self._load()]
            logger.info("The TLS files have changed. New connections use them.")
        except JobError as error:
            logger.error("Still using the earlier TLS files. %s", error)

    def _fetch(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks this before each handshake, under a lock. None means no change."""
        return self._renewals.pop() if self._renewals else None

    def _load(self) -> grpc.ServerCertificateConfiguration | None:
        settings = self._settings
        pair = read_key_pair(settings.tls_cert, settings.tls_key, "--tls-cert and --tls-key")
        authority = read_authority(settings.client_ca, "--client-ca")
        if authority and not pair:
            raise JobError("--client-ca needs TLS: give --tls-cert and --tls-key too.")
        return pair and grpc.ssl_server_certificate_configuration([pair], authority)


def _read(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None
