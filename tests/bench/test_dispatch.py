import json
import subprocess
import sys

import pytest

from lpigd_dist.bench.workers import dispatch
from lpigd_dist.bench.workers.peers import umbridge_requests


def bench(folder, *arguments):
    command = [sys.executable, "-m", "lpigd_dist", "bench", "dispatch", "--out", folder, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_umbridge_peer_answers_although_a_proxy_is_set(monkeypatch):
    pytest.importorskip("umbridge")
    monkeypatch.setenv("http_proxy", "unusable://")
    with umbridge_requests(2) as time_round:
        assert time_round(6) > 0


def test_the_table_has_milliseconds_and_speed_ups():
    text = dispatch.table([dispatch.Dispatch("local", 0.002, 0.001, 0.003, 100, None)])
    assert text.splitlines()[1].split() == ["local", "2", "1", "3", "100", "-"]


def test_an_unknown_place_is_refused(tmp_path):
    done = bench(tmp_path, "--on", "dask")
    assert done.returncode == 2
    assert "Use one of: local, ray, grpc" in done.stderr


@pytest.mark.slow
def test_every_backend_is_timed_beside_both_peers(tmp_path):
    pytest.importorskip("umbridge")
    done = bench(tmp_path, "--calls", "16", "--turns", "1", "--json")
    assert done.returncode == 0, done.stderr
    results = {result["path"]: result for result in json.loads(done.stdout)["results"]}
    assert list(results) == ["local", "ray", "grpc", dispatch.RAY_TASKS, dispatch.UMBRIDGE]
    assert results["grpc"]["against_umbridge"] == results[dispatch.UMBRIDGE]["median"] / results["grpc"]["median"]
    assert [path.name for path in tmp_path.iterdir()] == ["dispatch.json"]
