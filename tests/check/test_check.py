import itertools
import json

import numpy as np
import pandas as pd
import pytest

from lpigd_dist.api import launch_job, make_job
from lpigd_dist.check import check_job
from lpigd_dist.errors import OracleError

X = np.random.default_rng(0).uniform(1, 2, (3000, 2))
Y = 2 * np.exp(-X[:, 0]) + X[:, 1] + np.random.default_rng(1).normal(0, 0.05, len(X))


def sound(x, theta):
    return theta[0] * np.exp(-theta[1] * x[0]) + x[1]


def job(function, parameters=None, x=X, **options):
    return make_job(
        "simulate", function, x, Y[: len(x)], parameters or {"a": 1.0, "b": 0.5}, {"on": "inline"} | options
    )


def only_warning(checkup):
    (warning,) = checkup.warnings
    return warning


def test_a_sound_job_passes_in_a_few_counted_calls_within_its_bounds():
    seen = []
    bounded = {"a": {"start": 1, "min": 0, "max": 1}, "b": {"start": 0.5, "min": 0.5, "max": 0.6, "log": True}}
    checkup = check_job(job(lambda x, theta: seen.append(theta) or sound(x, theta), bounded))
    assert checkup.warnings == []
    assert checkup.oracle_calls == len(seen) < 25
    assert (np.clip(seen, [0, 0.5], [1, 0.6]) == seen).all()
    assert json.loads(checkup.to_json())["repeatable"]


def test_the_forecast_holds_the_real_fit():
    low, high = check_job(job(sound)).forecast.calls
    assert low <= launch_job(job(sound)).oracle_calls <= high <= 40 * low


def test_a_failure_at_an_extreme_row_is_found_and_named():
    row = X[:, 1].argmax()
    with pytest.raises(OracleError, match=f"row {row}"):
        check_job(job(lambda x, theta: np.nan if x[1] == X[row, 1] else sound(x, theta)))


def test_a_failing_row_is_a_warning_if_the_job_drops_such_rows():
    row = X[:, 1].argmax()
    checkup = check_job(job(lambda x, theta: np.nan if x[1] == X[row, 1] else sound(x, theta), failed_rows="drop"))
    assert f"row {row}" in only_warning(checkup)


def test_the_forecast_of_one_run_is_within_a_factor_of_three():
    def wells(x, theta):
        return dict(enumerate(np.exp(-X[:40] @ theta[:2]) + theta[2] * X[:40, 0] ** 2))

    measured = np.array(list(wells(None, np.array([0.5, 0.2, 0.1])).values())) + (Y[:40] - sound(X[:40].T, [2, 1])) / 10
    one_run = make_job("simulate", wells, None, measured, [0.3] * 3, {"on": "inline", "observable": np.arange(40)})
    checkup = check_job(one_run)
    assert (checkup.distinct, checkup.no_effect) == (1, [])
    assert 1 / 3 <= launch_job(one_run).oracle_calls / checkup.forecast.likely_calls <= 3


def test_a_failure_beside_the_start_is_a_warning():
    assert "NaN" in only_warning(check_job(job(lambda x, theta: np.nan if theta[1] > 0.5001 else sound(x, theta))))


def test_a_call_that_works_on_retry_is_a_warning():
    count = itertools.count()
    assert "retried" in only_warning(check_job(job(lambda x, theta: sound(x, theta) if next(count) else None)))


def test_random_noise_is_measured():
    random = np.random.default_rng(0)
    checkup = check_job(job(lambda x, theta: sound(x, theta) + random.normal(0, 1e-3)))
    assert not checkup.repeatable
    assert 2e-4 < next(iter(checkup.noise.values())) < 5e-3
    assert checkup.no_effect == []


def test_few_printed_digits_are_noise_but_repeatable():
    checkup = check_job(job(lambda x, theta: float(f"{sound(x, theta):.3g}")))
    assert checkup.repeatable
    assert "print more digits" in checkup.warnings[0]


def test_state_left_by_other_calls_is_found():
    last = [0.0]

    def warm_started(x, theta):
        last[0] = sound(x, theta) + 1e-9 * last[0]
        return last[0]

    assert "not deterministic" in only_warning(check_job(job(warm_started)))


def test_an_ignored_parameter_and_input_are_named():
    checkup = check_job(job(lambda x, theta: theta[0] * x[0] * theta[1] / theta[1], inputs=["used", "ignored"]))
    assert checkup.no_effect == ["b", "ignored"]


def test_a_parameter_that_matters_in_few_rows_is_not_accused():
    assert check_job(job(lambda x, theta: min(theta[0] * x[0] + x[1] / 100, theta[1]), [1, 1.99])).warnings == []


def test_a_parameter_hidden_by_anothers_start_is_told_from_an_ignored_one():
    checkup = check_job(job(sound, {"a": 0.0, "b": 0.5}))
    assert checkup.no_effect == []
    assert "'b' had no effect near the start" in only_warning(checkup)


@pytest.mark.parametrize(("factor", "warnings"), [(1, 0), (1.2, 1)])
def test_a_jacobian_is_compared_with_differences(factor, warnings):
    def paired(x, theta):
        decay = np.exp(-theta[1] * x[0])
        return sound(x, theta), [decay, -factor * x[0] * theta[0] * decay]

    checkup = check_job(job(paired))
    assert checkup.has_jacobian
    assert ["differences in 'b'" in warning for warning in checkup.warnings] == [True] * warnings


def test_a_gradient_oracle_needs_no_call_for_each_parameter():
    def gradient(x, theta):
        return np.append(theta[:-1] - x.sum(), 0.0)

    checkup = check_job(make_job("gradient", gradient, X, None, np.zeros(1000), {"on": "inline"}))
    assert checkup.no_effect == ["theta999"]
    assert checkup.oracle_calls < 30


def test_it_says_when_interpolation_will_save_nothing():
    wide = np.random.default_rng(0).uniform(size=(60, 12))
    checkup = check_job(job(lambda x, theta: theta[0] + theta[1] * x.sum(), x=wide))
    assert "save nothing: 60 distinct rows" in only_warning(checkup)


def test_a_budget_below_the_forecast_is_a_warning():
    assert "max_calls" in only_warning(check_job(job(sound, max_calls=5)))


def test_names_cannot_steer_the_terminal():
    assert "\x1b" not in str(check_job(job(lambda x, theta: round(sound(x, theta), 2), outputs=["\x1b[2J"])))


@pytest.mark.parametrize(("uses_current", "no_effect"), [(1, []), (0, ["current"])])
def test_trajectories_with_their_own_signals_save_nothing(uses_current, no_effect):
    def driven(x, theta, along):
        return theta[0] * along[:, 0] + theta[1] + uses_current * along[:, 1]

    table = pd.DataFrame({"time": np.arange(60.0) % 20, "current": X[:60, 0], "test": np.arange(60) // 20})
    checkup = check_job(job(driven, x=table, inputs=[], along="time", signals=["current"], group="test"))
    assert (checkup.distinct, checkup.no_effect) == (3, no_effect)
    assert "own signals" in checkup.forecast.no_saving


def test_trajectories_measured_at_different_times_are_still_interpolated():
    def decay(x, theta, along):
        return theta[0] * x[0] * np.exp(-theta[1] * along[:, 0])

    table = pd.DataFrame({"dose": X[:300, 0].repeat(3), "time": X[:900, 1]})
    assert check_job(job(decay, x=table, inputs=["dose"], along="time")).warnings == []


def test_a_vectorized_block_that_raises_blames_the_right_row():
    row = X[:, 1].argmax()

    def block(x, theta):
        if (x[:, 1] == X[row, 1]).any():
            raise ValueError("out of range")
        return sound(x.T, theta)

    with pytest.raises(OracleError, match=f"row {row}"):
        check_job(job(block, vectorized=True))
