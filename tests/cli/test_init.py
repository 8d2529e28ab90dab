"""Each starter is written, checked and fitted as a user would, and gives back the parameters behind its data."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from lpigd_dist.examples import starter

TRUTH = dict.fromkeys(["simulate", "command", "umbridge"], starter.ENZYME)
TRUTH |= {"gradient": starter.FAILURES, "trajectory": starter.BATTERY, "fmu": starter.BATTERY, "groups": starter.TABLET}


def lpigd(*arguments, cwd, status=0):
    done = subprocess.run([sys.executable, "-m", "lpigd_dist", *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stderr


@contextlib.contextmanager
def running(*command, cwd):
    with subprocess.Popen([sys.executable, *command], cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


SLOW_STARTERS = "command", "fmu", "umbridge", "trajectory"


@pytest.fixture(
    params=[pytest.param(kind, marks=[pytest.mark.slow] * (kind in SLOW_STARTERS)) for kind in starter.MEASUREMENTS]
)
def kind(request, tmp_path):
    """A starter in tmp_path/job, with its server if it has one."""
    for package in starter.NEEDS.get(request.param, ()):
        pytest.importorskip(package)
    assert "lpigd fit job/job.toml" in lpigd("init", "job", "--oracle", request.param, cwd=tmp_path)
    if request.param != "umbridge":
        yield request.param
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = tmp_path / "job/job.toml"
    job.write_text(job.read_text().replace("4242", str(port)))
    with running("job/server.py", str(port), cwd=tmp_path) as server:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield request.param


def fitted(kind, folder, *options):
    result = json.loads(lpigd("fit", "job/job.toml", "--json", "--fresh", *options, cwd=folder))
    found, errors = (np.array(list(result[key].values())) for key in ("parameters", "stderr"))
    assert (np.abs(found - TRUTH[kind]) < 4 * errors).all()
    assert (errors < 0.1 * np.abs(found)).all()
    return result["parameters"]


def test_a_starter_fits(kind, tmp_path):
    fitted(kind, tmp_path, "--workers", "2")


@pytest.mark.slow
def test_a_starter_passes_its_check_and_gives_one_answer_on_every_backend(kind, tmp_path):
    warnings = json.loads(lpigd("check", "job/job.toml", "--json", cwd=tmp_path))["warnings"]
    assert [warning for warning in warnings if "save nothing" not in warning] == []
    answers = [fitted(kind, tmp_path, "--workers", "2", "--on", on) for on in ("local", "ray")]
    serve = "-m", "lpigd_dist", "serve", "job/job.toml", "--listen", "127.0.0.1:0", "--workers", "2"
    with running(*serve, cwd=tmp_path) as server:
        url = next(word for word in server.stdout.readline().split() if word.startswith("grpc://"))
        assert "forecast" in lpigd("check", "job/job.toml", "--on", url, cwd=tmp_path)
        answers.append(fitted(kind, tmp_path, "--on", url))
    assert answers[0] == answers[1] == answers[2]


def test_init_replaces_nothing(tmp_path):
    (tmp_path / "data.csv").write_text("mine")
    assert "already has data.csv" in lpigd("init", ".", cwd=tmp_path, status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_unknown_kind_lists_the_kinds(tmp_path):
    assert "command, umbridge, fmu" in lpigd("init", "job", "--oracle", "matlab", cwd=tmp_path, status=2)
