from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lpigd_dist.bench.calls.case import Counter
from lpigd_dist.bench.honesty import contest
from lpigd_dist.bench.honesty.contest import DrawResult, run_draw, summary
from lpigd_dist.bench.honesty.deviance import ExactDeviance
from lpigd_dist.bench.honesty.draw import draw
from lpigd_dist.bench.honesty.families import FAMILIES
from lpigd_dist.bench.honesty.imperfections import printed
from lpigd_dist.calls import Calls

TRAITS = (
    *("trajectories", "gradient", "huber", "poisson", "bernoulli", "relative sigma", "absolute", "log transform"),
    *("weak line", "one hour", "outliers", "fill value", "one output has", "1e±12", "input offset", "output offset"),
    *("ones", "zeros", "times off", "a bound binds", "priors", "solver error", "digits", "float32"),
)


@pytest.fixture(scope="module")
def drawn():
    return [draw(number) for number in range(300)]


def values_at(case, theta):
    return Counter(case)(case.lines, theta)


def test_a_draw_is_a_function_of_its_number(drawn):
    for first in drawn[20:0:-1]:
        again = draw(first.number)
        assert (again.description, again.case.problem.parameters) == (first.description, first.case.problem.parameters)
        assert np.array_equal(again.exact.problem.y, first.exact.problem.y, equal_nan=True)
        assert np.array_equal(values_at(again.case, again.case.start), values_at(first.case, first.case.start))


def test_every_family_and_trait_is_drawn(drawn):
    words = " ".join(each.description for each in drawn)
    assert [name for name in (*(family.name for family in FAMILIES), *TRAITS) if name not in words] == []


def test_every_draw_can_be_started(drawn):
    for each in drawn:
        assert all(parameter.min <= parameter.start <= parameter.max for parameter in each.case.problem.parameters)
        assert np.isfinite(values_at(each.case, each.case.start)).all(), each.description


@np.errstate(all="ignore")
def test_an_oracles_errors_are_there_but_small_beside_the_noise(drawn):
    for each in drawn:
        if each.case.is_simulator and any(word in each.description for word in ("solver error", "digits", "float32")):
            exact, served = ExactDeviance(each.exact), ExactDeviance(replace(each.exact, oracle=each.case.oracle))
            truth = each.exact.searched(each.exact.near_optimum)
            errors = served.residuals(truth) - exact.residuals(truth)
            assert 0 < np.linalg.norm(errors) < 0.03 * np.linalg.norm(exact.residuals(truth)), each.description


def test_a_gradient_oracle_returns_the_slope_of_its_loss(drawn):
    for each in drawn:
        if not each.case.is_simulator and "offset" not in each.description:
            case, truth = each.case, each.case.near_optimum
            step = 1e-7 * truth * np.cos(np.arange(len(truth)))
            change = (case.loss(case.lines, truth + step) - case.loss(case.lines, truth - step)) / 2
            assert np.linalg.norm(values_at(case, truth) @ step - change) < 0.01 * np.linalg.norm(change)


def test_a_trajectory_is_one_call(drawn):
    case = next(each.case for each in drawn if each.case.problem.along is not None and each.case.problem.inputs)
    x, along, counter = case.problem.x, case.problem.along, Counter(case)
    first, last = (x == x[0]).all(axis=1), (x == x[-1]).all(axis=1)
    replies = counter.answer(Calls(x[[0, -1]], case.start[None], np.zeros(2, dtype=int), (along[first], along[last])))
    assert counter.calls == 2
    assert replies.values == pytest.approx(counter(case.lines, case.start)[first | last])
    assert counter.calls == 2 + len(np.unique(x, axis=0))


def test_printed_values_are_those_of_a_format():
    values = np.array([0, 1.23456789e-9, -9.87654321e11, 0.5, 123.456789])
    assert printed(values, 5).tolist() == [float(f"{value:.4e}") for value in values]


def test_a_false_claim_and_a_needless_stall_are_both_faults(drawn, monkeypatch):
    plain = next(each for each in drawn if each.description.endswith("near start") and "units" not in each.description)

    def stay_at_the_start(status):
        found = SimpleNamespace(status=status, message="", theta=plain.case.start, error_estimate=0.01)
        monkeypatch.setattr(contest, "solve", lambda *arguments: found)
        return run_draw(plain.number)

    claimed, stalled = stay_at_the_start("converged"), stay_at_the_start("stalled")
    assert (claimed.fault, stalled.fault, stalled.avoidable) == ("wrong", "gave up", True)


def test_the_summary_lists_faults_and_counts_each_promise():
    fine = DrawResult(0, "a model", 0.1, "converged", "", 10, 3, 0.1, 0.05, 0.02, False, True, 100, False)
    stalled = replace(fine, status="stalled", error=None)
    outcomes = (
        fine,
        replace(fine, error=0.2),
        replace(fine, error=0.3),
        stalled,
        replace(stalled, scipy_converged=False),
    )
    lines = summary([replace(each, number=number) for number, each in enumerate(outcomes)]).splitlines()
    assert [line.partition(":")[0] for line in lines[:4]] == ["2 wrong", "3 gave up", "1 outside", ""]
    assert [line.split()[-5:-3] for line in lines[5:8]] == [["1", "3"], ["1", "3"], ["3", "4"]]
