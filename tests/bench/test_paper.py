import json
from dataclasses import replace

import numpy as np
import pytest
import typer
from scipy.optimize import minimize
from typer.testing import CliRunner

from lpigd_dist.bench.paper import checks, sweeps
from lpigd_dist.bench.paper.contest import METHODS, Limits, PaperContest
from lpigd_dist.bench.paper.problem import L1, MU, Cusped
from lpigd_dist.cli.bench_paper import paper

LIMITS = Limits(seeds=1, rounds=3000, calls=10**6)


def test_the_problem_has_the_constants_and_the_gap_that_it_claims():
    case = Cusped(n=400, d=1, p=5)
    x = np.linspace(0, 1, 11)[:, None]
    curvatures = case.gradient(x, np.ones(5)) - case.gradient(x, np.zeros(5))
    assert (curvatures.min(), curvatures.max()) == pytest.approx((MU, L1))

    def loss(theta):  # a quadratic that is 0 at 0 is its gradient halfway there, times theta
        return case.gradient(case.problem.x, theta / 2).mean(axis=0) @ theta

    assert case.gap(np.ones(5)) == pytest.approx(loss(np.ones(5)) - minimize(loss, np.zeros(5)).fun)


@pytest.mark.parametrize("points", [8, 16])
def test_lemma_4_holds_along_a_run_and_needs_its_error_term(points):
    descent = checks.lemma_4(points)
    assert 0.3 < descent.largest_ratio <= 1
    assert descent.gaps[-1] > descent.gaps[0] * (1 - MU / L1) ** (len(descent.gaps) - 1)


def test_gradient_descent_is_charged_a_call_for_each_row_and_step():
    case, theta, steps = Cusped(n=300), np.zeros(8), 0
    reach = PaperContest("gd", case, [1e-4], LIMITS).run()[1e-4]
    while case.gap(theta) > 1e-4:
        theta, steps = theta - reach.method.step * case.gradient(case.problem.x, theta).mean(axis=0), steps + 1
    assert 0 <= reach.calls - 300 * steps < 25


@pytest.mark.slow
def test_algorithm_1_hardly_notices_more_rows():
    few, many = (PaperContest("lpi-gd", Cusped(n), [1e-3], LIMITS).run()[1e-3].calls for n in (3000, 30_000))
    assert many < 1.5 * few < 30_000


def test_a_goal_beyond_the_limits_is_left_out():
    assert list(PaperContest("sgd", Cusped(n=300), [1e-1, 1e-9], replace(LIMITS, rounds=300)).run()) == [1e-1]


@pytest.mark.slow
def test_the_command_prints_exponents_and_losses_and_writes_json_and_plots(tmp_path, monkeypatch):
    points = [sweeps.Point(n, Cusped(n, d=1), 0.05) for n in (100, 400)]
    monkeypatch.setattr(sweeps, "plans", lambda extent: [sweeps.Plan("rows", "n", points, (1, 0, 0))])
    monkeypatch.setattr(checks, "TIMED_GRIDS", {1: checks.TIMED_GRIDS[1]})
    app = typer.Typer()
    app.command()(paper)
    text = CliRunner().invoke(app, ["--quick", "--out", str(tmp_path)], catch_exceptions=False).stdout
    assert all(word in text for word in (*METHODS, "predicted", "Algorithm 1 loses", "Lemma 4"))
    descent = json.loads((tmp_path / "paper.json").read_text())["results"][0]["curves"]["gd"]
    assert (descent["exponent"], descent["predicted"]) == pytest.approx((1, 1), abs=0.1)
    assert {file.name for file in tmp_path.glob("*.png")} == {"paper.png", "paper-lemma-4.png"}
