import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from lpigd_dist.bench.paper.formula import literal_grid, literal_weights
from lpigd_dist.errors import JobError
from lpigd_dist.solver.grid.formula import KERNELS, grid_weights
from lpigd_dist.theory import multi_indices


@st.composite
def grids(draw):
    d = draw(st.integers(1, 4))
    degree = draw(st.integers(0, 6 - d))
    points = draw(st.integers(degree + 3, {1: 80, 2: 24, 3: 11, 4: 7}[d]))
    bandwidth = draw(st.floats((degree + 1.01) / (2 * points), 0.49))
    return d, (points, degree, bandwidth, draw(st.sampled_from(list(KERNELS))))


@given(grids(), st.integers(0, 999))
def test_weights_equal_the_literal_formula(grid, seed):
    d, options = grid
    h = options[2]
    x = np.random.default_rng(seed).uniform(h, 1 - h, (20, d))
    x[0], x[1] = h, 1 - h
    nodes, weights = grid_weights(x, *options)
    np.testing.assert_array_equal(nodes, literal_grid(options[0], d))
    np.testing.assert_allclose(weights.toarray(), literal_weights(x, *options), rtol=0, atol=1e-10)


@given(grids(), st.integers(0, 999))
def test_polynomials_are_reproduced_on_the_whole_cube(grid, seed):
    """Lemma 2, and its extension to the faces."""
    d, options = grid
    x = np.random.default_rng(seed).random((200, d))
    x[0], x[1] = 0, 1
    nodes, weights = grid_weights(x, *options)
    powers = multi_indices(d, options[1])
    np.testing.assert_allclose(weights @ (nodes[:, None] ** powers).prod(2), (x[:, None] ** powers).prod(2), atol=1e-10)


def test_a_node_on_the_edge_of_a_window_counts_as_in_the_formula():
    x = np.arange(4, 17)[:, None] / 20
    np.testing.assert_allclose(grid_weights(x, 20, 2, 0.2)[1].toarray(), literal_weights(x, 20, 2, 0.2), atol=1e-10)


@pytest.mark.parametrize("points", [10, 12, 30, 49])
def test_a_window_with_no_node_to_spare_interpolates(points):
    x = np.arange(2 * points + 1) / (2 * points)
    nodes, weights = grid_weights(x, points, 3, 2 / points)
    np.testing.assert_allclose(weights @ nodes[:, 0] ** 3, x**3, atol=1e-12)


def test_rows_do_not_depend_on_their_neighbours_in_a_long_input():
    x = np.random.default_rng(0).random((5000, 2))
    weights = grid_weights(x)[1]
    assert isinstance(weights, sparse.sparray)
    assert weights.shape == (5000, 1024)
    np.testing.assert_allclose(weights[[4321]].toarray(), grid_weights(x[[4321]])[1].toarray(), atol=1e-14)


@pytest.mark.parametrize(("points", "bandwidth"), [(10, 0.3), (6, 0.34), (32, 0.1)])
def test_rows_at_the_faces_use_the_outermost_nodes(points, bandwidth):
    weights = grid_weights([0, 1], points, 3, bandwidth)[1].toarray()
    assert weights[0, 0] > 0.5 and weights[1, -1] > 0.5


def test_no_rows_give_no_weights():
    assert grid_weights(np.empty((0, 2)))[1].shape == (0, 1024)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([0.5, 1.5], {}, r"x\[1, 0\] is 1.5"),
        ([np.nan], {}, "unit cube"),
        (["a"], {}, "numbers"),
        (np.zeros((2, 2, 2)), {}, "shape"),
        ([0.5], {"kernel": "tent"}, "box, gaussian"),
        ([0.5], {"points": 8}, "Raise bandwidth to 0.25"),
        ([0.5], {"points": 2.5}, "whole number"),
        ([0.5], {"degree": -1}, "degree"),
        ([0.5], {"bandwidth": 0.7}, "at most 0.5"),
        (np.zeros((1, 20)), {}, r"32\^20"),
        (np.zeros((300_000, 4)), {}, "fewer rows"),
    ],
)
def test_bad_input_is_refused_with_its_cause(x, options, message):
    with pytest.raises(JobError, match=message):
        grid_weights(x, **options)
