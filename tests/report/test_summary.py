import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist.report.summary import rounded, summary


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (0.412345, 0.00312, ("0.4123", "0.0031")),
        (1234.56, 123.0, ("1230", "120")),
        (0.08, 3e-5, ("0.080000", "0.000030")),
        (9.96, 0.0996, ("9.96", "0.10")),
        (1.23456e-9, 3.2e-12, ("1.2346e-09", "3.2e-12")),
        (9.971e-9, 3.2e-12, ("9.9710e-09", "3.2e-12")),
        (2.1e11, 4e9, ("2.100e+11", "4.0e+09")),
        (-0.0001, 0.5, ("0.00", "0.50")),
        (0.0, 0.01, ("0.000", "0.010")),
        (36.0, None, ("36", "-")),
        (1 / 3, 0.0, ("0.33333333333333", "0")),
        (5e9 + 12.3, 20.0, ("5000000012", "20")),
        (2459000.123456, 3e-4, ("2459000.12346", "0.00030")),
        (5e9, 2e4, ("5.000000e+09", "2.0e+04")),
    ],
)
def test_a_value_is_rounded_to_the_second_digit_of_its_error(value, error, shown):
    assert rounded(value, error) == shown


@given(st.floats(-1e100, 1e100), st.floats(1e-100, 1e100))
def test_rounding_loses_under_a_twentieth_of_the_error(value, error):
    shown_value, shown_error = map(float, rounded(value, error))
    assert abs(shown_value - value) <= 0.051 * error + 1e-14 * abs(value)
    assert shown_error == pytest.approx(error, rel=0.051)


def words(result):
    return [" ".join(line.split()) for line in summary(result).splitlines()]


def test_a_robust_error_stands_beside_the_plain_one_wherever_they_differ(result_of):
    assert "robust" not in summary(result_of(stderr_robust=np.array([0.0201, np.nan])))
    for robust, shown in ((0.021, "0.021"), (0.12, "0.12")):
        lines = words(result_of(stderr_robust=np.array([robust, 0.02])))
        assert lines[2:5] == ["parameter value stderr stderr_robust", f"a 1.235 0.020 {shown}", "b 1.235 0.020"]


@pytest.mark.parametrize(
    ("value", "error", "ends", "shown"),
    [
        (1.23456, 0.02, (1.19536, 1.27376), "1.235 0.020 [1.195, 1.274]"),
        (5e9 + 3, 20, (5e9 - 36.2, 5e9 + 42.2), "5000000003 20 [4999999964, 5000000042]"),
        (2.0, 12.0, (1.5625e-5, 2.56123e8), "2 12 [1.6e-05, 2.56e+08]"),
        (0.0, np.nan, (0, 0.31234), "0 - [0, 0.31]"),
        (3.0, np.nan, (-np.inf, np.inf), "3 - [-inf, inf]"),
    ],
    ids=["plain", "far from zero", "over decades", "one-sided", "open"],
)
def test_an_interval_has_the_digits_that_its_ends_need(result_of, value, error, ends, shown):
    errors = {"stderr": np.array([error]), "stderr_robust": np.array([error])}
    result = result_of(names=("a",), theta=np.array([value]), intervals=np.array([ends], float), **errors)
    assert words(result)[2:4] == ["parameter value stderr 95% interval", f"a {shown}"]


def test_the_verdict_comes_first_and_doubts_are_named(result_of):
    errors = dict.fromkeys(("stderr", "stderr_robust"), np.full(2, np.nan))
    text = repr(result_of(**errors, at_bound=("a",), unidentified=("b",), warnings=("take care",)))
    assert text.startswith("converged: within the tolerance")
    assert "- at a bound b 1.23456 - unidentified" in " ".join(text.split())
    assert text.endswith("warning: take care")


def test_a_fixed_parameter_is_marked_and_keeps_its_digits(result_of):
    errors = {"stderr": np.array([0.02, np.nan]), "stderr_robust": np.array([0.02, np.nan])}
    lines = words(result_of(fixed=("b",), theta=np.array([1.23456, 5e9 + 12]), **errors))
    assert lines[3:5] == ["a 1.235 0.020", "b 5000000012 - fixed"]


def test_names_cannot_steer_a_terminal_and_many_do_not_flood_it(result_of):
    text = summary(result_of(names=("\x1b[2J[red]", *map(str, range(199)))))
    assert "\\x1b[2J[red]" in text
    assert "150 more parameters" in text
    assert len(text.splitlines()) < 60
