"""Whole fits through the coordinator: budgets, interruptions and resuming."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from lpigd_dist import api
from lpigd_dist.errors import JobError, OracleError
from lpigd_dist.report import folder
from lpigd_dist.report.html import write_report
from lpigd_dist.workers.scheduler import Scheduler

# Its environment changes it in ways that no fingerprint sees.
MODEL = """
import math, os, random

def simulate(x, theta):
    with open(os.environ["CALL_LOG"], "a") as log:
        log.write(f"{theta[0]} {theta[1]}\\n")
        if log.tell() > float(os.environ.get("LICENCE_BYTES", "inf")):
            raise RuntimeError("no licence")
    noise = random.gauss(0, float(os.environ.get("NOISE", 0)))
    return float(os.environ.get("GAIN", 1)) * theta[0] * math.exp(-theta[1] * x[0]) + noise
"""
X = np.linspace(0, 3, 400)
Y = 2 * np.exp(-1.3 * X) + np.random.default_rng(0).normal(0, 0.02, len(X))
SPOT_CHECK = (1, 2)  # its calls


class Lab:
    def __init__(self, root):
        self.out, self.log, self.model = root / "out", root / "calls.log", root / "model" / "decay.py"
        self.model.parent.mkdir()
        self.model.write_text(MODEL)
        self.log.touch()

    def fit(self, y=Y, parameters=None, **options):
        options = {"on": "inline", "out": self.out} | options
        return api.fit(f"{self.model}:simulate", X, y, parameters or {"a": 0.5, "k": 0.2}, **options)

    def interrupted(self, iteration, number=signal.SIGINT, **options):
        with pytest.raises(KeyboardInterrupt) as stop:
            self.fit(callback=interrupt_at(iteration, number), **options)
        return stop.value.result

    def thetas(self):
        return np.array([line.split() for line in self.log.read_text().splitlines()], float)

    def stored(self):
        return json.loads((self.out / "result.json").read_text())


@pytest.fixture
def lab(tmp_path, monkeypatch):
    lab = Lab(tmp_path)
    monkeypatch.setenv("CALL_LOG", str(lab.log))
    return lab


def interrupt_at(iteration, number=signal.SIGINT):
    seen = []

    def callback(step):
        seen.append(step)
        if len(seen) == iteration:
            os.kill(os.getpid(), number)

    return callback


def distance(result, other):
    return np.max(np.abs(result.theta - other.theta) / list(other.stderr.values()))


def test_a_fit_counts_its_calls_and_writes_its_folder(lab):
    steps = []
    result = lab.fit(callback=steps.append)
    assert result.status == "converged"
    assert (result.oracle_calls, result.replayed_calls) == (len(lab.thetas()), 0)
    assert tuple(steps) == result.history
    assert lab.stored() == result.to_dict()
    np.testing.assert_allclose(result.fitted[:, 0], result.theta[0] * np.exp(-result.theta[1] * X), atol=2e-3)
    assert {"fitted.csv", "report.html", "journal.sqlite"} <= {file.name for file in lab.out.iterdir()}


def test_without_out_nothing_is_written_and_the_answer_is_the_same(lab, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    result = lab.fit(out=None)
    assert not list((tmp_path / "empty").iterdir())
    journaled = lab.fit()
    assert (result.parameters, result.oracle_calls) == (journaled.parameters, journaled.oracle_calls)


def test_a_second_run_replays_and_only_spot_checks(lab):
    first, second = lab.fit(), lab.fit()
    assert (second.parameters, second.stderr, second.rounds) == (first.parameters, first.stderr, first.rounds)
    assert second.replayed_calls == first.oracle_calls
    assert len(lab.thetas()) - first.oracle_calls == second.oracle_calls in SPOT_CHECK
    assert json.loads((lab.out / "result.1.json").read_text()) == first.to_dict()
    assert not (lab.out / "fitted.1.csv").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_with_a_result_and_the_fit_resumes_on_fewer_workers(lab, number):
    handler = signal.getsignal(number)
    stopped = lab.interrupted(2, number, workers=16)
    assert stopped.status == lab.stored()["status"] == "interrupted"
    assert stopped.parameters == stopped.history[-1].parameters
    assert signal.getsignal(number) is handler
    resumed, undisturbed = lab.fit(workers=1), lab.fit(workers=16, out=None)
    assert resumed.parameters == undisturbed.parameters
    assert stopped.oracle_calls + resumed.oracle_calls <= undisturbed.oracle_calls + 2


def test_a_signal_that_comes_while_the_result_is_written_still_stops_the_caller(lab, monkeypatch):
    write = folder.write_fitted
    monkeypatch.setattr(folder, "write_fitted", lambda *given: (signal.raise_signal(signal.SIGINT), write(*given)))
    with pytest.raises(KeyboardInterrupt) as stop:
        lab.fit()
    assert stop.value.result.status == lab.stored()["status"] == "converged"
    assert (lab.out / "fitted.csv").exists()


def test_a_run_that_is_interrupted_while_it_replays_loses_no_answer(lab):
    first = lab.fit()
    stopped = lab.interrupted(1)
    assert (stopped.status, stopped.parameters, stopped.stderr) == ("interrupted", first.parameters, first.stderr)
    assert lab.stored() == first.to_dict()


def test_max_calls_holds_across_resumes_and_a_larger_budget_goes_on(lab):
    undisturbed = lab.fit(out=None)
    lab.log.write_text("")
    budget = undisturbed.oracle_calls - 1
    for _ in range(12):
        assert lab.fit(max_calls=budget).status == "budget"
    assert 0 < len(lab.thetas()) <= budget
    assert lab.fit(max_calls=10_000).parameters == undisturbed.parameters


def test_a_budget_too_small_for_one_round_gives_the_starts(lab):
    result = lab.fit(max_calls=1, out=None)
    assert (result.status, result.parameters) == ("budget", {"a": 0.5, "k": 0.2})
    assert result.oracle_calls <= 1


def test_a_tighter_tolerance_goes_on_and_is_itself_resumed(lab):
    loose = lab.fit(tolerance=1)
    tight, from_scratch = lab.fit(tolerance=0.001), lab.fit(tolerance=0.001, out=None)
    assert tight.status == "converged"
    assert distance(tight, from_scratch) < 0.005
    assert tight.oracle_calls < from_scratch.oracle_calls
    assert tight.replayed_calls >= loose.history[-1].calls
    for _ in range(2):
        again = lab.fit(tolerance=0.001)
        assert again.parameters == tight.parameters
        assert again.oracle_calls in SPOT_CHECK


def test_each_change_of_tolerance_is_replayed_where_it_was_made(lab):
    for tolerance, iteration in ((3, 1), (0.01, 2), (1, 3), (0.001, 4)):
        stopped = lab.interrupted(iteration, tolerance=tolerance)
    finished = lab.fit()
    assert finished.status == "converged"
    assert [step.parameters for step in finished.history[:4]] == [step.parameters for step in stopped.history]


def test_a_replay_that_leaves_the_path_goes_on_from_the_last_theta_every_time(lab):
    def forget_the_first_calls():
        """As if another release or processor asked for others."""
        with closing(sqlite3.connect(lab.out / "journal.sqlite")) as database, database:
            database.execute("UPDATE batches SET keys = zeroblob(length(keys))")
        lab.log.write_text("")

    lab.interrupted(3)
    forget_the_first_calls()
    lab.interrupted(1)
    assert not (lab.thetas()[2:] == [0.5, 0.2]).all(axis=1).any()
    finished, again = lab.fit(), lab.fit()
    assert again.parameters == finished.parameters
    assert again.oracle_calls in SPOT_CHECK
    forget_the_first_calls()
    assert distance(lab.fit(), lab.fit(out=None)) < 0.25


@pytest.mark.parametrize(
    "change",
    [
        {"y": 1.5 * Y},
        {"parameters": {"a": 3.0, "k": 2.0}},
        {"parameters": {"a": 0.5, "k": {"start": 0.2, "max": 0.9}}},
        {"parameters": {"a": 0.5, "k": {"start": 0.2, "fixed": True}}},
        {"seed": 1},
    ],
    ids=["data", "starts", "bound", "fixed", "seed"],
)
def test_another_fit_in_the_same_folder_gets_the_answer_that_it_would_get_alone(lab, change):
    first = lab.fit()
    lab.log.write_text("")
    changed = lab.fit(**change)
    if "k" in changed.at_bound:
        assert lab.thetas()[:, 1].max() <= 0.9  # the spot-check too
    alone = lab.fit(out=None, **change)
    assert all(
        abs(changed.parameters[name] - value) <= 0.25 * (alone.stderr[name] or 1e-9)
        for name, value in alone.parameters.items()
    )
    assert json.loads((lab.out / "result.1.json").read_text()) == first.to_dict()


@pytest.mark.parametrize("how", ["source", "environment"])
def test_a_changed_model_is_served_no_old_value(lab, monkeypatch, how):
    lab.fit()
    if how == "source":
        lab.model.write_text(MODEL.replace('"GAIN", 1', '"GAIN", 2.0'))
    else:
        monkeypatch.setenv("GAIN", "2")
    result = lab.fit()
    assert result.replayed_calls == 0
    assert distance(result, lab.fit(out=None)) < 0.25
    assert any("model has changed" in warning for warning in result.warnings)


def test_a_noisy_model_is_replayed_exactly(lab, monkeypatch):
    monkeypatch.setenv("NOISE", "1e-5")
    lab.model.write_text(MODEL + "\nrandom = random.Random(os.path.getsize(os.environ['CALL_LOG']))\n")
    first, second = lab.fit(), lab.fit()
    assert (second.parameters, second.replayed_calls) == (first.parameters, first.oracle_calls)


@pytest.mark.parametrize("share", [0, 0.3, 0.6, 0.9])
def test_a_licence_that_ended_the_last_run_is_asked_for_again(lab, monkeypatch, share):
    undisturbed = lab.fit(out=None)
    monkeypatch.setenv("LICENCE_BYTES", str(share * lab.log.stat().st_size))
    lab.log.write_text("")
    try:
        assert lab.fit().status == "stalled"
    except OracleError as error:
        assert "no licence" in str(error)
        assert "no licence" in (lab.out / "report.html").read_text()
    monkeypatch.delenv("LICENCE_BYTES")
    resumed = lab.fit()
    assert resumed.status == "converged"
    assert distance(resumed, undisturbed) < 0.25
    assert resumed.replayed_calls > 0 or share == 0


def test_fresh_sets_the_journal_aside(lab):
    first = lab.fit()
    journal = (lab.out / "journal.sqlite").read_bytes()
    for _ in range(2):
        again = lab.fit(fresh=True)
        assert (again.oracle_calls, again.replayed_calls) == (first.oracle_calls, 0)
    assert (lab.out / "journal.1.sqlite").read_bytes() == journal
    assert (lab.out / "journal.2.sqlite").exists()


def test_a_running_fit_has_a_report_and_keeps_others_out(lab):
    reports = []

    def callback(step):
        reports.append(write_report(lab.out).read_text())
        with pytest.raises(JobError, match="Another fit is running"):
            lab.fit(fresh=True)

    assert lab.fit(callback=callback).status == "converged"
    assert "<h1>Unfinished" in reports[0]
    assert "<h1>Converged" in (lab.out / "report.html").read_text()


def test_a_running_report_passes_over_the_rows_only_between_rounds(lab, monkeypatch):
    running, drawn_while_running = [], []
    run, draw = Scheduler.run, folder.row_plots

    def watched_run(*arguments):
        running.append(True)
        replies = run(*arguments)
        running.pop()
        return replies

    monkeypatch.setattr(Scheduler, "run", watched_run)
    monkeypatch.setattr(
        folder, "row_plots", lambda *given: (drawn_while_running.append(bool(running)), draw(*given))[1]
    )
    monkeypatch.setattr(folder._Chore, "is_due", True)
    lab.fit()
    assert len(drawn_while_running) > 2
    assert not any(drawn_while_running)


def test_an_error_in_the_callback_reaches_the_caller_and_loses_nothing(lab):
    with pytest.raises(ZeroDivisionError):
        lab.fit(callback=lambda step: 1 / 0)
    made = len(lab.thetas())
    assert lab.fit().replayed_calls == made


def test_the_solver_has_one_blas_thread_and_the_caller_gets_its_own_back(lab):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    lab.fit(out=None, max_calls=1)  # loads every BLAS
    seen = set()
    with threadpool_limits(2):
        outside = threads()
        lab.fit(out=None, callback=lambda step: seen.update(threads()))
        assert threads() == outside
    assert seen <= {1}
