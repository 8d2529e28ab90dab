"""Only SciPy and the judge meet these problems here: a test of our solver on them would tune it to them."""

import pytest

from lpigd_dist.bench.calls import suite
from lpigd_dist.bench.calls.baseline import all_rows, fit_scipy
from lpigd_dist.bench.calls.case import Counter
from lpigd_dist.bench.calls.generated import HELD_OUT, TUNING, generate
from lpigd_dist.bench.calls.judge import find_optimum


def names(*wanted):
    return [draw(0).name for draw in suite.problems(None, wanted)]


def test_the_set_spans_one_to_eight_inputs_and_two_to_thirty_parameters():
    problems = [generate(name).problem for name in HELD_OUT]
    inputs, parameters = [len(each.inputs) for each in problems], [len(each.parameters) for each in problems]
    assert len(problems) >= 12
    assert (min(inputs), max(inputs), min(parameters), max(parameters)) == (1, 8, 2, 30)
    assert {len(each.outputs) for each in problems} == {0, 1, 3}


@pytest.mark.parametrize("name", HELD_OUT)
def test_scipy_goes_from_the_start_to_the_judges_optimum(name):
    case = generate(name)
    theta = fit_scipy(Counter(case), all_rows(case), case.start, "3-point")
    assert find_optimum(case).error(case, theta) < 0.1


def test_the_held_out_set_is_the_default_and_shares_no_name_with_the_tuning_set():
    assert names() == list(HELD_OUT)
    assert not HELD_OUT.keys() & TUNING.keys()


def test_problems_are_chosen_from_either_set_and_tuning_stands_for_its_whole_set():
    assert names("kink,gent_rubber") == ["kink", "gent_rubber"]
    assert names("gent_rubber", "tuning,kink") == ["gent_rubber", *TUNING]
