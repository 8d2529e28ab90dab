import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.optimize import curve_fit

import lpigd_dist as lpigd

RANDOM = np.random.default_rng(1)
X = RANDOM.uniform(0, 4, 3000)
Y = 2 * np.exp(-0.7 * X) + RANDOM.normal(0, 0.05, len(X))
STARTS = {"size": 1.0, "rate": {"start": 0.3, "min": 0.01, "max": 5, "log": True}}


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x[0])


def test_fit_gives_scipys_answer_and_errors_with_few_calls_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    steps = []
    result = lpigd.fit(lambda x, theta: decay(x, theta), X, Y, STARTS, workers=1, callback=steps.append)
    best, covariance = curve_fit(lambda x, *theta: decay([x], theta), X, Y, [1, 1])
    errors = np.sqrt(np.diag(covariance))
    assert isinstance(result, lpigd.Result)
    assert result.status == "converged"
    assert np.all(np.abs(result.theta - best) < 0.25 * errors)
    assert list(result.stderr.values()) == pytest.approx(errors, rel=0.1)
    assert result.oracle_calls < len(X) / 5
    assert 0 < len(steps) == len(result.history)
    assert list(tmp_path.iterdir()) == []
    assert capsys.readouterr() == ("", "")


def test_minimize_finds_the_mean():
    result = lpigd.minimize(lambda x, theta: theta - x, np.c_[X, Y], [0, 0], on="inline")
    assert result.status == "converged"
    assert np.all(np.abs(result.theta - [X.mean(), Y.mean()]) < 0.25 * np.std([X, Y], axis=1) / np.sqrt(len(X)))


def test_a_job_file_a_frame_and_arrays_give_one_answer(tmp_path):
    frame = pd.DataFrame({"t": X, "y": Y})
    frame.to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "job.toml").write_text(
        '[data]\nfile = "data.csv"\ninputs = ["t"]\noutputs = ["y"]\n[parameters]\ntheta0 = 1\ntheta1 = 0.3\n'
    )
    answers = [
        lpigd.run(tmp_path / "job.toml", simulate=decay, on="inline"),
        lpigd.fit(decay, frame, "y", [1, 0.3], on="inline"),
        lpigd.fit(decay, X, Y, [1, 0.3], on="inline"),
    ]
    assert answers[0].parameters == answers[1].parameters == answers[2].parameters


def test_start_moves_free_parameters_by_name_and_within_bounds():
    earlier, seen = lpigd.fit(decay, X, Y, STARTS, on="inline"), []

    def simulate(x, theta):
        seen.append(theta.tolist())
        return theta[1] * np.exp(-theta[0] * x[0]) + theta[2]

    parameters = {"rate": {"start": 0.1, "max": 0.5}, "size": {"start": 3, "fixed": True}, "offset": 0.25}
    lpigd.fit(simulate, X, Y, parameters, on="inline", start=earlier)
    assert seen[0] == pytest.approx([0.5, 3, 0.25], rel=1e-3)
    with pytest.raises(lpigd.JobError, match="none of this job's parameters"):
        lpigd.fit(decay, X, Y, [1, 1], on="inline", start=earlier)


def test_predict_with_a_function():
    result = lpigd.fit(decay, X[:2000], Y[:2000], STARTS, on="inline")
    exact = decay([X[2000:]], result.theta)
    found = lpigd.predict(result, X[2000:], Y[2000:], simulate=decay, on="inline")
    assert np.sqrt(np.mean((found.values[:, 0] - exact) ** 2)) < 0.01 * result.rmse["y"]
    assert found.rmse["y"] == pytest.approx(np.sqrt(np.mean((Y[2000:] - exact) ** 2)), rel=0.01)
    assert found.oracle_calls < 150
    unmeasured = lpigd.predict(result, X[2000:], simulate=decay, on="inline", accuracy=0)
    assert unmeasured.values[:, 0] == pytest.approx(exact, abs=1e-12)
    assert unmeasured.rmse == {"y": None}
    with pytest.raises(lpigd.JobError, match="simulate="):
        lpigd.predict(result, X)


def test_errors_say_whose_fault_it_is():
    with pytest.raises(lpigd.OracleError, match="ZeroDivisionError"):
        lpigd.fit(lambda x, theta: 1 / 0, X, Y, [1], on="inline")
    with pytest.raises(lpigd.JobError, match="nothing to fit"):
        lpigd.fit(decay, X, Y, {"a": {"start": 1, "fixed": True}})
    with pytest.raises(lpigd.JobError, match="first argument"):
        lpigd.fit(X, Y, decay, [1])


def python(script, folder):
    (folder / "script.py").write_text(script)
    return subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, check=True).stdout


def test_a_script_needs_no_main_guard(tmp_path):
    script = """
import lpigd_dist as lpigd
print("once")
def line(x, theta): return theta[0] * x[0]
print(round(lpigd.fit(line, [1, 2, 3, 4], [2.1, 3.9, 6.1, 7.9], [1], workers=2).theta[0], 1))
"""
    assert python(script, tmp_path).split() == ["once", "2.0"]


def test_importing_the_package_loads_no_library(tmp_path):
    script = "import sys, lpigd_dist; print(*sys.modules)"
    assert not {"numpy", "ray", "grpc", "matplotlib", "polars", "pydantic"} & set(python(script, tmp_path).split())


def test_every_public_name_exists():
    assert all(callable(getattr(lpigd, name)) for name in lpigd.__all__)
    assert not hasattr(lpigd, "fitt")


def test_predict_reads_a_frame_as_the_fit_did(tmp_path):
    def simulate(x, theta):
        return theta[0] * x[0] + theta[1] * x[1]

    gear = np.resize([7, 3], len(X))
    frame = pl.DataFrame({"^t$": X, "gear": gear, "*": 2 * X + 5 * (gear == 7) + (Y - decay([X], [2, 0.7])) / 100})
    lpigd.fit(simulate, frame, "*", [1, 1], categories={"gear": [3, 7]}, on="inline", out=tmp_path)
    assert (tmp_path / "fitted.csv").read_text().startswith("^t$,gear,*,*_fitted")
    other = {"unused": ["a", "b"], "gear": [3, 7], "^t$": [1.0, 1.0]}
    found = lpigd.predict(tmp_path, other, simulate=simulate, on="inline", out=tmp_path / "new.parquet")
    assert found.values[:, 0] == pytest.approx([2, 7], abs=0.05)
    assert list(pl.read_parquet_schema(found.file))[:2] == ["^t$", "gear"]
    from_file = lpigd.predict(tmp_path, found.file, simulate=simulate, on="inline")
    assert from_file.values == pytest.approx(found.values)
    with pytest.raises(lpigd.JobError, match="max_calls applies only to a fit"):
        lpigd.predict(tmp_path, other, simulate=simulate, max_calls=5)
    with pytest.raises(lpigd.JobError, match="3 columns, but 2 names"):
        lpigd.predict(tmp_path, np.ones((4, 3)), simulate=simulate, on="inline")


def test_scipy_is_left_to_load_while_the_workers_start(tmp_path):
    script = "import sys, lpigd_dist as lpigd\nlpigd.fit, lpigd.predict\nprint('scipy.linalg' in sys.modules)"
    assert python(script, tmp_path).strip() == "False"


def test_a_fit_that_made_no_call_predicts_from_its_starts():
    result = lpigd.fit(decay, X, Y, [2, 1], max_calls=1, on="inline")
    found = lpigd.predict(result, [0.0], simulate=decay, on="inline")
    assert (found.values.tolist(), "did not converge" in found.warnings[0]) == ([[2]], True)


def line(x, theta):
    return theta[0] + theta[1] * x[0]


def test_predict_counts_dates_from_the_fits_origin(tmp_path):
    days = "".join(f"{day}/03/2021,{3 + 2 * (day - 5) + day % 2 / 1000},{int(day == 5)}\n" for day in range(5, 20))
    (tmp_path / "data.csv").write_text(days)
    (tmp_path / "model.py").write_text("def line(x, theta): return theta[0] + theta[1] * x[0]")
    (tmp_path / "job.toml").write_text(
        '[data]\nfile = "data.csv"\nheader = ["day", "y", "flag"]\ninputs = ["day"]\noutputs = ["y"]\n'
        'dates = { day = "days" }\nwhere = "flag = 0"\n[oracle]\nsimulate = "model.py:line"\n'
        "[parameters]\na = 1\nb = 1\n"
    )
    result = lpigd.run(tmp_path / "job.toml", on="inline", out=tmp_path / "out")
    assert result.theta == pytest.approx([3, 2], abs=0.01)
    for text in ("day\n01/04/2021\n02/04/2021\n", "day\nApr 1 2021\nApr 2 2021\n"):
        (tmp_path / "new.csv").write_text(text)
        found = lpigd.predict(tmp_path / "out", tmp_path / "new.csv", on="inline")
        assert found.values[:, 0] == pytest.approx([57, 59], abs=0.01)
    renamed = {"when": np.array(["2021-04-01"], "datetime64[D]")}
    found = lpigd.predict(result, renamed, simulate=line, inputs=["when"], on="inline")
    assert found.values[:, 0] == pytest.approx([57], abs=0.01)
    again = lpigd.predict(tmp_path / "out", tmp_path / "data.csv", on="inline")
    assert (len(again.values), "where left out 1 of 15" in again.warnings[0]) == (14, True)
    assert len(lpigd.predict(tmp_path / "out", tmp_path / "data.csv", on="inline", where="true").values) == 15


def test_a_censored_cell_and_a_code_have_no_residual_in_a_prediction():
    result = lpigd.fit(line, [0, 1, 2, 3], [1, 3.001, 5, 7], [1, 1], on="inline", missing_values=-999)
    found = lpigd.predict(result, {"x": [0, 1, 2], "y": ["<2", "4", "-999"]}, simulate=line, on="inline")
    assert found.residuals[:, 0] == pytest.approx([np.nan, 1, np.nan], abs=0.01, nan_ok=True)
    assert found.rmse["y"] == pytest.approx(1, abs=0.01)
