"""Two real workers in one folder: which uses of a file stop a round, and which do not."""

import contextlib

import numpy as np
import pytest

from lpigd_dist.api import fit, make_job
from lpigd_dist.check import check_job
from lpigd_dist.errors import OracleError
from lpigd_dist.workers.local import LocalBackend
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.scheduler import Observer, Scheduler
from tests.oracles.asking import build, calls, write

MODEL = """
import ctypes, fcntl, os, subprocess, tempfile, time
from pathlib import Path
libc = ctypes.CDLL(None)

def solve():
    time.sleep(0.03)

def sh(script, **options):
    return subprocess.run(script, shell=True, **({"stdout": subprocess.PIPE} | options)).stdout

def read_back(x, name="deck"):
    Path(name).write_text(str(x)); solve()
    return float(Path(name).read_text())

def renamed(x):
    Path(f"deck.{os.getpid()}").write_text(str(x)); os.replace(f"deck.{os.getpid()}", "deck"); solve()
    return float(Path("deck").read_text())

def program_reads(x):
    Path("deck").write_text(str(x))
    return float(sh("sleep 0.03; cat deck"))

def program_writes(x):
    sh(f"echo {x} > out; sleep 0.03")
    return float(Path("out").read_text())

def compiled_reads(x):
    Path("deck").write_text(str(x)); solve()
    text, descriptor = ctypes.create_string_buffer(99), libc.open(b"deck", 0)
    libc.read(descriptor, text, 99); libc.close(descriptor)
    return float(text.value)

def logs(x):
    with open("log", "a") as log:
        print(x, file=log)
    Path("last_call").write_text(str(x)); solve()
    return x

def redirects(x):
    with open("log", "w") as log:
        sh("echo solving; sleep 0.03", stdout=log)
    return x

def own_folder(x):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return read_back(x, f"{folder}/deck")

def own_file(x):
    with tempfile.NamedTemporaryFile("w") as deck, tempfile.TemporaryFile() as prints:
        print(x, file=deck, flush=True)
        sh("sleep 0.03", stdout=prints)
        return float(sh(f"cat {deck.name}"))

def locks(x):
    with open("turn", "a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        return read_back(x)

def caches(x):
    if not Path("mesh").exists():
        solve(); Path("mesh").write_text("1")
    solve(); Path("mesh").read_text()
    return x

def starts_warm(x):
    if Path("last").exists():
        Path("last").read_text()
    solve(); Path("last").write_text(str(x))
    return x

def simulate(x, theta):
    return globals()[Path("use").read_text()](x[0])
"""
X = np.arange(8.0)[:, None]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("job"), {"m.py": MODEL})
    with contextlib.closing(LocalBackend(build(folder, simulate="m.py:simulate"), RunSettings(workers=2))) as backend:
        yield folder, backend


class Kept(Observer):
    def settled(self, indices, calls, replies):
        assert replies.values.tolist() == calls.x.tolist()


def run(workers, use):
    folder, backend = workers
    write(folder, {"use": use})
    while len(backend.workers()) < 2:
        backend.wait(1)
    return Scheduler(backend, 1, duplicates=False).run(calls(x=X), Kept())


@pytest.mark.parametrize("use", ["logs", "redirects", "own_folder", "own_file", "locks", "caches", "starts_warm"])
def test_a_harmless_use_of_a_file_goes_on(workers, use):
    assert run(workers, use).values.tolist() == X.tolist()


@pytest.mark.parametrize("use", ["read_back", "renamed", "program_reads", "program_writes", "compiled_reads"])
def test_a_shared_file_stops_the_round_before_a_wrong_value_is_kept(workers, use):
    with pytest.raises(OracleError, match=r"disturb each other.*/(deck|out)\."):
        run(workers, use)
    with pytest.raises(OracleError):  # also in a worker that has seen the file before
        run(workers, use)


def test_one_worker_may_use_any_file(tmp_path):
    with build(write(tmp_path, {"m.py": MODEL, "use": "read_back"}), simulate="m.py:simulate").open() as evaluate:
        assert evaluate(calls(x=X[:2])).values.tolist() == [[0], [1]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deck", "deck.$$"])
def test_check_finds_a_race_in_a_file_that_python_never_opens(tmp_path, monkeypatch, name):
    script = f"echo {{theta[0] * x[0]}} > {name}.$$; mv {name}.$$ {name}; sleep 0.2; cat {name}"
    model = f"import subprocess\ndef f(x, theta): return float(subprocess.check_output(f'{script}', shell=True))"
    monkeypatch.chdir(write(tmp_path, {"m.py": model}))
    job = make_job("simulate", "m.py:f", X + 1, X[:, 0], [1.0], {"workers": 2})
    with pytest.raises(OracleError, match="side by side") if name == "deck" else contextlib.nullcontext():
        assert check_job(job).repeatable


@pytest.mark.slow
def test_a_fit_stops_and_then_goes_on_with_one_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"m.py": f"{MODEL}\ndef f(x, theta): return read_back(theta[0] * x[0] ** 2)"}))
    x = np.arange(1.0, 30)
    y = 3 * x**2 + (-1) ** x
    stopped = fit("m.py:f", x, y, [1.0], workers=2, out="out")
    assert (stopped.status, "/deck." in stopped.message) == ("stalled", True)
    assert fit("m.py:f", x, y, [1.0], workers=1, out="out").theta == pytest.approx(y @ x**2 / (x**4).sum(), abs=1e-4)
