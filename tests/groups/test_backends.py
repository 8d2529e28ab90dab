"""Fits with groups on real workers, a real Ray and a real server."""

import numpy as np
import polars as pl
import pytest

import lpigd_dist as lpigd
from lpigd_dist.workers.ray_cluster import private_ray
from tests.service.hosting import Host

pytestmark = pytest.mark.slow

JOB = """
[data]
file = "data.csv"
{columns}
outputs = ["y"]
[oracle]
simulate = "model.py:{function}"
[parameters]
level = {{ start = 0.2{own} }}
slope = 0.3
"""
MODEL = """
import numpy as np

def row(x, theta):
    return 1 / (1 + np.exp(-theta[0] - theta[1] * x[0]))

def run(x, theta, along):
    return row(along.T, theta)

def count(x, theta):
    return np.exp(theta[0] + theta[1] * x[0])
"""


@pytest.fixture(scope="module")
def callers_ray():
    with private_ray(cpus=2):
        yield


@pytest.mark.parametrize(
    ("loss", "function", "random"),
    [
        ("squared", "row", False),
        ("squared", "run", True),
        ("huber", "run", False),
        ("poisson", "count", True),
        ("bernoulli", "run", True),
    ],
)
def test_every_backend_gives_the_same_answer(loss, function, random, tmp_path, callers_ray):
    rng, codes = np.random.default_rng(0), np.repeat(np.arange(14), 40)
    x, levels = np.sort(rng.uniform(-2, 2, (14, 40))).ravel(), rng.normal(0.5, 0.7, 14)
    odds = np.exp(levels[codes] + 0.7 * x)
    readings = {"poisson": rng.poisson(odds), "bernoulli": rng.binomial(1, odds / (1 + odds))}
    y = readings.get(loss, rng.normal(odds / (1 + odds), 0.02))
    names = {"columns": 'inputs = []\nalong = "x"' if function == "run" else 'inputs = ["x"]', "function": function}
    # The server's own job knows nothing of groups.
    host = Host(tmp_path / "job", JOB.format(own="", **names), MODEL)
    pl.DataFrame({"site": codes, "x": x, "y": y}).write_csv(host.folder / "data.csv")
    job = host.folder / "groups.toml"
    job.write_text(JOB.format(own=f', per = "site", random = {str(random).lower()}', **names))
    try:
        places = {"on": "local", "workers": 2}, {"on": "ray", "workers": 2}, {"on": host.start(workers=2).url}
        first, *others = (lpigd.run(job, loss=loss, out=tmp_path / str(i), **on) for i, on in enumerate(places))
    finally:
        host.kill()
    assert first.status == "converged"
    assert abs(first.parameters["slope"] - 0.7) < 4 * first.stderr["slope"]
    for other in others:
        assert (other.status, other.per, other.spread) == (first.status, first.per, first.spread)
        assert other.parameters == first.parameters
