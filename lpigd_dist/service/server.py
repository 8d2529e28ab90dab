"""The life of a server: check, listen, set up the workers, serve, drain."""

import asyncio
import contextlib
import hashlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable
from unittest.mock import patch

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lpigd_dist import system
from lpigd_dist.errors import JobError
from lpigd_dist.job.job import Hosted
from lpigd_dist.oracles.scratch import KEPT_VARIABLE
from lpigd_dist.service.accounts import Accounts
from lpigd_dist.service.admission import Admission
from lpigd_dist.service.certificates import Certificates
from lpigd_dist.service.channels import environment_token
from lpigd_dist.service.description import HEARTBEATS
from lpigd_dist.service.dispatcher import Dispatcher
from lpigd_dist.service.generated import oracle_pb2, oracle_pb2_grpc
from lpigd_dist.service.listening import SERVER_OPTIONS, Address, ServeSettings, missing_protection
from lpigd_dist.service.servicer import Servicer
from lpigd_dist.workers.local import LocalBackend

SERVICE = oracle_pb2.DESCRIPTOR.services_by_name["Oracle"].full_name
TICK_SECONDS = 0.2  # two of these pass before a change to the tokens or the certificates holds
USAGE_SECONDS = 60.0  # between the log's lines on each connected client's usage
LATE_WORKER_SECONDS = 15.0  # once one worker is set up, the others may delay serving by this much
FLUSH_SECONDS = 2.0  # for the last replies to leave

logger = logging.getLogger(__name__)


def serve(hosted: Hosted, settings: ServeSettings, ready: Callable[[str], object]) -> None:
    """Host the oracle until SIGTERM has drained it. `ready` gets its URL once the workers are set up."""
    server = _Server(hosted, settings)
    # The label outlasts a restart, and tells this oracle's folders from those of others in the same scratch folder.
    label = hashlib.sha256(repr((hosted.name, hosted.oracle.signature)).encode()).hexdigest()[:8]
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, {KEPT_VARIABLE: f"{label}:{settings.keep_failed}"}))
        backend = stack.enter_context(contextlib.closing(LocalBackend(hosted.oracle, hosted.run, settings.oracle_log)))
        asyncio.run(server.run(backend, ready, stack))


class _Server:
    def __init__(self, hosted: Hosted, settings: ServeSettings) -> None:
        self._hosted = hosted
        self._address = Address.parse(settings.listen, "--listen")
        self._probe = Address.parse(settings.health_listen, "--health-listen") if settings.health_listen else None
        self._metrics = Address.parse(settings.metrics_listen, "--metrics-listen") if settings.metrics_listen else None
        self._heartbeat = settings.heartbeat
        if not HEARTBEATS[0] <= settings.heartbeat <= HEARTBEATS[1]:
            raise JobError(f"--heartbeat must be from {HEARTBEATS[0]:g} to {HEARTBEATS[1]:g} seconds.")
        self._certificates = Certificates(settings)
        self._accounts = Accounts(settings.tokens, None if settings.tokens else environment_token(), settings.usage)
        self._signals = 0
        missing = " and ".join(missing_protection(settings, self._accounts.needs_token))
        if missing and not self._address.loopback:
            if not settings.insecure:
                raise JobError(
                    f"--listen {settings.listen} can be reached from other machines, so it needs {missing}. "
                    "On a network that you trust, pass --insecure."
                )
            logger.warning("Listening on %s without %s.", settings.listen, missing)

    async def run(self, backend: LocalBackend, ready: Callable[[str], object], stack: contextlib.ExitStack) -> None:
        admission = Admission(self._hosted, backend.width(), self._heartbeat)
        dispatcher = Dispatcher(backend, self._hosted.oracle.signature.width, self._hosted.timeout)
        servicer = Servicer(admission, self._accounts, dispatcher)
        status = health.aio.HealthServicer()
        await status.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        server, url = _listen(self._address, self._certificates.credentials, status, servicer)
        servers = [server]
        if self._probe:
            probe, probe_url = _listen(self._probe, None, status, None)
            servers.append(probe)
            logger.info("Health checks alone at %s", probe_url)
        if self._metrics:
            from lpigd_dist.service import metrics

            collector = metrics.ServerCollector(self._accounts, dispatcher, servicer)
            stack.enter_context(metrics.exported(self._metrics, collector))
        # Windows' event loop has no handlers of its own. The count is looked at in every tick.
        stack.callback(signal.signal, system.TERMINATE, signal.signal(system.TERMINATE, self._count_signal))
        await self._set_up(backend)
        working = asyncio.ensure_future(asyncio.to_thread(dispatcher.run))
        try:
            if self._signals:
                return
            await asyncio.gather(*(server.start() for server in servers))
            fingerprint = admission.description.fingerprint[:16]
            logger.info(
                "Serving %r at %s: %d workers, fingerprint %s", self._hosted.name, url, backend.width(), fingerprint
            )
            ready(url)
            await self._tend(servicer, working, lambda: self._signals > 0)
            logger.info("Draining: running calls may finish. A second %s kills them.", system.TERMINATE.name)
            await status.enter_graceful_shutdown()
            servicer.drain()
            await self._tend(servicer, working, lambda: self._signals > 1 or not servicer.clients)
        finally:
            dispatcher.stop()
            await asyncio.gather(*(server.stop(0 if servicer.clients else FLUSH_SECONDS) for server in servers))
            await working
            for account in self._accounts.all():
                logger.info("In all, %s", account.usage())

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    async def _set_up(self, backend: LocalBackend) -> None:
        """A broken oracle is an error now, and not at the first call."""
        deadline = math.inf
        while len(backend.workers()) < backend.width() and time.monotonic() < deadline and not self._signals:
            backend.wait(TICK_SECONDS)
            if backend.workers():
                deadline = min(deadline, time.monotonic() + LATE_WORKER_SECONDS)
            await asyncio.sleep(0)

    async def _tend(self, servicer: Servicer, working: asyncio.Future[None], done: Callable[[], bool]) -> None:
        """Follow the tokens and certificates, end stalled streams and log usage until `done` or a failure."""
        next_report = time.monotonic() + USAGE_SECONDS
        while not done():
            await asyncio.wait([working], timeout=TICK_SECONDS)
            if working.done():
                working.result()
            if self._accounts.refresh():
                servicer.review()
            self._certificates.refresh()
            servicer.end_stalled()
            if time.monotonic() > next_report:
                next_report += USAGE_SECONDS
                for account in servicer.clients:
                    logger.info("%s", account.usage())


def _listen(
    address: Address,
    credentials: grpc.ServerCredentials | None,
    status: health.aio.HealthServicer,
    servicer: Servicer | None,
) -> tuple[grpc.aio.Server, str]:
    server = grpc.aio.server(options=SERVER_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    if servicer:
        oracle_pb2_grpc.add_OracleServicer_to_server(servicer, server)
        reflection.enable_server_reflection((SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    return server, address.bind(server, credentials)
