"""A server's figures, for Prometheus. Each is read when it is asked for, so calls pay nothing for them."""

import contextlib
import logging
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lpigd_dist.service.accounts import Accounts
from lpigd_dist.service.channels import join_host_port
from lpigd_dist.service.dispatcher import Dispatcher
from lpigd_dist.service.listening import Address
from lpigd_dist.service.servicer import Servicer

logger = logging.getLogger(__name__)


class ServerCollector(Collector):
    def __init__(self, accounts: Accounts, dispatcher: Dispatcher, servicer: Servicer) -> None:
        self._accounts, self._dispatcher, self._servicer = accounts, dispatcher, servicer

    def collect(self) -> Iterator[Metric]:
        calls = CounterMetricFamily("lpigd_calls", "Calls that have ended.", labels=["client", "outcome"])
        seconds = CounterMetricFamily("lpigd_call_seconds", "The workers' time on those calls.", labels=["client"])
        left = GaugeMetricFamily("lpigd_quota_remaining_calls", "What is left of each quota.", labels=["client"])
        streams = GaugeMetricFamily("lpigd_streams", "Open Evaluate streams.", labels=["client"])
        for account in self._accounts.all():
            outcomes = {"answered": account.answered, "failed": account.failed, "cancelled": account.cancelled}
            for outcome, count in outcomes.items():
                calls.add_metric([account.name, outcome], count)
            seconds.add_metric([account.name], account.seconds)
            streams.add_metric([account.name], self._servicer.streams(account))
            if account.quota is not None:
                left.add_metric([account.name], account.allowance(account.quota))
        yield from (calls, seconds, left, streams)
        load = self._dispatcher.load
        yield GaugeMetricFamily("lpigd_workers", "Workers that are set up.", load.workers)
        yield GaugeMetricFamily("lpigd_busy_workers", "Workers that are making a call.", load.busy)
        yield GaugeMetricFamily("lpigd_waiting_calls", "Calls that wait for a worker.", load.waiting)


@contextlib.contextmanager
def exported(address: Address, collector: Collector) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError:
        raise address.unavailable() from None
    logger.info("Metrics at http://%s/metrics", join_host_port(address.host, server.server_port))
    with server:
        try:
            yield
        finally:
            server.shutdown()
