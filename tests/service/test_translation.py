"""Every kind of call, between a job and a host that order their names differently."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist.calls import Calls
from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.service.description import BatchLimits, Description
from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.service.generated import oracle_pb2_grpc
from lpigd_dist.service.remote import attach, describe
from lpigd_dist.service.translation import Translation
from lpigd_dist.solver.problem import Parameter, Prior, Problem
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.scheduler import Scheduler
from tests.service.hosting import Host, await_workers, connect, joined, send, until

TRAJECTORY_JOB = """
[data]
inputs = ["maker", "load"]
outputs = ["u", "v", "w"]
categories = { maker = ["acme", "zenith", "nadir"] }
along = "time"
signals = ["current", "wind"]
[oracle]
simulate = "model.py:simulate"
[parameters]
a = 1.0
hidden = { start = 100, fixed = true }
b = 1.0
[serve]
limits = { wind = [-inf, 50] }
"""
TRAJECTORY_MODEL = """
import numpy as np

def simulate(x, theta, along):
    if x[1] < 0:
        raise ValueError
    time, current, wind = along.T
    jacobian = np.zeros((len(along), 3, 3))
    jacobian[:, 0, 0], jacobian[:, 0, 1], jacobian[:, 1, 2], jacobian[:, 2, 0] = time, x[0], current, wind * x[1]
    return jacobian @ theta, jacobian
"""
REORDERED = Signature(
    "simulator", ("load", "maker"), ("w", "u"), ("b", "a"), ("time", "wind", "current"), {"maker": ("nadir", "acme")}
)


@pytest.fixture(scope="module")
def trajectories(tmp_path_factory):
    server = Host(tmp_path_factory.mktemp("trajectories") / "host", TRAJECTORY_JOB, TRAJECTORY_MODEL).start()
    yield server
    server.kill()


def one_batch(backend, calls):
    backend.start(await_workers(backend, 1)[0], calls)
    (event,) = until(lambda: backend.wait(1))
    return event.replies


def test_trajectories_categories_and_jacobians_arrive_in_the_jobs_order(trajectories):
    along = np.array([[1.0, 2, 3], [4, 5, 6]]), np.ones((3, 3)), np.array([[7.0, 8, 9]])
    x, thetas = np.array([[10.0, 0], [-1, 0], [20, 1]]), np.array([[0.5, 2], [0.5, 3]])
    with connect(trajectories.url, signature=REORDERED) as backend:
        replies = one_batch(backend, Calls(x, thetas, np.array([0, 0, 1]), along))
    lost = [[np.nan, np.nan]] * 3
    np.testing.assert_array_equal(replies.values, [[40, 202], [100, 208], *lost, [480, 21]])
    np.testing.assert_array_equal(replies.jacobians[:, :, 1], [[20, 1], [50, 4], *lost, [160, 7]])
    np.testing.assert_array_equal(replies.jacobians[[0, 1, 5], :, 0], 0)
    assert {call: failure.kind for call, failure in replies.failures.items()} == {1: "error"}


def test_signals_and_categories_are_checked_by_the_server(trajectories):
    names = {"inputs": ["maker", "load"], "parameters": ["a", "b"], "along": ["time", "current", "wind"]}
    x, winds = [0, 1, 0, 1, 3, 1, 0.5, 1, 0, 1], [50, 51, 0, 0, np.nan]
    along = [number for wind in winds for number in (0, 0, 0, 1, 0, wind)]
    message = pb.Batch(x=x, thetas=[1, 1], theta_index=[0] * 5, lines=[2] * 5, along_values=along, **names)
    assert joined(send(trajectories.stub(), message)).statuses == [pb.STATUS_OK] + [pb.STATUS_OUT_OF_RANGE] * 4


def test_requests_and_replies_beyond_the_message_limits_are_split(trajectories):
    lines = 300_000  # five such calls send 36 MB, and each gets 22 MB back
    along = np.ones((lines, 3)) * [1, 2, 3]
    along[:, 0] = np.arange(lines)
    calls = Calls(np.array([[load, 1.0] for load in range(5)]), np.ones((1, 2)), np.zeros(5, np.intp), (along,) * 5)
    with connect(trajectories.url, signature=REORDERED) as backend:
        replies = one_batch(backend, calls)
        np.testing.assert_array_equal(replies.values[:, 0], np.repeat(2 * np.arange(5), lines))
        np.testing.assert_array_equal(replies.jacobians[:, 1, 1], np.tile(np.arange(lines), 5))
        too_long = replace(calls.take(np.array([0])), along=(np.ones((1_500_000, 3)),))
        with pytest.raises(JobError, match="beyond the server's limits"):
            one_batch(backend, too_long)


def test_a_gradient_loses_the_hosts_fixed_parameter(host):
    job = '[data]\ninputs = ["x"]\n[oracle]\ngradient = "model.py:gradient"\n'
    job += "[parameters]\na = 1.0\nhidden = { start = 100, fixed = true }\nb = 1.0"
    server = host(job=job, model="def gradient(x, theta):\n    return x[0] * theta").start()
    calls = Calls(np.array([[2.0]]), np.array([[3.0, 4, 5]]), np.array([0]))
    with connect(server.url, signature=Signature("gradient", ("x",), (), ("hidden", "b", "a"))) as backend:
        assert one_batch(backend, calls).values.tolist() == [[0, 8, 10]]


SIGNATURE = Signature("simulator", ("x", "kind"), ("y", "z"), ("a", "b"), (), {"kind": ("p", "q")})
SERVED = Description(
    SIGNATURE,
    (Parameter("a", 1, 0, 5, format="10.4e"), Parameter("b", 2, log=True, prior=Prior(2, 0.5))),
    {"x": (0, np.inf)},
    "print",
    3,
    BatchLimits(),
    "instance",
)
PROBLEM = Problem(np.array([[1.0, 0], [2, 1]]), (Parameter("a", 2, -1, 3), Parameter("b", 1)), SIGNATURE.inputs)


def test_a_description_survives_the_wire():
    assert Description.from_message(pb.Description.FromString(SERVED.to_message().SerializeToString()), "") == SERVED


def test_a_job_takes_the_servers_bounds_and_formats():
    _, problem, warnings = attach(SERVED, SIGNATURE, PROBLEM)
    assert problem.parameters == (Parameter("a", 2, 0, 3, format="10.4e"), Parameter("b", 1))
    assert not warnings


def test_the_journals_fingerprint_follows_the_server_and_the_jobs_order():
    def fingerprint(served=SERVED, signature=SIGNATURE):
        return attach(served, signature, PROBLEM)[0].fingerprint()

    assert fingerprint() == fingerprint(replace(SERVED, capacity=9, instance="another"))
    assert fingerprint() != fingerprint(replace(SERVED, fingerprint="another"))
    assert fingerprint() != fingerprint(signature=replace(SIGNATURE, outputs=("z", "y")))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "gradient"}, "hosts a simulator"),
        ({"inputs": ("X", "kind")}, "job's inputs"),
        ({"outputs": ("w",)}, "job's outputs"),
        ({"parameters": ("a",)}, "job's parameters"),
        ({"along": ("time",)}, "no trajectories"),
        ({"categories": {"kind": ("p", "r")}}, "one of"),
        ({"categories": {}}, "one of"),
        ({"categories": {"kind": ("p",), "x": ("p",)}}, "a number"),
    ],
)
def test_names_that_do_not_match_are_refused(change, words):
    with pytest.raises(JobError, match=words):
        attach(SERVED, replace(SIGNATURE, **change), PROBLEM)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": np.array([[1.0, 0], [-2, 1]]), "row_numbers": np.array([2, 7])}, "row 7, with -2"),
        ({"parameters": (Parameter("a", 6), Parameter("b", 1))}, "starts it at 6"),
        ({"parameters": (Parameter("a", 5, 5, 9), Parameter("b", 1))}, "no room"),
        ({"parameters": (*PROBLEM.parameters, Parameter("c", 1))}, "no parameter 'c'"),
    ],
)
def test_a_problem_beyond_what_the_host_allows_is_refused_before_any_call(change, words):
    with pytest.raises(JobError, match=words):
        attach(SERVED, SIGNATURE, replace(PROBLEM, **change))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=40), st.integers(1, 10), st.integers(60, 200))
def test_split_batches_keep_every_call_and_every_limit(lengths, most_calls, most_values):
    signature = replace(SIGNATURE, along=("time", "current"))
    limits = BatchLimits(1000, most_calls, most_values)
    translation = Translation(signature, replace(SERVED, signature=signature, batch_limits=limits))
    count = len(lengths)
    calls = Calls(np.ones((count, 2)), np.ones((count, 2)), np.arange(count), tuple(np.ones((n, 2)) for n in lengths))
    runs = list(translation.split(calls))
    assert np.concatenate(runs).tolist() == list(range(count))
    for batch in (translation.encode(calls.take(run)) for run in runs):
        assert batch.ByteSize() <= 1000
        assert len(batch.theta_index) <= most_calls
        assert 2 * sum(batch.lines) <= most_values


@contextlib.contextmanager
def foreign_server(answer):
    """The least that oracle.proto asks for, using nothing of ours but the stubs."""

    class Servicer(oracle_pb2_grpc.OracleServicer):
        def Describe(self, request, context):
            names = {"inputs": [pb.Input(name="x")], "outputs": ["y"], "parameters": [pb.Parameter(name="a")]}
            return pb.Description(kind=pb.KIND_SIMULATOR, fingerprint="v1", capacity=1, **names)

        def Evaluate(self, batches, context):
            return map(answer, batches)

    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool)
        oracle_pb2_grpc.add_OracleServicer_to_server(Servicer(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            server.stop(0)


TWO_CALLS = Calls(np.array([[2.0], [3]]), np.array([[10.0]]), np.array([0, 0]))


def test_a_minimal_server_of_someone_elses_works():
    def answer(batch):
        values = [x * batch.thetas[row] for x, row in zip(batch.x, batch.theta_index, strict=True)]
        return pb.Reply(statuses=[pb.STATUS_OK] * len(values), values=values, last=True)

    with foreign_server(answer) as url, connect(url) as backend:
        assert describe(RunSettings(on=(url,))).batch_limits == BatchLimits()
        assert Scheduler(backend, 1).run(TWO_CALLS).values.tolist() == [[20], [30]]


def test_a_servers_words_cannot_steer_the_terminal():
    reply = pb.Reply(statuses=[pb.STATUS_ERROR, 99], messages=["\x1b[2Jno", "newer"], last=True)
    with foreign_server(lambda _: reply) as url, connect(url) as backend:
        failures = one_batch(backend, TWO_CALLS).failures
    assert failures[0].message.startswith(" [2Jno")
    assert failures[1].kind == "error"


@pytest.mark.parametrize(
    "fields",
    [
        {"statuses": [1, 1], "values": [1, 1]},
        {"statuses": [1], "values": [1, 1]},
        {"statuses": [1], "values": [np.nan]},
        {"statuses": [2]},
        {"statuses": [1], "values": [1], "jacobian_calls": [0]},
    ],
)
def test_a_reply_that_does_not_fit_is_an_error(fields):
    with (
        foreign_server(lambda _: pb.Reply(last=True, **fields)) as url,
        connect(url) as backend,
        pytest.raises(WorkerError, match=r"does not follow oracle\.proto"),
    ):
        Scheduler(backend, 1).run(TWO_CALLS.take(np.array([0])))
