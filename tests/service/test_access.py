"""Safe defaults, TLS, tokens and quotas."""

import os
import shutil

import grpc
import pytest

from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.job.load import load_hosted
from lpigd_dist.service import survey
from lpigd_dist.service.accounts import Accounts
from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.service.listening import ServeSettings
from lpigd_dist.service.remote import describe
from lpigd_dist.service.server import serve
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.scheduler import Scheduler
from tests.service.hosting import (
    HOLD,
    NORMAL,
    SEES_TOKEN,
    await_workers,
    batch,
    calls,
    connect,
    gone,
    joined,
    make_certificates,
    send,
    until,
)


def tls(certificates):
    return "--tls-cert", certificates / "server.pem", "--tls-key", certificates / "server.key"


def refuse_to_serve(host, settings):
    with pytest.raises(JobError) as refusal:
        serve(load_hosted(host().folder), settings, pytest.fail)
    return str(refusal.value)


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0"])
def test_beyond_loopback_a_server_needs_both_tls_and_a_way_to_know_its_clients(host, certificates, monkeypatch, listen):
    message = refuse_to_serve(host, ServeSettings(listen))
    assert all(word in message for word in ("--tls-cert", "LPIGD_TOKEN", "--client-ca", "--insecure"))
    with_tls = ServeSettings(listen, certificates / "server.pem", certificates / "server.key")
    assert "so it needs a token" in refuse_to_serve(host, with_tls)
    monkeypatch.setenv("LPIGD_TOKEN", " ")
    assert "so it needs a token" in refuse_to_serve(host, with_tls)
    monkeypatch.setenv("LPIGD_TOKEN", "a-secret")
    assert "so it needs TLS" in refuse_to_serve(host, ServeSettings(listen))


def test_mistakes_in_the_options_are_named(host, certificates):
    pem, key, here = certificates / "server.pem", certificates / "server.key", "127.0.0.1:0"
    for settings, words in [
        (ServeSettings("50051"), "is not HOST:PORT"),
        (ServeSettings("127.0.0.1:99999"), "is not HOST:PORT"),
        (ServeSettings(here, tls_cert=pem), "Give both"),
        (ServeSettings(here, pem, certificates / "client.key"), "a certificate and its key"),
        (ServeSettings(here, pem, certificates / "absent.key"), "No such file"),
        (ServeSettings(here, client_ca=pem), "--client-ca needs TLS"),
        (ServeSettings(here, pem, key, client_ca=key), "not a readable PEM file"),
        (ServeSettings(here, tokens=certificates / "absent"), "is missing"),
        (ServeSettings(here, usage=certificates / "usage"), "only --tokens"),
        (ServeSettings(here, metrics_listen="9090"), "--metrics-listen '9090' is not HOST:PORT"),
        (ServeSettings(here, heartbeat=0), "--heartbeat must be from 0.1"),
    ]:
        assert words in refuse_to_serve(host, settings)


@pytest.mark.parametrize(
    "content",
    [
        "a = hunter2",
        "hunter2",
        "[hunter2]\n[hunter2]",
        'a = "hunter2"\nb = "hunter2"',
        'a = "hunter2 "',
        'a = { token = "hunter2", quota = -1 }',
        'a = { token = "hunter2", quota = "many" }',
        'a = { token = "hunter2", qouta = 3 }',
        "hunter2 = 3",
        'a = ""',
    ],
)
def test_a_bad_tokens_file_is_refused_without_quoting_it(tmp_path, content):
    (tmp_path / "tokens").write_text(content)
    with pytest.raises(JobError, match="tokens file") as refusal:
        Accounts(tmp_path / "tokens", None)
    assert "hunter2" not in str(refusal.value).replace(str(tmp_path), "")


def test_a_save_that_empties_the_file_for_a_moment_revokes_nobody(tmp_path):
    file = tmp_path / "tokens"
    file.write_text('a = "a-secret"')
    accounts = Accounts(file, None)
    for content in ("", 'a = "a-secret"\nb = "b-secret"', 'a = "a-secret"\nb = "b-secret"'):
        file.write_text(content)
        accounts.refresh()
        assert accounts.of_token("a-secret")
    assert accounts.of_token("b-secret")


def test_tls_with_a_token(host, certificates, monkeypatch):
    monkeypatch.setattr(survey, "FIRST_CONTACT_SECONDS", 0)
    server = host().start(*tls(certificates), env={"LPIGD_TOKEN": "right-secret"})
    url, ca = f"grpcs://localhost:{server.port}", certificates / "ca.pem"
    with pytest.raises(JobError, match="it needs a token"):
        describe(RunSettings(on=(url,), ca=ca))
    monkeypatch.setenv("LPIGD_TOKEN", "wrong-secret")
    with pytest.raises(JobError, match="unknown or revoked"):
        describe(RunSettings(on=(url,), ca=ca))

    monkeypatch.setenv("LPIGD_TOKEN", "right-secret\n")
    with connect(url, ca=ca) as backend:
        assert Scheduler(backend, 2).run(calls((SEES_TOKEN, 0))).values[0, 0] == 0
    for mistaken, error, words in (
        (RunSettings(on=(url,)), JobError, "not trusted"),
        (RunSettings(on=(url,), ca=certificates / "stranger.pem"), JobError, "not trusted"),
        (RunSettings(on=(server.url,), ca=ca), JobError, "for another name"),
        (RunSettings(on=(f"grpc://{server.address}",)), WorkerError, "needs grpcs://"),
    ):
        with pytest.raises(error, match=words):
            describe(mistaken)
    assert "-secret" not in server.log


def test_a_client_that_asks_for_tls_never_falls_back(server):
    with pytest.raises(JobError, match="does not speak TLS"):
        describe(RunSettings(on=(f"grpcs://{server.address}",)))


def test_client_certificates(host, certificates, monkeypatch):
    monkeypatch.setattr(survey, "FIRST_CONTACT_SECONDS", 0)
    ca = certificates / "ca.pem"
    server = host().start(*tls(certificates), "--client-ca", ca)
    url = f"grpcs://localhost:{server.port}"
    for pair in ({}, {"cert": certificates / "stranger.pem", "key": certificates / "stranger.key"}):
        with pytest.raises(WorkerError, match="client certificate"):
            describe(RunSettings(on=(url,), ca=ca, **pair))
    with connect(url, ca=ca, cert=certificates / "client.pem", key=certificates / "client.key") as backend:
        assert not Scheduler(backend, 2).run(calls((NORMAL, 1))).failures
    until(lambda: "'client' has used 1 calls" in server.log)


def test_one_token_is_revoked_while_the_others_go_on(host, tmp_path):
    file = tmp_path / "tokens"
    file.write_text('a = "a-secret"\nb = "b-secret"')
    server = host().start("--tokens", file, workers=2, env={"LPIGD_TOKEN": "a-secret"})
    stub = server.stub()
    revoked, kept = send(stub, batch((HOLD, 1)), "a-secret"), send(stub, batch((HOLD, 2)), "b-secret")
    worker, _ = server.holder(1), server.holder(2)

    file.write_text('b = "b-secret"')
    for replies in (revoked, None):
        with pytest.raises(grpc.RpcError) as refusal:
            joined(replies or send(stub, batch((NORMAL, 3)), "a-secret"))
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
    until(lambda: gone(worker))

    file.write_text("b = b-secret")
    until(lambda: "until it is mended" in server.log)
    with pytest.raises(grpc.RpcError) as refusal:
        joined(send(stub, batch((NORMAL, 3)), "b-secret"))
    assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE

    file.write_text('b = "b-secret"\nc = "c-secret"')
    until(lambda: "Tokens in force: 'b', 'c'" in server.log)
    server.release()
    assert joined(kept).statuses == joined(send(stub, batch((NORMAL, 4)), "c-secret")).statuses == [pb.STATUS_OK]
    assert "-secret" not in server.log
    assert "Traceback" not in server.log


def test_a_quota_is_exact_and_can_be_raised(host, tmp_path, monkeypatch):
    file = tmp_path / "tokens"
    file.write_text('a = { token = "a-secret", quota = 25 }')
    server = host().start("--tokens", file, workers=2)
    monkeypatch.setenv("LPIGD_TOKEN", "a-secret")
    with connect(server.url) as backend, pytest.raises(WorkerError, match="quota of 25 calls is spent"):
        Scheduler(backend, 2).run(calls(*[(NORMAL, 1)] * 100))
    assert len(server.calls) == 25
    until(lambda: "'a' has used 25 of 25 calls" in server.log)

    file.write_text('a = { token = "a-secret", quota = 30 }')
    until(lambda: server.log.count("Tokens in force") == 2)
    reply = joined(send(server.stub(), batch(*[(NORMAL, 1)] * 8), "a-secret"))
    assert reply.statuses == [pb.STATUS_OK] * 5 + [pb.STATUS_SKIPPED] * 3


def test_a_quota_outlasts_a_kill_in_the_middle_of_a_call_and_a_new_token(host, tmp_path):
    file = tmp_path / "tokens"
    file.write_text('a = { token = "a-secret", quota = 5 }')
    server = host().start("--tokens", file)
    assert joined(send(server.stub(), batch(*[(NORMAL, 1)] * 2), "a-secret")).statuses == [pb.STATUS_OK] * 2
    running = send(server.stub(), batch((HOLD, 2)), "a-secret")
    server.holder(2)
    server.kill()
    running.cancel()

    file.write_text('a = { token = "new-secret", quota = 5 }')
    server.start("--tokens", file)
    reply = joined(send(server.stub(), batch(*[(NORMAL, 3)] * 4), "new-secret"))
    assert reply.statuses == [pb.STATUS_OK] * 2 + [pb.STATUS_SKIPPED] * 2
    assert server.calls == [1, 1, 2, 3, 3]
    until(lambda: "'a' has used 5 of 5 calls (2 since the server started, 0 failed)" in server.log)
    [usage] = (tmp_path / "state" / "lpigd").iterdir()
    assert b"secret" not in usage.read_bytes()


def test_servers_with_one_usage_file_share_each_quota_and_refunds_return_to_it(tmp_path):
    (file := tmp_path / "tokens").write_text('a = { token = "a-secret", quota = 10 }')
    one, other = (Accounts(file, None, tmp_path / "usage").named("a") for _ in range(2))
    assert [one.charge(7), other.charge(7), one.charge(1), one.charge(-2), other.charge(7)] == [7, 3, 0, -2, 2]


def test_no_call_is_made_on_a_quota_that_cannot_be_recorded(host, tmp_path):
    file, usage = tmp_path / "tokens", tmp_path / "usage"
    file.write_text('a = { token = "a-secret", quota = 5 }\nb = "b-secret"')
    server = host().start("--tokens", file, "--usage", usage)
    recorded = usage.read_bytes()
    usage.write_text("not a database" * 100)
    assert "cannot be recorded" in refuse_to_serve(host, ServeSettings("127.0.0.1:0", tokens=file, usage=usage))
    stub = server.stub()
    assert joined(send(stub, batch((NORMAL, 1)), "a-secret")).statuses == [pb.STATUS_SKIPPED]
    with pytest.raises(grpc.RpcError, match="cannot record"):
        joined(send(stub, batch((NORMAL, 1)), "a-secret"))
    assert joined(send(stub, batch((NORMAL, 2)), "b-secret")).statuses == [pb.STATUS_OK]
    usage.write_bytes(recorded)
    assert joined(send(stub, batch((NORMAL, 3)), "a-secret")).statuses == [pb.STATUS_OK]
    assert server.calls == [2, 3]


def test_tokens_without_quotas_write_nothing(tmp_path):
    (file := tmp_path / "tokens").write_text('a = "a-secret"')
    assert Accounts(file, None).named("a").charge(3) == 3
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.skipif(os.name != "posix", reason="needs Unix permissions")
@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "words"),
    [
        (0o620, 0o700, "can be written by other users"),
        (0o602, 0o700, "can be written by other users"),
        (0o600, 0o770, "can be replaced by other users"),
        (0o600, 0o777, "can be replaced by other users"),
        (0o640, 0o755, None),
        (0o440, 0o3777, None),  # as Kubernetes mounts a secret
    ],
)
def test_a_tokens_file_that_others_can_write_is_refused_at_the_start_and_later(tmp_path, file_mode, folder_mode, words):
    (folder := tmp_path / "real").mkdir()
    (file := folder / "tokens").write_text('a = "a-secret"')
    (link := tmp_path / "link").symlink_to(file)
    running = Accounts(link, None)
    file.chmod(file_mode)
    folder.chmod(folder_mode)
    running.refresh(), running.refresh()
    assert running.broken == bool(words)
    if words:
        with pytest.raises(JobError, match=f"{words}.* chmod go-w"):
            Accounts(file, None)
        file.chmod(0o600)
        folder.chmod(0o700)
        running.refresh(), running.refresh()
        assert not running.broken


def test_renewed_certificates_serve_new_connections_and_cut_no_call(host, certificates, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "FIRST_CONTACT_SECONDS", 0)
    live, renewed = shutil.copytree(certificates, tmp_path / "live"), make_certificates(tmp_path / "renewed")
    server = host().start(*tls(live), "--client-ca", live / "ca.pem")
    url = f"grpcs://localhost:{server.port}"

    def client(authority, own):
        return {"ca": authority / "ca.pem", "cert": own / "client.pem", "key": own / "client.key"}

    with connect(url, **client(certificates, certificates)) as backend:
        backend.start(await_workers(backend, 1)[0], calls((HOLD, 1)))
        server.holder(1)
        shutil.copy(renewed / "server.pem", live)  # its key has yet to come
        until(lambda: "Still using the earlier TLS files" in server.log)
        assert describe(RunSettings(on=(url,), **client(certificates, certificates))).capacity == 1

        for name in ("ca.pem", "server.key"):
            shutil.copy(renewed / name, live)
        until(lambda: "New connections use them" in server.log)
        for _ in range(2):
            assert describe(RunSettings(on=(url,), **client(renewed, renewed))).capacity == 1
        with pytest.raises(JobError, match="not trusted"):
            describe(RunSettings(on=(url,), **client(certificates, renewed)))
        with pytest.raises(WorkerError, match="client certificate"):
            describe(RunSettings(on=(url,), **client(renewed, certificates)))
        server.release()
        (event,) = until(lambda: backend.wait(1))
        assert not event.replies.failures
    server.process.terminate()
    assert server.process.wait(60) == 0
