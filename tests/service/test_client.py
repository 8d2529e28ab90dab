"""Several servers, and servers that fail."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.service import channels, client, fleet
from lpigd_dist.service.remote import describe
from lpigd_dist.workers.protocol import Died, RunSettings
from lpigd_dist.workers.scheduler import Scheduler
from tests.service.hosting import (
    HOLD,
    JOB,
    MODEL,
    NORMAL,
    SECRET_OFFSET,
    SLEEP,
    await_workers,
    batch,
    calls,
    connect,
    gone,
    send,
    until,
)

OTHER_JOB = JOB.replace(str(SECRET_OFFSET), "1.5")


def rows(mode, count):
    return calls(*[(mode, value) for value in range(count)])


def assert_right(replies, count):
    assert not replies.failures
    np.testing.assert_array_equal(replies.values[:, 0], 2 * np.arange(count) + SECRET_OFFSET)


def test_a_faster_server_gets_more_of_the_calls(host):
    fast, slow = host().start(env={"SECONDS_A_CALL": "0.005"}), host().start(env={"SECONDS_A_CALL": "0.3"})
    with connect(fast.url, slow.url) as backend:
        assert backend.width() == len(await_workers(backend, 2))
        assert_right(Scheduler(backend, 2).run(rows(SLEEP, 100)), 100)
    assert len(fast.calls) > 3 * len(slow.calls) > 0


@pytest.mark.parametrize("files", [{"model": MODEL.replace("slope * value", "slope / value")}, {"job": OTHER_JOB}])
def test_servers_that_differ_in_their_code_or_a_hidden_parameter_are_refused(server, host, files):
    with pytest.raises(JobError, match="host different oracles"):
        describe(RunSettings(on=(server.url, host(**files).start().url)))


def test_the_narrowest_bounds_of_all_servers_hold(server, host):
    narrower = host(job=JOB.replace("max = 10 ", "max = 3 ").replace("[-1000, 1000]", "[0, inf]")).start()
    served = describe(RunSettings(on=(server.url, narrower.url)))
    assert (served.parameters[0].min, served.parameters[0].max) == (-10, 3)
    assert served.limits == {"value": (0, 1000)}


def test_a_server_under_two_names_is_used_once(server):
    with connect(server.url, f"grpc://localhost:{server.port}") as backend:
        assert_right(Scheduler(backend, 2).run(rows(SLEEP, 10)), 10)
        assert backend.width() == len(backend.workers()) == 2


def test_workers_limits_the_calls_at_once(server):
    with connect(server.url, workers=1) as backend:
        assert_right(Scheduler(backend, 2).run(rows(NORMAL, 50)), 50)
        assert backend.width() == len(backend.workers()) == 1


def test_the_jobs_timeout_counts_a_calls_run_and_not_its_wait_for_a_worker(server):
    others = send(server.stub(), batch((HOLD, 904))), send(server.stub(), batch((HOLD, 905)))
    server.holder(904), server.holder(905)
    with connect(server.url, timeout=1) as backend:
        backend.start(await_workers(backend, 2)[0], calls((HOLD, 906)))
        assert backend.wait(2) == []
        for stream in others:
            stream.cancel()
        (event,) = until(lambda: backend.wait(1))
    assert event.replies.failures[0].kind == "timeout"
    assert gone(server.holder(906))


def test_a_proxy_in_the_environment_is_not_used(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{silent.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert describe(RunSettings(on=(server.url,))).capacity == 2


def test_closing_leaves_no_thread(server):
    before = set(threading.enumerate())
    with connect(server.url) as backend:
        assert_right(Scheduler(backend, 2).run(rows(NORMAL, 5)), 5)
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("url", ["grpc://", "grpc://host", "grpc://host:port", "grpc://a@host:1", "grpc://host:1/x"])
def test_a_bad_url_is_named(url):
    with pytest.raises(JobError, match="not of the form"):
        describe(RunSettings(on=(url,)))


def test_tls_files_with_a_plain_url_are_a_mistake(certificates, server):
    with pytest.raises(JobError, match="grpcs://"):
        describe(RunSettings(on=(server.url,), ca=certificates / "ca.pem"))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.slow
def test_the_calls_of_a_lost_server_go_to_another_and_it_is_used_again_when_it_is_back(host, fault):
    lost, other = host().start(), host().start()
    family = psutil.Process(lost.process.pid).children(recursive=True)
    with connect(lost.url, other.url) as backend, ThreadPoolExecutor() as pool:
        await_workers(backend, 2)
        scheduler = Scheduler(backend, 2, duplicates=False)
        round_ = pool.submit(scheduler.run, rows(HOLD, 6))
        until(lambda: lost.calls)
        lost.process.send_signal(fault)
        other.release()
        assert_right(round_.result(60), 6)
        assert (scheduler.started, scheduler.failed) == (7, 0)

        if fault == signal.SIGKILL:
            until(lambda: all(gone(process.pid) for process in family))
            lost.process.wait()
            lost.start(listen=lost.address)
        else:
            lost.process.send_signal(signal.SIGCONT)
        await_workers(backend, 2)
        assert_right(scheduler.run(rows(SLEEP, 6)), 6)
        assert len(lost.calls) > 1


def test_a_round_waits_for_its_only_server_to_be_restarted(host):
    server = host().start()
    with connect(server.url) as backend, ThreadPoolExecutor() as pool:
        round_ = pool.submit(Scheduler(backend, 2).run, rows(HOLD, 3))
        server.holder(0)
        server.kill()
        server.release()
        server.start(listen=server.address)
        assert_right(round_.result(60), 3)


def test_a_server_that_comes_back_with_another_oracle_gets_no_call(host):
    first, second = host().start(), host(job=OTHER_JOB)
    with connect(first.url) as backend:
        await_workers(backend, 1)
        first.kill()
        second.start(listen=first.address)
        with pytest.raises(JobError, match="different oracle from the one that this fit began with"):
            Scheduler(backend, 2).run(rows(NORMAL, 3))
    assert second.calls == []


def test_a_death_is_not_the_calls_fault_and_a_long_outage_is_an_error(host, monkeypatch):
    monkeypatch.setattr(client, "OUTAGE_SECONDS", 0.5)
    server = host().start()
    with connect(server.url) as backend:
        backend.start(await_workers(backend, 1)[0], rows(HOLD, 1))
        server.kill()
        (event,) = until(lambda: backend.wait(1))
        assert isinstance(event, Died)
        assert event.blameless
        with pytest.raises(WorkerError, match="No oracle server has answered"):
            until(lambda: backend.wait(0.1))


def test_a_rolling_restart_repeats_no_call(host):
    old, new = host().start(), host().start()
    with connect(old.url, new.url) as backend, ThreadPoolExecutor() as pool:
        await_workers(backend, 2)
        round_ = pool.submit(Scheduler(backend, 2, duplicates=False).run, rows(HOLD, 8))
        until(lambda: old.calls)
        old.process.terminate()
        until(lambda: "Draining" in old.log)
        old.release()
        new.release()
        assert_right(round_.result(60), 8)
        assert old.process.wait(60) == 0
    assert sorted(old.calls + new.calls) == list(range(8))


def test_every_replica_behind_a_name_is_used_and_new_ones_join(host, certificates, monkeypatch):
    records = ["127.0.0.2"]
    look_up = socket.getaddrinfo
    monkeypatch.setattr(fleet, "RESOLVE_SECONDS", 0.1)
    monkeypatch.setattr(
        channels.socket, "getaddrinfo", lambda _, *a, **k: [found for ip in records for found in look_up(ip, *a, **k)]
    )
    tls = "--tls-cert", certificates / "server.pem", "--tls-key", certificates / "server.key"
    first = host().start(*tls, listen="127.0.0.2:0")
    second = host().start(*tls, listen=f"127.0.0.3:{first.port}")
    with connect(f"grpcs://oracle.test:{first.port}", ca=certificates / "ca.pem") as backend:
        await_workers(backend, 1)
        records.append("127.0.0.3")
        await_workers(backend, 2)
        assert_right(Scheduler(backend, 2).run(rows(SLEEP, 6)), 6)
    assert first.calls
    assert second.calls


@pytest.mark.slow
def test_a_long_call_survives_the_keepalive_pings(server):
    with connect(server.url) as backend:
        backend.start(await_workers(backend, 2)[0], calls((HOLD, 903)))
        assert backend.wait(35) == []
        assert len(backend.workers()) == 2
        server.release(903)
        (event,) = until(lambda: backend.wait(1))
        assert not event.replies.failures
