"""What users have stored must open in every later release. The files in format-1/ are never to be made again."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from lpigd_dist.calls import Calls, Failure, Replies
from lpigd_dist.coordinator import run_job
from lpigd_dist.job.job import Job
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.report.html import write_report
from lpigd_dist.report.result import Result
from lpigd_dist.rounds import open_rounds
from lpigd_dist.solver.problem import Method, Parameter, Prior, Problem
from lpigd_dist.workers.protocol import RunSettings


class Enzyme:
    """Only the four basic operations, which every processor rounds alike."""

    signature = Signature("simulator", ("s",), ("rate",), ("top", "half"))

    def __init__(self):
        self.thetas = []

    def fingerprint(self):
        return "enzyme"

    def open(self, folder=None):
        return nullcontext(self.evaluate)

    def evaluate(self, calls):
        self.thetas += calls.thetas.tolist()
        top, half = calls.thetas[calls.theta_index].T[:, :, None]
        values = np.repeat(top * calls.x / (half + calls.x), np.diff(calls.offsets), axis=0)
        failures = {int(i): Failure("error", "negative") for i in np.flatnonzero(calls.x < 0)}
        return Replies(values, np.stack([values, -values], axis=2) if calls.along else None, failures)


S = np.arange(1, 201)[:, None] / 32
PARAMETERS = Parameter("top", 1.0, prior=Prior(3.0, 10.0)), Parameter("half", 4.0, min=0.0)
PROBLEM = Problem(S, PARAMETERS, ("s",), ("rate",), 3 * S / (0.5 + S) + ((S * 32 * 37) % 11 - 5) / 128)
INLINE = RunSettings(on=("inline",))
PLAIN = Calls(np.array([[1.0], [-3.0], [3.0]]), np.array([[4.0, 1.0]]), np.zeros(3, np.intp))
TRAJECTORIES = Calls(PLAIN.x[::2], PLAIN.thetas, PLAIN.theta_index[:2], (np.ones((2, 1)), np.ones((1, 1))), repeat=1)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "out")


def test_a_result_and_a_report_of_format_1_open(stored):
    result = Result.load(stored)
    assert (result.status, result.rows) == ("converged", 200)
    assert result.parameters == pytest.approx({"top": 3, "half": 0.5}, abs=0.01)
    assert (result.intervals, result.node_inputs) == ({"top": None, "half": None}, None)
    html = write_report(stored).read_text()
    assert "<h1>Converged" in html
    assert "rate, residual against s" in html


def test_the_calls_in_a_journal_of_format_1_are_replayed(stored):
    with open_rounds(Enzyme(), INLINE, out=stored) as rounds:
        plain, trajectories = rounds.answer(PLAIN), rounds.answer(TRAJECTORIES)
    assert rounds.replayed_calls == 5
    assert (plain.values[::2, 0].tolist(), plain.failures) == ([2, 3], {1: Failure("error", "negative")})
    assert trajectories.jacobians.tolist() == [[[2, -2]], [[2, -2]], [[3, -3]]]


def test_a_fit_in_a_journal_of_format_1_goes_on_and_does_not_begin_again(stored):
    earlier, oracle = Result.load(stored), Enzyme()
    result = run_job(Job("enzyme", PROBLEM, Method(), oracle, INLINE), out=stored)
    assert (result.status, result.warnings) == ("converged", [])
    assert np.abs(result.theta - earlier.theta).max() < 0.25 * min(earlier.stderr.values())
    assert [1.0, 4.0] not in oracle.thetas[2:]
    assert not (stored / "result.1.json").exists()  # it was known as the same fit
