import numpy as np
import pytest
from scipy import stats

import lpigd_dist as lpigd

X = np.random.default_rng(0).random((1500, 2))
Y = np.abs(X[:, 0] - 0.5 * X[:, 1] - 0.2) + np.random.default_rng(1).normal(0, 0.1, 1500)


def kinked(x, theta):
    return theta[0] * np.abs(x[0] - 0.5 * x[1] - 0.2) + theta[1]


@pytest.mark.slow
def test_close_fits_get_nodes_until_their_difference_is_right():
    fits = {
        f"seed {seed}": lpigd.fit(kinked, X, Y, [0.8, 0.1], on="inline", seed=seed, tolerance=0.2) for seed in (0, 1)
    }
    found = lpigd.compare(fits)
    assert found.status == "converged" and found.oracle_calls > 0
    for each in found.fits:
        misses = Y - kinked(X.T, fits[each.name].theta)
        assert each.aic == pytest.approx(
            6 - 2 * stats.norm.logpdf(misses, 0, np.sqrt(np.mean(misses**2))).sum(), abs=0.14
        )


def test_a_certain_order_costs_no_call_and_other_data_is_refused(line):
    flat = lpigd.fit(lambda x, theta: theta[0], line.x[::-1], line.y[::-1], [1.0], on="inline")
    found = lpigd.compare({"flat": flat, "line": line.fit()})
    assert ([each.name for each in found.fits], found.oracle_calls) == (["line", "flat"], 0)
    with pytest.raises(lpigd.JobError, match="different measurements"):
        lpigd.compare([flat, lpigd.fit(line.simulate, line.x[1:], line.y[1:], [1.0, 1.0], on="inline")])
    with pytest.raises(lpigd.JobError, match="does not compare with a density"):
        lpigd.compare([flat, line.fit(loss="poisson")])
