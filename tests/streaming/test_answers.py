"""Streamed fits against SciPy's on every row."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.optimize import least_squares

import lpigd_dist
from lpigd_dist.streaming import passes, solver, table, update

ROWS, NOISE = 60_000, 0.1
slow = pytest.mark.slow


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def streamed(monkeypatch):
    """For each solver that a fit begins, whether it streams."""
    begun, begin = [], solver.StreamedSolver._new_solver

    def noted(self, problem, *others):
        begun.append(problem.population is not None)
        return begin(self, problem, *others)

    monkeypatch.setattr(solver.StreamedSolver, "_new_solver", noted)
    return begun


def fit(model, x, y, start, **options):
    """`model` takes all rows at once."""
    return lpigd_dist.fit(lambda row, theta: model(row[None], theta)[0], x, y, start, on="inline", **options)


def check(result, model, x, y, scale=None):
    def residuals(theta):
        return np.nan_to_num((model(x, theta) - y) / (1.0 if scale is None else scale)).ravel()

    best = least_squares(residuals, result.theta, x_scale="jac", xtol=1e-14, ftol=1e-14)
    variance = np.sum(best.fun**2) / np.count_nonzero(~np.isnan(y))
    assert (result.status, result.rows) == ("converged", len(x))
    assert np.linalg.norm(best.jac @ (result.theta - best.x)) / np.sqrt(variance) < 0.1
    stderr = np.sqrt(variance * np.diag(np.linalg.inv(best.jac.T @ best.jac)))
    assert list(result.stderr.values()) == pytest.approx(stderr, rel=0.05)
    assert result.oracle_calls < len(x) / 4


def measured(model, x, theta, random):
    exact = model(x, np.array(theta))
    return exact + random.normal(0, NOISE, exact.shape)


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x[:, 0]) + np.sin(x[:, -1])


def test_a_streamed_fit_reports_what_one_on_all_rows_does(random, streamed, monkeypatch):
    x = np.sort(random.random((20_000, 1)), axis=0)
    y = measured(decay, x, [2, 0.7], random) + 0.02 * np.sin(np.arange(len(x)) / 20)
    result = fit(decay, x, y, [1, 1])
    check(result, decay, x, y)
    monkeypatch.setattr(table, "FEWEST_ROWS", len(x))
    whole = fit(decay, x, y, [1, 1])
    assert streamed == [True]
    assert np.abs(result.fitted - whole.fitted).max() < NOISE / 100
    for name in "stderr_robust", "rmse", "loss":
        assert getattr(result, name) == pytest.approx(getattr(whole, name), rel=0.01)
    assert result.log_likelihood == pytest.approx(whole.log_likelihood, abs=0.1)
    for name in "measurements", "conditions", "ranges", "sigma":
        assert result.error_model[name] == whole.error_model[name]


@pytest.mark.parametrize("categories", [{"x1": ["a", "b", "c"]}, pytest.param({}, marks=slow)])
def test_a_parameter_that_acts_on_six_rows_is_found(categories, random, streamed):
    def model(x, theta):
        return theta[0] * np.exp(-x[:, 0]) + theta[1] * (x[:, 1] == 1)

    x = np.column_stack([random.random(30_000), 2 * random.integers(2, size=30_000)])
    x[random.choice(len(x), 6), 1] = 1
    y = measured(model, x, [2, 1], random)
    frame = {"x0": x[:, 0], "x1": np.array(list("abc"))[x[:, 1].astype(int)] if categories else x[:, 1]}

    def simulate(row, theta):
        return model(np.array([[row[0], "abc".index(row[1]) if isinstance(row[1], str) else row[1]]]), theta)[0]

    frame = pl.DataFrame(frame)
    check(lpigd_dist.fit(simulate, frame, y, [1, 0.5], categories=categories, on="inline"), model, x, y)
    assert streamed == [True] or not categories


@slow
def test_a_line_that_no_row_of_the_sample_touches_is_found(random, streamed):
    x = random.random((ROWS, 1))
    sample = np.sort(solver.held_table(table.Problem(x, (), ("t",), ("y",), np.zeros_like(x)), 0).sample.x[:, 0])
    widest = np.diff(sample).argmax()
    centre, width = sample[widest : widest + 2].mean(), np.diff(sample)[widest] / 16

    def model(x, theta):
        return theta[0] * np.exp(-x[:, 0]) - 0.4 * theta[1] * np.exp(-(((x[:, 0] - centre) / width) ** 2))

    y = measured(model, x, [2, 1], random)
    result = fit(model, x, y, [1, 0.5])
    check(result, model, x, y)
    assert np.abs(result.node_inputs - centre).min() < 2 * width


@slow
def test_a_jump_is_fitted_on_all_rows_with_the_calls_made_so_far(random, streamed):
    calls = []

    def model(x, theta):
        calls.extend([(*x[0], *theta)] * (len(x) == 1))
        return theta[0] * x[:, 0] + theta[1] * (x[:, 0] > 0.37)

    x = random.random((ROWS, 1))
    y = measured(model, x, [2, 1], random)
    check(fit(model, x, y, [1, 0.5]), model, x, y)
    assert streamed == [True, False]
    assert len(set(calls)) == len(calls)


def peak(x, theta):
    return theta[0] / (1 + 30 * (x[:, 0] + 0.6 * x[:, 1] - 0.7) ** 2) + theta[1] * np.sin(7 * x[:, 1])


def saturation(x, theta):
    return theta[0] * x[:, 0] / (theta[1] + x[:, 0]) + 0.1 * x[:, 1]


@slow
@pytest.mark.parametrize(
    ("model", "draw"),
    [
        (peak, lambda random: random.random((ROWS, 2))),
        (saturation, lambda random: np.column_stack([random.lognormal(0, 2, ROWS), random.standard_t(3, ROWS)])),
        (decay, lambda random: random.random((12, 2))[random.integers(12, size=ROWS)]),
        (decay, lambda random: random.random((3000, 2))[random.integers(3000, size=ROWS)]),
        (decay, lambda random: random.random((ROWS, 1)) * [1, 3]),
    ],
    ids=["many cells", "long tails", "few sites", "replicates", "collinear"],
)
def test_inputs_of_many_shapes(model, draw, random, streamed):
    y = measured(model, x := draw(random), [2, 0.7], random)
    check(fit(model, x, y, [1, 1]), model, x, y)
    assert streamed[0]


@slow
@pytest.mark.parametrize("has_sigma", [False, True])
def test_outputs_with_gaps_and_their_own_noise(has_sigma, random, streamed):
    def model(x, theta):
        return np.column_stack([decay(x, theta), theta[2] * x[:, 1] + theta[0]])

    x = random.random((ROWS, 2))
    sigma = np.array([0.1, 0.01]) * (1 + has_sigma * random.random((ROWS, 2)))
    y = model(x, [2, 0.7, 1]) + random.normal(0, sigma)
    y[random.random(ROWS) > 0.005, 1] = np.nan
    result = fit(model, x, y, [1, 1, 2], sigma=sigma if has_sigma else None)
    check(result, model, x, y, sigma if has_sigma else np.array(list(result.rmse.values())))
    assert streamed == [True]


@slow
def test_counts(random, streamed):
    def model(x, theta):
        return np.exp(theta[0] + theta[1] * x[:, 0])

    x = random.random((ROWS, 1))
    y = random.poisson(model(x, [0.5, 1]))
    result, design = fit(model, x, y, [1, 0.5], loss="poisson"), np.column_stack([np.ones(ROWS), x])
    score, information = design.T @ (y - model(x, result.theta)), design.T * model(x, result.theta) @ design
    assert (result.status, streamed) == ("converged", [True])
    assert score @ np.linalg.solve(information, score) < 0.1**2


@slow
def test_data_without_noise_and_a_redundant_parameter(random, streamed):
    x = random.random((ROWS, 1))
    exact = fit(decay, x, decay(x, [2, 0.7]), [1, 1])
    assert (exact.status, exact.theta) == ("converged", pytest.approx([2, 0.7], rel=1e-6))
    y = measured(decay, x, [2, 0.7], random)
    result = fit(lambda x, theta: decay(x, [theta[0] * theta[2], theta[1]]), x, y, [1, 1, 1])
    assert (result.status, result.unidentified) == ("converged", ["theta0", "theta2"])
    assert result.theta[1] == pytest.approx(fit(decay, x, y, [1, 1]).theta[1], abs=0.1 * result.stderr["theta1"])


@slow
def test_the_last_pass_catches_an_update_that_was_wrong(random, monkeypatch):
    updated = update.Pass.updated

    def wrong(self, *arguments):
        found = updated(self, *arguments)
        return replace(found, sums=replace(found.sums, gradient=found.sums.gradient + 0.3 * found.sums.root[0]))

    monkeypatch.setattr(update.Pass, "updated", wrong)
    y = measured(decay, x := random.random((ROWS, 1)), [2, 0.7], random)
    check(fit(decay, x, y, [1, 1]), decay, x, y)


@slow
def test_an_update_is_as_close_to_a_pass_as_it_says(random, monkeypatch):
    updated, misses = update.Pass.updated, []

    def compared(self, model, rows, p):
        found = updated(self, model, rows, p)
        exact, _, _ = passes.sum_shard(model, 0, numbered(rows.whole), 0)
        whiten = np.linalg.inv(exact.root[:p, :p])
        if found.error < 0.025:
            misses.append(np.linalg.norm((found.sums.gradient - exact.gradient)[:p] @ whiten) - 4 * found.error)
            assert np.linalg.svd(found.sums.root[:, :p] @ whiten)[1] == pytest.approx(1, abs=0.01)
        return found

    def numbered(problem):
        return replace(problem, row_numbers=np.arange(ROWS))

    monkeypatch.setattr(update.Pass, "updated", compared)
    fit(decay, x := random.random((ROWS, 2)), measured(decay, x, [2, 0.7], random), [1, 1])
    assert misses and max(misses) < 1e-6
