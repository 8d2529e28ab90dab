"""The solver for groups, against SciPy, statsmodels and the literal marginal likelihood."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from lpigd_dist.bench.groups import TRUTH, decay, decays
from lpigd_dist.bench.honesty.contest import run_draw
from lpigd_dist.errors import JobError, OracleError
from lpigd_dist.solver.problem import Parameter, Prior, Problem
from tests.groups.fits import assert_near, by_scipy, changed, fit, found, grouping

TIGHT = {"ftol": 1e-13, "xtol": 1e-13, "gtol": 1e-13, "tr_options": {"atol": 1e-13, "btol": 1e-13}}


def line(x, t):
    return t[:, 0] + t[:, 1] * x[:, 0]


def lines(seed, groups=30, spreads=(1.0, 0.4)):
    """A linear mixed model whose groups have from one row up."""
    rng = np.random.default_rng(seed)
    codes = np.repeat(np.arange(groups), 1 + np.arange(groups) % 8)
    x = rng.uniform(-2, 2, (len(codes), 1))
    y = line(x, rng.normal([3, 1], spreads, (groups, 2))[codes]) + rng.normal(0, 0.5, len(codes))
    parameters = tuple(Parameter(name, 2.0, per="g", random=True) for name in ("level", "slope"))
    return Problem(x, parameters, ("x",), ("y",), y[:, None], groupings=(grouping(codes),))


@pytest.mark.parametrize("seed", range(3))
def test_five_groups_get_scipys_values_and_errors_in_fewer_calls(seed):
    problem = decays(5, seed=seed)
    ours, (values, errors, _) = fit(problem, decay), by_scipy(problem, decay, **TIGHT)
    assert_near(problem, ours.solution, values, errors)
    assert np.concatenate(found(problem, ours.solution)[1]) == pytest.approx(np.concatenate(errors), rel=0.03)
    assert ours.solution.theta[0] == pytest.approx(np.exp(np.log(ours.solution.per[0].values).mean()))
    print(ours.calls, theirs := by_scipy(problem, decay)[2])
    assert ours.calls <= theirs


def test_ten_parameters_in_each_group_take_fewer_calls_than_scipy():
    def peaks(x, t):
        bumps = t[:, 0:9:3] * np.exp(-(((x - t[:, 1:9:3]) / t[:, 2:9:3]) ** 2))
        return bumps.sum(axis=1) + t[:, 9] + t[:, 10] * x[:, 0]

    rng, problem = np.random.default_rng(0), decays(8, rows=60)
    thetas = np.array([2, 1, 0.4, 1, 2.5, 0.4, 1.5, 4, 0.4, 0.3, 0.1]) * np.exp(
        rng.normal(0, [0.04] * 10 + [0], (8, 11))
    )
    y = peaks(problem.x, thetas[problem.groupings[0].codes]) + rng.normal(0, 0.03, len(problem.x))
    starts = [1.5, 1, 0.5, 1.5, 2.5, 0.5, 1.5, 4, 0.5, 0.2, 0.05]
    parameters = tuple(Parameter(f"t{j}", start, per="g" if j < 10 else None) for j, start in enumerate(starts))
    problem = replace(problem, parameters=parameters, y=y[:, None])
    ours, (values, errors, calls) = fit(problem, peaks), by_scipy(problem, peaks)
    assert_near(problem, ours.solution, values, errors)
    print(ours.calls, calls)
    assert ours.calls <= calls


@pytest.mark.parametrize("random", [False, True])
def test_the_surrogate_gives_the_answer_of_all_rows(random):
    problem = decays(60, random)
    ours, exact = fit(problem, decay), fit(problem, decay, nodes="all", tolerance=0.01)
    assert_near(problem, ours.solution, *found(problem, exact.solution))
    assert ours.calls < exact.calls / 10


@pytest.mark.slow
@pytest.mark.parametrize("random", [False, True])
def test_calls_hardly_grow_with_the_groups(random):
    problem = decays(1000, random)
    ours, exact = fit(problem, decay), fit(problem, decay, nodes="all")
    assert_near(problem, ours.solution, *found(problem, fit(problem, decay, nodes="all", tolerance=0.01).solution))
    print(ours.calls, exact.calls)
    assert ours.calls <= min(3000, exact.calls / 100, 2 * fit(decays(100, random), decay).calls)


def test_trajectories_with_the_same_steps_share_a_surrogate():
    problem, rng = decays(220), np.random.default_rng(1)
    along, codes = np.tile(np.linspace(0, 5, 12), 220)[:, None], problem.groupings[0].codes
    y = decay(along, (TRUTH * np.exp(rng.normal(0, [0.25, 0.25, 0, 0], (220, 4))))[codes]) + rng.normal(
        0, 0.03, len(codes)
    )
    problem = replace(problem, x=np.zeros((len(y), 0)), inputs=(), along=along, y=y[:, None])
    ours, exact = fit(problem, decay), fit(problem, decay, nodes="all", tolerance=0.01)
    assert_near(problem, ours.solution, *found(problem, exact.solution))
    assert ours.calls < exact.calls / 4


def test_parameters_may_use_different_columns_and_bounds_hold_for_each_group():
    problem, rng = decays(6), np.random.default_rng(1)
    batches = rng.integers(3, size=len(problem.x))
    problem = replace(
        problem, y=problem.y + 0.1 * batches[:, None], groupings=(*problem.groupings, grouping(batches, "b"))
    )
    problem = changed(problem, "floor", per="b")
    limit = np.median(by_scipy(problem, decay)[0][0])
    problem = changed(problem, "height", max=limit, start=limit / 2)
    solution = fit(problem, decay).solution
    assert_near(problem, solution, *by_scipy(problem, decay, **TIGHT)[:2])
    assert solution.per[0].values.max() == limit
    assert any("height is at a bound for g " in warning for warning in solution.warnings)


@pytest.mark.parametrize("groups", [6, 60])
def test_a_group_that_its_rows_cannot_determine_is_named_and_harms_no_other(groups):
    problem = decays(groups + 1)
    codes = problem.groupings[0].codes
    lone, without = (
        problem.with_rows((codes < groups) | (np.arange(len(codes)) == last)) for last in (len(codes) - 9, -1)
    )
    solution = fit(lone, decay).solution
    assert any(f"The rows of g {groups} cannot determine height" in warning for warning in solution.warnings)
    assert np.isnan(solution.per[0].stderr[-1])
    others = replace(solution, per=tuple(replace(each, values=each.values[:-1]) for each in solution.per))
    exact = fit(without, decay, nodes="all", tolerance=0.01).solution
    assert_near(without, others, *found(without, exact))
    assert solution.theta == pytest.approx(exact.theta, abs=0.1 * exact.stderr.max())


@pytest.mark.slow
def test_a_group_far_from_the_others_gets_calls_of_its_own():
    problem = decays(100)
    problem.y[:12, 0] = decay(problem.x[:12], TRUTH[None] * [40, 1, 1, 1])
    ours, exact = fit(problem, decay), fit(problem, decay, nodes="all", tolerance=0.01)
    assert_near(problem, ours.solution, *found(problem, exact.solution))
    assert ours.calls < exact.calls / 5


@pytest.mark.parametrize("seed", range(3))
def test_a_linear_mixed_model_has_the_maximum_of_its_literal_likelihood(seed):
    problem = lines(seed)
    codes, x, y = problem.groupings[0].codes, problem.x[:, 0], problem.y[:, 0]

    @threadpool_limits.wrap(limits=1, user_api="blas")
    def minus_log(point):
        level, slope, one, other, noise = point
        covariance = (codes[:, None] == codes) * (one**2 + other**2 * np.outer(x, x)) + noise**2 * np.eye(len(x))
        root = np.linalg.cholesky(covariance)
        misses = np.linalg.solve(root, y - level - slope * x)
        return np.log(np.diag(root)).sum() + (misses @ misses + len(x) * np.log(2 * np.pi)) / 2

    solution, best = fit(problem, line).solution, minimize(minus_log, [3, 1, 1, 0.4, 0.5])
    ours = [*solution.theta, *(each.spread for each in solution.per)]
    errors = np.array([*solution.stderr, *(each.spread_stderr for each in solution.per)])
    assert solution.status == "converged"
    assert (np.abs(ours - np.abs(best.x[:4])) < 0.1 * errors).all()
    assert solution.log_likelihood == pytest.approx(-best.fun, abs=0.02)
    assert solution.aic == pytest.approx(2 * best.fun + 10, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_linear_mixed_model_agrees_with_statsmodels(seed):
    mixed = pytest.importorskip("statsmodels.regression.mixed_linear_model")
    problem = lines(seed, 60)
    design = np.column_stack([np.ones(len(problem.x)), problem.x])
    free = mixed.MixedLMParams.from_components(np.ones(2), np.eye(2))
    theirs = mixed.MixedLM(problem.y[:, 0], design, problem.groupings[0].codes, design).fit(reml=False, free=free)
    solution = fit(problem, line).solution
    assert (np.abs(solution.theta - theirs.fe_params) < 0.1 * theirs.bse_fe).all()
    assert solution.stderr == pytest.approx(theirs.bse_fe, rel=0.03)
    for each, variance in zip(solution.per, np.diag(theirs.cov_re), strict=True):
        assert abs(each.spread - np.sqrt(variance)) < 0.1 * each.spread_stderr
    assert solution.log_likelihood == pytest.approx(theirs.llf, abs=0.02)


def test_a_spread_that_goes_to_zero_is_reported_as_such():
    rng, codes, x = np.random.default_rng(0), np.repeat(np.arange(10), 6), np.tile(np.linspace(-1, 1, 6), 10)
    noise = rng.normal(size=(10, 6))
    noise -= np.outer(noise @ x[:6], x[:6]) / (x[:6] @ x[:6])  # So every group has the very same slope.
    y = rng.normal(0, 3, 10)[codes] + x + noise.ravel()
    solution = fit(replace(lines(0), x=x[:, None], y=y[:, None], groupings=(grouping(codes),)), line).solution
    assert solution.status == "converged"
    assert (solution.per[1].spread, solution.per[1].spread_stderr) == (0, None)
    assert solution.per[0].spread > 1
    assert any("spread of slope is 0" in warning for warning in solution.warnings)


@pytest.mark.parametrize("random", [False, True])
def test_a_prior_holds_for_each_group_or_for_the_typical_value(random):
    solution = fit(changed(decays(8, random), "height", prior=Prior(2.0, 1e-5)), decay).solution
    assert solution.theta[0] == pytest.approx(2.0, rel=1e-3)
    assert (np.ptp(solution.per[0].values) > 0.1) == random


@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize("loss", ["huber", "poisson", "bernoulli", "censored"])
def test_every_loss_finds_the_truth(loss, random):
    rng, codes = np.random.default_rng(0), np.repeat(np.arange(12), 80)
    x, levels = rng.uniform(-2, 2, (len(codes), 1)), rng.normal(1, 0.5, 12)
    links = {"poisson": np.exp, "bernoulli": lambda eta: 1 / (1 + np.exp(-eta))}
    mean = links.get(loss, np.positive)(levels[codes] + 0.7 * x[:, 0])
    y = (
        rng.poisson(mean)
        if loss == "poisson"
        else rng.random(len(x)) < mean
        if loss == "bernoulli"
        else rng.normal(mean, 0.3)
    )
    y = y + (loss == "huber") * (np.arange(len(y)) % 40 == 0) * 50.0 * rng.choice([-1, 1], len(y))
    side = -1.0 * (y < 0.5)[:, None] if loss == "censored" else None
    y = np.maximum(y, 0.5) if loss == "censored" else y
    parameters = Parameter("level", 0.5, per="g", random=random), Parameter("slope", 0.3)
    problem = Problem(x, parameters, ("x",), ("y",), y[:, None], censored=side, groupings=(grouping(codes),))
    method = {"loss": "squared" if loss == "censored" else loss, "nodes": "all"}
    solution = fit(problem, lambda x, t: links.get(loss, np.positive)(line(x, t)), **method).solution
    assert solution.status == "converged"
    assert abs(solution.theta[1] - 0.7) < 4 * solution.stderr[1] < 0.4
    assert (np.abs(solution.per[0].values - levels) < 4 * solution.per[0].stderr).all()


def test_a_noisy_oracle_is_not_called_converged():
    rng = np.random.default_rng(0)
    solution = fit(decays(5), lambda x, t: decay(x, t) + rng.normal(0, 0.02, len(x))).solution
    assert solution.status == "stalled"


def test_a_row_that_always_fails_is_named():
    problem = decays(5)
    with pytest.raises(OracleError, match="failed at row 17"):
        fit(problem, lambda x, t: np.where(x[:, 0] == problem.x[17, 0], np.nan, decay(x, t)))


def test_steps_into_a_region_where_the_oracle_fails_are_shortened():
    problem = decays(5)
    values, errors, _ = by_scipy(problem, decay, **TIGHT)
    solution = fit(problem, lambda x, t: np.where(t[:, 0] > 1.02 * values[0].max(), np.nan, decay(x, t))).solution
    assert_near(problem, solution, values, errors)


@pytest.mark.parametrize("method", [{"optimizer": "lbfgs"}, {"nodes": "grid"}, {"epsilon": 0.1}])
def test_a_method_that_does_not_apply_is_refused(method):
    with pytest.raises(JobError, match=f"Leave out `{next(iter(method))}"):
        fit(decays(3), decay, **method)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "random"), [(8, True), (40, True), (8, False), (40, False)])
def test_intervals_cover_the_typical_values(groups, random):
    covered = []
    for seed in range(150):
        solution = fit(decays(groups, random, seed), decay, nodes="all").solution
        # Without `random`, the typical value is that of these very groups.
        rng = np.random.default_rng(seed)
        rng.random(12 * groups)
        truth = TRUTH * np.exp(rng.normal(0, [0.25, 0.25, 0, 0], (groups, 4)).mean(axis=0) * (not random))
        covered.append((solution.intervals[:, 0] < truth) & (truth < solution.intervals[:, 1]))
    print(np.mean(covered, axis=0))
    assert 0.9 <= np.mean(np.array(covered)[:, :2]) <= 0.98
    assert 0.9 <= np.mean(np.array(covered)[:, 2:]) <= 0.98


def test_a_solvers_sparse_jumps_do_not_spoil_the_marginal_likelihood():
    def jumpy(x, t):
        return decay(x, t) + 1e-4 * np.sin(np.floor(10 * np.log(t[:, 0] * t[:, 1] ** 2) + 7 * x[:, 0]) ** 2)

    problem = decays(15, random=True)
    assert_near(problem, fit(problem, jumpy).solution, *found(problem, fit(problem, decay, tolerance=0.01).solution))


def test_a_spread_stays_finite_while_its_parameter_has_no_effect():
    problem = decays(8, random=True)
    parameters = (*problem.parameters, Parameter("idle", 1.0, per="g", random=True))
    solution = fit(replace(problem, parameters=parameters), decay).solution
    assert all(0 < each.spread < 1 for each in solution.per)
    assert (solution.per[2].spread_stderr, list(solution.unidentified)) == (None, ["idle"])


@pytest.mark.slow
@pytest.mark.parametrize("number", [*range(8), 36, 38, 51])
def test_random_problems_are_not_called_converged_when_they_are_not(number):
    result = run_draw(number, groups=True)
    assert result.fault not in ("wrong", "crashed")
    assert json.loads(json.dumps(asdict(result)))["number"] == number
