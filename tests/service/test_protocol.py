"""What a client that has only oracle.proto sees of the server."""

import json
import math
import shutil
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from lpigd_dist.service.generated import oracle_pb2 as pb
from tests.service.hosting import NAN, NORMAL, RAISE, SECRET_OFFSET, SEGFAULT, batch, joined, send


def test_the_description_has_all_but_the_fixed_parameters(server):
    description = server.stub().Describe(pb.DescribeRequest())
    assert description.kind == pb.KIND_SIMULATOR
    assert list(description.inputs) == [pb.Input(name="mode"), pb.Input(name="value", min=-1000, max=1000)]
    assert description.outputs == ["line", "shifted"]
    assert list(description.parameters) == [
        pb.Parameter(name="slope", start=1, min=-10, max=10),
        pb.Parameter(name="shift", start=0.5),
    ]
    assert description.capacity == 2
    assert "offset" not in str(description)


def test_columns_are_matched_by_name(server):
    swapped = batch((3, NORMAL), theta=(0.25, 2), inputs=["value", "mode"], parameters=["shift", "slope"])
    assert joined(send(server.stub(), swapped)).values == [6 + SECRET_OFFSET, 0.25]


def test_one_stream_answers_batch_after_batch(server):
    replies = list(server.stub().Evaluate(iter([batch((NORMAL, 1)), batch((NORMAL, 2))])))
    assert [(reply.values[0] - SECRET_OFFSET, reply.last) for reply in replies] == [(2, True), (4, True)]


def test_each_call_has_its_own_status(server):
    rows = (NORMAL, 1), (RAISE, 0), (NORMAL, 1001), (NAN, 0), (NORMAL, math.nan), (NORMAL, 2)
    reply = joined(send(server.stub(), batch(*rows)))
    names = [pb.Status.Name(status).removeprefix("STATUS_") for status in reply.statuses]
    assert names == ["OK", "ERROR", "OUT_OF_RANGE", "INVALID", "OUT_OF_RANGE", "OK"]
    assert reply.values == [2 + SECRET_OFFSET, 0.25, 4 + SECRET_OFFSET, 0.25]
    assert "'value' is 1001.0, but the server allows finite values from -1000.0 to 1000.0" in reply.messages[1]
    assert 1001 not in server.calls


@pytest.mark.parametrize("theta", [(10.5, 0), (1, math.inf), (math.nan, 0)])
def test_parameters_out_of_bounds_never_reach_the_oracle(server, theta):
    assert joined(send(server.stub(), batch((NORMAL, 777), theta=theta))).statuses == [pb.STATUS_OUT_OF_RANGE]
    assert 777 not in server.calls


def test_a_traceback_stays_in_the_servers_log(server):
    (message,) = joined(send(server.stub(), batch((RAISE, 0)))).messages
    assert not any(secret in message for secret in ("trade secret", "4242", "model.py", "/"))
    entry = server.log.partition(f"Failure {message.split()[-1].rstrip('.')}:")[2]
    assert "model.py" in entry
    assert "trade secret" in entry


def test_the_server_outlives_any_number_of_crashes_and_retries_none(server):
    for _ in range(4):
        assert joined(send(server.stub(), batch((SEGFAULT, 666)))).statuses == [pb.STATUS_CRASH]
    assert server.calls.count(666) == 4
    assert joined(send(server.stub(), batch((NORMAL, 1)))).statuses == [pb.STATUS_OK]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"theta_index": []}, "from 1 to 10000"),
        ({"theta_index": [0] * 10_001}, "from 1 to 10000"),
        ({"theta_index": [1]}, "too few for theta_index"),
        ({"thetas": [1, 1] * 2}, "more than there are calls"),
        ({"thetas": [1, 1, 1]}, "thetas has 3 numbers"),
        ({"x": [0, 1, 2]}, "x has 3 numbers"),
        ({"inputs": ["mode", "mode"]}, "columns of x"),
        ({"inputs": []}, "columns of x"),
        ({"lines": [4]}, "lines needs"),
        ({"along": ["time"]}, "columns of along_values"),
    ],
)
def test_a_malformed_batch_is_refused(server, fields, words):
    with pytest.raises(grpc.RpcError) as refusal:
        joined(send(server.stub(), batch((NORMAL, 1), **fields)))
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert words in refusal.value.details()


def test_a_fixed_parameter_is_refused_like_one_that_does_not_exist(server):
    def refusal(name):
        with pytest.raises(grpc.RpcError) as caught:
            joined(send(server.stub(), batch((NORMAL, 1), parameters=["slope", name])))
        return caught.value.code(), caught.value.details()

    assert refusal("offset") == refusal("nonsense")


def test_a_batch_for_another_oracle_is_refused(server):
    with pytest.raises(grpc.RpcError) as refusal:
        joined(send(server.stub(), batch((NORMAL, 1), fingerprint="another")))
    assert refusal.value.code() is grpc.StatusCode.FAILED_PRECONDITION


def test_a_message_beyond_the_stated_size_is_refused(server):
    stub = server.stub()
    limit = stub.Describe(pb.DescribeRequest()).limits.batch_bytes
    with pytest.raises(grpc.RpcError) as refusal:
        joined(send(stub, batch((NORMAL, 1), fingerprint="x" * limit)))
    assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert joined(send(stub, batch((NORMAL, 1)))).statuses == [pb.STATUS_OK]


def test_health_and_reflection_are_standard(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for service in ("", "lpigd.v1.Oracle"):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == answer.SERVING
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert {"lpigd.v1.Oracle", "grpc.health.v1.Health"} <= set(reflected.get_services())
        assert reflected.FindFileContainingSymbol("lpigd.v1.Oracle").name == "lpigd/v1/oracle.proto"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_works(server):
    def grpcurl(method, request):
        command = ["grpcurl", "-plaintext", "-d", json.dumps(request), server.address, method]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    assert grpcurl("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}
    assert grpcurl("lpigd.v1.Oracle/Describe", {})["outputs"] == ["line", "shifted"]
    names = {"inputs": ["mode", "value"], "parameters": ["slope", "shift"]}
    reply = grpcurl("lpigd.v1.Oracle/Evaluate", names | {"x": [0, 3], "thetas": [2, 7], "theta_index": [0]})
    assert (reply["statuses"], reply["values"]) == (["STATUS_OK"], [6 + SECRET_OFFSET, 7])
