"""The command as a user runs it: in a process of its own where the streams matter, else through `main`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from lpigd_dist.cli import main
from lpigd_dist.examples import demo, demo_reactor
from lpigd_dist.job.load import load_hosted
from lpigd_dist.service.loopback import loopback_servers

COMMAND = [sys.executable, "-m", "lpigd_dist"]
JOB = """
[data]
file = "data.csv"
inputs = ["time"]
outputs = ["level"]

[oracle]
simulate = "model.py:simulate"

[parameters]
size = 1.0
rate = { start = 0.3, min = 0, max = 5 }
"""
DECAY = "return theta[0] * math.exp(-theta[1] * x[0])"


@dataclass
class Ended:
    status: int
    out: str
    err: str


def write_model(body):
    Path("tank/model.py").write_text(f"import math, pathlib, time\n\ndef simulate(x, theta):\n    {body}\n")


def write_rows(path, seed):
    random = np.random.default_rng(seed)
    times = random.uniform(0, 4, 2000)
    pl.DataFrame({"time": times, "level": 2 * np.exp(-0.7 * times) + random.normal(0, 0.05, 2000)}).write_csv(path)


@pytest.fixture(autouse=True)
def tank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tank").mkdir()
    Path("tank/job.toml").write_text(JOB)
    write_model(DECAY)
    write_rows("tank/data.csv", 0)


@pytest.fixture
def lpigd(monkeypatch, capsys):
    def lpigd(line):
        monkeypatch.setattr(sys, "argv", ["lpigd", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        ended = Ended(stop.value.code, *capsys.readouterr())
        assert "lpigd_dist/" not in ended.err
        return ended

    return lpigd


def test_results_go_to_standard_output_and_the_oracles_prints_to_its_log():
    write_model(f"print('solving'); {DECAY}")
    ended = subprocess.run([*COMMAND, "fit", "tank/job.toml", "--json"], capture_output=True, text=True, check=True)
    result = json.loads(ended.stdout)
    assert result == json.loads(Path("lpigd-out/tank/result.json").read_text())
    assert result["status"] == "converged"
    assert result["parameters"] == pytest.approx({"size": 2, "rate": 0.7}, rel=0.02)
    assert "solving" not in ended.stderr
    assert "solving" in Path("lpigd-out/tank/oracle.log").read_text()


def test_a_budget_ends_with_3_and_the_same_command_goes_on(lpigd):
    needed = json.loads(lpigd("fit tank --on inline --json --out elsewhere").out)["oracle_calls"]
    short = lpigd(f"fit tank --on inline --max-calls {needed - 1}")
    assert (short.status, short.out[:7]) == (3, "budget:")
    resumed = json.loads(lpigd("fit tank --on inline --json").out)
    fresh = json.loads(lpigd("fit tank --on inline --json --fresh").out)
    assert resumed["status"] == "converged"
    assert resumed["replayed_calls"] > 0 == fresh["replayed_calls"]


def test_flags_override_the_job(lpigd):
    first = json.loads(lpigd("fit tank --on inline --json --out first").out)
    warm = json.loads(lpigd("fit tank --on inline --json --out warm --start first/result.json").out)
    exact = json.loads(lpigd("fit tank --on inline --json --nodes all --start first --tolerance 0.01 --seed 1").out)
    assert warm["oracle_calls"] < first["oracle_calls"]
    assert exact["nodes"] == 2000
    assert exact["error_estimate"] <= 0.01


@pytest.mark.parametrize(
    ("old", "new", "flags", "words"),
    [
        ("inputs", "input", "", ["job.toml", "'input'", "Did you mean 'inputs'"]),
        ('"level"', '"levle"', "", ["data.csv", "no column 'levle'", "Did you mean 'level'"]),
        ("model.py:simulate", "model.py:simulat", "", ["simulat"]),
        ("model.py", "nowhere.py", "", ["nowhere.py"]),
        ("", "", "--tolerance -1", ["tolerance", "greater than 0"]),
        ("", "", "--start nowhere", ["nowhere"]),
        ("", "", "--out tank/data.csv", ["data.csv"]),
        ("", "", "--wokers 2", ["--workers"]),
    ],
)
def test_bad_input_ends_with_2(lpigd, old, new, flags, words):
    Path("tank/job.toml").write_text(JOB.replace(old, new))
    ended = lpigd(f"fit tank/job.toml --on inline {flags}")
    assert (ended.status, ended.out) == (2, "")
    assert [word for word in words if word not in ended.err] == []
    assert "Traceback" not in ended.err


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("raise RuntimeError('no mesh')", ["Traceback", "model.py", "RuntimeError: no mesh"]),
        ("return [1.0, 2.0]", ["shape"]),
        ("return math.nan", ["finite"]),
    ],
)
def test_a_failed_oracle_ends_with_1_and_what_reproduces_it(lpigd, body, words):
    write_model(body)
    ended = lpigd("fit tank --workers 1")
    assert (ended.status, ended.out) == (1, "")
    assert [word for word in [*words, "x: time = ", "theta: size = 1"] if word not in ended.err] == []


def test_ctrl_c_ends_with_130():
    write_model("pathlib.Path('called').touch(); time.sleep(600)")
    with subprocess.Popen([*COMMAND, "fit", "tank"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as fit:
        while not Path("tank/called").exists() and fit.poll() is None:
            time.sleep(0.05)
        fit.send_signal(signal.SIGINT)
        out, err = fit.communicate()
    assert (fit.returncode, out[:12]) == (130, "interrupted:")
    assert "Traceback" not in err


def test_predict_gives_the_model_and_its_errors_on_held_out_rows(lpigd):
    size, rate = json.loads(lpigd("fit tank --on inline --json --out out").out)["parameters"].values()
    write_rows("held.csv", 1)
    held = pl.read_csv("held.csv")
    exact = size * np.exp(-rate * held["time"].to_numpy())
    figures = json.loads(lpigd("predict out held.csv --on inline --json").out)
    assert figures["rmse"]["level"] == pytest.approx(np.sqrt(np.mean((held["level"].to_numpy() - exact) ** 2)), 0.01)
    assert figures["oracle_calls"] < 150
    assert pl.read_csv("out/predicted.csv")["level_fitted"].to_numpy() == pytest.approx(exact, abs=0.005)

    held.select("time").write_parquet("inputs.parquet")
    assert lpigd("predict out inputs.parquet --on inline --out new.parquet").status == 0
    assert pl.read_parquet("new.parquet")["level_fitted"].to_numpy() == pytest.approx(exact, abs=0.005)
    assert lpigd("predict out held.csv --out held.csv").status == 2
    assert pl.read_csv("held.csv").equals(held)


def test_predict_refuses_a_changed_model_unless_the_job_is_named(lpigd):
    lpigd("fit tank --on inline --out out")
    write_model(f"{DECAY} + 1")
    refused = lpigd("predict out tank/data.csv --on inline")
    assert (refused.status, "--job" in refused.err) == (2, True)
    figures = json.loads(lpigd("predict out tank/data.csv --on inline --job tank --json").out)
    assert figures["bias"]["level"] == pytest.approx(-1, abs=0.01)


def test_no_file_of_the_folder_has_a_secret_from_env_and_predict_still_gets_it(lpigd):
    solver = "awk -v t={{time}} -v a={{size}} -v k={{rate}} 'BEGIN { printf \\\"%.17g\\\", a * exp(-k * t) }'"
    oracle = f'command = ["sh", "-c", "test -n \\"$PASSWORD\\" && {solver}"]\nenv = {{ PASSWORD = "s3cret" }}'
    job = JOB.replace('simulate = "model.py:simulate"', oracle)
    Path("tank/job.toml").write_text(job)
    rmse = json.loads(lpigd("fit tank --on inline --json --out out").out)["rmse"]
    predict = "predict out tank/data.csv --on inline --json"
    assert json.loads(lpigd(predict).out)["rmse"] == pytest.approx(rmse, rel=0.01)
    assert [file for file in Path("out").rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()] == []
    for old, new in (("[data]", '[data]\ndecimal = ","'), ("s3cret", "other")):
        Path("tank/job.toml").write_text(job.replace(old, new))
        refused = lpigd(predict)
        assert (refused.status, "--job" in refused.err) == (2, True)


def test_predict_reads_a_job_json_of_format_1(lpigd):
    lpigd("fit tank --on inline --out out")
    fingerprint, path = load_hosted("tank").oracle.fingerprint(), Path("tank/job.toml").absolute()
    path.unlink()
    Path("out/job.json").write_text(
        json.dumps({"format": 1, "path": str(path), "text": JOB, "fingerprint": fingerprint})
    )
    assert lpigd("predict out tank/data.csv --on inline").status == 0


def test_predict_logs_the_oracles_prints_and_resumes_after_a_failure(lpigd):
    Path("tank/calls").touch()
    write_model(f"""print("chatter")
    with open("calls", "a") as calls:
        calls.write(".")
        assert not (calls.tell() > 50 and pathlib.Path("no-licence").exists())
    {DECAY}""")
    lpigd("fit tank --on inline --out out")
    Path("tank/calls").write_text("")
    Path("tank/no-licence").touch()
    failed = lpigd("predict out tank/data.csv --on inline --accuracy 0 --no-bands")
    assert (failed.status, "predicting tank" in failed.err, "chatter" in failed.err) == (1, True, False)
    assert "chatter" in Path("out/predicted.journal/oracle.log").read_text()
    Path("tank/no-licence").unlink()
    again = "predict out tank/data.csv --on inline --accuracy 0 --no-bands --json"
    assert json.loads(lpigd(again).out)["oracle_calls"] <= 2000 - 50 + 2  # two are the spot-check
    assert json.loads(lpigd(again).out)["oracle_calls"] <= 2
    assert json.loads(lpigd(f"{again} --fresh").out)["oracle_calls"] == 2000


def test_a_job_in_a_folder_whose_name_is_not_utf8_gets_its_report():
    shutil.copytree("tank", name := os.fsdecode(b"pr\xfcf"))
    subprocess.run([*COMMAND, "fit", name, "--on", "inline", "--out", "out"], check=True, capture_output=True)
    assert "<h1>Converged" in Path("out/report.html").read_text()


def test_report_writes_the_page_again(lpigd):
    lpigd("fit tank --on inline --out out")
    Path("out/report.html").unlink()
    assert "converged" in Path(lpigd("report out").out.strip()).read_text().lower()
    assert lpigd("report tank").status == lpigd("predict tank tank/data.csv").status == 2


def test_the_demo_recovers_its_constants_with_a_sliver_of_the_calls(lpigd):
    ended = lpigd("demo --on inline --json")
    assert "fitting demo:" in ended.err
    result = json.loads(ended.out)
    assert (ended.status, result["rows"]) == (0, 100_000)
    assert all(abs(result["parameters"][name] - true) < 4 * result["stderr"][name] for name, true in demo.TRUTH.items())
    assert result["oracle_calls"] < 10_000
    assert f"{result['oracle_calls']:,} calls" in ended.err
    assert "on all rows" in ended.err


def test_the_demos_rows_come_from_the_simulator_that_it_fits():
    x, theta = demo.measurements(200)[0], np.array(list(demo.TRUTH.values()))
    solved = [demo_reactor.simulate(row, theta) for row in x]
    assert demo_reactor.simulate_many(x, theta) == pytest.approx(solved, abs=demo.NOISE / 1000)


def test_version(lpigd):
    assert lpigd("--version").out == f"lpigd {version('lpigd-dist')}\n"


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "lpigd_dist", "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "typer" in loaded
    assert not {"numpy", "pydantic", "rich", "polars", "ray", "grpc"} & loaded


def test_a_job_of_data_alone_is_fitted_and_predicted_on_a_server(lpigd):
    Path("tank/client.toml").write_text(JOB.partition("[oracle]")[0])
    with loopback_servers(load_hosted("tank").oracle, workers=[1]) as (server,):
        there = json.loads(lpigd(f"fit tank/client.toml --on {server.url} --json").out)
        predicted = json.loads(lpigd(f"predict lpigd-out/client tank/data.csv --on {server.url} --json").out)
    assert there["parameters"] == pytest.approx({"size": 2, "rate": 0.7}, rel=0.02)
    assert predicted["rmse"] == pytest.approx(there["rmse"], rel=0.01)
