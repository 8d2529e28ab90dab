import contextlib
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from lpigd_dist.errors import JobError, OracleError
from lpigd_dist.journal.database import open_journal
from lpigd_dist.journal.keys import former_model_key, model_key
from lpigd_dist.oracles import umbridge
from lpigd_dist.oracles.protocol import former_fingerprint
from tests.oracles.asking import ask, build, calls, failure, signature, values

pytest.importorskip("umbridge")
TWO = signature(outputs="u v")


@contextlib.contextmanager
def serving(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        command = [sys.executable, Path(__file__).with_name("umbridge_server.py"), str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            port = listener.getsockname()[1]
            listener.close()
            try:
                yield port
            finally:
                server.kill()


@pytest.fixture(scope="module")
def url():
    with serving() as port:
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("sizes", [[1, 2], [3]])
def test_the_plain_layouts_need_no_key(url, sizes):
    replies = ask(build(names=TWO, umbridge=f"{url}/plain", config={"inputs": sizes, "gain": 2}))
    assert (replies.values.tolist(), replies.jacobians) == ([[46, 106]], None)


@pytest.mark.parametrize("model", ["forward", "backward", "both"])
@pytest.mark.parametrize("outputs", [[2], [1, 1]])
def test_a_named_layout_orders_the_values_and_the_jacobian(url, model, outputs):
    table = {"layout": [["b", 10], ["x", "a"]], "config": {"inputs": [2, 2], "outputs": outputs}}
    replies = ask(build(names=TWO, umbridge=f"{url}/{model}", **table))
    assert replies.values.tolist() == [[5 + 20 + 6 + 12, 25 + 60 + 14 + 24]]
    assert replies.jacobians.tolist() == [[[4, 1], [8, 5]]]


def test_derivatives_can_be_declined(url):
    assert ask(build(names=TWO, umbridge=f"{url}/both", jacobian=False)).jacobians is None


def test_a_trajectory_gets_its_times_through_the_config(url):
    oracle = build(names=signature(outputs="u v", along="t"), umbridge=f"{url}/decay", config={"times": "{{t}}"})
    assert values(oracle, along=[[[0], [1], [4]]]) == [[0, 2], [3, 3], [12, 6]]


def test_a_trajectory_gets_a_signal_through_the_layout(url):
    names, table = signature(along="t u"), {"layout": [["u"], ["a", "b"]], "config": {"inputs": [2, 2]}}
    replies = ask(build(names=names, umbridge=f"{url}/forward", **table), along=[[[0, 1], [1, 10]]])
    assert replies.values.tolist() == [[1 + 20 + 9 + 20], [5 + 60 + 21 + 40]]
    assert replies.jacobians.tolist() == [[[3, 4]], [[7, 8]]]


def test_a_proxy_setting_does_not_capture_loopback(url, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "other")
        assert values(build(names=TWO, umbridge=f"{url}/plain")) == [[23, 53]]


def test_a_model_that_raises_is_a_failed_call(url):
    assert "500 Internal Server Error" in failure(build(names=TWO, umbridge=f"{url}/plain"), x=[[-1]]).message


@pytest.mark.parametrize(
    ("model", "table", "words"),
    [
        ("", {}, "then the model's name"),
        ("other", {}, "It has plain, forward"),
        ("plain", {"config": {"inputs": [4]}}, r"sizes \[4\]"),
        ("plain", {"config": {"outputs": [3]}}, "returns 3 numbers"),
        ("plain", {"layout": [["x"], ["a", "c"]]}, "'c' is not an input"),
        ("plain", {"layout": [["x"], ["a", 1]]}, "leaves out b"),
    ],
)
def test_a_mismatch_is_a_job_error(url, model, table, words):
    with pytest.raises(JobError, match=words):
        ask(build(names=TWO, umbridge=f"{url}/{model}", **table))


def test_an_absent_server_is_named(monkeypatch):
    monkeypatch.setattr(umbridge, "START_SECONDS", 0)
    with socket.socket() as closed, pytest.raises(OracleError, match="Is it running"):
        closed.bind(("127.0.0.1", 0))
        ask(build(umbridge=f"http://127.0.0.1:{closed.getsockname()[1]}/plain"))


def test_a_server_that_restarts_is_waited_for_and_one_that_stays_away_is_not(monkeypatch):
    with contextlib.ExitStack() as oracles, contextlib.ExitStack() as servers:
        port = servers.enter_context(serving())
        evaluate = oracles.enter_context(build(names=TWO, umbridge=f"http://127.0.0.1:{port}/plain").open())
        servers.close()
        threading.Timer(0.5, lambda: servers.enter_context(serving(port))).start()
        assert evaluate(calls()).failures[0].kind == "error"
        assert evaluate(calls()).values.tolist() == [[23, 53]]
        servers.close()
        monkeypatch.setattr(umbridge, "RESTART_SECONDS", 0.1)
        assert "Is it running" in evaluate(calls()).failures[0].message


def test_with_a_version_the_port_is_no_part_of_the_model():
    def prints(**table):
        return {build(umbridge=f"http://127.0.0.1:{port}/plain", **table).fingerprint() for port in (4242, 4243)}

    assert (len(prints()), len(prints(version="1")), len(prints(version="1") | prints(version="2"))) == (2, 1, 2)


def test_the_sizes_are_asked_for_with_the_fields_filled_in(url):
    oracle = build(names=TWO, umbridge=f"{url}/plain", config={"gain": "{{x}}"})
    assert values(oracle) == [[46, 106]]


def test_a_journal_whose_key_has_the_address_is_kept(tmp_path):
    oracle = build(umbridge="http://127.0.0.1:4242/plain", version="1")
    assert former_fingerprint(oracle) == "ba09b8dd22b983f00c272dfb47cf8fc6e02873becb501b0443a883c195d33eab"
    with open_journal(tmp_path, former_model_key(oracle)) as journal:
        fit = journal.add_fit("fit", 1)
        journal.commit()
    with open_journal(tmp_path, model_key(oracle), former_key=former_model_key(oracle)) as journal:
        assert journal.find_fit("fit") == fit
