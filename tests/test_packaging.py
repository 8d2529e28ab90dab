"""What a user installs works outside the checkout. The git URL installs the last commit, not the working tree."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),  # an install of every dependency, from the package index
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
]


def output_of(*command, folder=None):
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-4000:]
    return ended.stdout


def new_environment(folder):
    output_of(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output_of(new_environment(folder / "builder") / "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_package_and_the_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    tracked = set(output_of("git", "ls-files", "lpigd_dist", folder=ROOT).splitlines())
    assert "lpigd_dist/py.typed" in tracked
    assert tracked <= names
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"lpigd_dist"}
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_demo_groups_a_sample_a_server_and_ray(source, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONPATH", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    programs = new_environment(tmp_path / "environment")
    package = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    output_of(programs / "pip", "install", "--no-compile", package)
    imported = output_of(programs / "python", "-c", "import lpigd_dist; print(lpigd_dist.__file__)")
    assert imported.startswith(f"{programs.parent}{os.sep}")
    lpigd = programs / "lpigd"

    def fitted(on, out):
        result = output_of(lpigd, "fit", "job/job.toml", "--on", on, "--workers", "2", "--out", out, "--json")
        assert (tmp_path / out / "report.html").exists()
        return json.loads(result)["parameters"]

    assert json.loads(output_of(lpigd, "demo", "--json"))["status"] == "converged"
    output_of(lpigd, "init", "job")
    here = fitted("local", "local")
    assert fitted("ray", "ray") == here
    assert json.loads(output_of(lpigd, "sample", "local", "--json"))["status"] == "converged"
    output_of(lpigd, "init", "grouped", "--oracle", "groups")
    assert json.loads(output_of(lpigd, "fit", "grouped/job.toml", "--json"))["status"] == "converged"
    serve = [lpigd, "serve", "job/job.toml", "--listen", "127.0.0.1:0", "--workers", "2"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert fitted(server.stdout.readline().strip(), "served") == here
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
