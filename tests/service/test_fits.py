"""Whole fits through servers."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import lpigd_dist as lpigd
from lpigd_dist.examples.starter import write_starter
from tests.service.hosting import LPIGD, until

HOST_JOB = """
[data]
inputs = ["time", "dose"]
outputs = ["level", "spare"]
[oracle]
simulate = "model.py:simulate"
[parameters]
rate = { start = 1.0, min = 0.01, max = 10, log = true }
ceiling = { start = 2.0625, fixed = true }
floor = 0.0
"""
MODEL = """
import math, os, time

def simulate(x, theta):
    with open("calls", "a") as record:
        print(0, file=record)
    while os.path.exists("hold"):
        time.sleep(0.01)
    rate, ceiling, floor = theta
    return floor + ceiling * x[1] * math.exp(-rate * x[0]), 0.0
"""
DATA_ALONE = '[data]\nfile = "data.csv"\ninputs = ["dose", "time"]\noutputs = ["level"]'


@pytest.fixture
def job(tmp_path):
    random = np.random.default_rng(0)
    time, dose = random.uniform(0, 4, 2000), random.uniform(1, 2, 2000)
    level = 0.5 + 2.0625 * dose * np.exp(-0.7 * time) + random.normal(0, 0.02, 2000)
    np.savetxt(tmp_path / "data.csv", np.c_[time, dose, level], delimiter=",", header="time,dose,level", comments="")
    (tmp_path / "job.toml").write_text(DATA_ALONE)
    return tmp_path / "job.toml"


def test_a_job_of_data_alone_fits_resumes_and_stores_no_secret(host, job, tmp_path):
    token = {"LPIGD_TOKEN": "the-secret-token"}
    server = host(job=HOST_JOB, model=MODEL).start(env=token)
    command = [*LPIGD, "fit", job, "--on", server.url, "--out", tmp_path / "out", "--json"]
    runs = [subprocess.run(command, env=os.environ | token, capture_output=True, check=True) for _ in range(2)]
    first, again = (json.loads(run.stdout) for run in runs)

    assert first["parameters"] == again["parameters"] == pytest.approx({"rate": 0.7, "floor": 0.5}, abs=0.01)
    assert first["oracle_calls"] + again["oracle_calls"] == len(server.calls)
    assert again["replayed_calls"] > 10 * again["oracle_calls"]
    stored = b"".join([runs[0].stderr, *(file.read_bytes() for file in (tmp_path / "out").iterdir())])
    assert not any(secret.encode() in stored for secret in ("the-secret-token", "ceiling", str(server.folder)))


def test_a_journal_is_not_replayed_for_another_hidden_value(host, job, tmp_path):
    servers = [host(job=HOST_JOB.replace("2.0625", value), model=MODEL).start() for value in ("2.0625", "2.5")]
    first, second = (lpigd.run(job, on=server.url, out=tmp_path / "out") for server in servers)
    assert second.replayed_calls == 0
    assert second.parameters != first.parameters


@pytest.mark.parametrize(
    "fault",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow), signal.SIGTERM],
    ids=["killed", "frozen", "drained"],
)
@pytest.mark.slow
def test_a_fit_that_loses_a_server_gives_the_undisturbed_answer(host, job, fault):
    lost, other = (host(job=HOST_JOB, model=MODEL).start() for _ in range(2))
    undisturbed = lpigd.run(job, on=[lost.url, other.url])
    before = len(lost.calls)
    (lost.folder / "hold").touch()
    (job.parent / "job.toml").write_text(DATA_ALONE + "\n[run]\nduplicates = false")
    command = [*LPIGD, "fit", job, "--on", lost.url, "--on", other.url, "--json"]
    with subprocess.Popen(command, cwd=job.parent, stdout=subprocess.PIPE) as fit:
        until(lambda: len(lost.calls) > before)
        lost.process.send_signal(fault)
        (lost.folder / "hold").unlink()
        disturbed = json.load(fit.stdout)
    assert (fit.returncode, disturbed["failed_calls"]) == (0, 0)
    assert disturbed["parameters"] == undisturbed.parameters


def test_an_oracle_that_always_fails_is_reported_with_its_row_and_without_its_traceback(host, job):
    server = host(job=HOST_JOB, model="def simulate(x, theta):\n    raise KeyError('confidential')").start()
    with pytest.raises(lpigd.OracleError, match=r"(?s)row.*the server's log has the details") as failure:
        lpigd.run(job, on=server.url)
    assert "confidential" not in str(failure.value)


@contextlib.contextmanager
def umbridge_model(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "job.toml").write_text((folder / "job.toml").read_text().replace("4242", str(port)))

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, folder / "server.py", str(port)]) as model:
        try:
            until(listening)
            yield
        finally:
            model.kill()


def assert_same_on_a_server(host, folder):
    server = host(job="", model="")
    shutil.copytree(folder, server.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("data.*"))
    local, served = lpigd.run(folder, workers=2), lpigd.run(folder, on=server.start(workers=2).url)
    assert served.rounds > 1
    assert (served.status, served.parameters, served.stderr) == (local.status, local.parameters, local.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["simulate", "gradient", "trajectory", "command", "umbridge", "fmu"])
def test_each_kind_of_oracle_gives_the_local_answer(host, tmp_path, kind):
    folder = tmp_path / kind
    write_starter(folder, kind)
    if kind == "command":
        template = folder / "case.in.template"
        template.write_text(template.read_text().replace("{{top_rate}}", "{{top_rate:12.5e}}"))
    with umbridge_model(folder) if kind == "umbridge" else contextlib.nullcontext():
        assert_same_on_a_server(host, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["supernova", "pv_module", "power_plant", "wind_turbine", "quake_times", "skin_logistic"]
)
def test_each_reference_job_gives_the_local_answer(host, shared_jobs, name):
    assert_same_on_a_server(host, shared_jobs / name)


def test_a_long_table_is_served_for_the_labels_in_the_hosts_own_file(host, tmp_path):
    data = '[data]\nfile = "data.csv"\ninputs = []\nobservable = "well"\nalong = "time"\noutputs = ["head"]\n'
    model = "def simulate(x, theta, along):\n    return {'a': theta[0] * along[:, 0], 'b': -theta[0] * along[:, 0]}\n"
    server = host(job=f'{data}[oracle]\nsimulate = "model.py:simulate"\n[parameters]\nrate = 1\n', model=model)
    (server.folder / "data.csv").write_text("well,time\na,1\nb,1\n")
    (tmp_path / "job.toml").write_text(data)
    (tmp_path / "data.csv").write_text("well,time,head\nb,2,-6.1\nb,1,-2.8\n")
    assert lpigd.run(tmp_path / "job.toml", on=server.start().url).theta == pytest.approx([3], abs=0.01)
    (tmp_path / "data.csv").write_text("well,time,head\nb,2,-6.1\nc,1,-2.8\n")
    with pytest.raises(lpigd.OracleError):
        lpigd.run(tmp_path / "job.toml", on=server.url)
    assert "label of 'well' is not in the data" in server.log
