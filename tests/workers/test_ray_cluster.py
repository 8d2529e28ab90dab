"""A private Ray keeps to itself, and a wrong address is a quick error."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.workers.ray_cluster import connection

ROUND = """
import contextlib, json, os, signal, sys, time
import numpy as np, psutil, threadpoolctl  # which sets a variable of its own on import
from lpigd_dist.backends import open_backend
from lpigd_dist.calls import Calls
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.oracles.python import python_oracle
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.scheduler import Scheduler

home = os.environ["HOME"]
oracle = python_oracle(
    lambda x, theta: [os.environ["HOME"] == home, "RAY_AUTH_TOKEN" in os.environ],
    Signature("simulator", ("x",), ("home", "token"), ("a",)),
)
state = lambda: (dict(os.environ), signal.getsignal(signal.SIGTERM), sys.excepthook)
before = state()
with contextlib.closing(open_backend(oracle, RunSettings(on=("ray",), workers=1))) as backend:
    values = Scheduler(backend, 2).run(Calls(np.ones((1, 1)), np.ones((1, 1)), np.zeros(1, int))).values
    during = state()
    from ray._private import utils, worker
    utils.push_error_to_driver(worker.global_worker, "test", "not JSON", worker.global_worker.current_job_id)
    time.sleep(0.5)
    folder = os.path.dirname(sys.modules["ray"].nodes()[0]["RayletSocketName"])
    if sys.argv[1] == "kill":
        print(json.dumps([folder, [child.pid for child in psutil.Process().children(recursive=True)]]), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
print(json.dumps({
    "values": values[0].tolist(),
    "state kept": before == during == state(),
    "children": len(psutil.Process().children(recursive=True)),
    "folder left": os.path.exists(folder),
}))
"""


def test_a_private_ray_stays_on_loopback_and_leaves_nothing(tmp_path):
    trace_private_ray(sys.executable, tmp_path)


def addresses_in(trace):
    """Older releases find a free port by binding it on every interface. That counts only if they then listen there."""
    addresses, wildcards = [], set()
    for thread, call, descriptor, rest in re.findall(r"^(\d+) +(\w+)\((\d+)(.*)", trace, re.MULTILINE):
        found = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', rest)
        if call == "bind":
            wildcards.discard((thread, descriptor))
        if call == "bind" and found == ["0.0.0.0"]:
            wildcards.add((thread, descriptor))
        else:
            addresses += ["0.0.0.0"] if call == "listen" and (thread, descriptor) in wildcards else found
    return addresses


def trace_private_ray(python, tmp_path):
    if not shutil.which("strace") or not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs strace, iproute2 and the right to make a network namespace")
    (home := tmp_path / "home").mkdir()
    # A second interface, for Ray to listen on if it would. No route leads anywhere.
    network = "ip link set lo up; ip link add eth0 up type veth peer eth1; ip address add 10.0.0.1/32 dev eth0"
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,listen,sendto,sendmmsg",
        "-o",
        tmp_path / "trace",
    ]
    command = ["unshare", "-n", "sh", "-ec", f'{network}; exec "$@"', "-", *trace, python, "-c", ROUND, "end"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    output = subprocess.check_output(command, env=environment | {"HOME": str(home)})

    assert json.loads(output) == {"values": [1, 0], "state kept": True, "children": 0, "folder left": False}
    addresses = addresses_in((tmp_path / "trace").read_text())
    assert {"127.0.0.1"} <= set(addresses) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not list(home.iterdir())


@pytest.mark.slow
def test_a_private_ray_goes_with_its_files_when_the_coordinator_is_killed(tmp_path):
    from tests.workers.test_contract import is_alive, until

    (long := tmp_path / ("too-long-for-a-socket" * 3)).mkdir()
    run = subprocess.run(
        [sys.executable, "-c", ROUND, "kill"], stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(long)}
    )
    folder, family = json.loads(run.stdout)
    assert len(family) > 5
    until(lambda: not any(map(is_alive, family)))
    assert not os.path.exists(folder)  # noqa: PTH110
    assert not list(long.iterdir())


INTERRUPTED = """
import signal, sys, time, psutil, ray
from lpigd_dist.workers.ray_cluster import private_ray

number, connect = int(sys.argv[1]), ray._raylet.CoreWorker
signal.signal(number, signal.default_int_handler)
ray._raylet.CoreWorker = lambda *arguments: (connect(*arguments), signal.raise_signal(number))[0]
try:
    with private_ray(cpus=1):
        pass
except KeyboardInterrupt:
    time.sleep(3)  # for any thread of Ray's that is left to find the cluster gone
    print("interrupted, leaving", len(psutil.Process().children(recursive=True)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_the_middle_of_connecting_is_an_ordinary_interruption(number):
    output = subprocess.check_output([sys.executable, "-c", INTERRUPTED, str(int(number))], text=True)
    assert output == "interrupted, leaving 0\n"


@pytest.fixture
def unconnected(monkeypatch):
    monkeypatch.delitem(sys.modules, "ray", raising=False)


@pytest.mark.parametrize("address", ["ray://", "ray://head", "ray://head:port", "http://127.0.0.1:8265"])
def test_a_malformed_address_is_refused(address, unconnected, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(JobError, match="no address of a Ray cluster"), connection("ray", lambda: 1):
        pass


def test_a_cluster_that_is_not_there_is_an_error(unconnected):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"ray://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(WorkerError, match=f"no Ray cluster answers at {address}"), connection(address, lambda: 1):
            pass
