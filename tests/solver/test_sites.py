import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist.solver.surrogate.sites import merge_rows, merge_trajectories, on_common_steps


def site_of_each_row(sites):
    site = np.empty(len(sites.rows), int)
    site[sites.rows] = np.searchsorted(sites.line_start, sites.row_line, "right") - 1
    return site


@given(st.integers(0, 1000), st.integers(1, 200), st.integers(1, 4))
def test_rows_share_a_site_exactly_when_their_inputs_are_equal(seed, n, d):
    x = np.random.default_rng(seed).choice([-0.0, 0.0, 1.0, 2.5], (n, d))
    sites = merge_rows(x, (), seed)
    assert np.array_equal(sites.x[site_of_each_row(sites)], x)
    assert len(sites) == len(np.unique(x + 0.0, axis=0))


def test_the_first_sites_of_sorted_rows_are_a_fair_sample():
    sample = merge_rows(np.arange(100_000.0)[:, None], (), 0).x[:1000, 0]
    assert np.abs(np.sort(sample) / 100_000 - np.linspace(0, 1, 1000)).max() < 0.06


def test_each_combination_of_categories_is_a_family():
    rng = np.random.default_rng(0)
    sites = merge_rows(np.c_[rng.integers(2, size=500), rng.random(500), rng.integers(3, size=500)], (0, 2), 0)
    assert sites.continuous.tolist() == [1]
    assert len(np.unique(np.c_[sites.x[:, [0, 2]], sites.family], axis=0)) == len(np.unique(sites.family)) == 6


@given(st.integers(0, 1000), st.booleans())
def test_every_row_of_a_trajectory_reads_the_line_of_its_own_step(seed, common):
    rng = np.random.default_rng(seed)
    x, along = rng.integers(5, size=(60, 1)).astype(float), rng.integers(8, size=(60, 1)).astype(float)
    sites = (
        on_common_steps(x, (), along, seed)
        if common
        else merge_trajectories(x, (), along, rng.integers(2, size=60), seed)
    )
    steps = np.concatenate([sites.along[family] for family in sites.family])
    assert np.array_equal(steps[sites.row_line], along[sites.rows])
    assert np.array_equal(sites.x[site_of_each_row(sites)], x)
    assert all((np.diff(steps[:, 0]) >= 0).all() for steps in sites.along)
