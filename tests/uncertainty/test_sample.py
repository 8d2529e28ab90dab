import numpy as np
import polars as pl
import pytest
from scipy import stats

import lpigd_dist as lpigd

SHARES = [0.025, 0.5, 0.975]


def test_a_lines_posterior_is_students_and_predict_takes_it_from_the_folder(line, tmp_path):
    result = line.fit(out=tmp_path)
    found, errors = lpigd.sample(result), np.sqrt(np.diag(line.covariance))
    assert found.status == "converged" and min(found.effective_size.values()) >= 2000
    expected = stats.t.ppf(SHARES, 10)[:, None]
    assert np.abs((np.quantile(found.draws, SHARES, axis=0) - line.theta) / errors - expected).max() < 0.2
    assert np.array_equal(pl.read_parquet(tmp_path / "posterior.parquet").to_numpy(), found.draws)
    band = lpigd.predict(tmp_path, [2.0], simulate=line.simulate, on="inline", out=tmp_path)
    assert band.bands_from == "posterior"
    assert [band.low[0, 0], band.high[0, 0]] == pytest.approx(np.quantile(found.draws @ [1, 2], SHARES[::2]), abs=0.002)
    page = (tmp_path / "report.html").read_text()
    assert "Corner plot" in page and "Prediction bands" in page
    pytest.importorskip("xarray")
    assert np.array_equal(found.to_arviz()["posterior"]["b"].values, found.draws[:, 1].reshape(4, 1000))


@pytest.mark.slow
def test_a_plateau_is_flat_in_the_logarithm_up_to_the_bound(saturated):
    result, x, y = saturated(min=0.5, max=100)
    z = np.linspace(np.log(0.5), np.log(100), 4000)
    density = np.sum((1 - np.exp(-np.exp(z)[:, None] * x) - y) ** 2, axis=1) ** (-len(x) / 2)
    found = lpigd.sample(result, robust=False)
    expected = np.interp(SHARES, np.cumsum(density) / density.sum(), z)
    assert found.status == "converged"
    assert np.abs(np.quantile(np.log(found.draws), SHARES) - expected).max() < 0.15 * np.log(found.draws).std()


def test_a_posterior_without_an_end_is_refused_by_name(saturated):
    with pytest.raises(lpigd.JobError, match="of rate cannot be normalised"):
        lpigd.sample(saturated()[0])


@pytest.mark.slow
def test_where_the_robust_errors_lead_the_posterior_is_as_wide(serial):
    found = lpigd.sample(serial)
    assert np.diff(list(found.intervals.values())) == pytest.approx(np.diff(list(serial.intervals.values())), rel=0.15)
    assert "widened" in found.warnings[0]


def test_a_budget_that_pays_for_no_round_gives_no_draws(line):
    found = lpigd.sample(line.fit(), max_calls=3)
    assert (found.status, found.draws.shape, found.oracle_calls) == ("budget", (0, 2), 0)
    assert repr(found).startswith("budget")
