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
        (1 / 3, 0.0, ("0.333333", "0")),
    ],
)
def test_a_value_is_rounded_to_the_second_digit_of_its_error(value, error, shown):
    assert rounded(value, error) == shown


@given(st.floats(-1e100, 1e100), st.floats(1e-100, 1e100))
def test_rounding_loses_under_a_twentieth_of_the_error(value, error):
    shown_value, shown_error = map(float, rounded(value, error))
    assert abs(shown_value - value) <= 0.051 * error + 1e-14 * abs(value)
    assert shown_error == pytest.approx(error, rel=0.051)


def test_robust_errors_lead_only_where_they_are_much_the_larger(result_of):
    assert "robust" not in summary(result_of())
    lines = [line.split() for line in summary(result_of(stderr_robust=np.array([0.12, 0.03]))).splitlines()]
    assert ["parameter", "value", "stderr_robust", "stderr"] in lines
    assert ["a", "1.23", "0.12", "0.020"] in lines


def test_the_verdict_comes_first_and_doubts_are_named(result_of):
    text = repr(result_of(stderr=np.full(2, np.nan), at_bound=("a",), unidentified=("b",), warnings=("take care",)))
    assert text.startswith("converged: within the tolerance")
    assert "- at a bound b 1.23456 - unidentified" in " ".join(text.split())
    assert text.endswith("warning: take care")


def test_a_fixed_parameter_is_marked(result_of):
    lines = [line.split() for line in summary(result_of(fixed=("b",), stderr=np.array([0.02, np.nan]))).splitlines()]
    assert ["a", "1.235", "0.020"] in lines
    assert ["b", "1.23456", "-", "fixed"] in lines


def test_names_cannot_steer_a_terminal_and_many_do_not_flood_it(result_of):
    text = summary(result_of(names=("\x1b[2J[red]", *map(str, range(199)))))
    assert "\\x1b[2J[red]" in text
    assert "150 more parameters" in text
    assert len(text.splitlines()) < 60
