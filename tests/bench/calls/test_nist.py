import numpy as np
import pytest

from lpigd_dist.bench.calls.nist import attempts, digits, is_local_minimum, read_certified
from lpigd_dist.errors import JobError

FILE = """Model:  two parameters
    y = {formula}  +  e

  b1 =   1   2     2.0E+00  1.0E-01
  b2 =   1   0.5   7.0E-01  1.0E-02
Data:  y  x
  1.0  1
  1.5  2
  1.8  3
"""


@pytest.fixture
def files(shared_jobs):
    return {file.stem: file for file in (shared_jobs / "nist").glob("*.dat")}


def test_every_file_gives_its_certified_sum_of_squares(files):
    assert len(files) == 27
    for file in files.values():
        certified = read_certified(file)
        (first, second), stated = certified.cases, file.read_text().split("Residual Sum of Squares:")[1].split()[0]
        residuals = first.oracle(first.problem.x, certified.theta) - first.problem.y[:, 0]
        assert residuals @ residuals == pytest.approx(float(stated), rel=1e-8, abs=1e-19)
        assert not np.array_equal(first.start, second.start)


@pytest.mark.parametrize("formula", ["b1*open('f')", "b1*x.real", "b1*z", "b1*(", "b1*exp(x, x)"])
def test_a_formula_may_hold_only_arithmetic(tmp_path, formula):
    (file := tmp_path / "odd.dat").write_text(FILE.format(formula=formula))
    with pytest.raises(JobError, match=r"odd\.dat"):
        read_certified(file)


def test_a_formula_may_span_lines_and_use_square_brackets(tmp_path):
    (file := tmp_path / "rise.dat").write_text(FILE.format(formula="b1 *\n (1-exp[-b2*x])"))
    case = read_certified(file).cases[1]
    assert case.oracle(case.problem.x, case.start) == pytest.approx(2 * (1 - np.exp([-0.5, -1, -1.5])))


def test_digits_are_those_of_the_worst_entry():
    assert digits(np.array([1.001, 2.0]), np.array([1.0, 2.0])) == pytest.approx(3)
    assert digits(np.array([np.nan, 2.0]), np.array([1.0, 2.0])) == 0


def test_neither_a_slope_nor_a_plateau_is_a_local_minimum(files):
    certified = read_certified(files["BoxBOD"])
    case = certified.cases[0]
    assert is_local_minimum(case, certified.theta)
    assert not is_local_minimum(case, certified.theta + 0.05 * certified.stderr)
    assert not is_local_minimum(case, np.array([case.problem.y.mean(), 110.0]))


@pytest.mark.slow
def test_the_solver_reaches_the_certified_values_and_claims_no_false_minimum(files):
    results = [attempt for file in files.values() for attempt in attempts(read_certified(file), 1e-5, 2)]
    assert [result for result in results if result.local_minimum is False] == []
    assert sum(result.reached for result in results) >= 53
