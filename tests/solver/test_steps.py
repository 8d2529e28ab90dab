"""Properties of the optimisers' steps, as functions of arrays."""

import numpy as np
import pytest
from scipy.optimize import lsq_linear

from lpigd_dist.solver.optimize.gauss_newton import next_limits, next_radius, trust_region_step, without_overshoot
from lpigd_dist.solver.optimize.lbfgs import two_loop
from lpigd_dist.solver.optimize.models import Quadratic
from lpigd_dist.solver.problem import Parameter, Prior
from lpigd_dist.solver.space import Space


def model_of(root, residuals, low, high, sizes):
    space = Space([Parameter(str(j), 0.0, *ends) for j, ends in enumerate(zip(low, high, strict=True))])
    return Quadratic(
        z=space.start,
        gradient=root.T @ residuals,
        space=space,
        sizes=sizes,
        unit=1.0,
        loss=residuals @ residuals / 2,
        root=root,
        noise_root=np.zeros((1, len(sizes))),
    )


def drawn(seed):
    rng = np.random.default_rng(seed)
    p = rng.integers(1, 7)
    sizes = 10.0 ** rng.uniform(-8, 8, p)
    root = rng.normal(size=(p + 3, p)) @ np.diag(10.0 ** rng.uniform(-2, 0, p)) @ rng.normal(size=(p, p)) / sizes
    low, high = (side * sizes * rng.choice([0.1, 2.0, np.inf], p) for side in (-1, 1))
    return root, rng.normal(size=p + 3), low * (rng.random(p) < 0.8).astype(int) ** np.isfinite(low), high, sizes


@pytest.mark.parametrize("seed", range(25))
def test_without_a_radius_the_step_is_the_bounded_least_squares_solution(seed):
    root, residuals, low, high, sizes = drawn(seed)
    step = trust_region_step(model_of(root, residuals, low, high, sizes), np.inf)
    best = lsq_linear(root * sizes, -residuals, (low / sizes, high / sizes), "bvls", tol=1e-14)
    assert np.sum((root @ step + residuals) ** 2) / 2 == pytest.approx(best.cost, rel=1e-6)


@pytest.mark.parametrize("seed", range(25))
def test_a_parameter_without_effect_stays_where_it_is(seed):
    root, residuals, low, high, sizes = drawn(seed)
    padded = np.pad(root, [(0, 0), (0, 1)]), residuals, np.r_[low, -700], np.r_[high, 700], np.r_[sizes, 1]
    assert model_of(*padded).newton[-1] == 0


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("radius", [0.01, 1.0])
def test_a_step_keeps_to_its_region_and_bounds_and_never_raises_the_model(seed, radius):
    root, residuals, low, high, sizes = drawn(seed)
    step = trust_region_step(model_of(root, residuals, low, high, sizes), radius)
    assert np.linalg.norm(step / sizes) <= 1.3 * radius
    assert (np.abs(np.clip(step, low, high) - step) <= 1e-12 * sizes).all()
    assert np.linalg.norm(root @ step + residuals) <= np.linalg.norm(residuals)


def test_a_step_that_leaves_a_bound_against_the_gradient_is_still_shortened():
    # The gradient presses the first parameter against its bound, yet the correlated second one draws it far off.
    root = np.array([[1.0, 1.0], [0.0, 0.01]])
    model = model_of(root, np.array([0.5, 50.0]), [0.0, -np.inf], [np.inf, np.inf], np.ones(2))
    assert np.linalg.norm(model.newton) > 1000
    assert np.linalg.norm(trust_region_step(model, 1.0)) < 1.3


def test_the_region_shrinks_after_a_poor_step_and_grows_after_a_good_one():
    radii = [next_radius(1.0, 1.0, gain) for gain in (-1.0, 0.1, 0.5, 0.9)]
    assert radii[0] < radii[1] < radii[2] == 1.0 < radii[3]


def test_conjugate_moves_give_lbfgs_newtons_step():
    rng = np.random.default_rng(0)
    root, gradient = rng.normal(size=(9, 4)), rng.normal(size=4)
    hessian = root.T @ root
    pairs = [(move, hessian @ move) for move in np.linalg.eigh(hessian)[1].T]
    assert two_loop(gradient, pairs, np.copy) == pytest.approx(-np.linalg.solve(hessian, gradient))


def test_correlated_priors_have_the_inverse_of_their_covariance_for_a_hessian():
    covariance = np.array([[4.0, 0, 0, 1.5], [0, 0, 0, 0], [0, 0, 0, 0], [1.5, 0, 0, 1.0]])
    priors = Prior(1.0, 2.0), None, Prior(0.0, 0.5), Prior(-1.0, 1.0)
    space = Space([Parameter(str(j), 3.0, prior=prior) for j, prior in enumerate(priors)], covariance)
    precision = np.linalg.pinv(covariance + np.diag([0, 0, 0.25, 0]))
    assert space.prior_rows.T @ space.prior_rows == pytest.approx(precision)
    assert space.prior_gradient(space.start) == pytest.approx(precision @ [2.0, 0.0, 3.0, 4.0])


def test_only_the_parameter_that_swings_loses_its_share_of_the_region_until_it_holds_its_course():
    limits = next_limits(np.ones(3), np.array([1.0, 0.1, 1.0]), np.array([-1.0, -1.0, 1.0]), gain=0.3)
    assert limits == pytest.approx([1 / 3, 1, 1])
    assert next_limits(limits, np.ones(3), np.ones(3), gain=1.0) == pytest.approx([1 / 2, 1, 1])


@pytest.mark.parametrize(("curvature", "share"), [(1.8, 1 / 1.8), (1.1, 1.0), (0.5, 1.0)])
def test_a_step_is_shortened_by_the_curvature_that_made_the_last_one_overshoot(curvature, share):
    free, last = np.full(2, np.inf), np.array([1.0, 0.0])
    model = model_of(np.eye(2), np.array([curvature - 1, 0.01]), -free, free, np.ones(2))
    assert without_overshoot(model, last, last) == pytest.approx(model.newton * [share, 1])
