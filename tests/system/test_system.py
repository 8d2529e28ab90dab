"""What must hold on every system. These tests use no shell, and `test_wine.py` runs them on Windows too."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest

from lpigd_dist import system
from lpigd_dist.errors import WorkerError
from lpigd_dist.files import write_text
from lpigd_dist.oracles.interference import Exchanges
from lpigd_dist.oracles.scratch import call_folder, keep, sweep
from lpigd_dist.system import isolation
from lpigd_dist.workers.local import LocalBackend
from lpigd_dist.workers.protocol import RunSettings
from tests.oracles.asking import build, calls, failure, values, write

windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows; test_wine.py runs it")

# At x = 1 it crashes. At x = 2 it hangs, and leaves a grandchild whose parent has gone.
MODEL = """
import os, subprocess, sys, time
ORPHAN = "import subprocess as s, sys; print(s.Popen([sys.executable, '-Sc', 'import time; time.sleep(600)'], stdout=s.DEVNULL).pid)"
class Solver:
    def __enter__(self):
        print("take", chr(952))
    def __exit__(self, *_):
        print("give")
    def __call__(self, x, theta):
        if x[0] == 1:
            os._exit(7)
        if x[0] == 2:
            print("pids", os.getpid(), int(subprocess.check_output([sys.executable, "-Sc", ORPHAN])), "end")
            time.sleep(600)
        return x[0] * theta[0]
"""  # noqa: E501
OWNER = """
import pickle, sys
from pathlib import Path
from lpigd_dist.workers.process import WorkerProcess
packed, batch = pickle.loads(Path("recipe").read_bytes())
worker = WorkerProcess(packed, log=Path("log"))
worker.set_up()
worker.evaluate(batch)
"""


def until(condition, wait=time.sleep):
    while not (found := condition()):
        wait(0.05)
    return found


def words(log):
    return log.read_text(encoding="utf-8").split() if log.exists() else []


def hung_processes(log):
    until(lambda: "end" in words(log))
    return [psutil.Process(int(word)) for word in words(log) if word.isdigit()]


def has_gone(process):
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(0)
        return True
    return False


def test_a_worker_answers_crashes_and_is_cancelled_without_leaving_a_process(tmp_path):
    oracle, log = build(write(tmp_path, {"m.py": MODEL}), simulate="m.py:Solver"), tmp_path / "log"
    with contextlib.closing(LocalBackend(oracle, RunSettings(workers=1), log)) as backend:

        def start(*x):
            until(backend.workers, backend.wait)
            backend.start("local-1", calls([[each] for each in x]))

        start(*[5] * 20_000)
        assert until(lambda: backend.wait(1))[0].replies.values.tolist() == [[15]] * 20_000
        start(1)
        assert "exited with status 7" in str(until(lambda: backend.wait(1))[0])
        start(2)
        tree = hung_processes(log)
        assert len(tree) == 2 and not any(map(has_gone, tree))
        backend.cancel("local-1")
        until(backend.workers, backend.wait)
        assert all(map(has_gone, tree))
    assert [word for word in words(log) if word in ("θ", "give")] == ["θ", "θ", "give", "θ", "give"]


@pytest.mark.parametrize("victim", ["owner", "keeper"])
def test_a_killed_owner_or_keeper_leaves_no_process(tmp_path, victim):
    oracle, log = build(write(tmp_path, {"m.py": MODEL}), simulate="m.py:Solver"), tmp_path / "log"
    (tmp_path / "recipe").write_bytes(cloudpickle.dumps((cloudpickle.dumps(oracle), calls([[2]]))))
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=tmp_path):
        worker, orphan = hung_processes(log)
        tree = [worker, orphan, keeper := worker.parent()]
        (keeper if victim == "keeper" else keeper.parent()).kill()
    until(lambda: all(map(has_gone, tree)))
    assert ("give" in words(log)) == (victim == "owner")


def test_a_file_is_locked_until_it_is_closed(tmp_path):
    with (tmp_path / "lock").open("ab") as second:
        with (tmp_path / "lock").open("ab") as first:
            system.lock_file(first.fileno())
            with pytest.raises(BlockingIOError):
                system.lock_file(second.fileno())
        system.lock_file(second.fileno())


def test_a_sweep_takes_only_abandoned_folders_and_a_kept_one_is_whole(tmp_path):
    with call_folder(tmp_path, None) as folder:
        abandoned = write(Path(f"{folder}x"), {"mesh": ""})
        (abandoned / "mesh").chmod(0o444)
        write(folder, {"out": "1"})
        sweep(tmp_path)
        assert list(tmp_path.iterdir()) == [folder]
        with (folder / "out").open():
            kept = keep(folder)
    assert list(tmp_path.iterdir()) == [kept] and (kept / "out").read_text() == "1"


def test_a_file_that_another_workers_call_has_written_is_contested(tmp_path):
    def exchange(identity):
        exchanges.begin(identity)
        exchanges.writing(path, appends=False)
        exchanges.reading(path)
        return exchanges.end()

    path = str(tmp_path / "in.txt")
    other = """import sys; from lpigd_dist.oracles.interference import Exchanges
e = Exchanges(()); e.begin(b"b"); e.writing(sys.argv[1], False); print(flush=True); sys.stdin.read()"""
    with contextlib.closing(Exchanges(())) as exchanges:
        assert [exchange(identity) for identity in (b"a", b"a", b"c")] == [None] * 3
        with subprocess.Popen([sys.executable, "-c", other, path], stdin=-1, stdout=-1) as worker:
            worker.stdout.readline()
            assert "disturb each other" in exchange(b"a")
            assert exchange(b"b") is None


def test_a_spawned_call_gives_its_value_or_its_status():
    assert isolation._spawned(os.getpid) not in (os.getpid(), None)
    with pytest.raises(ChildProcessError, match="7"):
        isolation._spawned(functools.partial(os._exit, 7))


def test_a_name_is_written_alike_on_every_system(tmp_path):
    assert system.relative_name(tmp_path / "tables" / "a.csv", tmp_path / "job") == "../tables/a.csv"


def test_peak_memory_is_in_bytes():
    now = psutil.Process().memory_info().rss
    assert now / 2 < system.peak_memory() < 500 * now


@windows_only
@pytest.mark.parametrize("name", ["..\\case.in", "C:case.in", "\\case.in"])
def test_a_template_cannot_leave_the_calls_folder(name):
    with pytest.raises(ValueError, match="own folder"):
        build(command=["solver"], templates={name: "case.template"})


@windows_only
def test_a_batch_file_runs_with_its_links_and_takes_no_text_for_a_command(tmp_path):
    write(tmp_path, {"run.bat": "@type mesh\\n.txt\n", "mesh/n.txt": "42\n"})
    assert values(build(tmp_path, command=["./run", "{{a}}"], links=["mesh"])) == [[42]]
    assert values(build(tmp_path, command=["go.bat"], templates={"go.bat": "run.bat"}, files=["mesh"])) == [[42]]
    assert "would take '&'" in failure(build(tmp_path, command=["./run.bat", "R&D"])).message


@windows_only
def test_a_file_that_another_program_has_open_is_named_and_left_whole(tmp_path):
    write_text(tmp_path / "fitted.csv", "old")
    with (tmp_path / "fitted.csv").open(), pytest.raises(WorkerError, match="open in another program"):
        write_text(tmp_path / "fitted.csv", "new")
    with (tmp_path / "fitted.csv").open() as file:
        assert file.read() == "old"
