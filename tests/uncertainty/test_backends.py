"""The real commands on real Ray and real gRPC: stopped by a budget, killed, and run again."""

import json
import os
import subprocess
import sys

import polars as pl
import pytest

import lpigd_dist as lpigd
from tests.service.hosting import Host
from tests.test_kills import JOB, MODEL, WORKERS, Fit

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # Ray starts eight times.


@pytest.fixture(params=["ray", "grpc"])
def place(request, tmp_path, monkeypatch):
    """A job's folder, and the value of --on."""
    pytest.importorskip(request.param)
    monkeypatch.delenv("LPIGD_TOKEN", raising=False)
    for name, value in {"KILL_TEST": tmp_path, "CALL_SECONDS": 0.02, "XDG_STATE_HOME": tmp_path / "state"}.items():
        monkeypatch.setenv(name, str(value))
    fit, host = Fit(tmp_path, 0.02), Host(tmp_path / "host", JOB, MODEL)
    yield fit, "ray" if request.param == "ray" else host.start(workers=WORKERS).url
    host.kill()


def test_profile_sample_and_predict_keep_their_budget_and_lose_no_call(place):
    fit, on = place

    def start(line):
        command = [sys.executable, "-m", "lpigd_dist", *line.split(), "--on", on, "--workers", str(WORKERS), "--json"]
        return subprocess.Popen(command, cwd=fit.folder, env=os.environ, stdout=subprocess.PIPE, text=True)

    def finish(line, status=0):
        process = start(line)
        out, _ = process.communicate()
        assert process.returncode == status
        return json.loads(out)

    result = finish("fit job/job.toml --out out")
    for line in ("profile out", "sample out --seed 1", "predict out job/data.csv"):
        before = len(fit.calls())
        if line == "profile out":
            assert finish(f"{line} --max-calls 70", 3)["status"] == "budget"
            assert 0 < len(fit.calls()) - before <= 70
        with start(line) as process:
            fit.wait_for_calls(process, len(fit.calls()) + 60)
            assert process.poll() is None
            process.kill()
        found, calls = finish(line), [call for _, call in fit.calls()[before:]]
        # Only the calls of the last second are made again.
        assert len(calls) - len(set(calls)) <= 60 and found["oracle_calls"] < len(calls)
        for name, ends in found.get("intervals", {}).items():
            value, error = result["parameters"][name], result["stderr"][name]
            assert found["status"] == "converged" and found["replayed_calls"] > 0
            assert ends == pytest.approx([value - 1.96 * error, value + 1.96 * error], abs=0.2 * error)
    assert found["bands_from"] == "posterior"
    inline = lpigd.predict(
        fit.folder / "out", fit.folder / "job/data.csv", job=fit.folder / "job/job.toml", on="inline"
    )
    assert pl.read_csv(fit.folder / "out/predicted.csv")["y_low"].to_numpy() == pytest.approx(inline.low[:, 0])
