"""Real `lpigd serve` processes, and clients of them, for the tests."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import grpc
import numpy as np
import psutil

from lpigd_dist.calls import Calls
from lpigd_dist.service.client import GrpcBackend
from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.service.generated.oracle_pb2_grpc import OracleStub
from lpigd_dist.service.remote import RemoteOracle, describe
from lpigd_dist.workers.protocol import RunSettings

LPIGD = (sys.executable, "-m", "lpigd_dist")
NORMAL, RAISE, SEGFAULT, HOLD, NAN, SEES_TOKEN, SLEEP = range(7)
SECRET_OFFSET = 4242.125

MODEL = """
import ctypes, os, pathlib, time

def simulate(x, theta):
    mode, value = x
    slope, offset, shift = theta
    with open("calls", "a") as record:
        print(f"{value:g}", file=record)
    if mode == 1:
        raise RuntimeError(f"the trade secret is {offset}")
    if mode == 2:
        ctypes.string_at(0)
    if mode == 3:
        pathlib.Path(f"held-{value:g}-{os.getpid()}").touch()
        while not (os.path.exists(f"release-{value:g}") or os.path.exists("release-all")):
            time.sleep(0.01)
    if mode == 4:
        return float("nan"), 0.0
    if mode == 5:
        return float("LPIGD_TOKEN" in os.environ), 0.0
    if mode == 6:
        time.sleep(float(os.environ.get("SECONDS_A_CALL", 0.05)))
    return slope * value + offset, shift
"""

JOB = f"""
[data]
inputs = ["mode", "value"]
outputs = ["line", "shifted"]

[oracle]
simulate = "model.py:simulate"

[parameters]
slope = {{ start = 1, min = -10, max = 10 }}
offset = {{ start = {SECRET_OFFSET}, fixed = true }}
shift = 0.5

[serve]
limits = {{ value = [-1000, 1000] }}
"""


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def make_certificates(folder):
    """NAME.pem and NAME.key for a ca, a server and a client that it signed, and a stranger that it did not."""
    folder.mkdir(exist_ok=True)
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false"
    server = f"{signed} -addext subjectAltName=DNS:localhost,DNS:oracle.test"
    for name, options in {"ca": "", "stranger": "", "client": signed, "server": server}.items():
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
            f"-subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


class Host:
    """A job in a folder of its own, with no data file, and the server that hosts it."""

    def __init__(self, folder: Path, job=JOB, model=MODEL):
        self.folder = folder
        self.process = None
        folder.mkdir()
        (folder / "job.toml").write_text(job)
        (folder / "model.py").write_text(model)

    def start(self, *options, listen="127.0.0.1:0", workers=1, env=None, prefix=()):
        command = [*prefix, *LPIGD, "serve", self.folder, "--listen", listen, "--workers", workers, *options]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                map(str, command), stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | (env or {})
            )
        with self.process.stdout:
            self.url = self.process.stdout.readline().strip()
        assert self.url, self.log
        self.address = self.url.partition("://")[2]
        self.port = int(self.url.rpartition(":")[2])
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def calls(self):
        """The `value` of each call that has begun."""
        record = self.folder / "calls"
        return [float(line) for line in record.read_text().split()] if record.exists() else []

    def holder(self, value):
        """The process in the HOLD call with this value, once there is one."""
        return int(until(lambda: list(self.folder.glob(f"held-{value}-*")))[0].name.rpartition("-")[2])

    def release(self, value="all"):
        (self.folder / f"release-{value}").touch()

    def stub(self):
        return OracleStub(
            grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)])
        )


def batch(*rows, theta=(2.0, 0.25), **fields):
    """A batch of (mode, value) rows for the standard job."""
    standard = {
        "inputs": ["mode", "value"],
        "parameters": ["slope", "shift"],
        "x": np.ravel(rows).tolist(),
        "thetas": theta,
        "theta_index": [0] * len(rows),
    }
    return pb.Batch(**standard | fields)


def send(stub, message, token=None):
    return stub.Evaluate(iter([message]), metadata=[("authorization", f"Bearer {token}")] if token else ())


def joined(replies):
    whole = pb.Reply()
    for reply in replies:
        whole.MergeFrom(reply)
    return whole


def calls(*rows, theta=(2.0, 0.25)):
    return Calls(np.array(rows, dtype=float), np.array([theta]), np.zeros(len(rows), dtype=np.intp))


def connect(*urls, signature=None, timeout=None, **settings):
    run = RunSettings(on=urls, **settings)
    served = describe(run)
    return contextlib.closing(GrpcBackend(RemoteOracle(signature or served.signature, served, timeout), run))


def await_workers(backend, count):
    until(lambda: not backend.wait(0.02) and len(backend.workers()) == count)
    return list(backend.workers())
