import json
import subprocess
import sys

import numpy as np
import pytest

from lpigd_dist.bench.calls.compare import METHODS

JOB = """
[data]
file = "data.csv"
inputs = ["time"]
outputs = ["level"]

[oracle]
simulate = "model.py:simulate"

[parameters]
height = 1.0
rate = { start = 2.0, min = 0.01, max = 50, log = true }
"""
MODEL = "import math\ndef simulate(x, theta):\n    return theta[0] * math.exp(-theta[1] * x[0])\n"


def bench(folder, *arguments):
    command = [sys.executable, "-m", "lpigd_dist", "bench", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def results(folder, *arguments):
    done = bench(folder, *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["results"]


@pytest.fixture
def jobs(tmp_path):
    folder, rng = tmp_path / "jobs" / "drain", np.random.default_rng(0)
    folder.mkdir(parents=True)
    time = rng.random(400)
    table = np.column_stack([time, 3 * np.exp(-1.2 * time) + 0.1 * rng.normal(size=400)])
    np.savetxt(folder / "data.csv", table, delimiter=",", header="time,level", comments="")
    (folder / "job.toml").write_text(JOB)
    (folder / "model.py").write_text(MODEL)
    return folder.parent


@pytest.mark.parametrize(
    "methods", [("default", "scipy", "coreset", "dfols+polynomial"), pytest.param((), marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_every_method_is_judged_on_a_job_without_a_reference(tmp_path, jobs, methods):
    done = bench(tmp_path, "calls", "jobs", "--out", "found", *(f"--method={method}" for method in methods))
    assert done.returncode == 0, done.stderr
    outcomes = {each["method"]: each for each in json.loads((tmp_path / "found/calls.json").read_text())["results"]}
    assert tuple(outcomes) == (methods or METHODS)
    assert all(each["error"] <= 0.25 and f"{each['calls']:,}" in done.stdout for each in outcomes.values())
    assert outcomes["default"]["calls"] < outcomes["scipy"]["calls"] / 10
    assert (tmp_path / "found/calls.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_honesty_resamples_a_job(tmp_path, jobs):
    (summary,) = results(tmp_path, "honesty", "jobs", "--seeds", "3", "--tolerance", "0.5")
    assert len({trial["error"] for trial in summary["trials"]}) == 3
    assert (summary["problem"], summary["converged"], summary["honest"]) == ("drain", 1, True)


def test_nist_runs_both_starts(tmp_path, shared_jobs):
    attempts = results(tmp_path, "nist", str(shared_jobs / "nist"), "--problem", "Misra1a")
    assert [(each["start"], each["digits"] > 4, each["local_minimum"]) for each in attempts] == [
        (1, True, True),
        (2, True, True),
    ]


@pytest.mark.slow
def test_rows_measures_both_kinds_of_oracle(tmp_path):
    tall, wide = results(tmp_path, "rows", "--rows", "3000", "--parameters", "10")
    assert (tall["rows"], tall["status"], wide["parameters"], wide["status"]) == (3000, "converged", 10, "converged")
    assert tall["error"] < 0.25
    assert wide["error"] < 0.01
    assert tall["peak_mib"] > 10


@pytest.mark.parametrize(
    ("arguments", "named"), [(["calls", "--problem", "kinks"], "kink,"), (["honesty", "."], "no job.toml")]
)
def test_a_wrong_choice_is_refused(tmp_path, arguments, named):
    done = bench(tmp_path, *arguments)
    assert (done.returncode, named in done.stderr) == (2, True)


@pytest.mark.slow
def test_honesty_draws_the_problems_that_are_asked_for(tmp_path):
    found = results(tmp_path, "honesty", "--draws", "2", "--first", "2", "--seconds", "1")
    assert [each["number"] for each in found] == [2, 3]
    assert all(each["calls"] and each["scipy_calls"] and each["description"] for each in found)
