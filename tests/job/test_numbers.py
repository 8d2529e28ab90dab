import pytest

from lpigd_dist import JobError
from tests.job.tables import rows_of, write_workbook


@pytest.mark.parametrize(
    ("table", "keys"),
    [
        ("x;y\n980;2\n1200;4,5\n", ""),
        ("x\ty\n980\t2,000\n1200\t4,500e0\n", ""),
        ('x,y\n980,2\n1200,"4,5"\n', ""),
        ("x\ty\n980\t2\n1.200\t4,5\n", ""),
        ("x\ty\n980\t2\n1,200\t4.5\n", ""),
        ('x,y\n980,2\n"1,200.0",4.5\n', ""),
        ("x;y\n980;2\n1\u00a0200,00;4,5\n", ""),
        ("x;y\n980;2\n1'200;4.5\n", ""),
        ("x;y;unused\n980;2;0,25\n1.200;4,500;1\n", ""),
        ("x;y\n980;2\n1.200;4,500\n", 'decimal = ","'),
        ("x;y\n980;2,000\n1200;4,500\n", ""),
        ("x,y\n980,2\n1200,4.500\n", ""),
        ("x,y\n９８０,2\n1200,４．５\n", ""),
    ],
)
def test_any_clear_cell_settles_the_decimal_mark(load_job, table, keys):
    assert rows_of(load_job(table, keys=keys)) == [[980, 2], [1200, 4.5]]


def test_a_clear_cell_far_down_settles_it_too(load_job):
    job = load_job("x\ty\n" + "1.200\t7\n980\t8\n" * 2000 + "0,5\t1\n")
    assert job.problem.x[[0, 1, -1], 0].tolist() == [1200, 980, 0.5]
    assert "'1.200' is read as thousands" in job.warnings[0]


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("x;y\n980;2\n1.200;4\n", "", "line 3, column 'x': '1.200'.*may mark thousands.*decimal = "),
        ("x\ty\n980\t2\n1.200\t4\n", "", "may mark thousands"),
        ("x\ty\n1,100\t2\n1,200\t4\n", "", "may mark thousands"),
        ('x,y\n980,2\n"1,200",4\n', "", "may mark thousands"),
        ("x;y\n1.100;2,000\n1.200;4,500\n", "", "may mark thousands"),
        ("x;y\n1.5;2\n3;4,5\n", "", "'4,5' is not a number.*one decimal mark"),
        ("x;y\n1;2\n3;4,5\n", 'decimal = "."', "'4,5' is not a number.*decimal in"),
        ("x;y\n1;2\n3;4.5\n", 'decimal = ","', "'4.5' is not a number"),
        ("x,y\n1,2\n3,10²\n", "", "'10²' is not a number"),
    ],
)
def test_a_mark_that_is_in_doubt_or_in_conflict_is_refused(load_job, table, keys, message):
    with pytest.raises(JobError, match=message):
        load_job(table, keys=keys)


def test_a_single_column_with_decimal_commas_is_not_split(load_job):
    job = load_job("x\n1,5\n2,5\n", 'inputs = ["x"]', oracle='gradient = "model.py:f"')
    assert job.problem.x.tolist() == [[1.5], [2.5]]


def test_a_workbooks_numbers_have_no_mark_but_its_text_has(load_job, tmp_path):
    write_workbook(tmp_path / "data.xlsx", run=[["x", "y"], [1.125, "2,5"], [2, "1.200"]])
    assert rows_of(load_job(None, file="data.xlsx")) == [[1.125, 2.5], [2, 1200]]
    write_workbook(tmp_path / "data.xlsx", run=[["x", "y"], [1.5, 980], [2, "1.200"]])
    with pytest.raises(JobError, match="may mark thousands"):
        load_job(None, file="data.xlsx")
