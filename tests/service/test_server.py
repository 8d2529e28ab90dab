"""Sharing, timeouts, clients that go away, and the end of a server's life."""

import signal
import subprocess
import sys
import threading

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lpigd_dist.service.generated import oracle_pb2 as pb
from tests.service.hosting import HOLD, JOB, LPIGD, NORMAL, SLEEP, batch, gone, joined, send, until


def health(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return answer.ServingStatus.Name(answer.status)


def test_a_hung_call_is_killed_at_the_timeout(host):
    server = host(job=JOB.replace("[oracle]", "[oracle]\ntimeout = 2")).start()
    replies = send(server.stub(), batch((HOLD, 1)))
    worker = server.holder(1)
    assert joined(replies).statuses == [pb.STATUS_TIMEOUT]
    assert gone(worker)
    assert joined(send(server.stub(), batch((NORMAL, 2)))).statuses == [pb.STATUS_OK]
    assert server.calls == [1, 2]


def test_a_client_that_is_killed_frees_its_workers(server):
    script = (
        "import sys; from tests.service.hosting import *\n"
        "with connect(sys.argv[1]) as backend:\n"
        "    for worker, value in zip(await_workers(backend, 2), (901, 902)):\n"
        "        backend.start(worker, calls((HOLD, value)))\n"
        "    backend.wait(300)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path}\n{script}", server.url]
    ) as client:
        try:
            workers = [server.holder(901), server.holder(902)]
        finally:
            client.kill()
    until(lambda: all(map(gone, workers)))
    assert joined(send(server.stub(), batch((NORMAL, 1)))).statuses == [pb.STATUS_OK]


@pytest.mark.parametrize("tokens", [("a-secret", "b-secret"), ("a-secret", "a-secret")], ids=["tokens", "connections"])
def test_a_newcomer_gets_half_of_the_workers_from_a_client_with_a_long_queue(host, tmp_path, tokens):
    (tmp_path / "tokens").write_text('a = "a-secret"\nb = "b-secret"')
    server = host().start("--tokens", tmp_path / "tokens", workers=2, env={"SECONDS_A_CALL": "0.15"})
    stub = server.stub()
    greedy = [send(stub, batch(*[(SLEEP, 1)] * 500), tokens[0]) for _ in range(10)]
    until(lambda: server.calls)
    assert joined(send(server.stub(), batch(*[(SLEEP, 2)] * 6), tokens[1])).statuses == [pb.STATUS_OK] * 6
    begun = server.calls
    shared = begun[begun.index(2) : len(begun) - begun[::-1].index(2)]
    # Equal shares give about 5; a turn for each stream would give 50.
    assert 1 <= shared.count(1) <= 20
    for stream in greedy:
        stream.cancel()


def test_the_queue_has_a_limit(host):
    stub = host().start().stub()
    done = threading.Event()

    def one_batch_and_stay():
        yield batch((NORMAL, 1))
        done.wait(60)

    streams = []
    for _ in range(64):
        streams.append(stub.Evaluate(one_batch_and_stay()))
        assert next(streams[-1]).last
    with pytest.raises(grpc.RpcError) as refusal:
        joined(send(stub, batch((NORMAL, 1))))
    assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
    assert "the limit is 64 streams" in refusal.value.details()
    with pytest.raises(grpc.RpcError, match="queue is full"):
        stub.Describe(pb.DescribeRequest())
    done.set()
    assert [list(stream) for stream in streams] == [[]] * 64
    assert joined(send(stub, batch((NORMAL, 1)))).statuses == [pb.STATUS_OK]


def test_sigterm_finishes_running_calls_and_takes_no_more(host):
    server = host().start("--health-listen", "127.0.0.1:0")
    probe = server.log.partition("Health checks alone at grpc://")[2].split()[0]
    assert health(probe) == "SERVING"
    replies = send(server.stub(), batch((HOLD, 1), (NORMAL, 2)))
    server.holder(1)
    family = psutil.Process(server.process.pid).children(recursive=True)

    server.process.send_signal(signal.SIGTERM)
    until(lambda: health(server.address) == health(probe) == "NOT_SERVING")
    with pytest.raises(grpc.RpcError) as refusal:
        joined(send(server.stub(), batch((NORMAL, 3))))
    assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
    server.release()

    assert [next(replies).statuses, next(replies).statuses] == [[pb.STATUS_OK], [pb.STATUS_SKIPPED]]
    assert server.process.wait(60) == 0
    assert server.calls == [1]
    assert all(gone(process.pid) for process in family)
    assert "In all, 'anonymous' has used 1 calls" in server.log


@pytest.mark.parametrize(("last", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_second_signal_ends_a_drain_and_leaves_no_process(host, last, status):
    if last == signal.SIGINT and signal.getsignal(last) is signal.SIG_IGN:
        pytest.skip("a background job ignores SIGINT")
    server = host().start()
    replies = send(server.stub(), batch((HOLD, 1)))
    server.holder(1)
    family = psutil.Process(server.process.pid).children(recursive=True)
    server.process.send_signal(signal.SIGTERM)
    until(lambda: "Draining" in server.log)
    server.process.send_signal(last)
    assert server.process.wait(60) == status
    with pytest.raises(grpc.RpcError):
        joined(replies)
    until(lambda: all(gone(process.pid) for process in family))
    assert "Traceback" not in server.log


def test_a_port_in_use_is_not_shared(server):
    ended = subprocess.run([*LPIGD, "serve", server.folder, "--listen", server.address], capture_output=True, text=True)
    assert ended.returncode == 2
    assert f"Cannot listen on {server.address}" in ended.stderr


def test_an_oracle_that_cannot_be_set_up_is_never_served(host):
    broken = host(model="raise ImportError('no licence server')")
    command = [*LPIGD, "serve", broken.folder, "--listen", "127.0.0.1:0", "--workers", "1"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "no licence server" in ended.stderr
