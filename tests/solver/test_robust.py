import numpy as np
import pytest
from scipy.signal import lfilter

from lpigd_dist.solver.inference.robust import Influences, robust_covariance


def variance_of_a_mean(y, group=None):
    """The variance and its degrees of freedom, with the rows handed over in shuffled shards."""
    n = len(y)
    influences = Influences(n, group, np.array([[n**-0.5]]))
    for rows in np.array_split(np.random.default_rng(0).permutation(n), 3):
        influences.add(rows, (y[rows, None] - y.mean()) / n**0.5, np.full((len(rows), 1, 1), n**-0.5))
    return [each[0] for each in influences.variances(1.0, ordered=True)]


def test_independent_rows_of_unequal_size_give_whites_estimate():
    y = np.random.default_rng(1).normal(size=2000) * np.linspace(0.1, 3, 2000)
    assert variance_of_a_mean(y)[0] == pytest.approx(y.var(ddof=1) / len(y), rel=0.1)


@pytest.mark.parametrize("groups", [2, 5, 30])
def test_equal_groups_give_students_test_on_their_means(groups):
    y = np.random.default_rng(2).normal(size=(groups, 20))
    variance, freedom = variance_of_a_mean(y.ravel(), np.arange(groups).repeat(20))
    assert variance == pytest.approx(y.mean(axis=1).var(ddof=1) / groups)
    assert (groups - 1) / 2 <= freedom <= groups - 1 + 1e-9


@pytest.mark.parametrize("n", [50_000, 300_000])
def test_serial_correlation_gives_the_long_run_variance(n):
    y = lfilter([1], [1, -0.9], np.random.default_rng(3).normal(size=n))
    assert variance_of_a_mean(y)[0] == pytest.approx(1 / (1 - 0.9) ** 2 / n, rel=0.3)


def test_shrinking_the_sandwich_keeps_its_large_directions():
    clusters = np.random.default_rng(0).normal(size=(20, 3)) * [3, 3, 0.2]
    variance = np.sum(clusters**2, axis=0)
    root = robust_covariance(clusters, np.zeros((0, 3)), np.eye(3), variance)
    assert np.sum(root**2, axis=1)[:2] == pytest.approx(variance[:2], rel=0.1)
