import numpy as np
import pytest
from scipy.signal import lfilter

from lpigd_dist.solver.robust import Scores


def covariance(scores, group=None):
    collected = Scores(len(scores), group, scores.shape[1])
    for rows in np.array_split(np.random.default_rng(0).permutation(len(scores)), 3):
        collected.add(rows, scores[rows])
    return collected.covariance()


def test_independent_rows_give_whites_estimate():
    scores = np.random.default_rng(1).normal(size=(2000, 2)) * np.linspace(0.1, 3, 2000)[:, None]
    scores -= scores.mean(axis=0)
    assert np.allclose(covariance(scores), scores.T @ scores * 2000 / 1998)


def test_groups_give_the_cluster_estimate():
    rng = np.random.default_rng(2)
    scores, group = rng.normal(size=(600, 2)), rng.integers(30, size=600)
    totals = np.array([scores[group == code].sum(axis=0) for code in range(30)])
    assert np.allclose(covariance(scores, group), 30 * np.cov(totals.T))


@pytest.mark.parametrize("n", [50_000, 300_000])
def test_serial_correlation_gives_the_long_run_variance(n):
    scores = lfilter([1], [1, -0.9], np.random.default_rng(3).normal(size=(n, 1)), axis=0)
    assert covariance(scores)[0, 0] == pytest.approx(n / (1 - 0.9) ** 2, rel=0.25)


def test_too_few_groups_give_no_estimate():
    assert np.isnan(covariance(np.ones((10, 2)), np.arange(10) % 2)).all()
