"""What users have stored must open in every later release. The folders beside this file are never to be made again.

format-1/ has a journal, a result and a report's data of 0.1.0. release-0.2.0/ is a whole folder of that release, in
which SCALED was fitted after PROBLEM. format-2/ is a whole folder with a fit of PROBLEM. format-3/ has that
journal with one unlisted file. Those named for a format also hold the calls PLAIN and TRAJECTORIES.
"""

import shutil
import sqlite3
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lpigd_dist.calls import Calls, Failure, Replies
from lpigd_dist.coordinator import run_job
from lpigd_dist.job.job import Job
from lpigd_dist.journal.database import open_journal
from lpigd_dist.journal.keys import model_key
from lpigd_dist.journal.replay import StoredCalls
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
SCALED = replace(PROBLEM, y=1.01 * PROBLEM.y)
INLINE = RunSettings(on=("inline",))
PLAIN = Calls(np.array([[1.0], [-3.0], [3.0]]), np.array([[4.0, 1.0]]), np.zeros(3, np.intp))
TRAJECTORIES = Calls(PLAIN.x[::2], PLAIN.thetas, PLAIN.theta_index[:2], (np.ones((2, 1)), np.ones((1, 1))), repeat=1)


@pytest.fixture
def stored(tmp_path, request):
    return shutil.copytree(Path(__file__).with_name(getattr(request, "param", "format-1")), tmp_path / "out")


def folders(*names):
    return pytest.mark.parametrize("stored", names, indirect=True)


def fit(problem, out, oracle=None, progress=False, **method):
    return run_job(Job("enzyme", problem, Method(**method), oracle or Enzyme(), INLINE), out=out, progress=progress)


def contents(folder, *names):
    return [(folder / name).read_bytes() for name in names]


def test_a_result_and_a_report_of_format_1_open(stored):
    result = Result.load(stored)
    assert (result.status, result.rows) == ("converged", 200)
    assert result.parameters == pytest.approx({"top": 3, "half": 0.5}, abs=0.01)
    assert (result.intervals, result.node_inputs) == ({"top": None, "half": None}, None)
    html = write_report(stored).read_text()
    assert "<h1>Converged" in html
    assert "rate, residual against s" in html


@folders("format-1", "format-2", "format-3")
def test_the_calls_in_a_journal_are_replayed(stored):
    with open_rounds(Enzyme(), INLINE, out=stored) as rounds:
        plain, trajectories = rounds.answer(PLAIN), rounds.answer(TRAJECTORIES)
    assert rounds.replayed_calls == 5
    assert (plain.values[::2, 0].tolist(), plain.failures) == ([2, 3], {1: Failure("error", "negative")})
    assert trajectories.jacobians.tolist() == [[[2, -2]], [[2, -2]], [[3, -3]]]


@folders("format-3")
def test_format_3_opens_with_its_unlisted_files(stored):
    with open_journal(stored, model_key(Enzyme())) as journal:
        assert journal.files() == {"last.npy": None}


@folders("format-2")
def test_format_2_opens_with_its_nodes_and_the_places_of_its_calls(stored):
    result = Result.load(stored)
    assert (result.status, result.node_inputs.shape) == ("converged", (result.nodes, 1))
    assert "rate, residual against s" in write_report(stored).read_text()
    with open_journal(stored, model_key(Enzyme())) as journal:
        batches = list(StoredCalls(journal, journal.located_batches(journal.last_batch)))
    assert (
        sum(len(calls) for calls, _ in batches) == result.oracle_calls - 1 + 4
    )  # less the spot-check, and with the two rounds
    assert [along.tolist() for calls, _ in batches for along in calls.along or ()] == [[[1], [1]], [[1]]]
    for calls, replies in batches:
        np.testing.assert_array_equal(replies.values, Enzyme().evaluate(calls).values)


@pytest.mark.parametrize(
    ("stored", "problem"),
    [("format-1", PROBLEM), ("release-0.2.0", SCALED), ("format-2", PROBLEM)],
    indirect=["stored"],
)
def test_a_finished_fit_goes_on_from_its_answer_and_keeps_a_copy(stored, problem):
    earlier, text, oracle = Result.load(stored), contents(stored, "result.json"), Enzyme()
    result = fit(problem, stored, oracle)
    assert (result.status, result.warnings) == ("converged", [])
    assert np.abs(result.theta - earlier.theta).max() < 0.25 * min(earlier.stderr.values())
    assert [1.0, 4.0] not in oracle.thetas[2:]
    assert result.oracle_calls <= fit(problem, None).oracle_calls
    assert text[0] in [file.read_bytes() for file in stored.glob("result.*.json")]


@folders("release-0.2.0")
def test_an_old_answer_is_checked_and_outlasts_a_check_that_runs_out_of_calls(stored, capsys):
    with closing(sqlite3.connect(stored / "journal.sqlite")) as database, database:
        database.execute("UPDATE batches SET keys = zeroblob(length(keys))")  # whatever this solver asks for is new
    names = "result.json", "fitted.csv", "report.json"
    earlier, before = Result.load(stored), contents(stored, *names)
    short = fit(SCALED, stored, progress=True, max_calls=earlier.oracle_calls + 3)
    assert "checking the answer that an earlier run found" in capsys.readouterr().err
    assert (short.status, short.parameters, short.stderr) == ("budget", earlier.parameters, earlier.stderr)
    assert contents(stored, *names) == before
    assert "<h1>Converged" in (stored / "report.html").read_text()

    oracle = Enzyme()
    checked = fit(SCALED, stored, oracle)
    assert (checked.status, "checked the answer" in checked.message) == ("converged", True)
    assert np.isclose(oracle.thetas, earlier.theta, rtol=1e-12).all(axis=1).any()
    assert contents(stored, "result.2.json", "fitted.2.csv") == before[:2]
    assert fit(SCALED, stored).parameters == checked.parameters


@folders("release-0.2.0")
def test_an_old_result_of_another_fit_is_not_taken_for_this_ones(stored):
    before = contents(stored, "result.json", "fitted.csv")
    assert fit(PROBLEM, stored, max_calls=1).theta[0] == pytest.approx(3, abs=0.01)
    assert Result.load(stored).status == "budget"
    assert contents(stored, "result.2.json", "fitted.2.csv") == before
