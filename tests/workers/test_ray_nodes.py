"""Ray clusters of several hosts, in network namespaces, started with our settings."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from deploy.namespaces.hosts import CLIENT_PORT, await_ray_nodes, network, start_ray_head, start_ray_node
from tests.workers.test_contract import until

pytestmark = pytest.mark.slow

NOTICE_SECONDS = 10

# Each call marks the address of its host. On the host named in the file `stall`, it then hangs.
MODEL = """
import pathlib, subprocess, time
from law import decay

HOST = subprocess.check_output(["ip", "-br", "-4", "address", "show", "eth0"], text=True).split()[-1].split("/")[0]
MARKS = pathlib.Path({marks!r})

def simulate(x, theta):
    print("called on", HOST, "from", __file__)
    (MARKS / HOST).touch()
    while (MARKS / "stall").exists() and HOST in (MARKS / "stall").read_text():
        (MARKS / f"stalled-{{HOST}}").touch()
        time.sleep(0.1)
    time.sleep(0.02)
    return decay(x[0], *theta)
"""
JOB = """
data = { file = "data.csv", inputs = ["t"], outputs = ["y"] }
oracle = { simulate = "model.py:simulate" }
parameters = { size = 1.0, rate = 0.1 }
method = { nodes = "all" }
"""


@pytest.fixture
def hosts():
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    with network(4) as hosts:
        yield hosts


@pytest.fixture
def marks(tmp_path):
    (tmp_path / "marks").mkdir()
    return tmp_path / "marks"


@pytest.fixture
def job(tmp_path, marks):
    (folder := tmp_path / "job").mkdir()
    (folder / "model.py").write_text(MODEL.format(marks=str(marks)))
    (folder / "law.py").write_text("import math\ndecay = lambda t, size, rate: size * math.exp(-rate * t)\n")
    (folder / "data.csv").write_text("t,y\n" + "".join(f"{t},{3 * 0.8**t + 0.01 * (-1) ** t}\n" for t in range(20)))
    (folder / "job.toml").write_text(JOB)
    return folder


def without(folder):
    """A prefix for a command that must not see this folder."""
    return ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', folder]


def start_fit(host, environment, job, out, *options, run="", python=sys.executable):
    (job / "job.toml").write_text(f"{JOB}run = {{ {run} }}")
    command = [python, "-m", "lpigd_dist", "fit", job, "--json", "--out", job.parent / out, *options]
    return host.start(command, environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def answer(fit):
    output, errors = fit.communicate()
    assert fit.returncode == 0, errors
    result = json.loads(output)
    return result["parameters"], result["stderr"]


def failure(fit):
    errors = fit.communicate()[1]
    assert "Traceback" not in errors, errors
    return fit.returncode, " ".join(errors.split())


@pytest.mark.parametrize("fault", ["kill", "partition"])
def test_a_lost_node_is_noticed_within_ten_seconds_and_changes_no_answer(hosts, job, marks, fault):
    head, kept, lost, _ = hosts
    undisturbed = answer(start_fit(head, {}, job, "local", "--workers", "2"))
    environment = start_ray_head(head, "--num-cpus=0")
    for host in (kept, lost):
        start_ray_node(host, environment, "--num-cpus=1")
    await_ray_nodes(head, environment, 3)

    # Both stall, so that the fit cannot end before the second worker has a call. No duplicate hides the loss.
    (marks / "stall").write_text(f"{kept.address} {lost.address}")
    fit = start_fit(head, environment, job, "ray", "--on", "ray", run="duplicates = false")
    until(lambda: len(list(marks.glob("stalled-*"))) == 2)
    (marks / "stall").write_text(lost.address)
    while (
        time.time() - (marks / kept.address).stat().st_mtime < 2 or time.time() - (marks / "stall").stat().st_mtime < 2
    ):
        time.sleep(0.1)  # until the round waits for the stalled call alone

    (marks / kept.address).unlink()
    start = time.monotonic()
    getattr(lost, fault)()
    until((marks / kept.address).exists)
    print(f"noticed after {(noticed := time.monotonic() - start):.1f} s")
    assert noticed < NOTICE_SECONDS
    assert answer(fit) == undisturbed


def test_a_fit_starts_with_the_nodes_it_has_and_ships_its_code_to_those_that_join(hosts, job, marks):
    head, late, _, _ = hosts
    environment = start_ray_head(head, "--num-cpus=1")
    await_ray_nodes(head, environment, 1)
    (marks / "stall").write_text(head.address)
    fit = start_fit(head, environment, job, "out", "--on", "ray")
    until((marks / f"stalled-{head.address}").exists)
    start_ray_node(late, environment, "--num-cpus=1", prefix=without(job))

    assert answer(fit)[0] == pytest.approx({"size": 3, "rate": 0.223}, rel=0.01)
    sources = dict(re.findall(r"called on (\S+) from (\S+)", (job.parent / "out" / "oracle.log").read_text()))
    assert sources[head.address] == str(job / "model.py")
    assert not sources[late.address].startswith(str(job))
    assert not Path(sources[late.address]).exists()


def test_a_machine_outside_the_cluster_fits_through_ray_client(hosts, job, marks):
    head, licensed, _, laptop = hosts
    environment = start_ray_head(head, "--num-cpus=2", f"--ray-client-server-port={CLIENT_PORT}")
    start_ray_node(licensed, environment, "--num-cpus=2", '--resources={"licence": 1}', prefix=without(job))
    await_ray_nodes(head, environment, 2)
    token, on = {"RAY_AUTH_TOKEN": environment["RAY_AUTH_TOKEN"]}, ("--on", f"ray://{head.address}:{CLIENT_PORT}")

    on_ray = answer(start_fit(laptop, token, job, "ray", *on, run="resources = { licence = 1 }"))
    assert [mark.name for mark in marks.iterdir()] == [licensed.address]
    assert on_ray == answer(start_fit(laptop, {}, job, "local", "--workers", "1"))

    status, message = failure(start_fit(laptop, token, job, "wide", *on, run="cpus = 3"))
    assert (status, "CPU = 3, which no Ray node has" in message) == (2, True)
    status, message = failure(start_fit(laptop, {"RAY_AUTH_TOKEN": "mistyped"}, job, "refused", *on))
    assert (status, "RAY_AUTH_TOKEN" in message) == (1, True)


@pytest.mark.parametrize("on", ["ray", "ray://"])
def test_a_lost_head_ends_the_fit_with_an_error(hosts, job, marks, on):
    head, node, _, _ = hosts
    environment = start_ray_head(head, "--num-cpus=0", f"--ray-client-server-port={CLIENT_PORT}")
    start_ray_node(node, environment, "--num-cpus=1")
    await_ray_nodes(head, environment, 2)
    (marks / "stall").write_text(node.address)
    place = on.replace("//", f"//{head.address}:{CLIENT_PORT}")
    fit = start_fit(head if on == "ray" else node, environment, job, "out", "--on", place)
    until((marks / f"stalled-{node.address}").exists)
    for pid in set(head.pids()) - {fit.pid}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    status, message = failure(fit)
    assert (status, "Run the fit again to resume" in message) == (1, True), message


def trace_two_nodes(python, hosts, job, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    head, node, _, _ = hosts
    script = f"""
        export RAY_AUTH_TOKEN=for-this-test RAY_ADDRESS={head.address}:6379
        node="$0 -m lpigd_dist.workers.ray_node --num-cpus=1"
        $node --head --node-ip-address={head.address} & head=$!
        ip netns exec {node.namespace} $node --address=$RAY_ADDRESS & other=$!
        trap 'kill $head $other' EXIT
        count='from lpigd_dist.workers.ray_cluster import await_nodes; assert await_nodes(2) == 2'
        $0 -c "$count"
        $0 -m lpigd_dist fit {job} --on ray --out {tmp_path / "out"}
        if (unset RAY_AUTH_TOKEN; $0 -c "$count"); then exit 1; fi
    """
    (home := tmp_path / "home").mkdir()
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", tmp_path / "trace"]
    head.run([*trace, "sh", "-ec", script, python], {"HOME": str(home)})
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', (tmp_path / "trace").read_text())
    assert {head.address, node.address} <= set(addresses) <= {head.address, node.address, "127.0.0.1", "::1"}
    assert not (home / ".ray").exists()


def test_losing_the_last_node_ends_the_fit_with_an_error(hosts, job, marks):
    head, node, _, _ = hosts
    environment = start_ray_head(head, "--num-cpus=0")
    start_ray_node(node, environment, "--num-cpus=1")
    await_ray_nodes(head, environment, 2)
    (marks / "stall").write_text(node.address)
    fit = start_fit(head, environment, job, "out", "--on", "ray")
    until((marks / f"stalled-{node.address}").exists)
    node.kill()
    status, message = failure(fit)
    assert (status, "every Ray node with CPU = 1 was lost" in message) == (1, True)


CALLER = """
import concurrent.futures, sys, ray, lpigd_dist as lpigd

ray.init()
with concurrent.futures.ThreadPoolExecutor() as threads:
    fits = [threads.submit(lpigd.run, sys.argv[1], on="ray", workers=1) for _ in range(2)]
assert [fit.result().status for fit in fits] == ["converged"] * 2
assert ray.get(ray.remote(num_cpus=2)(lambda: "still running").remote()) == "still running"
"""


def test_a_callers_own_connection_serves_fits_and_gets_its_cpus_back(hosts, job):
    head = hosts[0]
    environment = start_ray_head(head, "--num-cpus=2")
    await_ray_nodes(head, environment, 1)
    head.run([sys.executable, "-c", CALLER, job / "job.toml"], environment)
    status, message = failure(start_fit(head, environment | {"RAY_AUTH_TOKEN": "mistyped"}, job, "out", "--on", "ray"))
    assert (status, "RAY_AUTH_TOKEN" in message) == (1, True), message
