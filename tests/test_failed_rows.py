from collections import Counter

import numpy as np
import polars as pl
import pytest
import scipy

import lpigd_dist as lpigd
from lpigd_dist.errors import OracleError


def decay(time, size, rate):
    return size * np.exp(-rate * time)


def rows(count):
    random = np.random.default_rng(count)
    x = random.uniform(0, 4, count)
    return x, decay(x, 2, 0.7) + random.normal(0, 0.05, count)


def fit(x, y, fails, finished=None, **options):
    def simulate(x, theta):
        if fails(x[0], theta):
            raise ArithmeticError("no steady state")
        if finished is not None:
            finished[x.tobytes(), theta.tobytes()] += 1
        return decay(x[0], *theta)

    return lpigd.fit(simulate, x, y, [1.0, 0.3], **{"on": "inline", "failed_rows": "drop"} | options)


def assert_fits(result, x, y):
    best, covariance = scipy.optimize.curve_fit(decay, x, y, [2, 0.7])
    assert result.status == "converged"
    assert (result.theta - best) @ np.linalg.solve(covariance, result.theta - best) < 0.1**2


@pytest.mark.parametrize("count", [12, 300, 5000])
def test_rows_that_always_fail_are_dropped_and_listed_and_no_finished_call_is_made_twice(count):
    (x, y), finished = rows(count), Counter()
    bad = x >= np.quantile(x, 0.9)
    result = fit(x, np.where(bad, 50, y), lambda time, theta: time >= x[bad].min(), finished)
    assert result.failed_rows == np.flatnonzero(bad).tolist()
    assert result.rows == count - bad.sum()
    assert np.isnan(result.fitted[:, 0]).tolist() == bad.tolist()
    assert_fits(result, x[~bad], y[~bad])
    assert max(finished.values()) == 1


def test_scattered_failures_in_a_large_table_cost_less_than_calling_every_row():
    x, y = rows(5000)
    bad = set(x[::3])
    result = fit(x, y, lambda time, theta: time in bad, max_calls=5000)
    assert result.failed_rows
    assert set(x[result.failed_rows]) <= bad
    assert "never called are kept" in result.warnings[0]
    assert_fits(result, np.delete(x, result.failed_rows), np.delete(y, result.failed_rows))


def test_the_default_error_names_the_rows_that_failed_and_the_key():
    x, y = rows(6)
    with pytest.raises(OracleError, match=r'(?s)no steady state.*rows 1, 4\. .*failed_rows = "drop"'):
        fit(x, y, lambda time, theta: time in x[[1, 4]], failed_rows=None, nodes="all")


@pytest.mark.parametrize(
    "fails",
    [lambda time, theta: time > 3 and theta[1] > 0.72, lambda time, theta: time > 3 and theta[1] < 0.5],
    ids=["beyond the answer", "at the start"],
)
def test_a_row_that_works_at_the_answer_is_kept(fails):
    x, y = rows(400)
    result = fit(x, decay(x, 2, 0.65) + (y - decay(x, 2, 0.7)), fails)
    assert result.failed_rows == []
    assert_fits(result, x, decay(x, 2, 0.65) + (y - decay(x, 2, 0.7)))


def test_a_row_that_works_only_far_from_the_answer_is_an_error():
    with pytest.raises(OracleError, match="only rows that always fail are dropped"):
        fit(*rows(100), lambda time, theta: time > 3 and theta[1] < 0.9)


def test_an_oracle_that_fails_everywhere_is_an_error_after_few_calls():
    tried = set()
    with pytest.raises(OracleError, match=r"(?s)no steady state.*fails at every row"):
        fit(*rows(900), lambda time, theta: tried.add(time) is None)
    assert len(tried) < 60


@pytest.mark.parametrize("calls", [5, 20, 45])
def test_an_oracle_that_stops_working_has_no_row_dropped(calls):
    finished = Counter()
    try:
        result = fit(*rows(5000), lambda time, theta: len(finished) >= calls, finished, tolerance=0.001)
    except OracleError as error:
        assert "no steady state" in str(error)
    else:
        assert (result.status, result.failed_rows) == ("stalled", [])


def test_a_trajectory_is_dropped_whole_and_the_fit_resumes_and_reports(tmp_path):
    (tmp_path / "model.py").write_text(
        "import numpy as np\n"
        "def f(x, theta, along):\n"
        "    return x[0] * theta[0] * np.exp(-theta[1] * along[:, 0]) * (np.nan if x[0] == 2 else 1)\n"
    )
    time, level = rows(12)
    dose = np.arange(12) // 4 + 1
    pl.DataFrame({"dose": dose, "time": time, "level": dose * level}).write_csv(tmp_path / "data.csv")
    (tmp_path / "job.toml").write_text(
        '[data]\nfile = "data.csv"\ninputs = "dose"\nalong = "time"\noutputs = "level"\ngroup = "dose"\n'
        'failed_rows = "drop"\n[oracle]\nsimulate = "model.py:f"\n[parameters]\nsize = 1\nrate = 0.3\n'
    )
    first, again = (lpigd.run(tmp_path / "job.toml", on="inline", out=tmp_path / "out") for _ in range(2))
    assert first.failed_rows == lpigd.Result.load(tmp_path / "out").failed_rows == [6, 7, 8, 9]
    assert again.parameters == first.parameters
    assert again.oracle_calls <= 2  # the spot-check
    written = pl.read_csv(tmp_path / "out" / "fitted.csv")
    assert written.filter(pl.col("level_fitted").is_null())["row"].to_list() == [6, 7, 8, 9]
