import numpy as np
import polars as pl
import pytest
from scipy import stats

import lpigd_dist as lpigd


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x[0])


X = np.linspace(0, 2, 2000)


def test_the_bands_are_the_delta_methods_and_extrapolation_is_marked(tmp_path):
    sigma, new = 0.05 + 0.05 * X, np.linspace(0, 3, 300)
    y = np.random.default_rng(0).normal(decay([X], [2, 1]), sigma)
    result = lpigd.fit(decay, X, y, [1.5, 0.8], sigma=sigma, on="inline")
    found = lpigd.predict(result, new, simulate=decay, sigma=np.full(300, 0.2), on="inline", out=tmp_path / "new.csv")
    jacobian = decay([new], result.theta)[:, None] * np.column_stack([np.ones(300) / result.theta[0], -new])
    stderr = np.sqrt(np.sum(jacobian @ result.covariance * jacobian, axis=1))
    assert found.stderr[:, 0] == pytest.approx(stderr, rel=0.07)
    assert (found.high - found.low)[:, 0] == pytest.approx(2 * 1.96 * stderr, rel=0.1)
    assert found.measurement_high - found.values == pytest.approx(1.96 * 0.2, rel=0.06)
    assert np.array_equal(found.extrapolated, new > 2) and "extrapolates at 100 of 300" in found.warnings[0]
    table = pl.read_csv(found.file)
    assert table["y_measurement_low"].to_numpy() == pytest.approx(found.measurement_low[:, 0])
    assert table["extrapolated"].sum() == 100


def test_with_few_rows_the_band_is_about_students(line):
    found = lpigd.predict(line.fit(), line.x, simulate=line.simulate, on="inline")
    half = stats.t.ppf(0.975, 10) * np.sqrt(np.diag(line.design @ line.covariance @ line.design.T))
    assert (found.high - found.values)[:, 0] == pytest.approx(1.07 * half, rel=0.075)


def test_a_counts_band_is_poissons_and_a_logged_outputs_stays_positive():
    rng = np.random.default_rng(0)
    result = lpigd.fit(decay, X, rng.poisson(decay([X], [20, 1])), [15, 0.8], loss="poisson", on="inline")
    found = lpigd.predict(result, X[::100], simulate=decay, on="inline")
    assert np.abs(found.measurement_high - stats.poisson.ppf(0.975, found.values)).max() <= 1
    result = lpigd.fit(
        decay, X, decay([X], [2, 1]) * rng.lognormal(0, 1, 2000), [1.5, 0.8], transform="log", on="inline"
    )
    found = lpigd.predict(result, X[::100], simulate=decay, on="inline")
    assert found.measurement_low / found.values == pytest.approx(np.exp(-1.96), rel=0.15)


def test_trajectories_have_bands_and_profiles():
    def tank(x, theta, along):
        return x[0] * decay(along.T, theta)

    time, level = np.tile(np.linspace(0, 2, 20), 30), np.repeat(np.linspace(1, 2, 30), 20)
    y = np.random.default_rng(0).normal(level * decay([time], [2, 1]), 0.05)
    frame = pl.DataFrame({"level": level, "time": time})
    result = lpigd.fit(tank, frame, y, [1.5, 0.8], along="time", on="inline")
    found = lpigd.predict(result, frame, simulate=tank, on="inline")
    assert found.stderr[time == 0, 0] == pytest.approx(level[time == 0] * result.stderr_robust["theta0"], rel=0.15)
    ends = lpigd.profile(result, robust=False).intervals["theta1"]
    assert np.diff(ends) == pytest.approx(2 * 1.96 * result.stderr["theta1"], rel=0.05)


def test_without_bands_an_exact_prediction_calls_each_row_once(line):
    found = lpigd.predict(line.fit(), line.x, simulate=line.simulate, on="inline", accuracy=0, bands=False)
    assert (found.oracle_calls, found.stderr) == (12, None)
