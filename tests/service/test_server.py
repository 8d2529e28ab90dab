"""Sharing, timeouts, clients that go away, and the end of a server's life."""

import signal
import subprocess
import sys
import threading
import time
import urllib.request

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.service.generated.oracle_pb2_grpc import OracleStub
from tests.service.hosting import HOLD, JOB, LPIGD, NORMAL, RAISE, SLEEP, batch, gone, joined, send, until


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


WIDE_JOB = f"""
data = {{ inputs = ["mode", "value"], outputs = {[f"y{number}" for number in range(400)]} }}
oracle = {{ simulate = "model.py:simulate" }}
parameters = {{ slope = 1, shift = 1 }}
"""
WIDE_MODEL = """
import time

def simulate(x, theta):
    with open("calls", "a") as record:
        print(x[1], file=record)
    time.sleep(0.001)
    return [1.0] * 400
"""


def unread_stream(server, value):
    """16 MB of replies, of which the client's buffers take little."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    return send(OracleStub(grpc.insecure_channel(server.address, options)), batch(*[(NORMAL, value)] * 5000))


def await_pause(server):
    def has_paused():
        before = len(server.calls)
        time.sleep(1)
        return before == len(server.calls) > 0

    until(has_paused)


@pytest.mark.slow
def test_a_client_that_stops_reading_gets_no_more_calls_and_is_dropped(host):
    server = host(job=WIDE_JOB, model=WIDE_MODEL).start()
    late = unread_stream(server, 1)
    await_pause(server)
    assert len(server.calls) < 4000
    assert joined(late).statuses == [pb.STATUS_OK] * 5000

    dropped = unread_stream(server, 2)
    until(lambda: "the client read no reply for 30 s" in server.log)
    until(lambda: server.log.count("disconnected") == 2)
    assert server.calls.count(2) < 4000
    with pytest.raises(grpc.RpcError) as refusal:
        joined(dropped)
    assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE

    blocking = unread_stream(server, 3)
    until(lambda: 3 in server.calls)
    await_pause(server)
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log
    blocking.cancel()


def test_metrics_are_off_unless_asked_for(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN] == [server.port]


def test_metrics_count_each_clients_calls_and_the_load(host, tmp_path):
    (tmp_path / "tokens").write_text("""'a "b"' = { token = "a-secret", quota = 10 }""")
    server = host().start("--tokens", tmp_path / "tokens", "--metrics-listen", "127.0.0.1:0")
    url = server.log.partition("Metrics at ")[2].split()[0]

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            text = answer.read().decode()
        assert "a-secret" not in text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        assert {sample.labels.get("client") for sample in samples} == {None, 'a "b"'}
        return {sample.labels.get("outcome", sample.name.removeprefix("lpigd_")): sample.value for sample in samples}

    stub = server.stub()
    joined(send(stub, batch((NORMAL, 1), (NORMAL, 2), (RAISE, 3)), "a-secret"))
    running = send(stub, batch((HOLD, 4)), "a-secret")
    server.holder(4)
    waiting = send(stub, batch((NORMAL, 5), (NORMAL, 6)), "a-secret")
    busy = {"answered": 2, "failed": 1, "cancelled": 0, "quota_remaining_calls": 6, "streams": 2}
    until(lambda: scrape().items() >= (busy | {"workers": 1, "busy_workers": 1, "waiting_calls": 2}).items())
    running.cancel()
    joined(waiting)
    until(lambda: scrape().items() >= {"answered": 4, "cancelled": 1, "busy_workers": 0, "streams": 0}.items())
    assert scrape()["call_seconds_total"] > 0
    server.process.terminate()
    assert server.process.wait(60) == 0


FAILING_JOB = """
data = { inputs = ["mode", "value"], outputs = ["y"] }
oracle = { command = ["sh", "-c", "echo $1; exit 1", "{{mode}}", "{{value}}", "{{slope}}", "{{shift}}"], scratch = "s" }
parameters = { slope = 1, shift = 1 }
"""


def test_only_the_last_failed_calls_keep_their_folders_also_over_a_restart(host):
    server = host(job=FAILING_JOB)
    (server.folder / "s" / "lpigd-failed-of-a-fit").mkdir(parents=True)
    for values, kept in ((range(8), [5, 6, 7]), ([8], [6, 7, 8])):
        server.start("--keep-failed", 3)
        assert set(joined(send(server.stub(), batch(*[(NORMAL, v) for v in values]))).statuses) == {pb.STATUS_ERROR}
        server.kill()
        assert sorted(float(file.read_text()) for file in server.folder.glob("s/*/lpigd.stdout")) == kept
    assert (server.folder / "s" / "lpigd-failed-of-a-fit").exists()
