"""The paper's mathematics, each statement against a computation that shares no formula with it."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist import theory
from lpigd_dist.bench.paper.formula import literal_systems
from lpigd_dist.errors import JobError
from lpigd_dist.solver.grid.formula import KERNELS, grid_weights

SMALL = [(1, 0), (1, 1), (1, 4), (2, 1), (2, 2), (2, 4), (3, 2), (3, 3)]
SETTING = theory.Setting(d=1, eta=2, L1=4, L2=3, mu=0.5, p=6, epsilon=1e-4, n=1000, gap=2)


def integrated_moments(d, l):
    points, weights = np.polynomial.legendre.leggauss(l + 1)
    indices = [s for s in itertools.product(range(l + 1), repeat=d) if sum(s) <= l]
    total = 0
    for at in itertools.product(range(l + 1), repeat=d):
        u = points[list(at)]
        U = np.array([np.prod(u**s) / math.prod(map(math.factorial, s)) for s in indices])
        total = total + weights[list(at)].prod() * np.outer(U, U)
    return total


def kernel_bounds(kernel):
    values = KERNELS[kernel](np.linspace(-1, 1, 101))
    return values.min(), values.max()


@pytest.mark.parametrize(("d", "l"), SMALL)
def test_claims_2_to_4_agree_with_quadrature(d, l):
    moments = integrated_moments(d, l)
    np.testing.assert_allclose(theory.moment_matrix(d, l), moments, atol=1e-13)
    assert np.trace(moments) <= (2 * math.e) ** d
    assert theory.log_determinant(d, l) == pytest.approx(np.linalg.slogdet(moments)[1] / math.log(10))


@pytest.mark.parametrize(("d", "l"), SMALL)
def test_lemma_1_the_rebuilt_lambda_is_below_the_smallest_eigenvalue(d, l):
    smallest = np.linalg.eigvalsh(integrated_moments(d, l))[0]
    assert theory.smallest_eigenvalue(d, l) == pytest.approx(smallest, rel=1e-7)
    assert theory.log_eigenvalue_bound(d, l) <= math.log10(smallest) + 1e-12


@pytest.mark.parametrize(("d", "l"), [(1, 1), (1, 80), (2, 30), (5, 5), (30, 1), (80, 1), (20, 2)])
def test_lambda_stays_a_lower_bound_where_a_plain_eigensolver_fails(d, l):
    assert theory.log_eigenvalue_bound(d, l) <= math.log10(theory.smallest_eigenvalue(d, l))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("d", "l", "m"), [(1, 1, 400), (1, 3, 400), (2, 2, 100), (3, 1, 40)])
def test_proposition_1_and_lemma_3_hold_with_the_exact_eigenvalue(d, l, m, kernel):
    """The exact eigenvalue is larger than Lambda, so both statements are tested in a stronger form."""
    h, (b, c) = 0.25, kernel_bounds(kernel)
    x = np.random.default_rng(0).uniform(h, 1 - h, (10, d))
    eigenvalue = theory.smallest_eigenvalue(d, l)
    for B, _, _ in literal_systems(x, m, l, h, kernel):
        assert np.linalg.eigvalsh(B)[0] >= b**d * eigenvalue / 2
    norms = abs(grid_weights(x, m, l, h, kernel)[1]).sum(axis=1)
    assert norms.max() <= 2 / eigenvalue * (3 * math.sqrt(math.e) * c / b) ** d


@given(st.integers(1, 3), st.integers(0, 3), st.sampled_from(list(KERNELS)), st.integers(0, 99))
def test_b_is_positive_definite_once_a_window_has_a_node_for_each_power(d, l, kernel, seed):
    m, h = 12, (l + 1.05) / 24
    for B, _, _ in literal_systems(np.random.default_rng(seed).uniform(h, 1 - h, (3, d)), m, l, h, kernel):
        assert np.linalg.eigvalsh(B)[0] > 1e-9


def test_b_tends_to_the_moment_matrix():
    B, _, _ = next(literal_systems(np.array([[0.4321, 0.5678]]), 600, 2, 0.25, "box"))
    np.testing.assert_allclose(B, theory.moment_matrix(2, 2), atol=0.02)


def test_lemma_2_weights_sum_to_one_and_cancel_moments_up_to_the_degree_but_no_further():
    x = np.array([[0.37, 0.61]])
    nodes, weights = grid_weights(x, 20, 3, 0.2)
    moments = {s: (weights @ np.prod((nodes - x) ** s, axis=1))[0] for s in itertools.product(range(5), repeat=2)}
    assert moments.pop((0, 0)) == pytest.approx(1)
    assert all(abs(moment) < 1e-15 for s, moment in moments.items() if sum(s) <= 3)
    assert abs(moments[4, 0]) > 1e-5


def test_lemma_3_the_l1_norm_does_not_grow_with_the_grid():
    x = np.random.default_rng(0).uniform(0.25, 0.75, (300, 2))
    norms = [abs(grid_weights(x, m, 3, 4 / m)[1]).sum(axis=1).max() for m in (16, 64, 256)]
    assert max(norms) < 1.05 * min(norms) < 2


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("eta", [0.5, 1.5, 2.5, 3.5])
def test_theorem_1_the_largest_error_falls_as_m_to_the_minus_eta(d, eta):
    """|t|^eta is in the Hölder class eta and in no smoother one."""
    l, sizes, errors = math.ceil(eta) - 1, [32, 64, 128, 256], []
    x = np.random.default_rng(0).uniform(0.4, 0.6, (3000, d))
    for m in sizes:
        nodes, weights = grid_weights(x, m, l, (l + 2) / m)
        errors.append(np.abs(weights @ np.abs(nodes.mean(1) - 0.5) ** eta - np.abs(x.mean(1) - 0.5) ** eta).max())
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] == pytest.approx(-eta, abs=0.15)


def test_the_logarithms_equal_the_formulas_where_those_do_not_overflow():
    s, found = SETTING, theory.evaluate(SETTING)
    eigenvalue, sigma = 2 / 3, 8
    T = next(t for t in itertools.count() if (1 - 1 / sigma) ** t * (s.gap + s.p / (2 * s.mu)) <= s.epsilon)
    delta = (1 - 1 / sigma) ** (T / 2)
    m = 110 * 7 * 3 * math.e / eigenvalue**2 * delta**-0.5
    C = (sigma + 7) / (3.5 * math.log(8 / 7)) * 220 * 7 * 3 * math.e / eigenvalue**2
    assert (found.degree, found.terms, found.iterations) == (1, 2, T)
    assert 10**found.log_delta == pytest.approx(delta)
    assert 10**found.exact.log_m == pytest.approx(m)
    assert 10**found.exact.log_h == pytest.approx(4 * 3 * math.e / (m * eigenvalue))
    assert 10**found.exact.log_calls == pytest.approx(T * m)
    assert 10**found.exact.log_bound == pytest.approx(C * 8e4**0.25 * math.log(8e4))
    assert found.exact.log_calls < found.exact.log_bound < found.rebuilt.log_bound


def test_the_baselines_scale_as_the_paper_says():
    def growth(**change):
        before, after = theory.log_baselines(SETTING), theory.log_baselines(replace(SETTING, **change))
        return [round(after[name] - before[name], 1) for name in ("gd", "sgd", "minibatch", "svrg")]

    assert 10 ** theory.log_baselines(SETTING)["gd"] == pytest.approx(1000 * 75)  # 2 (7/8)^75 is just under 1e-4
    assert growth(n=1e6) == [3, 0, 0, 2.7]
    assert growth(epsilon=1e-8) == [0.3, 4, 4, 0.3]
    assert growth(p=6000)[:2] == [0, 3]


def test_each_broken_assumption_is_named():
    proven = replace(SETTING, d=19, eta=20)
    assert theory.evaluate(proven).outside == ()
    assert theory.evaluate(proven).exact is None
    assert 1e12 < theory.evaluate(proven).rebuilt.log_m < math.inf
    for change, word in [({"d": 18}, "below 19"), ({"eta": 19}, "below d"), ({"epsilon": 1e3}, "epsilon")]:
        (reason,) = theory.evaluate(replace(proven, **change)).outside
        assert word in reason


@pytest.mark.parametrize("change", [{"d": 0}, {"mu": 4}, {"epsilon": math.nan}, {"b": 2}, {"d": 900, "eta": 901}])
def test_a_setting_that_means_nothing_is_refused(change):
    with pytest.raises(JobError, match=next(iter(change))):
        replace(SETTING, **change)
