"""A journal's values are served only while the files that a Python model read are as they were."""

import os
import shutil
import sqlite3
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from lpigd_dist.api import fit
from lpigd_dist.rounds import open_rounds
from lpigd_dist.workers.protocol import RunSettings
from tests.oracles.asking import build, calls, write

HEAD = "import importlib, sqlite3, subprocess, sys\nfrom pathlib import Path\nimport numpy as np\n"
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
X = np.arange(6.0)[:, None]


def tables(folder, last):
    """Only the last row's entry differs, which the spot-check does not come to."""
    entries = [1, 1, 1, 1, 1, last]
    write(folder, {"data/area.txt": "\n".join(map(str, entries)), "area_2.py": f"AREA = {entries}"})
    with closing(sqlite3.connect(folder / "area.db")) as database, database:
        database.execute(f"PRAGMA user_version = {last}")
    for file in "data/area.txt", "area_2.py", "area.db":
        os.utime(folder / file, (last, last))


def ask(folder, on="inline"):
    """The values, and how many came from the journal."""
    oracle = build(folder, simulate="m.py:f")
    with open_rounds(oracle, RunSettings(on=(on,), workers=1), out=folder / "out") as rounds:
        values = [rounds.answer(calls(x=x)).values[:, 0].tolist() for x in (X[:1], X[1:3], X[3:])]
        return values[-1][-1], rounds.replayed_calls


@pytest.mark.parametrize(
    "model",
    [
        "A = np.loadtxt('data/area.txt')\ndef f(x, t): return A[int(x[0])]",
        "def f(x, t): return np.loadtxt(Path(__file__).parent / 'data' / ('ar' + 'ea.txt'))[-1] if x[0] == 5 else 1",
        "A = importlib.import_module(f'area_{1 + 1}').AREA\ndel sys.modules[f'area_{1 + 1}']\n"
        "def f(x, t): return A[int(x[0])]",
        "A = sqlite3.connect('ar' + 'ea.db').execute('PRAGMA user_version').fetchone()\n"
        "def f(x, t): return A[0] ** (x[0] == 5)",
        pytest.param(
            "import polars\nA = polars.read_csv(Path('data') / 'area.txt', has_header=False)\n"
            "def f(x, t): return A[int(x[0]), 0]",
            marks=ON_LINUX,
        ),
        pytest.param(
            "def f(x, t): return float(subprocess.check_output(['cat', 'data/area.txt']).split()[int(x[0])])",
            marks=ON_LINUX,
        ),
    ],
)
def test_a_corrected_table_counts_as_a_new_model_also_after_a_move(tmp_path, model):
    folder = write(tmp_path / "job", {"m.py": HEAD + model})
    tables(folder, 20)
    assert ask(folder) == (20, 0)
    folder = shutil.move(folder, tmp_path / "moved")
    assert ask(folder) == (20, 6)
    tables(folder, 30)
    assert ask(folder) == (30, 0)
    assert ask(folder) == (30, 6)


def test_the_news_comes_from_a_worker_process_too(tmp_path):
    write(tmp_path, {"m.py": HEAD + "A = np.loadtxt('data/area.txt')\ndef f(x, t): return A[int(x[0])]"})
    tables(tmp_path, 20)
    ask(tmp_path, "local")
    tables(tmp_path, 30)
    assert ask(tmp_path) == (30, 0)


@pytest.mark.parametrize(
    "model",
    [
        "def f(x, t): Path('state').write_text(Path('state').read_text() + '.'); return 1",
        "def f(x, t): Path('state').read_text(); subprocess.run('echo >> state; sleep 0.02', shell=True); return 1",
        "def f(x, t): subprocess.run('sleep 0.02; date +%N > state', shell=True); Path('state').read_text(); return 1",
        "def plot(): open('state', 'w')\ndef f(x, t): return 1",
    ],
)
def test_a_file_that_the_model_writes_or_merely_names_is_no_part_of_it(tmp_path, model):
    write(tmp_path, {"m.py": HEAD + model, "state": ""})
    os.utime(tmp_path / "state", (0, 0))
    ask(tmp_path)
    write(tmp_path, {"state": "other"})
    assert ask(tmp_path) == (1, 6)


def test_a_state_that_is_saved_on_exit_is_no_part_of_the_model_but_a_table_is(tmp_path, monkeypatch):
    model = """
class Solver:
    def __enter__(self): self.runs, self.area = Path("state").read_text(), np.loadtxt("data/area.txt")
    def __exit__(self, *_): Path("state").write_text(self.runs + ".")
    def __call__(self, x, theta): return theta[0] * self.area[int(x[0])]
"""
    monkeypatch.chdir(write(tmp_path, {"m.py": HEAD + model, "state": ""}))
    os.utime("state", (0, 0))
    tables(tmp_path, 20)

    def run():
        return fit("m.py:Solver", X, [2.1, 1.9, 2, 2.1, 1.9, 60], [1.0], on="inline", out="out")

    run()
    assert not [warning for warning in run().warnings if "changed" in warning]
    tables(tmp_path, 30)
    result = run()
    assert any("it reads data/area.txt" in warning for warning in result.warnings)
    assert result.theta == pytest.approx(2, abs=1e-3)


def test_a_table_that_is_edited_during_a_fit_is_named(tmp_path, monkeypatch):
    model = "A = np.loadtxt('data/area.txt')\ndef f(x, t): return t[0] * A[int(x[0])]"
    monkeypatch.chdir(write(tmp_path, {"m.py": HEAD + model}))
    tables(tmp_path, 20)

    def edit(_):
        if "30" not in (tmp_path / "data/area.txt").read_text():
            time.sleep(0.02)
            write(tmp_path, {"data/area.txt": "1 1 1 1 1 30"})
            time.sleep(0.05)

    result = fit("m.py:f", X, [2.1, 1.9, 2, 2.1, 1.9, 60], [1.0], on="inline", out="out", callback=edit)
    assert any("data/area.txt, which changed during this run" in warning for warning in result.warnings)
