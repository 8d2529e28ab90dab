import json

import typer
from typer.testing import CliRunner

from lpigd_dist.cli.theory import theory


def printed(*arguments):
    app = typer.Typer()
    app.command()(theory)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_small_inputs_get_the_exact_eigenvalue_and_a_warning():
    text = printed("--d", "2", "--eta", "4")
    assert all(word in text for word in ("exact eigenvalue", "SVRG", "Outside the proven range: d = 2"))


def test_sizes_that_overflow_are_printed_as_powers():
    text = printed("--d", "19", "--eta", "20", "--n", "1e9")
    assert "10^(" in text
    assert "within the proven range" in text


def test_json_holds_null_for_what_is_undefined():
    found = json.loads(printed("--eta", "1", "--epsilon", "1000", "--json"))
    assert found["rebuilt"]["log_h"] is found["rebuilt"]["log_bound"] is None
