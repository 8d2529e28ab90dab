"""Bands of fits with groups, against the covariance of all their unknowns written out in full."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import lpigd_dist as lpigd


def line(x, theta):
    return theta[0] + theta[1] * x[0]


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x[0]) + theta[2]


def lines(sites=6):
    rng, site = np.random.default_rng(0), np.tile(np.arange(sites), 6)
    x, day = rng.uniform(0, 2, len(site)), np.arange(len(site)) // sites % 2
    y = rng.normal(3, 0.3, sites)[site] + (1 + 0.2 * day) * x + rng.normal(0, 0.1, len(site))
    return pl.DataFrame({"site": site, "day": day, "x": x, "y": y})


def predicted(result, rows, simulate=line, **options):
    return lpigd.predict(result, rows, simulate=simulate, on="inline", **options)


def test_crossed_groups_have_the_errors_of_their_linear_model(tmp_path):
    table = lines()
    parameters = {"level": {"start": 1, "per": "site"}, "slope": {"start": 1, "per": "day"}}
    lpigd.fit(line, table, "y", parameters, on="inline", out=tmp_path)
    design = np.hstack([np.eye(6)[table["site"]], np.eye(2)[table["day"]] * table["x"].to_numpy()[:, None]])
    variance = np.linalg.lstsq(design, table["y"])[1][0] / 28
    stderr = np.sqrt(variance * np.diag(design @ np.linalg.pinv(design)))
    found, quantile = predicted(lpigd.Result.load(tmp_path), table), stats.t.ppf(0.975, 28)
    assert found.stderr[:, 0] == pytest.approx(stderr, rel=0.02)
    assert (found.high - found.values)[:, 0] == pytest.approx(quantile * stderr, rel=0.02)
    assert found.measurement_high - found.values == pytest.approx(
        quantile * np.sqrt(stderr**2 + variance)[:, None], rel=0.02
    )


def test_a_random_group_has_hendersons_error_and_a_new_one_the_spread_too():
    table = lines().drop("day")
    result = lpigd.fit(
        line, table, "y", {"level": {"start": 1, "per": "site", "random": True}, "slope": 1}, on="inline"
    )
    design = np.column_stack([np.ones(36), table["x"], np.eye(6)[table["site"]]])
    spread, noise = result.spread["level"], result.error_model["noise"][0]
    covariance = np.linalg.inv(design.T @ design / noise**2 + np.diag([0, 0, *[spread**-2] * 6]))
    found = predicted(result, pl.concat([table, table[:1].with_columns(site=pl.lit(9, pl.Int64))]))
    assert found.stderr[:-1, 0] == pytest.approx(np.sqrt(np.diag(design @ covariance @ design.T)), rel=0.02)
    new = np.sqrt(design[0, :2] @ covariance[:2, :2] @ design[0, :2] + spread**2 * 6 / 5)
    assert found.stderr[-1, 0] == pytest.approx(new, rel=0.05)
    assert found.high[-1] - found.low[-1] == pytest.approx(2 * stats.t.ppf(0.975, 5) * new, rel=0.07)


def test_a_group_that_the_fit_left_open_gets_no_band_and_one_at_a_bound_is_called_within_it():
    def bounded(x, theta):
        assert theta[0] <= 3
        return line(x, theta)

    table = pl.concat([lines().drop("day"), pl.DataFrame({"site": [6], "x": [1.0], "y": [3.5]})])
    parameters = {"level": {"start": 1, "max": 3, "per": "site"}, "slope": {"start": 1, "per": "site"}}
    result = lpigd.fit(bounded, table, "y", parameters, on="inline")
    found = predicted(result, table, bounded)
    assert 3 in result.per["level"].values()
    assert np.isnan(found.low[-1]) and (found.low[:-1] < found.values[:-1]).all()
    assert any("no bands for 1 row" in each for each in found.warnings)


@pytest.mark.slow
def test_many_groups_share_one_interpolant():
    rng, unit = np.random.default_rng(0), np.repeat(np.arange(300), 10)
    x, thetas = rng.uniform(0, 4, 3000), ([2, 1, 0.5] * rng.lognormal(0, [0.2, 0.2, 0], (300, 3)))[unit]
    table = pl.DataFrame({"unit": unit, "x": x, "y": rng.normal(decay([x], thetas.T), 0.05)})
    own = {"start": 1.5, "log": True, "per": "unit"}
    result = lpigd.fit(decay, table, "y", {"height": own, "rate": own, "floor": 0.3}, on="inline")
    height, rate = (np.array([result.per[name][str(each)] for each in unit]) for name in ("height", "rate"))
    fall, member = np.exp(-rate * x), np.eye(300)[unit]
    jacobian = np.column_stack([member * fall[:, None], member * (height * x * fall)[:, None], np.ones(3000)])
    stderr = result.error_model["noise"][0] * np.linalg.norm(np.linalg.qr(jacobian)[0], axis=1)
    found = predicted(result, table, decay)
    assert found.values[:, 0] == pytest.approx(height * fall + result.parameters["floor"], abs=0.01)
    assert np.sqrt(np.mean((found.stderr[:, 0] - stderr) ** 2)) < 0.1 * stderr.mean()
    assert found.oracle_calls < 3000
