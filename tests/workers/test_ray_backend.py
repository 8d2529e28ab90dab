"""What only the Ray backend does, on a Ray that the caller started. The rest is in test_contract.py."""

import contextlib
import os
import signal
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from lpigd_dist.backends import open_backend
from lpigd_dist.calls import Calls, Replies
from lpigd_dist.errors import JobError
from lpigd_dist.oracles.python import python_oracle
from lpigd_dist.shards import InCoordinator
from lpigd_dist.solver.driver import Solver
from lpigd_dist.solver.problem import Method, Parameter, Problem
from lpigd_dist.workers import ray_shards
from lpigd_dist.workers.machine import available_cpus
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.ray_cluster import private_ray
from lpigd_dist.workers.scheduler import Scheduler
from tests.workers.test_contract import SIGNATURE, actor, assert_all_end, expected, marked, opened, round_of, until

needs_two_cpus = pytest.mark.skipif(available_cpus() < 2, reason="one CPU cannot share out shards")


@pytest.fixture(scope="module", autouse=True)
def callers_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
        with private_ray(cpus=4):
            yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ray")


@pytest.fixture(scope="module")
def shared_backend(folder):
    with opened("ray", actor(folder), 2, folder / "oracle.log") as backend:
        yield backend


@pytest.fixture
def backend(shared_backend):
    shared_backend.wait(0.1)
    until(lambda: len(shared_backend.workers()) == 2, shared_backend.wait)
    return shared_backend


@pytest.mark.slow
def test_each_call_has_its_own_gpu_and_the_callers_ray_is_left_running():
    import ray

    oracle = python_oracle(lambda x, theta: [int(os.environ["CUDA_VISIBLE_DEVICES"]), 0], SIGNATURE)
    with contextlib.closing(open_backend(oracle, RunSettings(on=("ray",), cpus=0.5, gpus=1))) as backend:
        assert backend.width() == 2
        until(lambda: len(backend.workers()) == 2, backend.wait)
        assert set(Scheduler(backend, 2).run(round_of(4)).values[:, 0]) == {3, 5}
    until(lambda: ray.available_resources().get("GPU") == 2)


@pytest.mark.slow
def test_parts_of_gpus_are_counted_as_ray_places_them(folder):
    with contextlib.closing(open_backend(actor(folder), RunSettings(on=("ray",), cpus=0.5, gpus=0.6))) as backend:
        until(lambda: len(backend.workers()) == 2, backend.wait)
        assert backend.width() == 2  # although 2 GPUs hold 0.6 three times


@pytest.mark.parametrize("asked", [{"cpus": 5}, {"gpus": 3}, {"resources": {"licence": 1}}])
def test_a_request_that_no_node_can_hold_is_an_error(asked, folder):
    with pytest.raises(JobError, match=r"which no Ray node has\. The nodes have CPU = 4"):
        open_backend(actor(folder), RunSettings(on=("ray",), **asked))


def test_another_cluster_than_the_callers_is_refused(folder):
    with pytest.raises(JobError, match="already connected to another Ray"):
        open_backend(actor(folder), RunSettings(on=("ray://127.0.0.1:1",)))


def test_the_last_words_of_a_crash_reach_the_log(backend, folder):
    Scheduler(backend, 2).run(round_of(1, {0: "segfault once"}))
    assert "Segmentation fault" in (folder / "oracle.log").read_text()
    assert_all_end(folder, backend.wait)


def test_a_killed_actor_takes_its_tree_along_and_costs_the_call_no_attempt(backend, folder):
    import ray

    worker = backend.workers()[0]
    backend.start(worker, round_of(1, {0: "hang"}))
    until(lambda: len(marked(folder)) == 3, backend.wait)
    ray.kill(backend._slots[worker].actor)
    [death] = until(lambda: backend.wait(0.1))
    assert (death.worker, death.blameless) == (worker, True)
    assert_all_end(folder, backend.wait)
    calls = round_of(10)
    assert Scheduler(backend, 2).run(calls).values[:, 0].tolist() == expected(calls)


def slow_at_home(seconds):
    """Work that says where it ran, and that the cluster does faster whatever the machine's load."""
    home = os.getpid()

    def work(block):
        time.sleep(seconds if os.getpid() == home else 0)
        block += 0  # arrays are writable
        return int(block[0]), os.getpid()

    return work


@pytest.fixture
def blocks(monkeypatch):
    monkeypatch.setattr(ray_shards, "WORTH_SECONDS", 0.5)
    return [np.array([index]) for index in range(9)]


def where(parts):
    assert [index for index, _ in parts] == list(range(len(parts)))
    return [pid for _, pid in parts]


def test_cheap_shards_stay_in_the_coordinator(backend):
    assert set(where(backend.shards.map(slow_at_home(0), np.arange(9)[:, None]))) == {os.getpid()}


@needs_two_cpus
def test_costly_shards_are_spread_over_the_workers(backend, blocks):
    first, *rest = where(backend.shards.map(slow_at_home(0.5), blocks))
    assert first == os.getpid()
    assert len(set(rest) - {first}) == 2


@needs_two_cpus
def test_shards_that_are_slower_on_the_cluster_come_back(backend, blocks):
    home = os.getpid()

    def work(block):
        time.sleep(0.08 if os.getpid() == home else 1)
        return block[0], os.getpid()

    pids = where(backend.shards.map(work, blocks))
    assert [pid == home for pid in pids] == [True, *[False] * 4, *[True] * 4]


@needs_two_cpus
def test_kept_shards_stay_where_they_were_built_and_lost_ones_are_rebuilt(backend, blocks):
    shards = backend.shards.keep(slow_at_home(0.5), blocks)
    built = where(shards.map(lambda shard: shard))
    assert built[1] != os.getpid()
    assert shards.map(lambda shard: os.getpid()) == built

    os.kill(built[1], signal.SIGKILL)
    rebuilt = where(shards.map(lambda shard: shard))
    assert [old == new for old, new in zip(built, rebuilt, strict=True)] == [pid != built[1] for pid in built]


@needs_two_cpus
def test_shards_move_to_the_cluster_when_their_passes_are_costly(backend, blocks):
    shards = backend.shards.keep(lambda block: block, blocks)
    assert set(where(shards.map(slow_at_home(0.15)))) == {os.getpid()}
    assert os.getpid() not in where(shards.map(slow_at_home(0.15)))[1:]


@needs_two_cpus
def test_an_error_in_a_shard_is_raised_as_it_would_be_without_ray(backend, blocks):
    work = slow_at_home(0.1)
    with pytest.raises(ZeroDivisionError):
        backend.shards.map(lambda block: 1 / (work(block)[0] - 2), blocks)


@needs_two_cpus
@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_a_grid_fit_with_shards_on_the_cluster_gives_the_same_bits(loss, backend, monkeypatch):
    monkeypatch.setattr(ray_shards, "WORTH_SECONDS", 0)
    random = np.random.default_rng(0)
    x = random.random((200_000, 2))
    y = 2 * np.exp(-0.7 * x[:, 0]) + x[:, 1] + random.normal(0, 0.1, len(x))
    problem = Problem(x, (Parameter("a", 1), Parameter("b", 1)), ("u", "v"), ("y",), y[:, None])

    def solve(shards):
        solver = Solver(problem, Method(nodes="grid", loss=loss, points=12, degree=4), shards=shards)
        steps, replies = solver.steps(), None
        with contextlib.suppress(StopIteration):
            while True:
                step, replies = steps.send(replies), None
                if isinstance(step, Calls):
                    a, b = step.thetas[step.theta_index].T
                    replies = Replies((a * np.exp(-b * step.x[:, 0]) + step.x[:, 1])[:, None])
        solution = solver.solution()
        return solution.theta.tolist(), solution.stderr.tolist()

    answered, send = [], ray_shards._send

    def counted(*arguments):
        answered.extend(answers := send(*arguments))
        return answers

    monkeypatch.setattr(ray_shards, "_send", counted)
    with threadpool_limits(1):
        assert solve(backend.shards) == solve(InCoordinator())
    assert len(answered) >= 2
