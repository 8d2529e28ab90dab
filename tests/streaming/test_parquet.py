"""A streamed Parquet table gives what the same table gives when it is read whole."""

import shutil

import numpy as np
import polars as pl
import psutil
import pytest

import lpigd_dist
from lpigd_dist import JobError, WorkerError, api
from lpigd_dist.report import fitted
from lpigd_dist.solver.inference.error_model import digests
from lpigd_dist.streaming import weights
from lpigd_dist.streaming.table import StreamedJob

JOB = """
data = { file = "rows", inputs = ["t"], outputs = ["y"], sigma = "s", missing = "drop", where = "site != 'b'" }
oracle = { simulate = "model.py:simulate" }
parameters = { size = 1.0, rate = 1.0 }
run = { on = "inline" }
"""
MODEL = "import math\nsimulate = lambda x, theta: theta[0] * math.exp(-theta[1] * x[0])"


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(fitted, "MOST_CSV_ROWS", 5000)
    random = np.random.default_rng(0)
    for site, sizes in {"a": [10_000, 0, 300], "b": [9000], "c": [1, 4000]}.items():
        (tmp_path / "rows" / f"site={site}").mkdir(parents=True)
        for index, size in enumerate(sizes):
            t, s = random.random(size), random.uniform(0.1, 0.2, size)
            y = np.where(random.random(size) < 0.01, np.nan, 2 * np.exp(-0.7 * t) + random.normal(0, s))
            pl.DataFrame({"t": t, "y": y, "s": s}).write_parquet(
                tmp_path / "rows" / f"site={site}" / f"{index}.parquet"
            )
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path / "job.toml"


def edit(job, change):
    file = job.parent / "rows" / "site=c" / "1.parquet"
    pl.read_parquet(file.read_bytes()).with_columns(change).write_parquet(file)


def with_cell(name, value):
    return pl.when(pl.int_range(pl.len()) == 1234).then(value).otherwise(name).alias(name)


def test_a_folder_is_streamed_to_the_result_and_the_fitted_file_of_all_its_rows(job, monkeypatch):
    monkeypatch.setattr(weights, "MOST_FITTED", 0)
    result, whole = lpigd_dist.run(job, out=job.parent / "out"), api.load(job)
    assert (result.status, result.rows, result.fitted) == ("converged", len(whole.problem.x), None)
    assert result.warnings == list(whole.warnings) != []
    assert (result.error_model["measurements"], result.error_model["conditions"]) == digests(whole.problem)
    assert result.theta == pytest.approx(api.launch_job(whole).theta, abs=0.1 * min(result.stderr.values()))
    rows = pl.read_parquet(job.parent / "out" / "fitted.parquet")
    assert np.array_equal(rows["row"], whole.problem.row_numbers)
    assert (rows["y_fitted"] - result.theta[0] * np.exp(-result.theta[1] * rows["t"])).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (with_cell("y", np.inf), {}),
        (with_cell("s", -1.0), {}),
        (with_cell("t", -999.0), {}),
        (with_cell("y", -1.0), {"transform": "log"}),
        (pl.col("t"), {"missing": "error"}),
        (pl.col("t"), {"where": "t > 2"}),
    ],
)
def test_bad_cells_are_refused_in_the_same_words(job, change, options):
    edit(job, change)
    with pytest.raises(JobError) as streamed:
        api.load_to_fit(job, **options)
    with pytest.raises(JobError) as whole:
        api.load(job, **options)
    assert str(streamed.value) == str(whole.value)


@pytest.mark.parametrize(
    ("change", "options"),
    [(pl.col("y").cast(pl.String), {}), (pl.col("t"), {"loss": "huber"}), (pl.col("t"), {"where": "t < 0.1"})],
)
def test_what_cannot_or_need_not_be_streamed_is_read_whole(job, change, options):
    edit(job, change)
    loaded, whole = api.load_to_fit(job, **options), api.load(job, **options)
    assert not isinstance(loaded, StreamedJob)
    assert loaded.problem.by_row.keys() == whole.problem.by_row.keys()
    assert all(np.array_equal(loaded.problem.by_row[name], each) for name, each in whole.problem.by_row.items())


def test_a_file_that_changes_during_the_fit_is_named(job):
    loaded = api.load_to_fit(job)
    edit(job, with_cell("y", 1.5))
    with pytest.raises(JobError, match="changed during the fit"):
        loaded.table.shards[-1].read()


@pytest.mark.slow
def test_a_streamed_fit_resumes_and_is_followed_by_a_profile_and_predictions(job):
    out = job.parent / "out"
    assert lpigd_dist.run(job, out=out, max_calls=30).status == "budget"
    result, unbroken = lpigd_dist.run(job, out=out), lpigd_dist.run(job)
    assert result.replayed_calls and result.parameters == unbroken.parameters
    assert result.fitted.shape == (result.rows, 1)
    assert lpigd_dist.profile(result).status == "converged"
    assert lpigd_dist.predict(out, [[0.0]]).values[0, 0] == pytest.approx(result.theta[0])
    shutil.rmtree(job.parent / "rows" / "site=c")
    assert lpigd_dist.run(job, out=out).oracle_calls < unbroken.oracle_calls


@pytest.mark.slow
def test_a_model_with_a_jump_has_its_rows_read_whole_if_they_fit_in_memory(job, monkeypatch):
    (job.parent / "model.py").write_text(MODEL + " + 0.05 * theta[0] * (x[0] > 0.37)")
    result = lpigd_dist.run(job, out=job.parent / "out")
    assert result.status == "converged"
    assert np.array_equal(pl.read_parquet(job.parent / "out" / "fitted.parquet")["y_fitted"], result.fitted[:, 0])
    memory = psutil.virtual_memory()._replace(available=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(WorkerError, match="cannot stream its rows"):
        lpigd_dist.run(job)
