"""What a solver is handed of earlier calls, and what a rerun does to a result. The solver here follows a script."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from lpigd_dist import coordinator
from lpigd_dist.calls import Calls, Failure, Replies
from lpigd_dist.job.job import Job
from lpigd_dist.journal.database import open_journal
from lpigd_dist.journal.keys import call_keys
from lpigd_dist.journal.replay import StoredCalls
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.report.result import Result
from lpigd_dist.solver.problem import Iteration, Method, Parameter, Problem, Solution
from lpigd_dist.workers.protocol import RunSettings

X = np.arange(4.0)[:, None]


class Line:
    """It fails at a negative x."""

    signature = Signature("simulator", ("x",), ("y",), ("a",))

    def __init__(self, gain=1.0):
        self.gain = gain

    def fingerprint(self):
        return "line"

    def open(self, folder=None):
        return nullcontext(self.evaluate)

    def evaluate(self, calls):
        failures = {int(i): Failure("error", "negative") for i in np.flatnonzero(calls.x < 0)}
        values = np.where(calls.x < 0, np.nan, self.gain * calls.x * calls.thetas[calls.theta_index])
        return Replies(values, None, failures)


def at(*x, a=1.0, **more):
    return Calls(np.array(x, float)[:, None], np.array([[a]]), np.zeros(len(x), np.intp), **more)


def accept(a):
    return Iteration(np.array([a]), 1.0, 1.0, 1)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Runs a script. `fit.handed` and `fit.start` are the (x, a, value) and the start that its last solver got."""

    def fit(*script, seed=0, gain=1.0, max_calls=None, tolerance=0.1, status="converged", error=0.05):
        class Scripted:
            def __init__(self, problem, method, width=1, shards=None, earlier=(), paths=()):
                self.theta, self.earlier, self.status = np.array([problem.parameters[0].start]), earlier, "running"

            def steps(self):
                fit.start = self.theta[0]
                for step in script:
                    yield step
                    self.theta = getattr(step, "theta", self.theta)
                fit.handed = [  # read last, when the journal has more calls
                    (x, a, value)
                    for calls, replies in self.earlier
                    for x, a, value in np.c_[calls.x, calls.thetas[calls.theta_index], replies.values].tolist()
                ]
                self.status = status

            def set_tolerance(self, tolerance):
                pass

            def solution(self):
                one = np.ones(1)
                return Solution(self.status, "", self.theta, one, one, None, (), (), 1, {}, error, X, X * self.theta)

        monkeypatch.setattr(coordinator, "_solver_class", lambda problem: Scripted)
        problem = Problem(X, (Parameter("a", 1.0),), ("x",), ("y",), X)
        method = Method(seed=seed, max_calls=max_calls, tolerance=tolerance)
        return coordinator.run_job(Job("line", problem, method, Line(gain), RunSettings(on=("inline",))), out=tmp_path)

    return fit


def test_a_new_fit_is_handed_the_answered_calls_before_it_and_the_same_ones_when_it_resumes(fit):
    first, second = (at(1), at(-1), at(2, a=3), accept(3)), (at(5), accept(1))
    fit(*first)
    assert fit.handed == []
    for _ in range(2):
        fit(*second, seed=1)
        assert fit.handed == [(1, 1, 1), (2, 3, 6)]
        fit(*first)
        assert fit.handed == []


def test_a_restart_is_handed_every_call_so_far_and_the_same_ones_when_it_resumes(fit):
    fit(at(1), accept(1), at(2, a=3), accept(3))
    for _ in range(2):
        again = fit(at(7, a=3), accept(3), at(7, a=3.5), accept(3.5))
        assert (fit.start, fit.handed) == (3, [(1, 1, 1), (2, 3, 6)])
    assert (again.replayed_calls, again.oracle_calls) == (2, 2)


def test_the_calls_of_a_changed_model_are_not_handed_on(fit):
    fit(at(1), accept(1))
    fit(at(2), seed=1, gain=2)
    assert fit.handed == []


def test_a_repeat_is_not_answered_with_a_run_that_the_solver_was_handed(fit):
    script = at(1), at(1, repeat=1), accept(1)
    fit(*script)
    assert [fit(*script, seed=1).replayed_calls for _ in range(2)] == [1, 2]


def test_a_failed_trial_step_is_replayed_and_not_run_again(fit):
    script = at(1), accept(1), at(-1, a=9), at(1, a=2), accept(2)
    first, second = fit(*script), fit(*script)
    assert first.failed_calls > 0
    assert (second.failed_calls, second.replayed_calls) == (0, 3)


@pytest.mark.parametrize(
    ("script", "options", "stored"),
    [
        ([accept(2.5), at(*range(99))], {}, ("converged", 2)),
        ([accept(9), at(*range(99))], {"error": 20}, ("converged", 2)),
        ([at(-1), accept(2.5)], {"status": "stalled"}, ("converged", 2)),
        ([accept(9), at(*range(99))], {"error": 0.5}, ("budget", 9)),
        ([accept(2.01), at(*range(99))], {"error": 0.01, "tolerance": 0.001}, ("budget", 2.01)),
        ([accept(2.5)], {"status": "stalled"}, ("stalled", 2.5)),
    ],
    ids=["out of calls", "far but unsure", "failed calls", "refuted", "more exact", "no minimum"],
)
def test_a_converged_result_gives_way_only_to_one_that_knows_better(fit, tmp_path, script, options, stored):
    first = fit(at(1), accept(2))
    fitted = (tmp_path / "fitted.csv").read_text()
    returned = fit(at(3), *script, max_calls=50, **options)
    result = Result.load(tmp_path)
    assert (result.status, result.theta[0]) == stored
    assert (returned.status != "converged", returned.theta[0]) == (True, stored[1])
    assert bool(returned.warnings) == (stored[1] == 9)
    copy = "" if result.status == "converged" else ".1"
    old = Result.load(tmp_path / f"result{copy}.json")
    assert (old.to_dict(), old.node_inputs.tolist()) == (first.to_dict(), X.tolist())
    assert (tmp_path / f"fitted{copy}.csv").read_text() == fitted


@pytest.mark.parametrize("other", [{"seed": 1}, {"gain": 2}], ids=["fit", "model"])
def test_the_converged_result_of_another_fit_or_model_does_not_stand_for_this_one(fit, tmp_path, other):
    fit(at(1), accept(2))
    fit(at(1), accept(2.5), **other)
    fit(at(1), accept(2), at(*range(99)), max_calls=50)
    assert Result.load(tmp_path).status == "budget"


@pytest.mark.parametrize("seed", range(5))
def test_calls_come_back_bit_for_bit(tmp_path, seed):
    random, batches = np.random.default_rng(seed), []
    numbers = [0.0, -0.0, 5e-324, 1 / 3, -1e300]
    inputs, center = seed % 3, random.choice(numbers, 8)
    with open_journal(tmp_path, "model") as journal:
        for count in random.integers(1, 6, 20):
            thetas = np.where(random.random((3, 8)) < random.random(), center, random.choice(numbers, (3, 8)))
            along = tuple(random.choice(numbers, (lines, 2)) for lines in random.integers(1, 4, count))
            calls = Calls(random.choice(numbers, (count, inputs)), thetas, random.integers(0, 3, count), repeat=seed)
            calls = replace(calls, along=along if seed != 1 else None).take(np.arange(count))
            batches.append((calls, Replies(random.random((calls.offsets[-1], 2)))))
            journal.add_batch(call_keys(calls), *batches[-1])
        journal.commit()
    with open_journal(tmp_path, "model") as journal:
        stored = list(StoredCalls(journal, journal.located_batches(journal.last_batch)))
    for (calls, replies), (read, read_replies) in zip(batches, stored, strict=True):
        assert call_keys(read).tolist() == call_keys(calls).tolist()
        np.testing.assert_array_equal(read_replies.values, replies.values)


def test_the_thetas_of_a_jacobian_and_a_trajectory_are_not_stored_in_full_for_each_call(tmp_path):
    random = np.random.default_rng(0)
    thetas, along = random.random(1000) + 1e-6 * np.eye(1000), (random.random((1, 1000)),)
    with open_journal(tmp_path, "model") as journal:
        for theta in thetas:
            calls = Calls(np.ones((1, 1)), theta[None], np.zeros(1, np.intp), along)
            journal.add_batch(call_keys(calls), calls, Replies(np.ones((1, 1))))
        journal.commit()
    assert (tmp_path / "journal.sqlite").stat().st_size < thetas.nbytes / 30
