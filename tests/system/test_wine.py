"""Whole fits with a Windows Python under Wine. docs/systems.md says how to set one up."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy.optimize import curve_fit

from tests.oracles.asking import write

PYTHON, COMPILER = os.environ.get("LPIGD_WINDOWS_PYTHON"), "x86_64-w64-mingw32-gcc"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (PYTHON and shutil.which(COMPILER)), reason="needs LPIGD_WINDOWS_PYTHON, Wine and MinGW"),
]
ROOT = Path(__file__).parents[2]
WINDOWS, LINUX = ["wine", PYTHON], [sys.executable]

X = np.linspace(0, 4, 200)
Y = 3 * np.exp(-0.7 * X) + 0.02 * np.sin(50 * X)
JOB = """data = {{ file = "data.csv", inputs = ["x"], outputs = ["y"] }}
parameters = {{ a = 1.0, b = 0.2 }}
oracle = {{ {oracle} }}"""
# While there is a file `hold`, the worker hangs in its 25th call.
MODEL = """
import itertools, math, os, time
calls = itertools.count(1)
def simulate(x, theta):
    if next(calls) == 25 and os.path.exists("hold"):
        os.rename("hold", "held")
        time.sleep(600)
    with open("tables/scale.txt") as table:
        return float(table.read()) * theta[0] * math.exp(-theta[1] * x[0])
"""


def job(folder, oracle='simulate = "model.py:simulate"'):
    rows = "".join(f"{x},{y}\n" for x, y in zip(X, Y, strict=True))
    files = {"job.toml": JOB.format(oracle=oracle), "data.csv": f"x,y\n{rows}", "model.py": MODEL}
    return write(folder, files | {"tables/scale.txt": "1"})


def start(python, folder, *arguments):
    """Wine gives Python working streams only if they are pipes."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([*python, *arguments], cwd=folder, text=True, errors="replace", **pipes)


def run(python, folder, *arguments):
    with start(python, folder, *arguments) as process:
        out, err = process.communicate()
    assert process.returncode == 0, out + err
    return out


FIT = ("-m", "lpigd_dist", "fit", "job.toml", "--out", "out", "--json")


def fit(python, folder, *options):
    """The result, once it is known to be that of a fit to all rows."""
    result = json.loads(run(python, folder, *FIT, *options))
    best, covariance = curve_fit(lambda x, a, b: a * np.exp(-b * x), X, Y)
    assert result["status"] == "converged" and not any("changed" in each for each in result["warnings"])
    assert (np.abs(list(result["parameters"].values()) - best) < 0.2 * np.sqrt(covariance.diagonal())).all()
    return result


def programs_in(folder):
    """Wine's processes are no children of those that start them, so they are found by their current folder."""
    return [each for each in psutil.process_iter(["cwd"]) if Path(each.info["cwd"] or "/").is_relative_to(folder)]


def assert_all_end(folder):
    deadline = time.monotonic() + 30
    while programs_in(folder) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not [each.cmdline() for each in programs_in(folder)]


def kill(process, folder, word):
    """Kill the process that has this argument, and any launcher of it, but none of its workers."""
    for each in programs_in(folder):
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in each.cmdline():
                each.kill()
    process.kill()


def killed_fit(python, folder):
    (folder / "hold").touch()
    with start(python, folder, *FIT, "--workers", "1") as process:
        while not (folder / "held").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.2)
        assert len(programs_in(folder)) >= 3  # the coordinator, the keeper and the worker
        kill(process, folder, "fit")
    assert_all_end(folder)


@pytest.fixture(scope="module", autouse=True)
def wine_is_running():
    """Wine's own services would otherwise start with a test's folder and pipes, and keep them."""
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(["wine", "cmd"], stdin=subprocess.PIPE, **quiet):
        subprocess.run(["wine", "cmd", "/c", "exit"], **quiet, check=True)
        yield


def test_a_killed_fit_leaves_no_process_and_resumes_on_either_system(tmp_path):
    killed_fit(WINDOWS, first := job(tmp_path / "first θ"))
    copy = shutil.copytree(first, tmp_path / "copy")
    assert fit(WINDOWS, first, "--workers", "2")["replayed_calls"] > 0
    assert fit(LINUX, copy, "--on", "inline")["replayed_calls"] > 0
    (first / "tables/scale.txt").write_text("1.0")
    assert "tables/scale.txt" in run(LINUX, first, *FIT, "--on", "inline")


def test_a_fit_that_was_killed_on_linux_resumes_on_windows(tmp_path):
    killed_fit(LINUX, job(tmp_path))
    assert fit(WINDOWS, tmp_path, "--on", "inline")["replayed_calls"] > 0


def compile_reaction(folder):
    subprocess.run([COMPILER, Path(__file__).with_name("reaction.c"), "-o", folder / "reaction.exe"], check=True)


def test_fits_on_both_systems_use_a_windows_server_whose_oracle_is_an_executable(tmp_path):
    compile_reaction(job(tmp_path, 'command = ["./reaction", "{{x}}", "{{a}}", "{{b}}"]'))
    serve = "-m", "lpigd_dist", "serve", "job.toml", "--listen", "127.0.0.1:0", "--workers", "2"
    with start(WINDOWS, tmp_path, *serve) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("grpc://127.0.0.1:"), server.stderr.read()
            assert fit(LINUX, tmp_path, "--on", url)["oracle_calls"] > 0
            assert fit(WINDOWS, tmp_path, "--on", url, "--fresh")["oracle_calls"] > 0
        finally:
            kill(server, tmp_path, "serve")
    assert_all_end(tmp_path)


CALLS = """
from pathlib import Path
from lpigd_dist.workers.local import LocalBackend
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.scheduler import Scheduler
from tests.oracles.asking import build, calls
oracle = build(Path.cwd(), command=["./reaction", "{{x}}", "{{a}}", "{{b}}"], scratch="scratch", timeout=5)
backend = LocalBackend(oracle, RunSettings(workers=1))
for x in -2, -1:
    print(Scheduler(backend, 1, timeout=5).run(calls([[x]])).failures[0])
print("done", flush=True)
input()
backend.close()
"""


def test_an_executable_that_crashes_or_runs_out_of_time_leaves_its_folder_and_no_process(tmp_path):
    compile_reaction(tmp_path)
    with start(WINDOWS, tmp_path, "-c", CALLS) as process:
        crash, *_, timeout = "".join(iter(lambda: process.stdout.readline() or "done\n", "done\n")).splitlines()
        assert "0xC0000005 (an access violation)" in crash and "timeout" in timeout
        assert_all_end(tmp_path / "scratch")
        assert process.poll() is None
        process.communicate("\n")
    assert list(tmp_path.glob("scratch/lpigd-failed-*/lpigd.overdue"))
    assert not list(tmp_path.glob("scratch/lpigd-call-*"))


FMU = """
from pathlib import Path
from tests.oracles.asking import build, calls, signature
for name in "many.fmu", "once.fmu":
    with build(Path.cwd(), signature("", "y", "k", "t"), fmu=name).open() as evaluate:
        print(*(evaluate(calls([[]], [1], [[[time]]])).values.item() for time in (1, 2)))
"""


def test_an_fmu_runs_also_if_it_allows_one_instance(tmp_path):
    from tests.oracles.test_fmu_standard import DESCRIPTION, REALS, fmpy

    variable = '<ScalarVariable name="{}" valueReference="{}" {}><Real start="0"/></ScalarVariable>'
    reals = "".join(variable.format(name, i, text) for i, (name, text) in enumerate(REALS.items()))
    source, headers = ROOT / "tests/oracles/strict.c", Path(fmpy.__file__).parent / "c-code"
    for name, flags in ("many", ""), ("once", 'canBeInstantiatedOnlyOncePerProcess="true"'):
        options = ["-shared", "-Wl,--export-all-symbols", f"-DONCE={+bool(flags)}", "-I", headers]
        subprocess.run([COMPILER, *options, source, "-o", tmp_path / "m.dll"], check=True)
        with zipfile.ZipFile(tmp_path / f"{name}.fmu", "w") as archive:
            archive.writestr("modelDescription.xml", DESCRIPTION.format(flags=flags, reals=reals))
            archive.write(tmp_path / "m.dll", "binaries/win64/m.dll")
    found = np.array(run(WINDOWS, tmp_path, "-c", FMU).split(), dtype=float)
    np.testing.assert_allclose(found, np.exp([-1, -2, -1, -2]), atol=1e-6)


def test_the_demo_converges(tmp_path):
    assert "times fewer calls" in run(WINDOWS, tmp_path, "-m", "lpigd_dist", "demo")


def test_what_must_hold_on_every_system_holds_on_windows():
    assert "skipped" not in run(WINDOWS, ROOT, "-m", "pytest", "--noconftest", "tests/system/test_system.py")


def test_a_fit_on_ray_says_that_there_is_none(tmp_path):
    with start(WINDOWS, job(tmp_path), *FIT, "--on", "ray") as process:
        assert "Ray is not installed" in process.communicate()[1]
    assert process.returncode == 2


# Without a console, no other process can send the signal.
BREAK = """
import signal
from pathlib import Path
from lpigd_dist.job.load import load_hosted
from lpigd_dist.service.listening import ServeSettings
from lpigd_dist.service.server import serve
hosted = load_hosted(Path("job.toml"), workers=1)
serve(hosted, ServeSettings("127.0.0.1:0"), lambda _: signal.raise_signal(signal.SIGBREAK))
print("drained")
"""


def test_the_signal_of_ctrl_break_drains_a_server(tmp_path):
    assert run(WINDOWS, job(tmp_path), "-c", BREAK).split() == ["drained"]
    assert_all_end(tmp_path)
