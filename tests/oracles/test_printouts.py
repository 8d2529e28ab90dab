"""What solvers really print, and what is read from it."""

import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist.oracles import output_file
from lpigd_dist.oracles.output_file import OutputFile
from lpigd_dist.oracles.printouts import Reader, read_outputs
from lpigd_dist.oracles.protocol import CallFailed


@pytest.fixture
def read(tmp_path):
    def outputs(text, names="y", times=None, **reader):
        (tmp_path / "out").write_text(text, newline="")
        readers = {"y": Reader(**reader)} if reader else {}
        file = OutputFile(tmp_path / "out", "out")
        return read_outputs(tuple(names), readers, lambda _: file, times and np.array(times)).ravel().tolist()

    return outputs


@pytest.mark.parametrize(
    "line", ["0,25;1,68", "0,25\t1,68", "0,25 1,68", "T = 2,5E-01; p = 1,68;", "0.25,1.68", "0.25, 1.68", "0.25;1.68"]
)
def test_a_comma_is_a_decimal_mark_between_other_separators(read, line):
    assert read(line, "uv") == [0.25, 1.68]
    with pytest.raises(CallFailed, match="has 2 numbers"):
        read(line, "uvwz")


def test_whole_numbers_between_commas_stay_apart(read):
    assert read("1,2,3", "uvw") == [1, 2, 3]
    assert read("1, 2", "uv") == read("1,2", "uv") == [1, 2]


@pytest.mark.parametrize(
    ("text", "reader"),
    [
        ("y = 0,25", {}),
        ("0,25;1.68", {"column": 1}),
        ("y=0,25", {"pattern": r"y=([\d.]+)"}),
        ("y=1,250", {"pattern": "=(.*)"}),
    ],
)
def test_a_comma_in_doubt_is_named(read, text, reader):
    with pytest.raises(CallFailed, match="decimal comma"):
        read(text, **reader)


def test_a_match_may_have_a_decimal_comma(read):
    assert read("y = 0,25\n", pattern=r"= (\S+)") == [0.25]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("t;y\n0;0,5\n0,1;1,5\n", "y"),
        ("01.02.2020;0,5\r\n02.02.2020;1,5\r\n", 2),
        ("date,flow\n2020-01-01,0.5\n2020-01-02,1.5\n", "flow"),
        ("date,flow\n2020-01-01 12:00,0.5\n2020-01-02 12:00,1.5\n", 2),
        ("stamp flow\n2020-01-01 12:00:00 0.5\n2020-01-02 12:00:00 1.5\n", "flow"),
        ("t,unit,value,note\n0,m,0.5,\n1,m,1.5,ok\n", "value"),
        ("t,y\n0,0.5,\n1,1.5,\n", "y"),
        ("Time [s],Voltage [V]\n0,0.5\n1,1.5\n", "Voltage [V]"),
        ("Time [s] Voltage [V]\n0 0.5\n1 1.5\n", "Voltage [V]"),
        ("  Cell time   Cell voltage\n  0   0.5\n  1   1.5\n", "Cell voltage"),
        ("Cell time\tCell voltage\n0\t0.5\n1\t1.5\n", "Cell voltage"),
        ('site,level\n"Bath, upper",0.5\nYork,1.5\ndone\n', "level"),
        ("site,level\nBath,0.5\nYork,1.5\n", 2),
        ("2 sites are read\nsite level\n---- -----\nBath 0.5\nYork 1.5\n", "level"),
        ("t y z1 z2\n0 0.5 15311.11143942.45\n1 1.5  5311.11 43942.45\n", 2),
    ],
)
def test_other_columns_may_hold_anything(read, text, column):
    assert read(text, times=[0, 1], column=column) == [0.5, 1.5]
    assert read(text, column=column) == [1.5]


@pytest.mark.parametrize(
    ("text", "column", "words"),
    [
        ("0 0.5\n1 1.5\n3 warnings\n", 1, "differ in length or in kind"),
        ("0 15311.11143942.45 0.5 7\n", 3, "not a number"),
        ("site,level\nBath,0.5\nYork,*****\n", "level", "not a number"),
        ("site level\nBath 0.5\nYork *****\n", "level", "not a number"),
        ("site level\nBath 0.5\nYork failed\n", "level", "differ in length or in kind"),
        ("t,y\n0,0.5\n1,\n", "y", "not a number"),
        ("iteration 12 residual 0.001\n", 2, "no line of numbers"),
    ],
)
def test_a_last_row_in_doubt_is_refused(read, text, column, words):
    with pytest.raises(CallFailed, match=words):
        read(text, column=column)


@given(st.lists(st.text("ab1", max_size=3), max_size=60), st.sampled_from([r"^a.*", r"b\n1", r"(?<=a)1", r"\A.", "1$"]))
def test_a_search_in_pieces_finds_what_one_of_the_whole_text_does(tmp_path_factory, lines, pattern):
    path, text = tmp_path_factory.getbasetemp() / "pieces", "\n".join(lines)
    path.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output_file, "LONGEST", 4)
        assert [match[0] for match in OutputFile(path, "").matches(pattern)] == re.findall(pattern, text, re.M)


@pytest.mark.parametrize("reader", [Reader(), Reader(pattern=r"^(\d\S+)"), Reader(column=1)])
def test_a_long_log_is_never_held_whole(tmp_path, monkeypatch, reader):
    monkeypatch.setattr(output_file, "LONGEST", 2**12)
    size = (tmp_path / "out").write_text("iteration 12 residual 0.001\n" * 50_000 + "2.5\n")
    tracemalloc.start()
    try:
        assert read_outputs(("y",), {"y": reader}, lambda _: OutputFile(tmp_path / "out", "out"), None) == [2.5]
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("reader", [{}, {"column": 1}])
def test_a_line_past_the_limit_is_refused(read, monkeypatch, reader):
    monkeypatch.setattr(output_file, "LONGEST", 8)
    with pytest.raises(CallFailed, match="over the limit"):
        read("1" * 100, **reader)
