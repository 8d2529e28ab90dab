"""The gRPC backend: the workers of several oracle servers, as one pool."""

import logging
import queue
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lpigd_dist.calls import Calls
from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.oracles.protocol import Oracle
from lpigd_dist.service.channels import Target, is_loopback, targets
from lpigd_dist.service.fleet import Fleet
from lpigd_dist.service.remote import RemoteOracle
from lpigd_dist.service.stream import Answered, Ended, Event, Opened, Stream
from lpigd_dist.service.survey import Server, Unreachable, survey
from lpigd_dist.service.translation import check_names
from lpigd_dist.shards import InCoordinator
from lpigd_dist.workers.protocol import Died, Finished, RunSettings

OUTAGE_SECONDS = 60.0  # with every server lost: long enough for a supervisor to restart one

logger = logging.getLogger(__name__)


class GrpcBackend:
    """Each stream is a worker, so a fast server comes back for batches more often. For one thread.

    Of `oracle` only the names are used. Its prints stay on the servers, so `log` stays empty.
    """

    shards = InCoordinator()

    def __init__(self, oracle: Oracle, settings: RunSettings, log: Path | None = None) -> None:
        wanted = targets(settings)
        servers = survey(wanted)
        served = servers[0].description
        if not isinstance(oracle, RemoteOracle):
            oracle = RemoteOracle(oracle.signature, served)
        if oracle.served.fingerprint != served.fingerprint:
            raise JobError("The servers' oracle changed while the job was being read. Run the command again.")
        check_names(oracle.signature, served.signature)
        _warn(wanted, servers)
        self._limit = settings.workers
        self._width = sum(server.description.capacity for server in servers)
        self._streams: dict[str, Stream] = {}
        self._busy: set[str] = set()
        self._losses: Counter[str] = Counter()  # of batches, by stream
        self._warned: dict[str, int] = {}  # the count of losses in each server's last warning
        self._alone_since: float | None = None
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._fleet = Fleet(wanted, oracle, self._events.put)

    def width(self) -> int:
        width = max(self._width, len(self._streams))
        return min(width, self._limit or width)

    def workers(self) -> Sequence[str]:
        if not self._limit:
            return list(self._streams)
        # Those at work stay; the others are spread evenly over the servers.
        ranked = sorted(self._streams, key=lambda name: (name not in self._busy, self._streams[name].number, name))
        return ranked[: self._limit]

    def start(self, worker: str, batch: Calls) -> None:
        self._streams[worker].send(batch)
        self._busy.add(worker)

    def wait(self, timeout: float) -> Sequence[Finished | Died]:
        self._check_outage()
        try:
            events = [self._events.get(timeout=timeout)]
        except queue.Empty:
            return []
        events += [self._events.get() for _ in range(self._events.qsize())]
        return [outcome for event in events if (outcome := self._take(event))]

    def cancel(self, worker: str) -> None:
        if worker in self._busy:
            self._busy.remove(worker)
            self._streams.pop(worker).cancel()

    def close(self) -> None:
        self._fleet.close()

    def _take(self, event: Event) -> Finished | Died | None:
        name = event.stream.name
        if isinstance(event, Opened):
            self._streams[name] = event.stream
            self._alone_since = None
            return None
        if self._streams.get(name) is not event.stream:  # we cancelled it
            self._fleet.hurry()
            return None
        was_busy = name in self._busy
        self._busy.discard(name)
        if isinstance(event, Answered):
            return event.outcome
        del self._streams[name]
        if not was_busy:
            return None
        self._count_loss(event)
        return Died(name, str(event.trouble), blameless=True)

    def _count_loss(self, event: Ended) -> None:
        """Warn at each doubling. Losses are counted by stream, so that one restart of a wide server is one loss."""
        stream = event.stream
        self._losses[stream.name] += 1
        if (losses := self._losses[stream.name]) >= 2 * self._warned.get(stream.server, 1):
            self._warned[stream.server] = losses
            logger.warning(
                "Running calls have been lost %d times, and are made again. The last was cut off after %.0f s: %s. "
                "If the server stayed up, raise the timeouts of any proxy on the way, or lower its --heartbeat.",
                *(losses, time.monotonic() - stream.sent, str(event.trouble).rstrip(".")),
            )

    def _check_outage(self) -> None:
        if self._streams or not self._events.empty():
            return
        self._alone_since = self._alone_since or time.monotonic()
        troubles = self._fleet.troubles().values()
        refusals = [[trouble for trouble in found if not isinstance(trouble, Unreachable)] for found in troubles]
        if all(refusals):
            raise refusals[0][0]
        if time.monotonic() > self._alone_since + OUTAGE_SECONDS:
            raise WorkerError(
                f"No oracle server has answered for {OUTAGE_SECONDS:g} s.\n"
                + "".join(f"  {trouble}\n" for found in troubles for trouble in found)
                + "Run the same command when one is back."
            )


def _warn(wanted: Sequence[Target], servers: Sequence[Server]) -> None:
    for target in wanted:
        ips = [server.ip for server in servers if server.target == target]
        if not ips:
            logger.warning("Starting without %s, which does not answer or is listed twice.", target.url)
        elif target.metadata and target.credentials is None and (target.proxy or not all(map(is_loopback, ips))):
            logger.warning("%s has no TLS, so the network can read the token.", target.url)
