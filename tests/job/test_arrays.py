import numpy as np
import pandas as pd
import pint
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from lpigd_dist import JobError
from lpigd_dist.api import make_job

X = np.array([[1.0, 5], [2, 6], [3, 7]])
Y = np.array([2.0, 4, 7])


def job_of(x=X, y=Y, parameters=(1.0,), **options):
    return make_job("simulate", lambda x, theta: 0.0, x, y, parameters, options)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, dict])
def test_a_frame_gives_the_problem_of_the_job_file(load_job, frame):
    columns = {"x": [1, 3], "maker": ["b", "a"], "y": [2.0, 4.5], "s": [0.1, 0.2], "g": ["q", "p"]}
    keys = {"sigma": "s", "group": "g", "categories": {"maker": ["a", "b"]}}
    from_file = load_job(pl.DataFrame(columns).write_csv(), inputs=["x", "maker"], **keys).problem
    from_frame = job_of(frame(columns), "y", {"gain": 1}, **keys).problem
    for name in ("x", "y", "sigma", "group", "inputs", "outputs", "categorical", "parameters"):
        assert_array_equal(getattr(from_frame, name), getattr(from_file, name))


def test_arrays_get_names():
    problem = job_of(parameters=np.array([1, 2])).problem
    assert (problem.inputs, problem.outputs) == (("x0", "x1"), ("y",))
    assert [parameter.name for parameter in problem.parameters] == ["theta0", "theta1"]
    assert job_of([1, 2, 3], X, inputs="t", outputs=["a", "b"]).problem.outputs == ("a", "b")


def test_series_keep_their_names_and_unused_columns_may_hold_anything():
    frame = pd.DataFrame({"t": [1, 2, 3], "junk": [object(), [1], None], "power": Y}, index=[7, 3, 5])
    problem = job_of(frame, frame["power"].rename("p"), inputs=["t"]).problem
    assert (problem.inputs, problem.outputs, problem.y.ravel().tolist()) == (("t",), ("p",), Y.tolist())


def test_the_output_may_be_a_column_of_the_frame_given_as_x():
    frame = pd.DataFrame({"t": [1, 2, 3], "power": Y})
    assert job_of(frame, frame["power"]).problem.inputs == ("t",)


def test_a_series_computed_from_an_input_is_not_taken_for_it():
    frame = pd.DataFrame({"t": [1, 2, 3]})
    problem = job_of(frame, frame["t"] * 2).problem
    assert (problem.x.ravel().tolist(), problem.y.ravel().tolist()) == ([1, 2, 3], [2, 4, 6])


@pytest.mark.parametrize(
    ("sigma", "expected"),
    [
        (2, [[2, 2]]),
        ([2, 3], [[2, 3]]),
        (np.array([2, 3]), [[2, 3]]),
        ([1, 2, 3], [[1, 1], [2, 2], [3, 3]]),
        (X, X.tolist()),
        ([2, Y], [[2, 2], [2, 4], [2, 7]]),
    ],
)
def test_sigma_is_for_all_or_each_output_or_each_row(sigma, expected):
    assert job_of(y=X, sigma=sigma).problem.sigma.tolist() == expected


def test_an_array_of_numbers_holds_a_category_as_its_index_unless_the_labels_are_numbers():
    assert job_of([1, 0, 1], categories={"x": ["a", "b"]}).problem.x.ravel().tolist() == [1, 0, 1]
    assert job_of([1, 0, 1], categories={"x": [1, 0]}).problem.x.ravel().tolist() == [0, 1, 0]
    with pytest.raises(JobError, match=r"row 2, column 'x': '2\.0' is not among"):
        job_of([1, 0, 2], categories={"x": ["a", "b"]})


def test_group_along_and_signals_may_be_arrays():
    problem = job_of(None, Y, along=X, group=["b", "a", "b"]).problem
    assert (problem.x.shape, problem.along.tolist(), problem.group.tolist()) == ((3, 0), X.tolist(), [1, 0, 1])


@pytest.mark.parametrize(
    "y", [[2, None, 7], [2, np.nan, 7], np.ma.array(Y, mask=[0, 1, 0]), pd.array([2, None, 7], dtype="Int64")]
)
def test_every_spelling_of_a_gap_is_one(y):
    with pytest.raises(JobError, match="row 1, column 'y' is empty"):
        job_of(y=y)
    assert job_of(y=y, missing="drop").problem.y.ravel().tolist() == [2, 7]


Z = np.array([1 + 2j, 3 - 4j, np.nan])


@pytest.mark.parametrize(
    ("x", "y"),
    [(Y, Z), (Y, Z.tolist()), ({"x": Y, "y": Z}, "y"), (frame := pd.DataFrame({"x": Y, "y": Z}), frame["y"])],
)
def test_a_complex_output_becomes_its_two_parts(x, y):
    problem = job_of(x, y, missing="drop").problem
    assert (problem.inputs, problem.outputs, problem.y.tolist()) == (("x",), ("y_real", "y_imag"), [[1, 2], [3, -4]])


def test_both_parts_of_a_complex_output_have_its_sigma():
    problem = job_of(y=X + 1j, sigma=[2, Y]).problem
    assert (problem.y[0].tolist(), problem.sigma[2].tolist()) == ([1, 1, 5, 1], [2, 2, 7, 7])


def test_numbers_among_text_keep_their_value():
    assert job_of(y=pd.Series([1.125, "2,5", 3])).problem.y.ravel().tolist() == [1.125, 2.5, 3]


def test_a_unit_is_not_dropped():
    volts = pint.Quantity(Y, "mV")
    for change in ({"y": volts}, {"y": list(volts)}, {"x": {"t": volts}}, {"sigma": volts[0]}):
        with pytest.raises(JobError, match="has the unit millivolt"):
            job_of(**change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[:2]}, "y has 2 rows, but x has 3"),
        ({"x": X.T}, "y has 3 rows, but x has 2"),
        ({"x": {"a": [1, 2, 3], "b": [1]}}, "rows"),
        ({"x": np.zeros((3, 2, 2))}, "shape"),
        ({"x": [[1], [1, 2], [3]]}, "differ in length"),
        ({"x": X * 1j}, "complex"),
        ({"y": Y + 1j, "transform": "log"}, "does not apply to complex"),
        ({"y": {"a": Y + 1j, "b": Y}}, "'a' is complex, but 'b' is not"),
        ({"y": [[1], [1, 2], [3]], "outputs": ["a", "b"]}, "differ in length"),
        ({"x": {"a": [[1], [1, 2], [3]]}}, "holds lists"),
        ({"x": [], "y": []}, "no rows"),
        ({"x": "data.csv"}, "Read the file"),
        ({"x": [1, np.inf, 2]}, "row 1, column 'x': inf is not a finite number"),
        ({"y": None}, "outputs is missing"),
        ({"inputs": ["a"]}, "2 columns, but 1 names"),
        ({"sigma": [1, 2]}, r"sigma has shape \(2,\)"),
        ({"sigma": [1, -1, 1]}, "cannot be a sigma"),
        ({"parameters": {1: 2.0}}, "Name each parameter"),
        ({"tolerence": 1}, "Did you mean 'tolerance'"),
        ({"sheet": "a"}, "only to a data file"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(JobError, match=message):
        job_of(**change)
