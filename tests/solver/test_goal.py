import numpy as np
import pytest

import lpigd_dist as lpigd
from lpigd_dist.bench.paper.problem import MU, Cusped

INLINE = {"on": "inline", "vectorized": True}


@pytest.mark.parametrize(
    "options",
    [
        {"nodes": "all", "optimizer": "gd", "step": 0.1},
        {"nodes": "grid", "optimizer": "gd"},
        {"nodes": "grid", "mu": MU},
        {},
    ],
    ids=str,
)
def test_epsilon_bounds_a_gradient_oracles_gap_and_sets_the_cost(options):
    case = Cusped(n=3000, p=5)
    loose, tight = (
        lpigd.minimize(case.gradient, case.problem.x, [0] * 5, epsilon=epsilon, **options, **INLINE)
        for epsilon in (1e-2, 1e-6)
    )
    assert loose.status == tight.status == "converged"
    assert case.gap(loose.theta) <= 1e-2
    assert case.gap(tight.theta) <= 1e-6
    assert loose.oracle_calls < tight.oracle_calls


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_epsilon_is_in_the_unit_of_the_loss(scale):
    case = Cusped(n=500, d=1, p=3)

    def gradient(x, theta):
        return scale * case.gradient(x, theta)

    options = {"nodes": "all", "optimizer": "gd", "step": 0.1 / scale, "epsilon": 1e-5 * scale}
    assert 1e-9 < case.gap(lpigd.minimize(gradient, case.problem.x, [0] * 3, **options, **INLINE).theta) <= 1e-5


def test_for_a_simulator_it_bounds_the_results_loss():
    rng = np.random.default_rng(0)
    x = rng.random(400)
    y = 30 * x + rng.normal(0, 5, 400)
    least = np.mean((np.polyval(np.polyfit(x, y, 1), x) - y) ** 2)
    options = {"nodes": "all", "optimizer": "gd", "step": 0.3, "epsilon": 1e-3}
    result = lpigd.fit(lambda x, theta: theta[0] + theta[1] * x[:, 0], x, y, [0, 0], **options, **INLINE)
    assert result.status == "converged"
    assert 1e-4 < result.loss - least <= 1e-3
