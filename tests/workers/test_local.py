"""What the local backend adds to the contract."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from lpigd_dist.calls import Calls
from lpigd_dist.errors import JobError, OracleError
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.oracles.python import python_oracle
from lpigd_dist.workers.local import LocalBackend
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.scheduler import Scheduler

SIGNATURE = Signature("simulator", ("x",), ("y",), ("a",))


@contextlib.contextmanager
def opened(function, log=None, **settings):
    with contextlib.closing(LocalBackend(python_oracle(function, SIGNATURE), RunSettings(**settings), log)) as backend:
        yield backend


def values(backend, count=1):
    calls = Calls(np.arange(count, dtype=float)[:, None], np.ones((1, 1)), np.zeros(count, dtype=np.intp))
    return Scheduler(backend, 1, duplicates=False).run(calls).values[:, 0].tolist()


def test_a_script_needs_no_main_guard_and_its_worker_stays_light(tmp_path):
    (tmp_path / "neighbour.py").write_text("def twice(x):\n    return 2 * x\n")
    (tmp_path / "script.py").write_text(f"""
import sys
import numpy as np
from neighbour import twice
from lpigd_dist.backends import RunSettings, open_backend
from lpigd_dist.calls import Calls
from lpigd_dist.oracles.python import Signature, python_oracle
from lpigd_dist.workers.scheduler import Scheduler

print("started")
heavy = lambda: len({{"scipy", "polars", "pydantic", "ray", "grpc", "rich", "typer"}} & set(sys.modules))
oracle = python_oracle(lambda x, theta: print("chatter") or twice(x[0]) + heavy(), {SIGNATURE!r})
backend = open_backend(oracle, RunSettings(workers=1))
print(Scheduler(backend, 1).run(Calls(np.array([[21.0]]), np.ones((1, 1)), np.zeros(1, int))).values[0, 0])
""")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("started\n42.0\n", "chatter\n")


def test_threads_follow_cpus(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    with opened(lambda x, theta: int(os.environ["OMP_NUM_THREADS"]), workers=1, cpus=2) as backend:
        assert values(backend) == [2]


def test_each_worker_sees_its_own_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    with opened(lambda x, theta: int(os.environ["CUDA_VISIBLE_DEVICES"]), cpus=0.25, gpus=1) as backend:
        while len(backend.workers()) < backend.width():
            backend.wait(1)
        assert sorted(values(backend, 2)) == [5, 6]
    with pytest.raises(JobError, match="the GPUs here are enough for 2"), opened(max, workers=3, gpus=1):
        pass


def test_custom_resources_are_refused():
    with pytest.raises(JobError, match=r"\(licence\) are Ray's"), opened(max, resources={"licence": 1}):
        pass


def test_a_set_up_that_crashes_is_an_error_and_no_loop(tmp_path):
    class Crashing:
        def __init__(self):
            print("setting up")
            os.abort()

    log = tmp_path / "oracle.log"
    with opened(Crashing, log, workers=1) as backend, pytest.raises(OracleError, match=r"set-up.*SIGABRT.*oracle\.log"):
        values(backend)
    assert log.read_text().count("setting up") == 3


def test_the_workers_that_could_set_up_go_on_and_undo_it_at_the_end(tmp_path, caplog):
    class OneLicence:
        def __enter__(self):
            (tmp_path / "licence").touch(exist_ok=False)

        def __exit__(self, *error):
            (tmp_path / "licence").unlink()

        def __call__(self, x, theta):
            return x[0]

    with opened(OneLicence, workers=2) as backend:
        assert values(backend, 3) == [0, 1, 2]
        while not caplog.text:
            backend.wait(1)
    assert "Going on without local-" in caplog.text
    assert "FileExistsError" in caplog.text
    assert not (tmp_path / "licence").exists()


@pytest.mark.parametrize("victim", ["worker", "keeper"])
def test_an_idle_worker_that_is_killed_is_replaced(victim):
    with opened(lambda x, theta: os.getpid(), workers=1) as backend:
        worker = psutil.Process(int(values(backend)[0]))
        (worker if victim == "worker" else worker.parent()).send_signal(signal.SIGKILL)
        while values(backend) == [worker.pid]:
            time.sleep(0.01)
        assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_another_thread_can_end_a_wait():
    with opened(max, workers=1) as backend:
        while not backend.workers():
            backend.wait(1)
        threading.Timer(0.05, backend.wake).start()
        assert backend.wait(3600) == []


def test_close_leaves_no_child_and_no_descriptor():
    process = psutil.Process()
    children, descriptors = set(process.children()), process.num_fds()
    with opened(lambda x, theta: x[0], workers=2) as backend:
        values(backend)
    assert set(process.children()) <= children
    assert process.num_fds() <= descriptors


def test_an_oracle_that_cannot_travel_is_refused_in_one_message():
    lock = threading.Lock()
    with pytest.raises(JobError, match=r"^The oracle cannot be sent to a worker: .*lock") as refusal:
        LocalBackend(python_oracle(lambda x, theta: lock.locked(), SIGNATURE), RunSettings())
    assert str(refusal.value).count("cannot be sent") == 1
