import csv
import resource

import numpy as np
import polars as pl
import pytest

from lpigd_dist.errors import WorkerError
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.report.fitted import write_fitted
from lpigd_dist.solver.problem import Problem

PLAIN = Signature("simulator", ("t",), ("y",), ())


def test_each_row_has_its_inputs_measurements_fitted_values_and_residuals(tmp_path):
    x, y, fitted = np.array([[0.1], [1 / 3]]), np.array([[-1.0], [np.nan]]), np.array([[0.5], [2.0]])
    problem = Problem(x, (), ("t",), ("y",), y, row_numbers=np.array([2, 5]))
    expected = {"t": [0.1, 1 / 3], "y": [-1, None], "y_fitted": [0.5, 2], "y_residual": [-1.5, None], "row": [2, 5]}
    for name, read in (("fitted.csv", pl.read_csv), ("fitted.parquet", pl.read_parquet)):
        write_fitted(tmp_path / name, problem, fitted, PLAIN)
        assert read(tmp_path / name).to_dict(as_series=False) == expected


def test_users_text_is_no_formula_and_no_column_is_lost_to_a_name(tmp_path):
    inputs, ones = ("=1+1", "row"), np.ones((2, 1))
    problem = Problem(np.array([[1.0, 7], [0, 8]]), (), inputs, ("@y",), ones, along=np.array([[0.0], [0.5]]))
    signature = Signature("simulator", inputs, ("@y",), (), ("time",), {"=1+1": ('a,"b"', "-2+3")})
    write_fitted(tmp_path / "fitted.csv", problem, ones, signature)
    header, *lines = csv.reader((tmp_path / "fitted.csv").read_text().splitlines())
    assert header == ["'=1+1", "row", "time", "'@y", "'@y_fitted", "'@y_residual", "row_"]
    assert [line[:3] for line in lines] == [["'-2+3", "7.0", "0.0"], ['a,"b"', "8.0", "0.5"]]


@pytest.mark.parametrize("name", ["fitted.csv", "fitted.parquet"])
def test_a_full_disk_is_named_and_leaves_no_part_of_the_file(tmp_path, name):
    x, limits = np.random.default_rng(0).random((100_000, 1)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(WorkerError, match="free some space"):
            write_fitted(tmp_path / name, Problem(x, (), ("t",), ("y",), x), x, PLAIN)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_censored_cell_has_no_residual(tmp_path):
    y, censored = np.array([[0.5], [3.0], [200.0]]), np.array([[-1.0], [0.0], [1.0]])
    write_fitted(tmp_path / "fitted.csv", Problem(y, (), ("t",), ("y",), y, censored=censored), y - 1, PLAIN)
    assert pl.read_csv(tmp_path / "fitted.csv").select("y", "y_residual", "y_censored").rows() == [
        (0.5, None, -1), (3, 1, 0), (200, None, 1)
    ]  # fmt: skip
