import re
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from lpigd_dist.errors import JobError
from lpigd_dist.oracles import scratch
from lpigd_dist.oracles.printed_numbers import number
from lpigd_dist.oracles.templates import parse_text
from tests.oracles.asking import ask, build, calls, failure, ship, signature, values, write

TRAJECTORY = signature(along="t u")
ROWS = [[[0, 1], [1, 2], [3, 4]]]


@pytest.fixture
def script(tmp_path):
    """An oracle that runs some lines of shell."""

    def make(body, *arguments, names=None, extra=(), **table):
        folder = write(tmp_path / "job", {"run": f"#!/bin/sh\n{body}\n", **dict(extra)})
        return build(folder, names, command=["./run", *arguments], scratch=str(tmp_path / "scratch"), **table)

    return make


@pytest.fixture
def printing(script):
    return lambda text, **table: script("cat text", extra={"text": text}, files=["text"], **table)


def kept(failed):
    return Path(re.search(r"Its folder is kept: (.*)", failed.message)[1])


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_survives_a_template_and_a_printout(value):
    assert number(parse_text("{{a}}", signature(), "").render({"a": value})[0]) == value


@given(st.floats(1e-9, 1e9), st.sampled_from([1, -1]))
def test_a_fixed_width_field_has_its_width_and_the_reported_rounding(size, sign):
    (text,) = parse_text("{{a:10.4e}}", signature(), "").render({"a": sign * size})
    assert (len(text), float(text)) == (10, float(format(sign * size, ".4e")))


@pytest.mark.parametrize(
    ("text", "value"),
    [("1.0D+03", 1e3), ("-.5d-1", -0.05), ("1.0+100", 1e100), ("2.", 2), ("1_0", None), ("****", None), ("1-2", None)],
)
def test_fortrans_numbers_are_numbers(text, value):
    assert number(text) == value


def test_outputs_are_the_numbers_on_the_last_line(printing):
    assert values(printing("step 1\nu2 = 1.5D0, v: -2\r\n\n", names=signature(outputs="u v"))) == [[1.5, -2]]


def test_arguments_templates_env_and_support_files_reach_the_command(script, tmp_path):
    oracle = script(
        'echo "$1" $(cat sub/deck) "$GAIN" $(cat mesh/m big given)',
        "{{x}}",
        "given",
        names=signature(outputs="o1 o2 o3 o4 o5 o6"),
        extra={"deck.in": "{{ a }}", "mesh/m": "7\n", "big": "8\n", "given": "9\n"},
        templates={"sub/deck": "deck.in"},
        env={"GAIN": "{{b}}"},
        files=["mesh"],
        links=["big"],
    )
    assert values(oracle) == [[2, 3, 5, 7, 8, 9]]
    assert values(oracle, ship(oracle, tmp_path / "node")) == [[2, 3, 5, 7, 8, 9]]
    assert not list((tmp_path / "scratch").iterdir())


def test_a_categorys_text_stays_text(script, tmp_path):
    label = "a b; touch made $(touch made) {{a}} \\1 'é\""
    names, extra = signature(x=("other", label)), {"deck.in": "{{x}}"}
    oracle = script('printf %s "$1" > seen; exit 1', "{{x}}", names=names, extra=extra, templates={"deck": "deck.in"})
    folder = kept(failure(oracle, x=[[1]]))
    assert (folder / "seen").read_text() == (folder / "deck").read_text() == label
    assert not list(tmp_path.rglob("made"))


def test_a_templates_other_bytes_are_left_alone(script, tmp_path):
    (write(tmp_path / "job", {"run": ""}) / "deck.in").write_bytes(b"\xb0C {{1, 2}}\r\n{{{a:6.2f}}}{{b:3d}}\r\n")
    oracle = script("exit 1", templates={"deck": "deck.in"})
    assert (kept(failure(oracle)) / "deck").read_bytes() == b"\xb0C {{1, 2}}\r\n{  3.00}  5\r\n"
    assert oracle.formats == {"a": ".2f", "b": ".0f"}


def test_a_template_may_be_the_program(tmp_path):
    write(tmp_path, {"run.in": "#!/bin/sh\necho {{a}}"})
    assert values(build(tmp_path, command=["./run"], templates={"run": "run.in"})) == [[3]]


def test_a_number_too_wide_for_its_field_fails_the_call(script):
    assert "does not fit" in failure(script("echo 1", "{{a:5.2f}}"), theta=[1234, 0]).message


def test_a_pattern_takes_its_last_match(script):
    read = {"v": {"file": "out", "pattern": r"^P = (\S+)"}}
    oracle = script(r"printf 'P = 1\nP = 2D1\nend\n' > out; echo 4", names=signature(outputs="u v"), read=read)
    assert values(oracle) == [[4, 20]]


def test_an_old_output_beside_the_job_is_never_read(script):
    oracle = script("true", "out", extra={"out": "1"}, files=["*"], read={"y": {"file": "out"}})
    assert "Cannot read the command's output file out" in failure(oracle).message


def test_a_command_cannot_spoil_the_jobs_files_or_see_the_token(script, tmp_path, monkeypatch):
    monkeypatch.setenv("LPIGD_TOKEN", "1")
    oracle = script("cat state; echo 2 > state; echo $LPIGD_TOKEN", extra={"state": "7\n"}, files=["state"])
    assert values(oracle) == values(oracle) == [[7]]


@pytest.mark.parametrize(
    ("body", "table", "kind", "words"),
    [
        ("seq 100 >&2; echo 1; exit 4", {}, "error", "status 4.\nThe end of its error output:\n  81\n"),
        ("kill -SEGV $$", {}, "error", "signal 11"),
        ("echo DIVERGED; echo 1", {"fail_pattern": "DIVERGED"}, "error", "'DIVERGED'"),
        ("echo DIVERGED >&2; echo 1", {"fail_pattern": "^DIV"}, "error", "'DIV'"),
        ("echo NaN", {}, "invalid", "NaN for 'y'"),
        ("echo 1 2", {}, "invalid", "has 2 numbers, but the job needs 1"),
        ("true", {}, "invalid", "has 0 numbers"),
        ("echo 'P = ****'", {"read": {"y": {"pattern": r"P = (\S+)"}}}, "invalid", "'****', which is not a number"),
        ("echo 1", {"read": {"y": {"pattern": r"P = (\S+)"}}}, "invalid", "matches nothing"),
    ],
)
def test_a_failed_call_says_why_and_keeps_its_folder(script, body, table, kind, words):
    failed = failure(script(body, **table))
    assert failed.kind == kind
    assert words in failed.message
    assert (kept(failed) / "lpigd.stderr").exists()


def test_a_retry_exit_code_is_busy_and_keeps_nothing(script, tmp_path):
    assert failure(script("exit 75", retry_exit_codes=[75])).kind == "busy"
    assert not list((tmp_path / "scratch").iterdir())


def test_a_solver_rebuilt_during_a_fit_gives_no_more_values(script, tmp_path):
    with script("echo 1").open() as evaluate:
        assert not evaluate(calls()).failures
        write(tmp_path / "job", {"run": "#!/bin/sh\necho 22"})
        assert "changed while it was in use" in evaluate(calls()).failures[0].message


def test_a_line_with_a_signal_is_written_for_each_row(script):
    deck = "n {{t.count}} to {{t.last:d}}\n{{t}},{{u}}"
    oracle = script("exit 1", names=TRAJECTORY, extra={"in": deck}, templates={"deck": "in"})
    assert (kept(failure(oracle, along=ROWS)) / "deck").read_text() == "n 3 to 3\n0.0,1.0\n1.0,2.0\n3.0,4.0\n"
    assert values(script('printf "%s\\n" "$@"', "{{u}}", names=TRAJECTORY), along=ROWS) == [[1], [2], [4]]


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ('title\n"t","y"\n0,10\n1,20\n3,40\n', {"column": "y"}),
        ("# t y\n 0 1D1\n\n 1 2D1\n 3 4D1\ndone\n", {"column": 2}),
        ("t y\n0 10\n2 30\n2.999999 40\n", {"column": "y", "along": "t"}),
        ("y=10\ny=20\ny=40\n", {"pattern": r"y=(\S+)"}),
    ],
)
def test_a_trajectory_is_a_column(printing, text, read):
    assert values(printing(text, names=TRAJECTORY, read={"y": read}), along=ROWS) == [[10], [20], [40]]


@pytest.mark.parametrize(
    ("text", "read", "words"),
    [
        ("0 10\n1 20\n", {"column": 2}, "2 values in standard output for a trajectory of 3"),
        ("0 10\n2 30\n", {"column": 2, "along": 1}, "stop early"),
        ("0 10\n1 ****\n3 40\n", {"column": 2, "along": 1}, "not a number"),
        ("0 10\n1.0E+00-2.0E+01\n3 40\n", {"column": 2, "along": 1}, "not a number"),
        ("0 10\n4 20\n3 40\n", {"column": 2, "along": 1}, "rising order"),
        ("0 10\n1 20\n3 40\n", {"column": 3}, "no column 3"),
        ("t v\n0 10\n1 20\n3 40\n", {"column": "y"}, "No header"),
    ],
)
def test_a_spoilt_table_is_never_misread(printing, text, read, words):
    assert words in failure(printing(text, names=TRAJECTORY, read={"y": read}), along=ROWS).message


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"command": "./run case.in"}, "in a list"),
        ({"command": []}, "in a list"),
        ({"command": ["./absent"]}, "no file"),
        ({"command": ["./plain"]}, "not executable"),
        ({"command": ["no-such-program-here"]}, "not a program on"),
        ({"command": ["echo", "{{aa}}"]}, "Did you mean 'a'"),
        ({"command": ["echo", "{{a:,.2f}}"]}, "not a format"),
        ({"command": ["echo", "{{a:.2f}}", "{{a:.3e}}"]}, "two values"),
        ({"templates": {"deck": "plain"}}, "plain, line 2"),
        ({"templates": {"../deck": "plain"}}, "call's own folder"),
        ({"templates": {"deck": "absent"}}, "cannot read"),
        ({"files": ["absent*"]}, "nothing matches"),
        ({"read": {"z": {}}}, "not an output"),
        ({"read": {"y": {"file": "/out"}}}, "call's own folder"),
        ({"read": {"y": {"pattern": "("}}}, "not a regular expression"),
        ({"read": {"y": {"pattern": "(a)(b)"}}}, "one group"),
        ({"read": {"y": {"column": 0}}}, "counts from 1"),
        ({"scratch": "$NO_SUCH_VARIABLE/x"}, "not set"),
        ({"vectorized": True}, "goes with simulate or gradient"),
        ({"fmu": "a.fmu"}, "not command and fmu"),
    ],
)
def test_a_mistake_in_the_table_is_named(tmp_path, table, words):
    with pytest.raises((JobError, ValidationError), match=words):
        ask(build(write(tmp_path, {"plain": "\n{{c}}"}), **({"command": ["true"]} | table)))


def test_sweeping_keeps_live_and_timed_out_calls_only(tmp_path):
    with scratch.call_folder(tmp_path, timeout=0.001) as live:
        while not list(live.iterdir()):
            time.sleep(0.001)
        subprocess.run(["cp", "-r", live, f"{live}-timed-out"], check=True)
        write(Path(f"{live}-cancelled"), {"deck": ""})
        scratch.sweep(tmp_path)
        assert live.exists()
    assert [path.name[:13] for path in tmp_path.iterdir()] == ["lpigd-failed-"]


@pytest.mark.parametrize(
    ("text", "command", "words"),
    [
        (b"#!/bin/sh\r\necho 1\r\n", ["./run.sh"], "run.sh has Windows line ends"),
        (b"#!/usr/bin/env sh\r\necho 1\r\n", ["./run.sh"], "run.sh has Windows line ends"),
        (b"if true; then\r\necho 1\r\nfi\r\n", ["sh", "run.sh"], "run.sh has Windows line ends"),
        (b"#!/no/such/shell\necho 1\n", ["./run.sh"], "interpreter in its line '#!/no/such/shell'"),
    ],
)
def test_a_script_that_cannot_start_says_why(tmp_path, text, command, words):
    (write(tmp_path, {"run.sh": "#!"}) / "run.sh").write_bytes(text)
    assert words in failure(build(tmp_path, command=command, scratch="scratch")).message
