"""Properties of step sizes, kriged Jacobians, noise and rounding."""

import numpy as np
import pytest

from lpigd_dist.calls import drive
from lpigd_dist.solver.derivatives.noise import STATIONS, line_noise
from lpigd_dist.solver.derivatives.rounding import Rounding
from lpigd_dist.solver.derivatives.stencil import Stencil
from lpigd_dist.solver.derivatives.step_sizes import StepRange, find_step

ALLOWED = StepRange(1e-120, 1e100, 1e-4, 1e-3, 3e-2)


def step_for(response):
    def respond(step):
        yield from ()
        return response(step)

    return drive(find_step(respond, 1e-3, ALLOWED), None)


@pytest.mark.parametrize("size", 10.0 ** np.arange(-50, 51, 20))
@pytest.mark.parametrize(
    "shape",
    [lambda u: u, np.tanh, lambda u: np.floor(u * 1e6) / 1e6, lambda u: u if u < 1 else np.inf],
    ids=["linear", "saturating", "rounded", "failing"],
)
def test_a_step_is_found_for_a_parameter_of_any_size(size, shape):
    assert 1e-4 <= step_for(lambda step: shape(step / size)) / size <= 3.1e-2


def test_a_parameter_without_effect_gets_no_step():
    assert step_for(lambda step: 0.0) is None


@pytest.mark.parametrize("seed", range(10))
def test_a_linear_function_has_its_exact_jacobian_from_any_moves(seed):
    rng = np.random.default_rng(seed)
    p = rng.integers(1, 6)
    moves, slopes = rng.normal(size=(2 * p + 1, p)) * 10.0 ** rng.uniform(-4, 0, (2 * p + 1, 1)), rng.normal(size=p)
    assert (moves @ slopes) @ Stencil(moves, np.eye(p), 0.0).weights == pytest.approx(slopes, abs=1e-7)


def test_one_move_gives_a_forward_difference_and_two_opposite_ones_a_central_one():
    assert Stencil(np.array([[0.1]]), np.eye(1), 0.0).weights.ravel() == pytest.approx([10.0])
    assert Stencil(np.array([[0.1], [-0.1]]), np.eye(1), 0.0).weights.ravel() == pytest.approx([5.0, -5.0])


def test_a_far_point_hardly_counts_beside_a_near_one():
    moves = np.array([[1e-3], [2.0]])
    assert np.expm1(moves.ravel()) @ Stencil(moves, np.eye(1), 0.0).weights == pytest.approx([1.0], abs=1e-3)


@pytest.mark.parametrize("smooth", [np.expm1, lambda t: np.abs(t - 0.5) - 0.5], ids=["curved", "kinked"])
def test_curvature_and_kinks_are_not_taken_for_noise(smooth):
    assert line_noise(smooth(STATIONS)[:, None])[1] < 1e-4  # The values change by about 1.


def test_an_inflection_is_not_taken_for_a_jump():
    assert line_noise((STATIONS + 1e-3 * ((STATIONS - 0.4) ** 3 + 0.4**3))[:, None])[1] < 5e-6


def test_a_staircase_counts_with_its_steps_and_not_with_its_slope():
    offsets, step = np.random.default_rng(0).uniform(size=2000), 0.001
    values = step * np.floor(0.02 * np.r_[0, STATIONS][:, None] / step + offsets)
    assert np.sqrt(np.mean(line_noise(values[1:] - values[0])[1] ** 2)) < step


def test_noise_is_measured_at_its_size():
    values = np.r_[0, STATIONS][:, None] + np.random.default_rng(0).normal(0, 1e-4, (len(STATIONS) + 1, 2000))
    assert np.sqrt(np.mean(line_noise(values[1:] - values[0])[0] ** 2)) == pytest.approx(1e-4, rel=0.2)


@pytest.mark.parametrize("rounded", [np.vectorize(lambda v: float(f"{v:.4e}")), lambda v: v.round(3), np.float32])
def test_rounding_is_read_from_the_digits(rounded):
    exact = np.random.default_rng(0).uniform(1, 50, (500, 1))
    seen = rounded(exact).astype(float)
    found = np.sqrt(np.mean(Rounding().after(seen).noise(seen) ** 2))
    assert found == pytest.approx(np.std(seen - exact), rel=0.3)
