"""Keeping streams open to every replica behind every URL, as servers come and go."""

import logging
import threading
from collections.abc import Callable, Sequence

import grpc

from lpigd_dist.errors import JobError, LpigdError
from lpigd_dist.service.channels import Target
from lpigd_dist.service.remote import RemoteOracle
from lpigd_dist.service.stream import Event, Stream
from lpigd_dist.service.survey import RETRY_SECONDS, Unreachable, ask
from lpigd_dist.service.translation import Translation

RESOLVE_SECONDS = 3.0  # new replicas join about as fast as a cluster's DNS learns of them

logger = logging.getLogger(__name__)


class DifferentOracle(JobError):
    """Unlike other refusals this one may mend, when the server is started again with the right oracle."""


class Fleet:
    """Threads that resolve names and tend one link for each address. They report through `post`."""

    def __init__(self, targets: Sequence[Target], oracle: RemoteOracle, post: Callable[[Event], None]) -> None:
        self.oracle = oracle
        self.post = post
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._links: dict[Target, dict[str, Link]] = {target: {} for target in targets}
        self._claims: dict[str, Link] = {}
        for target in targets:
            threading.Thread(target=self._follow, args=(target,), name=target.url, daemon=True).start()

    def claim(self, instance: str, link: "Link") -> bool:
        """Whether this link is the one to use a server that may have several addresses, as localhost has."""
        with self._lock:
            if instance not in self._claims or self._claims[instance].trouble:
                self._claims[instance] = link
            return not instance or self._claims[instance] is link

    def troubles(self) -> dict[Target, list[LpigdError]]:
        with self._lock:
            return {
                target: [trouble for link in links.values() if (trouble := link.trouble)]
                for target, links in self._links.items()
            }

    def hurry(self) -> None:
        """Replace ended streams now."""
        with self._lock:
            for links in self._links.values():
                for link in links.values():
                    link.bell.set()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            links = [link for links in self._links.values() for link in links.values()]
        for link in links:
            link.close()

    def _follow(self, target: Target) -> None:
        links = self._links[target]
        while True:
            try:
                ips = target.replicas()
            except (OSError, UnicodeError):
                ips = list(links)  # a hiccup in the DNS says nothing about the servers
            with self._lock:
                if self._closed.is_set():
                    return
                links.update({ip: Link(self, target, ip) for ip in ips if ip not in links})
                # A replica leaves the DNS as it begins to drain, while its last calls still run.
                gone = [links.pop(ip) for ip in list(links) if ip not in ips and not links[ip].has_streams()]
            for link in gone:
                link.close()
            self._closed.wait(RESOLVE_SECONDS)


class Link:
    """One address. Its thread opens a stream for each of the server's workers, after checking its fingerprint."""

    def __init__(self, fleet: Fleet, target: Target, ip: str) -> None:
        self.trouble: LpigdError | None = None
        self.bell = threading.Event()
        self._fleet = fleet
        self._target = target
        self._ip = ip
        self._label = target.label(ip)
        self._channel: grpc.Channel = target.channel(ip)
        self._streams: dict[int, Stream] = {}
        self._capacity = 1
        self._was_used = False
        self._closed = False
        self._thread = threading.Thread(target=self._tend, name=self._label, daemon=True)
        self._thread.start()

    def has_streams(self) -> bool:
        return any(stream.trouble is None for stream in list(self._streams.values()))

    def close(self) -> None:
        self._closed = True
        self._channel.close()
        self.bell.set()
        self._thread.join()
        for stream in self._streams.values():
            stream.thread.join()

    def _tend(self) -> None:
        while not self._closed:
            self.bell.clear()
            try:
                self._replenish()
            except (Unreachable, DifferentOracle) as trouble:
                self._note(trouble)
            except LpigdError as refusal:
                self._note(refusal)
                return
            except ValueError:  # gRPC's word for a channel that was closed under us
                if not self._closed:
                    raise
            self.bell.wait(RETRY_SECONDS)

    def _replenish(self) -> None:
        for number, stream in list(self._streams.items()):
            if stream.trouble:
                del self._streams[number]
                if not isinstance(stream.trouble, Unreachable):
                    raise stream.trouble
        if len(self._streams) >= self._capacity:
            return
        served = ask(self._channel, self._target, self._ip)
        oracle = self._fleet.oracle
        if served.fingerprint != oracle.served.fingerprint:
            raise DifferentOracle(
                f"The server {self._label} hosts a different oracle from the one that this fit began with. "
                "Start it with the same oracle, or run the fit again to begin with the new one."
            )
        if not self._fleet.claim(served.instance, self):
            return
        if self.trouble and self._was_used:
            logger.warning("The server %s is back.", self._label)
        self.trouble, self._was_used, self._capacity = None, True, served.capacity
        translation = Translation(oracle.signature, served, oracle.timeout)
        for number in range(1, served.capacity + 1):
            if number not in self._streams:
                self._streams[number] = Stream(
                    self._channel, self._target, self._label, number, translation, self._fleet.post
                )

    def _note(self, trouble: LpigdError) -> None:
        if not self._closed and type(trouble) is not type(self.trouble):
            if not isinstance(trouble, Unreachable):
                logger.warning("%s", trouble)
            elif self._was_used:
                logger.warning("Lost the server %s. It will be used again if it comes back.", trouble)
        self.trouble = trouble
