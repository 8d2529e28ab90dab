import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from lpigd_dist import JobError
from tests.job.tables import rows_of

TWO_OUTPUTS = 'inputs = ["x"]\noutputs = ["a", "b"]'


@pytest.mark.parametrize("empty", ["", " ", "NA", "NaN", "#N/A", "."])
def test_an_empty_cell_is_an_error_or_its_row_is_dropped_and_counted(load_job, empty):
    table = f"x,y\n1,2\n{empty},3\n4,{empty}\n5,6\n"
    with pytest.raises(JobError, match=r"line 3, column 'x' is empty.*2 of 4 rows.*missing = \"drop\""):
        load_job(table)
    job = load_job(table, missing="drop")
    assert job.problem.row_numbers.tolist() == [2, 5]
    assert "Dropped 2 of 4 rows" in job.warnings[0]


def test_dropping_does_not_hide_a_bad_cell(load_job):
    with pytest.raises(JobError, match="'oops' is not a number"):
        load_job("x,y\n1,2\n3,oops\n", missing="drop")


@pytest.mark.parametrize("missing", ["error", "drop"])
def test_a_gap_in_one_output_keeps_the_others(load_job, missing):
    job = load_job("x,a,b,s\n1,2,,\n2,,3,0.5\n3,4,5,2\n", TWO_OUTPUTS, 'sigma = [1, "s"]', missing=missing)
    assert_array_equal(job.problem.y, [[2, np.nan], [np.nan, 3], [4, 5]])
    assert_array_equal(job.problem.sigma[1:, 1], [0.5, 2])
    assert [warning[:27] for warning in job.warnings] == ["'a' is empty in 1 of 3 rows", "'b' is empty in 1 of 3 rows"]


def test_a_trajectory_keeps_the_signal_of_a_row_without_a_measurement(load_job):
    data = 'inputs = []\noutputs = ["y"]\nalong = "t"\nsignals = ["i"]'
    problem = load_job("t,i,y\n0,1,2\n1,5,\n2,1,3\n", data, missing="drop").problem
    assert problem.along.tolist() == [[0, 1], [1, 5], [2, 1]]
    assert problem.x.shape == (3, 0)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("x,a,b\n1,2,3\n2,,\n", {}, "line 3, column 'a' is empty"),
        ("x,a,b\n,2,3\n", {"missing": "drop"}, "Every row"),
        ("x,a,b\n1,2,\n2,3,\n", {}, "'b' is empty in every row"),
        ("x,a,b,s\n1,2,3,\n", {"sigma": "s"}, "column 's' is empty"),
        ("x,a,b,s\n1,2,3,1\n1,2,3,0\n", {"sigma": "s"}, "line 3, column 's': 0 cannot be a sigma"),
        ("x,a,b\n1,-2,0\n", {"transform": ["none", "log"]}, "line 2, column 'b': 0 has no logarithm"),
        ("x,a,b\n1,0,-1\n", {"transform": "sqrt"}, "line 2, column 'b': -1 has no square root"),
        ("x,a,b\n1,2,<3\n", {"loss": "huber"}, "column 'b': 3 is the limit of a censored.*huber"),
        ("x,a,b\n<1,2,3\n", {}, "Only an output can be censored"),
        ("x,a,b\n1,<2,>3\n", {}, "every measurement is censored"),
        ("x,a,b\n1,2,<LOD\n", {}, "'<LOD' is not a number.*missing_values"),
        ("x,a,b\n1,0,-1\n", {"loss": "poisson"}, "column 'b': -1 is negative"),
        ("x,a,b\n1,1,2\n", {"loss": "bernoulli"}, "column 'b': 2 is outside"),
        ("x,a,b\nacne,1,2\n", {"categories": {"x": ["acme"]}}, "line 2, column 'x': 'acne'.*Did you mean 'acme'"),
    ],
)
def test_rows_that_the_fit_cannot_take_are_named(load_job, table, options, message):
    with pytest.raises(JobError, match=message):
        load_job(table, TWO_OUTPUTS, **options)


def test_categories_match_loosely_only_where_that_is_certain(load_job):
    table = "x,y\n Acme ,0\nze\u0301nith,0\n2.0,0\nNA,0\nmA,0\nMA,0\n"
    job = load_job(table, categories={"x": ["acme", "zénith", 2, "NA", "mA", "MA"]})
    assert job.problem.x.ravel().tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(JobError, match="'ma' is not among"):
        load_job("x,y\nma,0\n", categories={"x": ["mA", "MA"]})


def test_groups_are_labels_however_long(load_job):
    job = load_job("x,y,g\n1,1,90071992547409931\n2,2,90071992547409932\n3,3, 90071992547409931\n", group="g")
    assert job.problem.group.tolist() == [0, 1, 0]


@pytest.mark.slow
def test_a_hundred_thousand_categories_are_matched(load_job):
    labels = [f"Part {index}" for index in range(100_000)]
    job = load_job("x,y\n" + "".join(f"{label.lower()},1\n" for label in labels[::-10]), categories={"x": labels})
    assert job.problem.x.ravel().tolist() == list(range(100_000))[::-10]


def test_a_censored_cell_gives_its_limit_and_its_side(load_job):
    table = "x;a;b\n1;<0,5;2\n;<9;9\n2;1,5;> 200\n3;≤ 1e-3;\n4;<7;>=-1\n"
    problem = load_job(table, TWO_OUTPUTS, missing="drop", missing_values="<7").problem
    assert_array_equal(problem.y, [[0.5, 2], [1.5, 200], [0.001, np.nan], [np.nan, -1]])
    assert problem.censored.tolist() == [[-1, 0], [0, 1], [-1, 0], [0, 1]]
    assert load_job().problem.censored is None


def test_codes_for_no_value_are_empty_cells_in_any_spelling(load_job):
    table = "x;y\n1;2,5\n2;-999,00\n-9,99e2;3\n4; nd\n5;6\n"
    job = load_job(table, keys='missing_values = [-999, "ND"]', missing="drop")
    assert rows_of(job) == [[1, 2.5], [5, 6]]


def test_a_code_is_found_in_single_precision(load_job, tmp_path):
    pl.DataFrame({"x": [1, 2, 3], "y": np.float32([2, -999.9, 3])}).write_parquet(tmp_path / "data.parquet")
    with pytest.raises(JobError, match=r"missing_values = \[-999.9\]"):
        load_job(None, file="data.parquet")
    assert rows_of(load_job(None, file="data.parquet", missing_values=-999.9, missing="drop")) == [[1, 2], [3, 3]]


def table_of(values):
    return "x,y\n" + "".join(f"{x},{y}\n" for x, y in enumerate(values))


@pytest.mark.parametrize(
    ("code", "others"),
    [(-999, [9, 11, 14]), (-9900, range(0, 11_000, 100)), (-7999, [-40, 35, -9999]), (9999, [0, 3000]), (1e20, [1, 2])],
)
def test_a_usual_code_far_from_the_other_values_is_refused_until_the_job_says_what_it_is(load_job, code, others):
    table = table_of([code, *others])
    with pytest.raises(JobError, match=r"line 2, column 'y': \S+ is a usual code.*missing_values"):
        load_job(table)
    assert load_job(table, keys="missing_values = []").problem.y[0] == code
    assert "usual code" in load_job(table, loss="huber").warnings[0]
    with pytest.raises(JobError, match="usual code"):
        load_job(table.replace("x,y", "y,x"), loss="huber")


@pytest.mark.parametrize("values", [[990, 999, 1013], [-2000, -999, 0], [5, 700, 999], [-99, 0, 99], [3, 5, 1234]])
def test_a_measurement_that_only_equals_a_code_is_kept(load_job, values):
    job = load_job(table_of(values))
    assert (job.problem.y.ravel().tolist(), job.warnings) == (values, ())
