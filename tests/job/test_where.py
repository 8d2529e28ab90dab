import pandas as pd
import pytest

from lpigd_dist import JobError
from lpigd_dist.api import make_job

TABLE = """x;y;EVID;quality flag;day;checked
0;dose;1;A;28.02.2021;FALSE
1;2,5;0;A;01.03.2021;TRUE
2;3;0;1;02.03.2021;TRUE
3;4;0;;13.03.2021;FALSE
"""


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("EVID = 0", [1, 2, 3]),
        ("evid = '0' AND X < 2.5", [1, 2]),
        ("EVID = 0 AND y > 2.7", [2, 3]),
        ("EVID = 0 AND \"quality flag\" IN ('A', 'B')", [1]),
        ("quality_flag IS NULL", [3]),
        ("checked", [1, 2]),
    ],
)
def test_other_rows_are_left_out_before_their_cells_are_judged(load_job, where, kept):
    problem = load_job(TABLE, where=where).problem
    assert (problem.x.ravel().tolist(), problem.row_numbers.tolist()) == (kept, [x + 2 for x in kept])


@pytest.mark.parametrize("literal", ["DATE '2021-03-01'", "'2021-03-01'", "'2021-03-01T23:59'"])
def test_dates_are_compared_as_dates(load_job, literal):
    job = load_job(TABLE, where=f"day > {literal}", dates={"day": "days"})
    assert (job.problem.x.ravel().tolist(), "dates" in job.columns) == ([2, 3], False)


@pytest.mark.parametrize(("literal", "message"), [("'01.03.2021'", "write a date like"), ("'2021-02-30'", "where")])
def test_dates_are_never_compared_as_text(load_job, literal, message):
    with pytest.raises(JobError, match=message):
        load_job(TABLE, where=f"day > {literal}", dates={"day": "days"})


@pytest.mark.parametrize("where", ["region IS NULL", "region = 'NA'"])
def test_na_is_empty_unless_the_condition_names_it(load_job, where):
    assert load_job("x,y,region\n1,2,NA\n3,4,EU\n", where=where).problem.x.tolist() == [[1]]


def test_rows_that_an_empty_cell_leaves_undecided_are_counted(load_job):
    assert load_job(TABLE, where="quality_flag <> 'A'").warnings == ("where left out 1 of 4 rows for an empty cell.",)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("y > 0", "line 2, column 'y': 'dose' cannot be compared"),
        ("quality_flag = A", "names 'A', which is no column.*single quotes"),
        ("x > 9", "keeps none of the 4 rows"),
        ("x + 1", "not true or false"),
        ("x = 1" + " + 1" * 1000, "over 200 names and operators"),
    ],
)
def test_a_mistake_is_named(load_job, where, message):
    with pytest.raises(JobError, match=message):
        load_job(TABLE, where=where)


def test_a_frame_is_filtered_alike():
    frame = pd.DataFrame({"t": [0, 1, 2], "y": [None, 2, 3], "ok": [False, True, True], "kind": ["a", "a", "b"]})
    job = make_job("simulate", max, frame, "y", [1], {"inputs": "t", "where": "ok AND kind = 'a'"})
    assert job.problem.y.tolist() == [[2]]
