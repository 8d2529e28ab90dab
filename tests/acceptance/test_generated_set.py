import pytest

from lpigd_dist.bench.calls.compare import Contest
from lpigd_dist.bench.calls.generated import TUNING, generate
from lpigd_dist.bench.calls.judge import find_optimum
from tests.acceptance.reference import PROMISE

QUICK = {"jump", "logistic_gradient"}


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNING)
def test_a_generated_problem_converges_and_never_costs_much_more_than_scipy(name):
    case = generate(name)
    ours, scipy = Contest(case, find_optimum(case), tolerance=0.1, width=2).run(["default", "scipy"])
    assert ours.status == "converged", ours
    assert ours.error <= PROMISE
    assert ours.calls <= 1.5 * scipy.calls


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TUNING]
)
@pytest.mark.slow
def test_many_workers_need_no_more_rounds_than_scipy(name):
    case = generate(name)
    ours, scipy = Contest(case, find_optimum(case), tolerance=0.1, width=64).run(["default", "scipy"])
    assert ours.status == "converged", ours
    assert ours.error <= PROMISE
    assert ours.rounds <= scipy.rounds
