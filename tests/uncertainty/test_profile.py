import numpy as np
import pytest
from scipy import optimize, special, stats

import lpigd_dist as lpigd


def test_a_lines_intervals_are_students(line):
    found = lpigd.profile(line.fit(), level=0.9)
    half = stats.t.ppf(0.95, 10) * np.sqrt(np.diag(line.covariance))
    assert found.status == "converged"
    assert np.abs((list(found.intervals.values()) - line.theta[:, None]) / half[:, None] - [-1, 1]).max() < 0.01
    assert found.curves["b"][[0, -1], 0].tolist() == found.intervals["b"]


def poisson(f, y):
    return np.sum(f - y * np.log(f))


def bernoulli(f, y):
    return -np.sum(y * np.log(f) + (1 - y) * np.log(1 - f))


def censored(f, y):
    def loss(s):
        return -np.where(y > 0.35, stats.norm.logpdf(y, f, s), special.log_ndtr((0.35 - f) / s)).sum()

    return optimize.minimize_scalar(loss, bounds=(0.01, 1)).fun


@pytest.mark.parametrize(
    "kind", ["poisson", "bernoulli", pytest.param("censored", marks=pytest.mark.slow), "huber", "prior"]
)
def test_the_ends_are_where_the_likelihood_on_all_rows_has_fallen_enough(kind):
    def model(x, theta):
        return special.expit(theta[0] - theta[1] * x[0])

    x, rng = np.linspace(0, 2, 300), np.random.default_rng(0)
    mean, parameters = model([x], [1, 1.5]), {"a": 0.8, "b": {"start": 1.0, "log": True}}
    y = {"poisson": rng.poisson(mean), "bernoulli": 1 * (rng.random(300) < mean)}.get(kind, rng.normal(mean, 0.2))
    options, given = {"loss": kind}, y
    if kind == "censored":
        options, given = {}, {"y": [str(each) if each > 0.35 else "<0.35" for each in y]}
    if kind == "prior":
        options, parameters["b"]["prior"] = {"sigma": 0.2, "absolute_sigma": True}, {"mean": 1.2, "sd": 0.05}
    result = lpigd.fit(model, x, given, parameters, on="inline", **options)

    def loss(a, b):
        f, known = model([x], [a, b]), result.error_model
        if kind == "huber":
            return special.huber(1.345, (f - y) / known["scale"][0]).sum() / known["dispersion"]
        if kind == "prior":
            return np.sum((f - y) ** 2) / 0.08 + np.log(b / 1.2) ** 2 / 0.005
        return {"poisson": poisson, "bernoulli": bernoulli, "censored": censored}[kind](f, y)

    found = lpigd.profile(result, "b", robust=False)
    least, *ends = (
        optimize.minimize_scalar(loss, bounds=(-3, 5), args=(b,)).fun for b in [result.theta[1], *found.intervals["b"]]
    )
    assert found.status == "converged"
    assert np.sqrt(2 * (np.array(ends) - least)) == pytest.approx(1.96, rel=0.05)


def test_a_side_at_a_bound_or_without_an_end_is_called_so(saturated):
    found = lpigd.profile(saturated(max=20)[0])
    assert (found.status, found.ends["rate"], found.intervals["rate"][1]) == ("converged", ["closed", "bound"], 20)
    found = lpigd.profile(saturated()[0])
    assert (found.status, found.ends["rate"], found.intervals["rate"][1]) == ("converged", ["closed", "open"], None)
    assert "open above" in repr(found)


def test_a_lower_minimum_is_reported(line):
    result = line.fit()
    result.parameters["a"] += 0.1
    found = lpigd.profile(result)
    assert list(found.lower_minimum.values()) == pytest.approx(line.theta, abs=0.01)
    assert "lower minimum" in found.warnings[-1]


def test_where_the_robust_errors_lead_the_intervals_are_theirs(serial):
    found, plain = lpigd.profile(serial), lpigd.profile(serial, robust=False)
    widths = [np.diff(list(each.intervals.values())) for each in (found, serial, plain)]
    assert widths[0] == pytest.approx(widths[1], rel=0.03)
    assert (widths[0] > 2 * widths[2]).all()
    assert "widened" in found.warnings[0] and "too sure" in plain.warnings[0]


def test_a_budget_holds_across_resumes_and_no_call_is_lost(line, tmp_path):
    whole, result = lpigd.profile(line.fit()), line.fit(out=tmp_path)
    short = [lpigd.profile(result, max_calls=whole.oracle_calls - 20) for _ in range(2)]
    assert [each.status for each in short] == ["budget", "budget"]
    assert sum(each.oracle_calls for each in short) <= whole.oracle_calls - 20
    rest = lpigd.profile(result)
    assert rest.intervals == whole.intervals
    assert rest.replayed_calls >= short[0].oracle_calls - 2 > 0


def test_an_oracle_that_fails_within_the_interval_does_not_converge(line):
    def failing(x, theta):
        return np.nan if theta[1] > line.theta[1] + 0.1 else line.simulate(x, theta)

    found = lpigd.profile(lpigd.fit(failing, line.x, line.y, [0.5, 1.0], on="inline"), "theta1")
    assert found.status == "stalled" and "fails" in found.message


def test_what_has_no_profile_is_refused_by_name(line):
    with pytest.raises(lpigd.JobError, match="gradient oracle"):
        lpigd.profile(lpigd.minimize(lambda x, theta: theta - x, line.x, [0.0], on="inline"))
    result = line.fit()
    for options, cause in (
        ({"parameters": ["c"]}, "'c' is not"),
        ({"level": 95}, "level"),
        ({"loss": "huber"}, "loss"),
    ):
        with pytest.raises(lpigd.JobError, match=cause):
            lpigd.profile(result, **options)


def test_rows_that_the_fit_dropped_stay_out(line):
    def failing(x, theta):
        return np.nan if x[0] > 1 else line.simulate(x, theta)

    x, y = np.r_[line.x, 2], np.r_[line.y, 0]
    found = lpigd.profile(lpigd.fit(failing, x, y, {"a": 0.5, "b": 1.0}, on="inline", failed_rows="drop"))
    assert found.intervals["b"] == pytest.approx(lpigd.profile(line.fit()).intervals["b"], abs=0.005)


def test_ends_that_are_followed_by_calls_alone_are_the_surrogates(monkeypatch):
    x = np.linspace(0.5, 7, 12)
    y = 20 * (1 - np.exp(-0.4 * x)) + np.resize([1.5, -1.5, -1.5, 1.5], 12)
    parameters = {"most": {"start": 15}, "rate": {"start": 0.5, "max": 0.51}}
    result = lpigd.fit(lambda x, theta: theta[0] * (1 - np.exp(-theta[1] * x[0])), x, y, parameters, on="inline")
    usual = lpigd.profile(result)
    monkeypatch.setattr("lpigd_dist.solver.uncertainty.profile.PATIENCE", 0)
    monkeypatch.setattr("lpigd_dist.solver.uncertainty.profile.HOPELESS", 0.0)
    direct = lpigd.profile(result)
    assert direct.status == "converged" and "lowest calls" in direct.message
    assert direct.ends == usual.ends == {"most": ["closed", "closed"], "rate": ["closed", "bound"]}
    for name, ends in usual.intervals.items():
        assert direct.intervals[name] == pytest.approx(ends, abs=0.025 * np.ptp(ends))
