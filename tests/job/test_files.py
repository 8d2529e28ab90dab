import gzip
import os
import sys

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpigd_dist import JobError
from lpigd_dist.api import load
from lpigd_dist.job import delimited
from lpigd_dist.job.header import Wanted
from lpigd_dist.job.schema import Dialect
from tests.job.tables import rows_of, write_workbook

CLEAN = "x,y\n1,2\n3,4.5\n"


@pytest.mark.parametrize(
    ("table", "keys", "lines"),
    [
        (CLEAN, "", [2, 3]),
        ("x\ty\n1\t2\n3\t4.5", "", [2, 3]),
        ("x;y\n1;2\n3;4,5\n", 'decimal = ","', [2, 3]),
        ('x,y\n1,2\n3,"4,5"\n', 'decimal = ","', [2, 3]),
        ("x;y\n1.000;2\n3;4.500\n", 'decimal = "."', [2, 3]),
        ("x;y\n1.000;2.000\n3.000;4.500\n", "", [2, 3]),
        ("x:y\n1:2\n3:4.5\n", 'separator = ":"', [2, 3]),
        ("#  x   y\n  1   2 \n  3 4.5\n", "", [2, 3]),
        ('\ufeff"x","y"\r\n1,2\r\n3,4.5\r\n', "", [2, 3]),
        ("x,y\r1,2\r3,4.5\r", "", [2, 3]),
        ('Run 7, 5" pipe\n\nsep=,\nx,y\n1,2\n3,4.5\n', "", [5, 6]),
        ("x,y\n\n1,2\n  \n,\n3,4.5\n\n\n", "", [3, 6]),
        (" X , Y \n 1 , 2 \n3,0.45D+01\n", "", [2, 3]),
        ("x,y\n1,2,\n3,4.5,\n", "", [2, 3]),
        ("x,y,\n1,2\n3,4.5\n", "", [2, 3]),
        ("x,y\nmm,kg\n1,2\n3,4.5\nthe end\n", "skip_lines = [2, 5]", [3, 4]),
        ('note,x,y\n"two\nlines, one cell",1,2\n\0,3,4.5\n', "", [2, 4]),
        ('x,y,note\n1,2,5" pipe\n3,4.5,3" pipe\n', "", [2, 3]),
        ('x,y,note\n1,2,"Big" pump\n3,4.5,\n', "", [2, 3]),
        ("y against x\nx,y\n1,2\n3,4.5\n", "", [3, 4]),
        ("n,n,X,x,y\n,,9,1,2\n,,9,3,4.5\n", "", [2, 3]),
        ("x,y,note\n1,2,café\n3,4.5,\n".encode("cp1252"), "", [2, 3]),
        (CLEAN.encode("utf-16"), 'encoding = "utf-16"', [2, 3]),
        ("x\ty\r\n1\t2\r\n3\t4,5\r\n".encode("utf-16"), "", [2, 3]),
        (CLEAN.encode("utf-16-be"), "", [2, 3]),
        ("x,y\n1/s,m2\n,Avg\n1,2\n3,4.5\n", "", [4, 5]),
        ("x,y\n1,2\n3,4.5\n\nSource: survey, 2021 edition, table 4\n1) provisional\n", "", [2, 3]),
        ("id,x,y\na,1,2\nb,3,4.5\nchecked twice,,\n", "", [2, 3]),
        pytest.param(f'x,y,note\n1,2,"{"word " * 100_000}"\n\n3,4.5,\n', "", [2, 4], id="long note"),
        ("1,2\n3,4.5\n", 'header = ["x", "y"]', [1, 2]),
        ("\ufeff2;a;1\n4,5;b;3\n", 'header = ["y", "", "x"]', [1, 2]),
        ("# run 7\n 1  2\n 3 4.5\n", 'header = ["x", "y"]', [2, 3]),
        ("y,x\n2,1\n4.5,3\n", 'header = ["x", "y"]', [2, 3]),
    ],
)
def test_text_as_people_save_it_gives_the_clean_rows_and_their_lines(load_job, table, keys, lines):
    job = load_job(table, keys=keys)
    assert rows_of(job) == [[1, 2], [3, 4.5]]
    assert job.problem.row_numbers.tolist() == lines


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("", "", "is empty"),
        ("x,y\n", "", "has no rows"),
        ("x,y\n\n\n", "", "has no rows"),
        ("x,yy\n1,2\n", "", "no column 'y'. Did you mean 'yy'"),
        ("a,b\n1,2\n", "", "Its columns are 'a', 'b'"),
        ("x,y,y\n1,2,3\n", "", "columns 2, 3 are all called 'y'"),
        ("x,y\n1,2\n3,4,5\n", "", "line 3 has 3 cells where the table has 2"),
        ("x,y,z\n1,2,3\n3,4\n5,6,7,8\n", "", "line 3 has 2 cells"),
        ("x,y\n0,1,2\n1,3,4\n", "", "line 2 has 3 cells"),
        ('x,y,z\n1,2,"open\n3,4,a\n', "", "line 2: a quoted cell is not closed"),
        ("title\n\nx,y\n1,2\n\n3,#DIV/0!\n", "", "line 6, column 'y': '#DIV/0!' is not a number"),
        ("1,2\n3,4\n", "", "no line of names.*header ="),
        ("1,2,3\n4,5,6\n", 'header = ["x", "y"]', "header has 2 names"),
        ("x,y\n1,2\n3\n", "", "line 3 has 1 cells"),
        ("x,y\n1,2\n3;4\n", "", "line 3 has 1 cells"),
        ("x,y\n1,2\npaused,\n3,4\n", "", r"line 3, column 'x'.*skip_lines = \[3\]"),
        ("x,y\n1,2\n3 m,4 kg\n", "", "line 3, column 'x': '3 m' is not a number"),
        ("x,y\n1,2\n3,4O\n", "", "line 3, column 'y'"),
        ("x,y\nred,1\nblue,2\n", "", "categories"),
        ("x,y\n1,2\n1e999,4\n", "", "line 3, column 'x'.*not a finite number"),
        ("id,x,y\na,1,2\nb,3,4\nTotal,4,6\n", "", r"'Total'.*skip_lines = \[4\]"),
        ("x,y\n" + "1,2\n" * 9 + "9,18\n", "", r"sums.*skip_lines = \[11\]"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_with_its_cause(load_job, table, keys, message):
    with pytest.raises(JobError, match=message):
        load_job(table, keys=keys)


NOTES = ["", "ok", '"a,b"', '"a\n\nb"', '5" pipe', '"say ""hi"""', '"7,8,9\n1,2,3"', '"Big" pump']


@given(st.lists(st.sampled_from([*NOTES, None]), min_size=1, max_size=30), st.integers(1, 60), st.booleans())
def test_rows_and_lines_do_not_depend_on_where_chunks_end(tmp_path_factory, notes, chunk, note_first):
    text, expected = "n,x,y\n" if note_first else "x,y,n\n", []
    for index, note in enumerate(["ok", *notes]):
        if note is not None:
            expected.append((str(index), text.count("\n") + 1))
            text += f"{note},{index},0" if note_first else f"{index},0,{note}"
        text += "\n"
    path = tmp_path_factory.mktemp("chunks") / "data.csv"
    path.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "CHUNK", chunk)
        patch.setattr(delimited, "TITLE_LINES", 2)
        block = delimited.read_delimited(path, Wanted(("x", "y")), Dialect())
    assert list(zip(block.cells["x"], block.lines, strict=True)) == expected


CELLS = ["1", "2,5", "", " 3", "4 ", "Total", "a b", "é", "\ufeff5", "x^", "#", "\t", "6;7", '"8"']


@settings(max_examples=8)
@given(st.lists(st.lists(st.sampled_from(CELLS), min_size=2, max_size=3), min_size=20, max_size=40))
def test_regular_chunks_are_read_as_the_others_are(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("regular") / "data.csv"
    path.write_text("x;y\n0;0\n" + "".join(";".join(row) + "\n" for row in rows), encoding="utf-8")

    def read():
        block = delimited.read_delimited(path, Wanted(("x", "y")), Dialect())
        return [list(each) for each in (*block.cells.values(), block.lines, block.labels.rows())], block.ragged

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "CHUNK", 6)
        patch.setattr(delimited, "TITLE_LINES", 2)
        quick = read()
        patch.setattr(delimited.Splitter, "regular", lambda *_: None)
        assert quick == read()


def test_lines_left_out_as_units_or_notes_are_listed(load_job):
    assert load_job("x,y\nmm,kg\n1,2\n3,4.5\nthe end\n").warnings[0].endswith("line 2, 5.")


def test_a_huge_cell_is_quoted_briefly_or_refused_at_the_limit(load_job, monkeypatch):
    table = f"x,y\n1,{'z' * 200_000}\n3,4\n"
    with pytest.raises(JobError, match="line 2, column 'y'") as caught:
        load_job(table)
    assert len(str(caught.value)) < 500
    monkeypatch.setattr(delimited, "LONGEST_CELL", 1000)
    with pytest.raises(JobError, match="line 2: a cell has over 1,000 characters"):
        load_job(table)


def test_a_quoted_separator_does_not_make_up_for_a_short_line(load_job):
    with pytest.raises(JobError, match="line 3 has 2 cells"):
        load_job('n,x,y,z\n"a,b,c",1,2,3\n4,5\n')


def test_gzip_is_read_and_a_cut_one_refused(load_job):
    packed = gzip.compress(CLEAN.encode())
    assert rows_of(load_job(packed, file="data.CSV.GZ")) == [[1, 2], [3, 4.5]]
    with pytest.raises(JobError, match="Cannot read"):
        load_job(packed[:-6], file="data.csv.gz")


@pytest.mark.parametrize("file", ["data.parquet", "data.xlsx", "data.csv.gz"])
def test_a_file_that_is_not_what_its_name_says_is_refused(load_job, file):
    with pytest.raises(JobError, match=f"Cannot read .*{file}"):
        load_job(CLEAN, file=file)


def test_parquet_of_any_number_type_beside_any_other_column(load_job, tmp_path):
    frame = pl.DataFrame({"X": [1, 3], "y": pl.Series([2, 4.5], dtype=pl.Float32), "z": [[1], [2, 3]]})
    frame.write_parquet(tmp_path / "data [1].parquet")
    assert rows_of(load_job(None, file="data [1].parquet")) == [[1, 2], [3, 4.5]]


def test_a_parquet_folder_gives_its_parts_and_partitions(load_job, tmp_path):
    for folder, y in (("x=3", 4.5), ("x=1", 2), ("_temporary", 9)):
        (tmp_path / "parts" / folder).mkdir(parents=True)
        pl.DataFrame({"y": [y]}).write_parquet(tmp_path / "parts" / folder / "0.parquet")
    (tmp_path / "parts" / "_SUCCESS").touch()
    assert rows_of(load_job(None, file="parts")) == [[1, 2], [3, 4.5]]


@pytest.mark.parametrize("named", ["lake", "lake/table", "lake/table/site=1"])
@pytest.mark.parametrize(
    ("log", "kind"), [("_delta_log/0.json", "Delta Lake"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_table_whose_files_keep_deleted_rows_is_refused(load_job, tmp_path, named, log, kind):
    for file in (log, "site=1/0.parquet"):
        (tmp_path / "lake/table" / file).parent.mkdir(parents=True)
        pl.DataFrame({"x": [1], "y": [2]}).write_parquet(tmp_path / "lake/table" / file)
    with pytest.raises(JobError, match=f"{kind}.*deleted rows"):
        load_job(None, file=named)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_path_that_is_not_utf8_is_read_or_named_as_the_cause(load_job, tmp_path):
    frame = pl.DataFrame({"x": [1], "y": [2]})
    (tmp_path / "parts").mkdir()
    frame.write_parquet(tmp_path / "parts" / "0.parquet")
    write_workbook(tmp_path / "data.xlsx", run=[["x", "y"], [1, 2]])
    (link := tmp_path / os.fsdecode(b"caf\xe9")).symlink_to(tmp_path)
    for file in ("parts/0.parquet", "data.xlsx"):
        load_job(None, file=file)
        assert rows_of(load(link / "job.toml")) == [[1, 2]]
    load_job(None, file="parts")
    with pytest.raises(JobError, match="is not UTF-8"):
        load(link / "job.toml")


def test_a_workbook_keeps_every_digit_and_its_row_numbers(load_job, tmp_path):
    rows = [[], ["Run 7"], ["X ", "y"], [1.234567890123e-12, "2"], [], [3, 1 / 3]]
    write_workbook(tmp_path / "data.xlsx", notes=[["about"]], empty=[], run=rows)
    job = load_job(None, file="data.xlsx")
    assert rows_of(job) == [[1.234567890123e-12, 2], [3, 1 / 3]]
    assert job.problem.row_numbers.tolist() == [4, 6]


def test_two_sheets_with_the_columns_need_a_choice(load_job, tmp_path):
    write_workbook(tmp_path / "data.xlsx", first=[["x", "y"], [1, 2]], second=[["x", "y"], [3, 4]])
    assert rows_of(load_job(None, file="data.xlsx", keys='sheet = "second"')) == [[3, 4]]
    with pytest.raises(JobError, match="Set sheet"):
        load_job(None, file="data.xlsx")
    with pytest.raises(JobError, match="Did you mean 'second'"):
        load_job(None, file="data.xlsx", keys='sheet = "secnd"')


@pytest.mark.parametrize("file", ["data.csv", "data.parquet", "data.xlsx"])
def test_names_that_look_like_patterns_are_only_names(load_job, tmp_path, file):
    frame = pl.DataFrame({"other": [0, 0, 0], "^.*$": [1, None, 3], "*": [2.0, 7, 4.5]})
    frame.write_parquet(tmp_path / "data.parquet")
    (tmp_path / "data.csv").write_text("other,^.*$,*\n0,1,2\n0,,7\n0,3,4.5\n")
    write_workbook(tmp_path / "data.xlsx", run=[frame.columns, [0, 1, 2], [0, None, 7], [0, 3, 4.5]])
    job = load_job(None, 'inputs = ["^.*$"]\noutputs = ["*"]\nmissing = "drop"', file=file)
    assert rows_of(job) == [[1, 2], [3, 4.5]]
