from dataclasses import replace

import numpy as np
import pytest

from lpigd_dist.bench.calls.axes import boxes
from lpigd_dist.bench.calls.baseline import all_rows
from lpigd_dist.bench.calls.builders import simulator_case
from lpigd_dist.bench.calls.case import Counter
from lpigd_dist.bench.calls.compare import Contest
from lpigd_dist.bench.calls.generated import ONE_RUN, generate
from lpigd_dist.bench.calls.judge import find_optimum
from lpigd_dist.bench.calls.shortcuts import SHORTCUTS, chebyshev_surrogates, coresets, polynomials


def quadratic(x, theta):
    return theta[0] * x[:, 0] * x[:, 1] + theta[1] * x[:, 2] ** 2


def model(x):
    return quadratic(x, [1, 2])


@pytest.fixture(scope="module")
def case():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=1500), rng.integers(2, size=1500), rng.uniform(-1, 3, 1500)])
    return simulator_case(rng, x, quadratic, [(1, 0, -9, 9), (2, 0, -9, 9)], 0.1)


def test_a_chebyshev_surrogate_reproduces_a_polynomial_and_keeps_a_binary_input(case):
    graded, _ = chebyshev_surrogates(all_rows(case), model)
    surrogate = next(rung for rung in graded if rung.size == 2 * 2 * 3).build()
    theta = np.array([0.3, -0.7])
    assert set(surrogate.nodes[:, 1]) == {0, 1}
    assert surrogate.residuals(Counter(case), theta) == pytest.approx(all_rows(case).residuals(Counter(case), theta))


def test_a_polynomial_goes_through_as_many_rows_as_it_has_terms(case):
    _, even = polynomials(all_rows(case), model)
    second, theta = even[1].build(), np.array([0.3, -0.7])
    assert len(second.nodes) == 9  # The binary input has no square.
    assert all((case.problem.x == node).all(axis=1).any() for node in second.nodes)
    assert second.residuals(Counter(case), theta) == pytest.approx(all_rows(case).residuals(Counter(case), theta))


def test_dfols_runs_on_all_rows_and_under_a_shortcut(case):
    whole, shortcut = Contest(case, find_optimum(case), 0.1, 2).run(["dfols", "dfols+polynomial"])
    assert (whole.status, whole.calls % 1500, shortcut.status) == ("reached", 0, "reached")
    assert shortcut.calls < whole.calls / 50


@pytest.mark.parametrize("name", [n if n == "snowmelt" else pytest.param(n, marks=pytest.mark.slow) for n in ONE_RUN])
def test_a_problem_of_one_run_counts_runs_and_has_no_shortcuts(name):
    case, runs = generate(name), []
    watched = replace(case, oracle=lambda x, theta: runs.append(len(x)) or case.oracle(x, theta))
    (scipy,) = Contest(watched, find_optimum(case), 0.1, 2).run(["scipy", "coreset"])
    assert scipy.status == "reached"
    assert (scipy.calls, set(runs)) == (len(runs) - len(scipy.curve), {len(case.problem.y)})


def test_a_coreset_keeps_the_moments_of_its_degree_with_few_rows(case):
    def moments(rows):
        x, weights = rows.nodes, rows.weights[:, 0]
        return [weights @ term for term in (x[:, 0] ** 0, x[:, 0] * x[:, 2], x[:, 2] ** 2 * rows.y[:, 0])]

    _, even = coresets(all_rows(case), model)
    linear, second = even[0].build(), even[1].build()
    assert len(second.nodes) <= 20
    assert moments(second) == pytest.approx(moments(all_rows(case)))
    assert moments(linear) != pytest.approx(moments(all_rows(case)))


def test_logarithms_are_offered_where_the_model_is_smoother_in_them_and_where_an_input_is_skewed():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.uniform(0.01, 1, 500), rng.lognormal(size=500), rng.normal(size=500)])
    offered = [box.logged.tolist() for box in boxes(x, lambda at: np.log(at[:, 0]) + at[:, 1] + at[:, 2])]
    assert offered == [[True, False, False], [False, True, False], [False, False, False], [True, True, False]]


def test_a_surrogate_spends_its_nodes_on_the_input_that_needs_them():
    def wave(x, theta):
        return theta[0] * np.sin(20 * x[:, 0]) + theta[1] * x[:, 1]

    rng = np.random.default_rng(0)
    case = simulator_case(rng, rng.uniform(-1, 1, (1000, 3)), wave, [(1, 0, -9, 9), (2, 0, -9, 9)], 0.1)
    (outcome,) = Contest(case, find_optimum(case), 0.1, 2).run(["chebyshev"])
    assert outcome.status == "reached"
    assert int(outcome.note.removesuffix(" nodes")) <= 32 * 2 * 1


def test_a_search_that_runs_out_of_time_says_so(case):
    (outcome,) = Contest(case, find_optimum(case), 1e-6, 2, seconds=0).run(["subsample"])
    assert (outcome.status, outcome.note) == ("missed", "16 nodes; out of time")


def test_scipys_calls_are_those_that_the_oracle_saw(case):
    seen = []
    watched = replace(case, oracle=lambda x, theta: seen.append(len(x)) or quadratic(x, theta))
    optimum = replace(find_optimum(case), spread=np.ones(1))
    (outcome,) = Contest(watched, optimum, np.inf, 2).run(["scipy"])
    judged = len(outcome.curve) * 1500
    assert outcome.calls == sum(seen) - judged


@pytest.mark.parametrize("name", ["wrong_model", "logistic_gradient"])
@pytest.mark.slow
def test_each_shortcut_is_reported_at_a_size_that_reaches_the_tolerance(name):
    case = generate(name)
    scipy, *shortcuts = Contest(case, find_optimum(case), 1.0, 2).run(["scipy", *SHORTCUTS])
    assert [outcome.method for outcome in shortcuts] == list(SHORTCUTS)
    for outcome in shortcuts:
        assert outcome.error <= 1
        assert sum(error <= 1 for _, error in outcome.curve) == 1
    assert all(outcome.calls < scipy.calls / 5 for outcome in shortcuts[1:])
