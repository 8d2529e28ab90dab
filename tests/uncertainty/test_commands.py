import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lpigd_dist.cli import app
from lpigd_dist.errors import JobError

JOB = """
[data]
file = "data.csv"
inputs = ["x"]
outputs = ["y"]
[oracle]
simulate = "model.py:simulate"
[parameters]
a = 0.5
"<b>" = 1.0
"""


def lpigd(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_a_folder_is_profiled_on_workers_until_its_data_changes(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(JOB)
    Path("model.py").write_text("def simulate(x, theta):\n    return theta[0] + theta[1] * x[0]\n")
    Path("data.csv").write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in zip(line.x, line.y, strict=True)))
    assert lpigd("fit job.toml --on inline --out out").exit_code == 0
    assert lpigd("profile out --on inline --max-calls 5").exit_code == 3
    found = json.loads(lpigd("profile out --workers 1 --parameter <b> --json").stdout)
    assert found == json.loads(Path("out/profile.json").read_text())
    assert (found["status"], list(found["intervals"])) == ("converged", ["<b>"])
    again = json.loads(lpigd("fit job.toml --on inline --out out --json").stdout)
    assert again["oracle_calls"] <= 2 and again["parameters"] == found["parameters"]
    page = Path("out/report.html").read_text()
    assert "Profile likelihoods" in page and "<b>" not in page
    predicted = json.loads(lpigd("predict out data.csv --on inline --where x>0.5 --hidden-rows keep --json").stdout)
    assert predicted["rows"] == 6 and 'class="ribbon wide"' in Path("out/report.html").read_text()
    Path("data.csv").write_text(Path("data.csv").read_text() + "2,5\n")
    with pytest.raises(JobError, match="not the one that was fitted"):
        lpigd("sample out --on inline")


@pytest.mark.slow
def test_the_benchmark_agrees_with_minos_and_emcee(tmp_path):
    pytest.importorskip("iminuit")
    (found,) = json.loads(lpigd(f"bench uncertainty --problem few_rows --steps 200 --json --out {tmp_path}").stdout)[
        "results"
    ]
    assert found["profile"]["judge_miss"] is None and found["profile"]["error"] < 0.05
    assert found["posterior"]["judge_miss"] is None and found["posterior"]["error"] < 0.3
