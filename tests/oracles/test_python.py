import functools
import subprocess
import sys

import cloudpickle
import pytest

from lpigd_dist.errors import JobError, OracleError
from tests.oracles.asking import ask, build, calls, failure, ship, values, write

MODEL = "from helper import GAIN\ndef simulate(x, theta):\n    return GAIN * x[0] * theta[0]\n"


def python(code, *arguments, cwd=None):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


IN_A_WORKER = """
import pickle, sys
oracle, calls = pickle.load(open(sys.argv[1], "rb"))
with oracle.open() as evaluate:
    print(evaluate(calls).values.tolist(), sorted({"pydantic", "scipy", "polars"} & set(sys.modules)))
"""


@pytest.mark.parametrize("name", ["model.py:simulate", "model:simulate", "pack/inner.py:run", "pack.inner:run"])
def test_a_function_is_found_by_file_or_module(tmp_path, name):
    inner = "from . import parts\nrun = parts.simulate\n"
    files = {"pack/__init__.py": "", "pack/inner.py": inner, "pack/parts.py": MODEL}
    folder = write(tmp_path / "job", {"model.py": MODEL, "helper.py": "GAIN = 2", **files})
    oracle = build(folder, simulate=name)
    assert values(oracle) == [[12]]
    assert values(oracle, ship(oracle, tmp_path / "node")) == [[12]]


def test_a_model_outside_the_job_folder_is_shipped_with_its_data(tmp_path):
    model = "def simulate(x, theta):\n    return float(open('gain.txt').read())"
    write(tmp_path / "project", {"models/my-model.v2.py": model, "job/gain.txt": "7", "job/private.csv": ""})
    oracle = build(tmp_path / "project/job", simulate="../models/my-model.v2.py:simulate", files=["*.txt"])
    node = ship(oracle, tmp_path / "node")
    assert values(oracle, node) == [[7]]
    assert not list(node.rglob("private.csv"))


def test_two_jobs_in_one_process_keep_their_own_modules(tmp_path):
    before = list(sys.path)
    for gain in (2, 3, 4):  # the same size and second, which a .pyc file would miss
        write(tmp_path, {"model.py": MODEL, "helper.py": f"GAIN = {gain}"})
        if gain == 2:
            python("import helper", cwd=tmp_path)
        assert values(build(tmp_path, simulate="model.py:simulate")) == [[6 * gain]]
    assert sys.path == before
    assert "helper" not in sys.modules


def test_set_up_runs_once_in_a_worker_and_never_when_building(tmp_path):
    model = """
def note(word):
    with open("log", "a") as log:
        print(word, file=log)
note("import")
class Model:
    def __init__(self): note("init")
    def __enter__(self): note("enter")
    def __exit__(self, *_): note("exit")
    def __call__(self, x, theta): return x[0]
"""
    oracle = build(write(tmp_path, {"model.py": model}), simulate="model.py:Model")
    oracle.fingerprint()
    assert not (tmp_path / "log").exists()
    with oracle.open() as evaluate:
        assert [evaluate(calls(x=[[x]])).values[0, 0] for x in (1, 2)] == [1, 2]
    assert (tmp_path / "log").read_text().split() == ["import", "init", "enter", "exit"]


def test_a_class_may_be_given_its_arguments():
    class Model:
        def __init__(self, gain):
            self.gain = gain

        def __call__(self, x, theta):
            return self.gain * x[0]

    assert values(build(simulate=functools.partial(Model, 4))) == [[8]]


@pytest.mark.parametrize(("body", "words"), [("1 / 0", "ZeroDivisionError"), ("__import__('sys').exit(3)", "sys.exit")])
def test_a_failure_shows_the_oracles_frames_alone(tmp_path, body, words):
    write(tmp_path, {"model.py": f"def simulate(x, theta):\n    {body}\n"})
    failed = failure(build(tmp_path, simulate="model.py:simulate"))
    assert failed.kind == "error"
    assert words in failed.message
    assert failed.message.count("File ") == 1
    assert 'model.py", line 2, in simulate' in failed.message


@pytest.mark.parametrize("source", ["import no_such_thing", "def broken(:", "raise SystemExit(0)"])
def test_a_failed_set_up_shows_the_oracles_frames_alone(tmp_path, source):
    with pytest.raises(OracleError, match=r'model\.py", line 1') as caught:
        ask(build(write(tmp_path, {"model.py": source}), simulate="model.py:simulate"))
    assert str(caught.value).count("File ") == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.py", "names no function"),
        ("absent.py:simulate", "no file"),
        ("absent:simulate", "no module"),
        ("model.py:simulat", "It defines simulate"),
        ("model.py:GAIN", "cannot be called"),
    ],
)
def test_a_wrong_name_is_a_job_error(tmp_path, name, words):
    write(tmp_path, {"model.py": MODEL, "helper.py": "GAIN = 2"})
    with pytest.raises(JobError, match=words):
        ask(build(tmp_path, simulate=name))


def test_a_worker_refuses_a_model_edited_since_the_fit_began(tmp_path):
    oracle = build(write(tmp_path, {"model.py": MODEL, "helper.py": "GAIN = 2"}), simulate="model.py:simulate")
    write(tmp_path, {"helper.py": "GAIN = 3"})
    with pytest.raises(JobError, match=r"helper\.py changed"):
        ask(oracle)


def test_a_closure_runs_in_a_worker_that_imports_nothing_heavy(tmp_path):
    gain = 4
    (tmp_path / "sent").write_bytes(cloudpickle.dumps((build(simulate=lambda x, theta: gain * x[0]), calls())))
    assert python(IN_A_WORKER, tmp_path / "sent") == "[[8.0]] []"


@pytest.mark.parametrize(
    ("setting", "answer"),
    [
        ("import model; model.GAIN = 10; function = model.simulate", 60),
        ("import model; model.GAIN = 10; function = lambda x, theta: model.simulate(x, theta)", 60),
        ("import locked; function = locked.simulate", 2),
        ("import functools\n@functools.cache\ndef mesh(): return 9\nfunction = lambda x, theta: mesh()", 9),
    ],
)
def test_a_scripts_function_reaches_a_worker_elsewhere(tmp_path, setting, answer):
    locked = "import threading\nLOCK = threading.Lock()\ndef simulate(x, theta):\n    with LOCK: return x[0]"
    write(tmp_path / "job", {"model.py": MODEL, "helper.py": "GAIN = 2", "locked.py": locked})
    send = "open('../sent', 'wb').write(cloudpickle.dumps((build(simulate=function), calls())))"
    start = f"import cloudpickle, runpy; globals().update(runpy.run_path({sys.modules[build.__module__].__file__!r}))"
    python(f"{start}\n{setting}\n{send}", cwd=tmp_path / "job")
    assert python(IN_A_WORKER, tmp_path / "sent", cwd=tmp_path) == f"[[{answer}.0]] []"


def test_a_closure_that_cannot_travel_says_what_to_do():
    rows = (row for row in range(3))
    with pytest.raises(JobError, match="Pass a class"):
        cloudpickle.dumps(build(simulate=lambda x, theta: next(rows)))


def test_what_a_model_wrote_to_a_file_that_it_left_open_is_kept(tmp_path):
    model = 'log = open("log", "w")\ndef simulate(x, theta):\n    log.write("called")\n    return x[0]'
    values(build(write(tmp_path, {"model.py": model}), simulate="model.py:simulate"))
    assert (tmp_path / "log").read_text() == "called"
