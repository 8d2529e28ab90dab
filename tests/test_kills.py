"""The real command, really killed or out of disk. Each time the same command must give the undisturbed answer."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

JOB = """
[data]
file = "data.csv"
inputs = ["t"]
outputs = ["y"]
[oracle]
simulate = "model.py:simulate"
[parameters]
a = 0.5
k = 0.2
w = 2.5
"""
# The log lies outside the job's folder, and so outside the fingerprint.
MODEL = """
import math, os, time

def simulate(x, theta):
    folder = os.environ["KILL_TEST"]
    with open(folder + "/calls.log", "a") as log:
        log.write(f"{time.time()} {[*x.tolist(), *theta.tolist()]}\\n")
    time.sleep(float(os.environ["CALL_SECONDS"]))
    return theta[0] * math.exp(-theta[1] * x[0]) * math.cos(theta[2] * x[0])
"""
WORKERS, SPOT_CHECK = 2, 2


class Fit:
    def __init__(self, folder, call_seconds=0.0):
        self.folder, self.call_seconds, self.log = folder, call_seconds, folder / "calls.log"
        (folder / "job").mkdir(parents=True)
        t = np.linspace(0, 3, 2000)
        y = 2 * np.exp(-0.7 * t) * np.cos(3 * t) + np.random.default_rng(0).normal(0, 0.02, len(t))
        np.savetxt(folder / "job/data.csv", np.c_[t, y], delimiter=",", header="t,y", comments="")
        (folder / "job/job.toml").write_text(JOB)
        (folder / "job/model.py").write_text(MODEL)
        self.log.touch()

    def start(self, *options, workers=WORKERS, **popen):
        command = [sys.executable, "-m", "lpigd_dist", "fit", "job/job.toml", "--out", "out", "--json"]
        return subprocess.Popen(
            [*command, "--workers", str(workers), *options],
            cwd=self.folder,
            env=os.environ | {"KILL_TEST": str(self.folder), "CALL_SECONDS": str(self.call_seconds)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **popen,
        )

    def finish(self, *options, status=0, **more):
        process = self.start(*options, **more)
        out, err = process.communicate()
        assert process.returncode == status, err
        return json.loads(out)

    def calls(self):
        """When each call began, and what it was."""
        lines = (line.split(" ", 1) for line in self.log.read_text().splitlines(keepends=True) if line.endswith("\n"))
        return [(float(began), call) for began, call in lines]

    def wait_for_calls(self, process, count):
        while len(self.calls()) < count and process.poll() is None:
            time.sleep(0.002)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("KILL_TEST") == str(self.folder) and process.status() != "zombie":
                    found.append(process)
        return found

    def assert_no_process_is_left(self):
        deadline = time.monotonic() + 30
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not self.processes()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    fit = Fit(tmp_path_factory.mktemp("undisturbed"))
    return fit.finish() | {"distinct": len({call for _, call in fit.calls()})}


def kill_repeatedly(fit, undisturbed, kills):
    """Returns, for each kill, its time and the number of calls made before it."""
    chance, moments = random.Random(kills), []
    for goal in sorted(chance.sample(range(1, int(0.9 * undisturbed["distinct"])), kills)):
        process = fit.start()
        if chance.random() < 0.25:
            time.sleep(chance.uniform(0, 1.5))  # starting, opening the journal, spot-checking or replaying
        else:
            while len({call for _, call in fit.calls()}) < goal and process.poll() is None:
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 2 * fit.call_seconds))
        process.kill()
        killed = time.time()
        process.communicate()
        fit.assert_no_process_is_left()
        moments.append((killed, len(fit.calls())))
    return moments


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("kills", "call_seconds"), [(3, 0.01), pytest.param(20, 0.3, marks=pytest.mark.slow)])
def test_a_coordinator_killed_at_random_moments_gives_the_undisturbed_answer(
    tmp_path, undisturbed, kills, call_seconds
):
    fit = Fit(tmp_path, call_seconds)
    moments = kill_repeatedly(fit, undisturbed, kills)
    result = fit.finish(workers=1)
    assert (result["parameters"], result["stderr"]) == (undisturbed["parameters"], undisturbed["stderr"])
    assert result["replayed_calls"] > 0
    fit.assert_no_process_is_left()

    # A run may repeat only the spot-check, and calls that were in flight at a kill or under two seconds old.
    calls, safe, ends = fit.calls(), set(), [0, *(count for _, count in moments), None]
    for run, (killed, _) in enumerate([*moments, (0, 0)]):
        made = calls[ends[run] : ends[run + 1]]
        assert len({call for _, call in made} & safe) <= SPOT_CHECK
        safe |= {call for began, call in made[:-WORKERS] if began + call_seconds < killed - 2}
    assert len({call for _, call in calls}) == undisturbed["distinct"]


@pytest.mark.slow
def test_kills_give_no_calls_beyond_the_budget(tmp_path, undisturbed):
    fit, budget = Fit(tmp_path, 0.02), undisturbed["distinct"] // 2
    process = fit.start("--max-calls", str(budget))
    fit.wait_for_calls(process, budget // 2)
    process.kill()
    process.communicate()
    assert fit.finish("--max-calls", str(budget), status=3)["status"] == "budget"
    assert len(fit.calls()) <= budget


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_to_the_whole_group_during_a_long_call_ends_the_fit_with_a_result(tmp_path, number):
    fit = Fit(tmp_path, 3600)
    process = fit.start()
    fit.wait_for_calls(process, 1)
    os.killpg(process.pid, number)
    out, err = process.communicate()
    assert (process.returncode, "Traceback" in err) == (130, False)
    assert json.loads(out) == json.loads((tmp_path / "out/result.json").read_text())
    assert (json.loads(out)["status"], json.loads(out)["failed_calls"]) == ("interrupted", 0)
    fit.assert_no_process_is_left()


@pytest.mark.parametrize("limit", [49_152, 4096, 100_000])
@pytest.mark.slow
def test_a_full_disk_is_named_and_the_fit_resumes(tmp_path, undisturbed, limit):
    """The limits are met by the growing journal, by its first pages, and by the fitted values."""
    fit = Fit(tmp_path)
    process = fit.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    _, err = process.communicate()
    assert (process.returncode, "Traceback" in err) == (1, False)
    assert "free some space" in err
    fit.assert_no_process_is_left()
    result = fit.finish()
    assert result["parameters"] == undisturbed["parameters"]
    assert result["replayed_calls"] > 0 or limit == 4096
    assert not list((tmp_path / "out").glob("*partial"))
