import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from lpigd_dist.bench.workers import sleeper
from lpigd_dist.bench.workers.rig import SLEEPER_JOB, open_rig
from lpigd_dist.job.load import load_hosted
from lpigd_dist.workers.protocol import RunSettings

SMALL = ["--workers", "1", "--workers", "2", "--calls", "4", "--seconds", "0.02", "--rounds", "1"]


@pytest.mark.parametrize("on", ["local", *(pytest.param(on, marks=pytest.mark.slow) for on in ("ray", "grpc"))])
@pytest.mark.slow
def test_scaling_gives_a_table_json_and_a_plot(on, tmp_path):
    command = [sys.executable, "-m", "lpigd_dist", "bench", "scaling", "--on", on, "--out", tmp_path, *SMALL]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    points = json.loads((tmp_path / "scaling.json").read_text())["results"]
    assert [(point["kind"], point["workers"], point["calls"]) for point in points] == [
        ("strong", 1, 4),
        ("strong", 2, 4),
        ("weak", 1, 2),
        ("weak", 2, 4),
        ("straggler", 2, 4),
    ]
    for point in points:
        assert point["efficiency"] == pytest.approx(point["calls"] * 0.02 / point["workers"] / point["round_seconds"])
        assert f"{100 * point['efficiency']:.3g}" in done.stdout
        assert point["efficiency"] < 1
    assert points[-1]["round_seconds"] > 20 * 0.02 or points[-1]["extra_calls"]
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_whole_fit_waits_for_its_calls(tmp_path):
    options = ["--fit", "at_bound", "--on", "inline", "--workers", "1", "--seconds", "0.005", "--out", tmp_path]
    done = subprocess.run([sys.executable, "-m", "lpigd_dist", "bench", "scaling", *options], capture_output=True)
    assert done.returncode == 0, done.stderr
    (fit,) = json.loads((tmp_path / "fits.json").read_text())["results"]
    assert fit["status"] == "converged"
    assert fit["seconds"] > 0.5 * 0.005 * fit["calls"]


def test_call_times_are_lognormal_and_fixed_by_the_call(monkeypatch):
    slept, delayed = [], sleeper.Delayed(lambda x, theta: x[:, 0] * theta, 0.2, 0.7)
    monkeypatch.setattr(sleeper.time, "sleep", slept.append)
    assert [delayed(np.array([float(x)]), np.ones(1)) for x in [*range(5000), 0]] == [*range(5000), 0]
    assert (np.mean(slept), np.log(slept).std()) == pytest.approx((0.2, 0.7), rel=0.05)
    assert slept[-1] == slept[0]


def test_timed_rounds_are_really_run_and_journalled(tmp_path):
    with open_rig(RunSettings(on=("inline",), workers=1), tmp_path) as rig:
        rig.time_round(10, 0)
        rig.time_round(10, 0)
        assert (rig.rounds.oracle_calls, rig.rounds.replayed_calls) == (20, 0)
        (tmp_path / "copy").write_bytes(next(tmp_path.glob("*/journal.sqlite")).read_bytes())
    with closing(sqlite3.connect(tmp_path / "copy")) as journal:
        assert journal.execute("SELECT sum(length(vals)) FROM batches").fetchone() == (20 * 2 * 8,)


def test_the_named_worker_and_its_replacement_are_slow(monkeypatch):
    slept, x = [], np.zeros(1)
    monkeypatch.setattr(sleeper.time, "sleep", slept.append)
    slow, healthy = sleeper.Sleeper(), sleeper.Sleeper()
    name, _ = (worker(x, np.array([0.0, 1, 0]))[1] for worker in (slow, healthy))
    for worker in (slow, healthy, sleeper.Sleeper()):
        worker(x, np.array([0.5, 20, name]))
    assert slept == [10, 0.5, 10]


def test_servers_can_host_the_sleeper():
    assert load_hosted(SLEEPER_JOB).oracle.signature == sleeper.SIGNATURE
