"""A worker that is stopped in a call gives back what it holds, and leaves nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from lpigd_dist.workers.local import LocalBackend
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.scheduler import Scheduler
from tests.oracles.asking import build, calls, write

LICENSED = """
import ctypes, multiprocessing, os, signal, time
def note(word):
    with open("log", "a") as log:
        print(word, file=log)
def swallowing():
    try:
        time.sleep(60)
    except BaseException:
        pass
def compiled():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # or the signal would cut this sleep short
    ctypes.CDLL(None).sleep(60)
def forking():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    time.sleep(0.1)
    child.terminate()
    child.join()
    return child.exitcode
class Solver:
    def __enter__(self):
        note("take")
        {entering}
    def __exit__(self, *_):
        note("give")
    def __call__(self, x, theta):
        note("call")
        return {calling} or 1
"""


def licensed(folder, entering="pass", calling="0"):
    oracle = build(write(folder, {"m.py": LICENSED.format(entering=entering, calling=calling)}), simulate="m.py:Solver")
    return contextlib.closing(LocalBackend(oracle, RunSettings(workers=1)))


def notes(folder):
    return (folder / "log").read_text().split() if (folder / "log").exists() else []


def until(condition, wait=time.sleep):
    while not condition():
        wait(0.02)


@pytest.mark.parametrize("calling", ["time.sleep(60)", "swallowing()", "compiled()"])
def test_a_cancelled_worker_returns_its_licence_before_its_replacement_takes_one(tmp_path, calling):
    with licensed(tmp_path, calling=calling) as backend:
        until(backend.workers, backend.wait)
        backend.start("local-1", calls())
        until(lambda: "call" in notes(tmp_path))
        backend.cancel("local-1")
        while not backend.workers():
            assert not backend.wait(0.02)
    assert notes(tmp_path) == ["take", "call", "give", "take", "give"]


def test_a_licence_that_is_being_taken_when_the_fit_ends_is_returned(tmp_path):
    with licensed(tmp_path, entering="time.sleep(0.5)") as backend:
        until(lambda: notes(tmp_path), backend.wait)
    assert notes(tmp_path) == ["take", "give"]


def test_a_models_own_child_ends_by_sigterm_as_usual(tmp_path):
    with licensed(tmp_path, calling="forking()") as backend:
        assert Scheduler(backend, 1).run(calls()).values.tolist() == [[-signal.SIGTERM]]
    assert notes(tmp_path) == ["take", "call", "give"]


@pytest.mark.parametrize("whole_job", [False, True])
def test_sigterm_leaves_no_call_folder(tmp_path, whole_job):
    job = """data = { file = "d.csv", inputs = ["t"], outputs = ["y"] }
parameters = { a = 1 }
oracle = { command = ["./run", "{{a}}"], scratch = "scratch" }"""
    busy = "#!/bin/sh\n(while :; do touch out; sleep 0.01; done) &\nwait"
    write(tmp_path, {"job.toml": job, "run": busy, "d.csv": "t,y\n1,2\n2,3\n3,5\n"})
    command = [sys.executable, "-m", "lpigd_dist", "fit", "job.toml", "--workers", "1"]
    with subprocess.Popen(command, cwd=tmp_path) as fit:
        until(lambda: list(tmp_path.glob("scratch/*/out")) or fit.poll() is not None)
        assert fit.poll() is None
        # A batch system signals every process of the job at once.
        for process in [fit, *(psutil.Process(fit.pid).children(recursive=True) if whole_job else ())]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)
    assert not list((tmp_path / "scratch").iterdir())
