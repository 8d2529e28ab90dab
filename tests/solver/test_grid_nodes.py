import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.special import expit

import lpigd_dist as lpigd
from lpigd_dist.bench.paper.formula import literal_grid, literal_weights
from lpigd_dist.theory import multi_indices

GRID = {"nodes": "grid", "on": "inline", "vectorized": True}


class Recorded:
    """An oracle that keeps the inputs of its calls."""

    def __init__(self, function):
        self.function, self.seen = function, []

    def __call__(self, x, theta):
        self.seen.append(x.copy())
        return self.function(x, theta)

    @property
    def x(self):
        return np.vstack(self.seen)


def ridge(x, theta):
    features = np.column_stack([np.ones(len(x)), np.sin(3 * x[:, 0]), x[:, 0] * x[:, 1]])
    return (features @ theta - np.exp(x[:, 1]))[:, None] * features + 0.1 * theta


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x[:, 0]) + np.sin(theta[2] * x[:, 1])


def decay_rows(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 2, (n, 2))
    return x, decay(x, [2, 1.5, 1.2]) + rng.normal(0, 0.05, n)


def distance(result, exact):
    shift = result.theta - exact.theta
    return np.sqrt(shift @ np.linalg.solve(exact.covariance, shift))


@pytest.mark.parametrize("kernel", ["box", "gaussian"])
def test_algorithm_1_equals_a_literal_transcription(kernel):
    m, l, h, L1, T = 12, 2, 0.21, 3.0, 25
    inner, nodes = np.random.default_rng(0).uniform(h, 1 - h, (150, 2)), literal_grid(m, 2)
    # Two more rows on the grid's corners make the data's range the paper's cube. They read the nearest whole window.
    x, weights = np.vstack([inner, nodes[[0, -1]]]), list(literal_weights(inner, m, l, h, kernel))
    for corner in nodes[[0, -1]]:
        u = (nodes - np.clip(corner, h, 1 - h)) / h
        root = np.sqrt(
            (np.abs(u) <= 1).all(axis=1) * (np.exp(-2 * np.sum(u**2, axis=1)) if kernel == "gaussian" else 1)
        )
        weights.append(
            np.linalg.pinv(root[:, None] * ((nodes - corner)[:, None] ** multi_indices(2, l)).prod(2))[0] * root
        )
    thetas = [np.zeros(3)]
    for _ in range(T):
        at_nodes = ridge(nodes, thetas[-1])
        thetas.append(thetas[-1] - np.mean([row @ at_nodes for row in weights], axis=0) / L1)

    options = {"points": m, "degree": l, "bandwidth": h, "kernel": kernel, "step": 1 / L1, "iterations": T}
    result = lpigd.minimize(ridge, x, [0, 0, 0], optimizer="gd", **options, **GRID)
    np.testing.assert_allclose([step.theta for step in result.history], thetas, rtol=0, atol=1e-10)
    assert result.status == "budget"
    # Beyond the T iterations: the last gradient, the Hessian for the standard errors, and a few probes of the noise.
    assert 0 <= result.oracle_calls - (T + 1 + 3) * result.nodes < 25


def test_nodes_stay_in_the_data_and_those_of_weight_zero_are_never_called():
    along = np.random.default_rng(0).uniform(0.3, 0.9, 3000)
    x, oracle = np.column_stack([along, along]), Recorded(ridge)
    result = lpigd.minimize(oracle, x, [0, 0, 0], points=40, degree=3, **GRID)
    assert result.status == "converged"
    assert along.min() <= oracle.x.min() and oracle.x.max() <= along.max()
    assert np.abs(oracle.x[:, 0] - oracle.x[:, 1]).max() < 4.01 * 0.6 / 39
    assert result.nodes < 40**2 / 4


def test_binary_constant_and_categorical_inputs_keep_their_values():
    rng = np.random.default_rng(1)
    x = np.column_stack([rng.random(4000), rng.integers(2, size=4000), np.full(4000, 7.0), rng.integers(9, size=4000)])

    def simulate(x, theta):
        return theta[0] * np.exp(x[:, 0] * x[:, 1]) + theta[1] * np.cos(5 * x[:, 3])

    y, oracle = simulate(x, [1, 2]) + rng.normal(0, 0.1, 4000), Recorded(simulate)
    options = {"inputs": list("abcd"), "categories": {"d": list("ABCDEFGHI")}}
    result = lpigd.fit(oracle, x, y, [0.5, 0.5], points=8, **options, **GRID)
    assert [set(column) for column in oracle.x.T[1:]] == [{0, 1}, {7}, set(range(9))]
    assert (result.status, result.nodes) == ("converged", 8 * 2 * 9)
    assert distance(result, lpigd.fit(simulate, x, y, [0.5, 0.5], **GRID | {"nodes": "all"})) < 0.1


@pytest.mark.parametrize("gaps", [False, True], ids=["factored", "kept"])
def test_a_simulator_on_a_coarse_grid_gets_the_least_squares_fit_of_the_interpolant(gaps):
    x, y = decay_rows(6000)
    x[:2] = [[0, 0], [2, 2]]
    y, sigma = np.column_stack([y, 2 * y + x[:, 0] / 50]), np.outer(1 + x[:, 0], [0.05, 0.2])
    y[::7, 1] = np.nan if gaps else y[::7, 1]

    def simulate(x, theta):
        return np.outer(decay(x, theta), [1, 2])

    nodes, weights = lpigd.grid_weights((1 + 5 * x / 2) / 6, 6, 3, 0.34)

    def residuals(theta):
        return ((weights @ simulate((nodes * 6 - 1) * 2 / 5, theta) - y) / sigma)[~np.isnan(y)]

    expected = least_squares(residuals, [1, 1, 1])
    result = lpigd.fit(simulate, x, y, [1, 1, 1], sigma, points=6, degree=3, bandwidth=0.34, tolerance=0.01, **GRID)
    stderr = np.sqrt(np.diag(np.linalg.inv(expected.jac.T @ expected.jac)) * np.mean(expected.fun**2))
    assert (result.status, result.nodes) == ("stalled", 36)
    assert "too coarse" in result.message
    assert np.abs((result.theta - expected.x) / stderr).max() < 0.1
    np.testing.assert_allclose(list(result.stderr.values()), stderr, rtol=0.02)
    assert result.loss == pytest.approx(np.mean(expected.fun**2), rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"degree": 1}, {"points": 24}, {"bandwidth": 0.2}, {"kernel": "gaussian"}, {"loss": "huber"}],
    ids=str,
)
def test_what_is_left_out_is_chosen_to_meet_the_tolerance(options):
    x, y = decay_rows(8000)
    exact = lpigd.fit(decay, x, y, [1, 1, 1], loss=options.get("loss", "squared"), **GRID | {"nodes": "all"})
    result = lpigd.fit(decay, x, y, [1, 1, 1], **options, **GRID)
    assert result.status == "converged"
    assert distance(result, exact) < 0.1
    assert result.stderr == pytest.approx(exact.stderr, rel=0.05)
    assert "degree" in options or result.oracle_calls < exact.oracle_calls / 5


def test_a_gradient_oracle_gets_its_standard_errors_even_where_a_small_grid_is_exact():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 2))

    def gradient(x, theta):
        return (theta[0] + theta[1] * x[:, 0] - x[:, 1])[:, None] * np.column_stack([np.ones(len(x)), x[:, 0]])

    result = lpigd.minimize(gradient, x, [3, 3], optimizer="gd", **GRID)
    assert (result.status, result.nodes) == ("converged", 25)
    assert list(result.stderr.values()) == pytest.approx([20_000**-0.5] * 2, rel=0.05)


def test_the_audit_finds_a_ripple_that_is_zero_at_every_node():
    x = np.r_[0, 1, np.random.default_rng(0).random(3000)]

    def gradient(x, theta):
        return theta - x - np.sin(4 * np.pi * x) ** 2

    fooled = lpigd.minimize(gradient, x, [0], points=5, degree=3, **GRID)
    assert fooled.status == "stalled"
    assert fooled.error_estimate > 20
    result = lpigd.minimize(gradient, x, [0], **GRID)
    assert result.status == "converged"
    assert abs(result.theta[0] - np.mean(x + np.sin(4 * np.pi * x) ** 2)) < 0.1 * result.stderr.popitem()[1]


def test_a_grid_that_would_outnumber_the_rows_gives_way_to_them():
    x = np.random.default_rng(0).random((300, 2))
    result = lpigd.minimize(lambda x, theta: theta - (x[:, :1] > x[:, 1:]), x, [0], **GRID)
    assert (result.status, result.nodes) == ("converged", 300)


def test_trajectories_are_interpolated_across_their_inputs():
    rng = np.random.default_rng(0)
    rate, time = np.repeat(rng.uniform(1, 2, 200), 6), np.tile(np.linspace(0, 2, 6), 200)

    def simulate(x, theta, along):
        return theta[0] * expit(theta[1] * x[0] * along[:, 0])

    y = 2 * expit(rate * time) + rng.normal(0, 0.02, 1200)
    options = {"inputs": ["rate"], "along": "time", "on": "inline"}
    table = {"rate": rate, "time": time}
    result, exact = (lpigd.fit(simulate, table, y, [1, 0.5], nodes=nodes, **options) for nodes in ("grid", "all"))
    assert result.status == "converged"
    assert result.nodes < 30
    assert distance(result, exact) < 0.1


@pytest.mark.parametrize(
    ("d", "options", "size"), [(4, {"points": 32}, r"32\^4 = 1,048,576"), (30, {}, r"4\^30 = about 10\^18")]
)
def test_a_grid_too_large_is_refused_before_any_call(d, options, size):
    oracle = Recorded(ridge)
    with pytest.raises(lpigd.JobError, match=size + '.*nodes = "adaptive"'):
        lpigd.minimize(oracle, np.random.default_rng(0).random((500, d)), [0, 0, 0], **options, **GRID)
    assert not oracle.seen


@pytest.mark.slow
@pytest.mark.parametrize("on", ["local", "ray"])
def test_algorithm_1_converges_on_the_skin_data_with_nothing_given(shared_jobs, on):
    job = shared_jobs / "skin_logistic" / "job.toml"
    result = lpigd.run(job, nodes="grid", optimizer="gd", on=on, workers=2)
    assert result.status == "converged"
    assert distance(result, lpigd.run(job, tolerance=0.02, on="inline")) < 0.25


@pytest.mark.parametrize("optimizer", ["gauss-newton", "lbfgs"])
def test_many_workers_can_step_in_the_round_in_which_the_grid_grows(optimizer):
    def fading(x, theta):
        return theta[0] * np.exp(-theta[1] * x[:, 0] * (1 + 0.2 * x[:, 1])) + theta[2]

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, (1500, 2))
    y = fading(x, [2, 1, 0.5]) + rng.normal(0, 0.05, len(x))
    options = GRID | {"optimizer": optimizer, "loss": "huber"}
    few, many = (lpigd.fit(fading, x, y, [1, 0.5, 0.3], workers=workers, **options) for workers in (2, 32))
    assert many.status == "converged"
    assert np.abs((many.theta - few.theta) / list(few.stderr.values())).max() < 0.2
    assert many.rounds < few.rounds + 5
