"""A real HAProxy in front of a server, and a real forward proxy in front of a client."""

import contextlib
import shutil
import socket
import subprocess

import pytest

from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.service import channels, survey
from lpigd_dist.service.remote import describe
from lpigd_dist.workers.protocol import Died, RunSettings
from lpigd_dist.workers.scheduler import Scheduler
from tests.service.hosting import HOLD, NORMAL, SLEEP, await_workers, calls, connect, until

# With 50 s, these are the defaults of Debian's package.
HAPROXY = """
defaults
    mode http
    timeout connect 5000
    timeout client {seconds}s
    timeout server {seconds}s
listen oracle
    bind 127.0.0.1:{port} proto h2
    server only {server} proto h2
"""
TINYPROXY = "Port {port}\nListen 127.0.0.1\nBasicAuth user hunter2\n"


@pytest.fixture
def proxy(tmp_path):
    """Starts a proxy on a free port, and returns the port. Its prints go to proxy.log."""

    def start(command, configuration, **fields):
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]}")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        (tmp_path / "proxy.conf").write_text(configuration.format(port=port, **fields))
        log = stack.enter_context((tmp_path / "proxy.log").open("w"))
        process = stack.enter_context(subprocess.Popen([*command, tmp_path / "proxy.conf"], stdout=log, stderr=log))
        stack.callback(process.kill)
        until(lambda: is_listening(port))
        return port

    with contextlib.ExitStack() as stack:
        yield start


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def behind_haproxy(proxy, server, seconds):
    return f"grpc://127.0.0.1:{proxy(['haproxy', '-f'], HAPROXY, server=server.address, seconds=seconds)}"


@pytest.mark.parametrize(
    ("options", "timeout", "call"),
    [(("--heartbeat", 0.2), 2, 5), pytest.param((), 50, 70, marks=pytest.mark.slow)],
    ids=["short", "stock"],
)
def test_haproxy_cuts_neither_a_long_call_nor_an_idle_stream(host, proxy, options, timeout, call):
    server = host().start(*options, workers=2, env={"SECONDS_A_CALL": str(call)})
    with connect(behind_haproxy(proxy, server, timeout)) as backend:
        await_workers(backend, 2)
        streams = dict(backend._streams)
        scheduler = Scheduler(backend, 2)
        assert not scheduler.run(calls((SLEEP, 1))).failures
        assert (scheduler.started, server.calls) == (1, [1])
        assert backend._streams == streams


def test_calls_that_are_cut_again_and_again_give_a_warning(host, proxy, caplog):
    server = host().start()
    with connect(behind_haproxy(proxy, server, 1)) as backend:
        for lost in (1, 2):
            assert "have been lost" not in caplog.text
            backend.start(await_workers(backend, 1)[0], calls((HOLD, lost)))
            (event,) = until(lambda: backend.wait(1))
            assert isinstance(event, Died)
    assert "Running calls have been lost 2 times" in caplog.text
    assert "--heartbeat" in caplog.text


def test_a_client_that_names_a_proxy_leaves_even_the_name_to_it(host, proxy, certificates, tmp_path, monkeypatch):
    server = host().start("--tls-cert", certificates / "server.pem", "--tls-key", certificates / "server.key")
    port = proxy(["tinyproxy", "-d", "-c"], TINYPROXY)
    url, ca = f"grpcs://localhost:{server.port}", certificates / "ca.pem"
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(channels, "resolve", pytest.fail)

    monkeypatch.setenv("LPIGD_PROXY", f"http://user:hunter2@127.0.0.1:{port}")
    with connect(url, ca=ca) as backend:
        assert not Scheduler(backend, 2).run(calls((NORMAL, 1))).failures
    assert f"CONNECT localhost:{server.port}" in (tmp_path / "proxy.log").read_text()

    monkeypatch.setenv("LPIGD_PROXY", f"http://user:hunter3@127.0.0.1:{port}")
    monkeypatch.setattr(survey, "FIRST_CONTACT_SECONDS", 0)
    with pytest.raises(WorkerError, match=r"through LPIGD_PROXY.* 40[17]") as refusal:
        describe(RunSettings(on=(url,), ca=ca))
    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize("text", ["127.0.0.1:1", "socks5://a:hunter2@127.0.0.1:1", "http://a:hunter2@127.0.0.1"])
def test_a_malformed_proxy_is_refused_without_quoting_it(text, monkeypatch):
    monkeypatch.setenv("LPIGD_PROXY", text)
    with pytest.raises(JobError, match="LPIGD_PROXY must be http://HOST:PORT") as refusal:
        describe(RunSettings(on=("grpc://127.0.0.1:1",)))
    assert "hunter2" not in str(refusal.value)
