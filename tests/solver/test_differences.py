import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist.solver.differences import first_stencil, stencil_along_axes
from lpigd_dist.solver.noise import printed_noise
from lpigd_dist.solver.problem import Parameter
from lpigd_dist.solver.space import Space


@given(st.integers(0, 10_000), st.integers(1, 6), st.sampled_from([1e-12, 1e-4, 1.0]), st.sampled_from([None, ".6e"]))
def test_differences_keep_within_the_bounds_and_recover_a_linear_models_slopes(seed, p, noise, spec):
    rng = np.random.default_rng(seed)
    starts = np.round(rng.uniform(1, 2, p), 3)
    below, above = rng.choice([0.0, 1e-3, 0.5], p), rng.choice([1e-3, 0.5, np.inf], p)
    space = Space([Parameter(f"t{j}", s, s - below[j], s + above[j], format=spec) for j, s in enumerate(starts)])
    jacobian, z = rng.normal(size=(20, p)) * 10 ** rng.uniform(0, 3, p), space.start
    stencil = stencil_along_axes(space, z, jacobian, noise, 0.1, 0.1, first_stencil(space, z, 1e-16))
    points = np.array([*stencil.points, z + stencil.heading])
    assert ((points >= space.low - 1e-15) & (points <= space.high + 1e-15)).all()
    slopes = stencil.slopes(jacobian @ z, [jacobian @ point for point in stencil.points])
    assert np.allclose(slopes, jacobian, rtol=1e-4, atol=1e-3)


def test_a_direction_that_the_data_hardly_sees_is_not_lost_in_noise():
    rng = np.random.default_rng(0)
    column = rng.normal(size=200)
    jacobian = 1e4 * np.c_[column, column + 1e-3 * rng.normal(size=200)]
    space, noise = Space([Parameter("a", 1.0), Parameter("b", 1.0)]), 1e-5
    first = first_stencil(space, space.start, 1e-16)
    turned = stencil_along_axes(space, space.start, jacobian, noise * np.sqrt(200), 0.1, 0.0, first)
    weak = np.array([1.0, -1.0])

    def miss(stencil):
        base, *values = (jacobian @ z + noise * rng.normal(size=200) for z in (space.start, *stencil.points))
        return np.linalg.norm((stencil.slopes(base, values) - jacobian) @ weak) / np.linalg.norm(jacobian @ weak)

    assert miss(turned) < 0.01 < 0.5 < miss(first)


@pytest.mark.parametrize(
    "stored", [lambda v: float(f"{v:.4e}"), lambda v: round(v, 3), lambda v: float(np.float32(v))], ids="efs"
)
def test_rounded_values_show_their_rounding_error(stored):
    exact = np.random.default_rng(0).uniform(1, 300, (200, 1))
    rounded = np.vectorize(stored)(exact)
    assert np.std((rounded - exact) / printed_noise(rounded)) == pytest.approx(1, rel=0.2)
    assert not printed_noise(exact).any()
