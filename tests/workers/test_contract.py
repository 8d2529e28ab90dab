"""What every backend owes the scheduler, and faults on real processes."""

import contextlib
import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import lpigd_dist as lpigd
from lpigd_dist.backends import open_backend
from lpigd_dist.calls import Calls
from lpigd_dist.errors import OracleError
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.oracles.python import python_oracle
from lpigd_dist.workers.protocol import Died, Finished, RunSettings
from lpigd_dist.workers.scheduler import Observer, Scheduler

SIGNATURE = Signature("simulator", ("value", "act"), ("product", "pid"), ("a", "b"))
ACTS = ["answer", "raise", "nan", "print", "token", "threads", "segfault", "exit", "kill", "hang", "freeze", "linger"]
ONCE = 100  # added to an act: only at the first attempt
PLACES = ["inline", "local", "ray", "grpc"]
QUICK_ON_LOCAL = ["local", *(pytest.param(name, marks=pytest.mark.slow) for name in PLACES[2:])]

apart = pytest.mark.parametrize("place", PLACES[1:], indirect=True)


def actor(folder):
    """An oracle that does what its second input says. Before it misbehaves, it starts processes that try to escape."""

    def simulate(x, theta):
        once, code = divmod(int(x[1]), ONCE)
        act, marker = ACTS[code], folder / f"once-{x[0]}-{code}"
        if once and marker.exists():
            act = "answer"
        elif once:
            marker.touch()
        if ACTS.index(act) >= ACTS.index("segfault"):
            child = subprocess.Popen(["sleep", "600"], start_new_session=True, env={"PATH": os.defpath})
            shell = ["sh", "-c", "sleep 600 >/dev/null & echo $!"]
            orphan = subprocess.run(shell, start_new_session=True, stdout=subprocess.PIPE).stdout
            for pid in (child.pid, int(orphan), os.getpid()):
                (folder / f"pid-{pid}").touch()
        if act == "raise":
            raise ValueError("no convergence")
        if act == "print":
            print("from Python")
            ctypes.CDLL(None).puts(b"from C")
            subprocess.run(["sh", "-c", "echo from a child >&2"])
        if act == "token":
            return "LPIGD_TOKEN" in os.environ, 0
        if act == "threads":
            import threadpoolctl

            return max([1, *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())]), 0
        if act == "segfault":
            ctypes.string_at(0)
        if act == "exit":
            os._exit(3)
        if act in ("kill", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if act == "kill" else signal.SIGSTOP)
        if act == "hang":
            ctypes.PyDLL(None).sleep(600)  # holds the GIL
        x[0] *= theta[0]  # the arrays are writable
        return np.nan if act == "nan" else x[0] + theta[1], os.getpid()

    return python_oracle(simulate, SIGNATURE)


def round_of(count, acts=None, first=0, **options):
    x = np.column_stack([first + np.arange(count, dtype=float), np.zeros(count)])
    for call, act in (acts or {}).items():
        x[call, 1] = ACTS.index(act.removesuffix(" once")) + ONCE * act.endswith(" once")
    return Calls(x, np.array([[2.0, 0.1], [1 / 3, -7.0]])[:count], np.arange(count) % 2, **options)


def expected(calls):
    a, b = calls.thetas[calls.theta_index].T
    return (calls.x[:, 0] * a + b).tolist()


def until(condition, pause=time.sleep):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        pause(0.02)
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def marked(folder):
    return [int(path.name.removeprefix("pid-")) for path in folder.glob("pid-*")]


def assert_all_end(folder, pause=time.sleep):
    assert len(marked(folder)) >= 3
    until(lambda: not any(map(is_alive, marked(folder))), pause)
    for path in folder.glob("pid-*"):
        path.unlink()


@pytest.fixture(scope="module", params=PLACES)
def place(request):
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("LPIGD_TOKEN", "a-token-for-the-contract-tests")
        if request.param == "ray":
            from lpigd_dist.workers.ray_cluster import private_ray

            stack.enter_context(private_ray(cpus=4))
        yield request.param


@contextlib.contextmanager
def opened(place, oracle, workers, log=None):
    with contextlib.ExitStack() as stack:
        on = place
        if place == "grpc":
            from lpigd_dist.service.loopback import loopback_servers

            on = stack.enter_context(loopback_servers(oracle, workers=[workers]))[0].url
        settings = RunSettings(on=(on,), workers=1 if place == "inline" else workers)
        backend = stack.enter_context(contextlib.closing(open_backend(oracle, settings, log)))
        until(lambda: len(backend.workers()) == settings.workers, backend.wait)
        yield backend


@dataclasses.dataclass
class Stage:
    backend: object
    folder: object

    def run(self, calls, observer=None, **options):
        until(lambda: len(self.backend.workers()) == self.backend.width(), self.backend.wait)
        self.scheduler = Scheduler(self.backend, 2, **{"duplicates": False} | options)
        return self.scheduler.run(calls, observer)


@pytest.fixture(scope="module")
def stage(place, tmp_path_factory):
    folder = tmp_path_factory.mktemp(place)
    with opened(place, actor(folder), 2, folder / "oracle.log") as backend:
        yield Stage(backend, folder)


def test_a_batch_gives_one_event_with_its_replies(stage):
    backend, calls = stage.backend, round_of(5)
    worker = until(backend.workers, backend.wait)[-1]
    backend.start(worker, calls)
    [event] = until(lambda: backend.wait(0.1))
    assert isinstance(event, Finished)
    assert (event.worker, event.replies.failures, event.replies.jacobians) == (worker, {}, None)
    assert event.replies.values[:, 0].tolist() == expected(calls)
    assert event.seconds > 0
    assert not backend.wait(0.01)


def test_a_round_comes_back_in_order_to_the_last_bit(stage):
    calls = round_of(5000)
    assert stage.run(calls).values[:, 0].tolist() == expected(calls)
    assert (stage.scheduler.started, stage.scheduler.failed) == (5000, 0)
    assert calls.x[:, 0].tolist() == list(range(5000))


def test_every_worker_takes_part(stage):
    assert len(set(stage.run(round_of(10)).values[:, 1])) == stage.backend.width()


def test_failed_calls_are_named_and_spoil_no_other(stage, place):
    calls = round_of(40, {7: "raise", 20: "nan", 30: "raise once"})
    replies = stage.run(calls)
    assert {call: failure.kind for call, failure in replies.failures.items()} == {7: "error", 20: "invalid"}
    assert np.flatnonzero(replies.values[:, 0] != expected(calls)).tolist() == [7, 20]
    assert np.isnan(replies.values[[7, 20]]).all()
    if place != "grpc":  # a server keeps its tracebacks
        assert "ValueError: no convergence" in replies.failures[7].message


def test_the_token_is_hidden_from_the_oracle(stage):
    assert stage.run(round_of(1, {0: "token"})).values[0, 0] == 0
    assert "LPIGD_TOKEN" in os.environ


@pytest.mark.parametrize("place", PLACES[:3], indirect=True)  # a server keeps its prints
def test_prints_go_to_the_log(stage, capfd):
    stage.run(round_of(1, {0: "print"}))
    log = stage.folder / "oracle.log"
    until(
        lambda: all(text in log.read_text() for text in ("from Python", "from C", "from a child")), stage.backend.wait
    )
    assert "from" not in "".join(capfd.readouterr())


def test_shards_keep_their_order(stage):
    shards = stage.backend.shards
    assert shards.map(lambda block: -block, [1, 2, 3]) == [-1, -2, -3]
    assert shards.keep(lambda block: [block] * 2, [1, 2, 3]).map(sum) == [2, 4, 6]


def test_trajectories_and_jacobians_arrive(place):
    def simulate(x, theta, along):
        return theta[0] * x[0] * along[:, 0], np.column_stack([x[0] * along[:, 0], along[:, 1]])

    oracle = python_oracle(simulate, Signature("simulator", ("x",), ("y",), ("a", "b"), along=("time", "current")))
    lengths = [3, 4, 7, 5, 3]
    along = tuple(np.random.default_rng(length).random((length, 2)) for length in lengths)
    with opened(place, oracle, 1) as backend:
        calls = Calls(np.arange(5.0)[:, None], np.array([[2.0, 1.0]]), np.zeros(5, dtype=np.intp), along)
        replies = Scheduler(backend, 1).run(calls)
    time_, current = np.vstack(along).T
    slope = np.repeat(np.arange(5), lengths) * time_
    assert np.array_equal(replies.values[:, 0], 2 * slope)
    assert np.array_equal(replies.jacobians[:, 0], np.column_stack([slope, current]))


@pytest.mark.parametrize("place", PLACES[:3], indirect=True)  # such a server never starts
def test_a_failed_set_up_is_an_error_with_its_cause(place, tmp_path):
    class Unlicensed:
        def __init__(self):
            with (tmp_path / "set-ups").open("a") as file:
                file.write(".")
            raise RuntimeError("no licence")

    with pytest.raises(OracleError, match="no licence"), opened(place, python_oracle(Unlicensed, SIGNATURE), 1):
        pass
    assert (tmp_path / "set-ups").read_text() == "."


@apart
def test_each_worker_has_one_thread_for_its_cpu(stage):
    assert stage.run(round_of(1, {0: "threads"})).values[0, 0] == 1


@apart
def test_a_death_is_reported_and_the_worker_replaced(stage):
    backend = stage.backend
    worker = until(backend.workers, backend.wait)[0]
    backend.start(worker, round_of(1, {0: "exit"}))
    [event] = until(lambda: backend.wait(0.1))
    # A server reports its worker's death as the calls' failure.
    assert not event.blameless if isinstance(event, Died) else event.replies.failures[0].kind == "crash"
    assert_all_end(stage.folder, backend.wait)
    assert not stage.run(round_of(4)).failures


@apart
def test_cancel_kills_the_tree_and_no_event_follows(stage):
    backend = stage.backend
    worker = until(backend.workers, backend.wait)[0]
    backend.start(worker, round_of(1, {0: "hang"}))
    until(lambda: len(marked(stage.folder)) == 3, backend.wait)
    backend.cancel(worker)
    events = []
    assert_all_end(stage.folder, lambda seconds: events.extend(backend.wait(seconds)))
    assert not [*events, *backend.wait(0.2)]
    assert not stage.run(round_of(4)).failures


@apart
@pytest.mark.parametrize("act", ["segfault once", "kill once"])
def test_a_worker_that_dies_changes_no_answer(stage, act):
    calls = round_of(60, {41: act})
    assert stage.run(calls).values[:, 0].tolist() == expected(calls)
    assert stage.scheduler.failed == 1
    assert_all_end(stage.folder, stage.backend.wait)


@apart
def test_a_call_that_always_segfaults_is_found_in_its_batch(stage):
    calls = round_of(60, {41: "segfault"})
    replies = stage.run(calls)
    assert {call: failure.kind for call, failure in replies.failures.items()} == {41: "crash"}
    assert np.flatnonzero(replies.values[:, 0] != expected(calls)).tolist() == [41]
    assert_all_end(stage.folder, stage.backend.wait)


@apart
def test_a_hung_worker_is_killed_at_the_timeout_and_changes_no_answer(stage):
    calls = round_of(20, {11: "hang once"})
    assert stage.run(calls, timeout=2).values[:, 0].tolist() == expected(calls)
    assert_all_end(stage.folder, stage.backend.wait)


@apart
@pytest.mark.slow
def test_a_frozen_worker_is_overtaken_without_a_timeout(stage):
    calls = round_of(20, {11: "freeze once"})
    assert stage.run(calls, duplicates=True).values[:, 0].tolist() == expected(calls)
    assert stage.scheduler.duplicated
    assert_all_end(stage.folder, lambda seconds: (time.sleep(seconds), stage.scheduler.run(round_of(1))))
    until(lambda: not stage.backend.wait(0.3))


@apart
def test_stopping_a_round_kills_what_is_in_flight(stage):
    class Stopper(Observer):
        def tick(self, load):
            if len(marked(stage.folder)) == 6:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage.run(round_of(2, {0: "hang", 1: "hang"}), Stopper())
    assert_all_end(stage.folder, stage.backend.wait)


@apart
def test_close_leaves_no_process_busy_or_idle(place, tmp_path):
    with opened(place, actor(tmp_path), 2) as backend:
        for worker, act in zip(backend.workers(), ["hang", "linger"], strict=True):
            backend.start(worker, round_of(1, {0: act}))
        until(lambda: backend.wait(0.1))
        until(lambda: len(marked(tmp_path)) == 6, backend.wait)
    assert_all_end(tmp_path)


@pytest.mark.parametrize("place", QUICK_ON_LOCAL, indirect=True)
def test_a_fit_through_a_kill_a_segfault_and_a_hang_gives_the_undisturbed_answer(place, tmp_path):
    def decay(x, theta):
        return theta[0] * np.exp(-theta[1] * x[0])

    def disturbed(x, theta):
        with (tmp_path / "calls").open("ab", buffering=0) as tally:
            tally.write(b".")
            number = tally.tell()
        if number == 10:
            os.kill(os.getpid(), signal.SIGKILL)
        if number == 25:
            ctypes.string_at(0)
        if number == 40:
            time.sleep(600)
        return decay(x, theta)

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 4, 2000)
    problem = x, 3 * np.exp(-0.7 * x) + rng.normal(0, 0.02, 2000), {"a": 1.0, "b": 2.0}
    with contextlib.ExitStack() as stack:
        if place == "grpc":
            from lpigd_dist.service.loopback import loopback_servers

            oracle = python_oracle(disturbed, Signature("simulator", ("x",), ("y",), ("a", "b")))
            place = stack.enter_context(loopback_servers(oracle))[0].url
        result = lpigd.fit(disturbed, *problem, on=place, workers=2, timeout=2, duplicates=False)
    undisturbed = lpigd.fit(decay, *problem, on="inline", workers=2)
    assert (result.status, result.parameters) == ("converged", undisturbed.parameters)
    assert result.failed_calls >= 3
    assert undisturbed.oracle_calls + 3 <= (tmp_path / "calls").stat().st_size <= result.oracle_calls


COORDINATOR = """
import pathlib, sys
from tests.workers.test_contract import Scheduler, actor, opened, round_of

with opened(sys.argv[1], actor(pathlib.Path(sys.argv[2])), 2) as backend:
    Scheduler(backend, 2, duplicates=False).run(round_of(2, {0: "hang", 1: "linger"}))
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill-9", "ctrl-c"])
@pytest.mark.parametrize("where", QUICK_ON_LOCAL)
def test_no_process_outlives_the_coordinator(where, number, tmp_path, pytestconfig):
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){COORDINATOR}"
    command = [sys.executable, "-c", script, where, tmp_path]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, start_new_session=True) as coordinator:
        try:
            until(lambda: len(marked(tmp_path)) == 6)
            family = [process.pid for process in psutil.Process(coordinator.pid).children(recursive=True)]
        finally:
            (os.killpg if number == signal.SIGINT else os.kill)(coordinator.pid, number)
    assert_all_end(tmp_path)
    until(lambda: not any(map(is_alive, family)))
